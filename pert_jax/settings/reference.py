"""The keys' declarations as text: for `--help`, and as the tables of docs/config.md."""

import math
import pathlib
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.keys import REQUIRED, Key, declared_keys, values
from pert_jax.settings.loading import read_settings
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.settings.study import TASK_NAMES, StudySettings

MARKER = "<!-- `make docs` writes the rest of this page from pert_jax/settings. -->"
Keys = dict[str, tuple[Key, Any]]  # Each key's declaration and default
_SHIPPED = (
    *(
        [size + variant for size in sizes for variant in ("", ":fast", ":modern")]
        for sizes in (("tiny", "mini"), ("base", "large"))
    ),
    ("laptop", "adapt", "adapt:mlm", "distill"),
    ("classify", "regress", "multilabel", "ner", "qa", "word_order", "embed", "rerank"),
    ("study", "study:adapt"),
)


def help_text(kind: type) -> str:
    lines = ["config keys (override any with --config.KEY=VALUE):"]
    for name, (declared, _) in _keys(kind).items():
        sentences = ". ".join(filter(None, (declared.help, _values(declared)))).replace("`", "")
        lines.append(
            textwrap.fill(
                f"{sentences}.", 100, initial_indent=f"  {name:26} ", subsequent_indent=" " * 29
            )
        )
    if kind is StudySettings:
        lines.append("TASK.data.KEY and TASK.train.KEY are as in `pert-jax finetune --help`.")
    if kind is PretrainSettings:
        lines.append("probe.data.KEY and probe.train.KEY are as in `pert-jax finetune --help`.")
    return "\n".join(lines)


def markdown() -> str:
    pretraining, finetuning = _keys(PretrainSettings), _keys(FinetuneSettings)
    shared = {name: each for name, each in pretraining.items() if finetuning.get(name) == each}
    sections = {
        "Every run": shared,
        "Pretraining": {name: each for name, each in pretraining.items() if name not in shared},
        "Fine-tuning": {name: each for name, each in finetuning.items() if name not in shared},
        "Study": {k: each for k, each in _keys(StudySettings).items() if k not in pretraining},
    }
    tables = {title: _table(keys) for title, keys in sections.items()}
    tables["The shipped configs"] = "\n\n".join(
        ["Each sets these keys. An empty cell is the default.", *map(_shipped, _SHIPPED)]
    )
    return "".join(f"\n\n## {title}\n\n{table}" for title, table in tables.items()) + "\n"


def _shipped(names: Sequence[str]) -> str:
    """A column for each config, and a row for each key that any of them sets."""
    kinds = PretrainSettings, FinetuneSettings, StudySettings
    every = [read_settings(kinds, name) for name in names]
    changes = [
        {key: value for key, value in values(each).items() if value != values(type(each)())[key]}
        for each in every
    ]
    lines = [f"| Key | `{'` | `'.join(names)}` |", "|---" * (len(names) + 1) + "|"]
    for key, _, _ in declared_keys(every[0]):
        cells = [_shown(each[key]) if key in each else "" for each in changes]
        lines += [f"| `{key}` | {' | '.join(cells)} |"] * any(cells)
    return "\n".join(lines)


def _shown(value: Any) -> str:
    return (
        "required"
        if value == REQUIRED
        else f"`{value:g}`"
        if type(value) is float
        else f"`{value}`"
    )


def _keys(kind: type) -> Keys:
    """Lists a study's tasks once, and leaves out the fine-tuning keys of those and the probe."""
    found = {}
    for name, declared, default in declared_keys(kind()):
        section, _, inner = name.partition(".")
        if section == "probe" and "." in inner:
            continue
        if section not in TASK_NAMES:
            found[name] = declared, default
        elif "." not in inner:
            found[f"TASK.{inner}"] = declared, default
    return found


def _values(declared: Key) -> str:
    if declared.one_of:
        return "One of " + ", ".join(f"`{each}`" for each in declared.one_of if each)
    if declared.high < 2**30:
        return f"From {declared.low:,} to {declared.high:,}"
    return f"At least {declared.low}" if 0 < declared.low < math.inf else ""


def _table(keys: Keys) -> str:
    lines = ["| Key | Default | Meaning | Values | Change on resume |", "|---|---|---|---|---|"]
    for name, (declared, default) in keys.items():
        shown = "" if default in ("", None, ()) else f"`{default}`"
        cells = f"`{name}`", shown, declared.help, _values(declared), declared.resume.value
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    page = pathlib.Path(sys.argv[1])
    introduction = page.read_text(encoding="utf-8").partition(MARKER)[0]
    page.write_text(introduction + MARKER + markdown(), encoding="utf-8")
