"""One self-contained HTML page about one or more runs. report.html is its template."""

import collections
import functools
import glob
import heapq
import itertools
import json
import unicodedata
from collections.abc import Sequence
from typing import Any

import jax
import jinja2
import numpy as np
from flax import traverse_util

from pert_jax import legacy
from pert_jax.errors import InputError
from pert_jax.finetuning.results import scores_of
from pert_jax.formats.run_folder import CONFUSION_FILE, PREDICTIONS_FILE, RunFolder
from pert_jax.model.families import family_of
from pert_jax.model.model import ModelDef
from pert_jax.pretraining.examples import Example
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import rate_folders, seed_folders, seed_name
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tokenization.spelling import spell
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.tools.charts import Points, colour, line_chart
from pert_jax.tools.showing import held_out_examples
from pert_jax.training import chance, rollbacks
from pert_jax.training.metrics import read_metrics

_OPENING = "<!doctype html>\n<!-- pert_jax report -->"
_TOKENS = 32_768  # Each pretrained model is run on this much held-out text.
_MOST_CLASSES, _MOST_MISTAKES = 30, 20
_DRAWN, _TOKENS_THAT_FIT = 4, 30
_LETTER_PIXELS, _GAP_PIXELS = 8.4, 7
_TITLES = {  # A score that is not here keeps its own name.
    "moved_accuracy": "Moved tokens placed right",
    "kept_accuracy": "Kept tokens left in place",
    "masked_accuracy": "Masked tokens named right",
    "pointer_loss": "Pointer loss",
    "masked_loss": "Masked-token loss",
    "matching_loss": "Matching loss",
    "chance_accuracy": "Moved tokens placed right by chance",
    "loss": "Loss",
    "accuracy": "Accuracy",
    "f1": "F1",
}
_OTHER_CURVES = {  # By key: the title and the unit
    "learning_rate": ("Learning rate", "count"),
    "train/gradient_norm": ("Gradient norm", ""),
    "tokens_per_second": ("Tokens per second", "count"),
    "seq_len": ("Training length", "count"),
}
_MEASURES = {
    "distance moved": lambda example: np.abs(example.positions - example.targets),
    "example length": lambda example: np.full(len(example.positions), len(example.input_ids)),
}


def write_report(
    folders: Sequence[storage.Path], out: storage.Path, plugins: Sequence[Any] = ()
) -> None:
    """`plugins` hold the code of the runs' objectives, if they are a user's own."""
    if out.exists() and (out.is_dir() or not out.read_bytes().startswith(_OPENING.encode())):
        raise InputError(f"{out} exists and is not a report. Name another --out.")
    levels = zip(*(folder.parent.parts for folder in folders), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    runs = [Run("/".join(folder.parts[shared:]), folder) for folder in dict.fromkeys(folders)]
    sections: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda each: not each.is_pretraining):
        title = "Pretraining" if run.is_pretraining else f"Fine-tuning: {run.home.spec.task}"
        sections.setdefault(title, []).append(run)
        if run.is_pretraining:
            try:
                run.tokenizer, run.examples = held_out_examples(run.home.folder, plugins, _TOKENS)
            except InputError as error:  # The rest of the page does without a model or a corpus.
                run.problem = str(error)
    template = jinja2.Environment(
        loader=jinja2.PackageLoader("pert_jax.tools", "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    ).get_template("report.html")
    page = template.render(sections=sections, by_row=_by_row, charts=_charts, colour=colour)
    storage.write_text(out, _OPENING + page)
    say(f"Wrote {out}.")


class Run:
    """What the page shows of one run. Nothing is written in its folder."""

    tokenizer: Tokenizer  # Only a run that has examples has this.

    def __init__(self, name: str, folder: storage.Path) -> None:
        self.name, self.results = name, RunFolder(folder).results
        if rates := rate_folders(folder):
            folder = folder / self.results["best_run"] if self.results else rates[0]
        seeds = seed_folders(folder)
        self.home = RunFolder(seeds[0] if seeds else folder)
        if not self.home.config:
            raise InputError(f"{folder} is not a run folder. Name a run's --workdir.")
        self._best = folder / seed_name(self.results["seed"]) if seeds and self.results else folder
        self.is_pretraining = self.home.is_pretraining
        self.metrics = list(map(legacy.metrics_row, read_metrics(self.home.folder)))
        self.examples: list[Example] = []
        self.problem = ""  # It says why there are no examples.

    def curve(self, key: str) -> Points:
        return {row["step"]: row[key] for row in self.metrics if key in row}

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        values = traverse_util.flatten_dict(self.home.stored_settings, sep=".")
        if not values.get("probe.data.train"):
            values = {key: x for key, x in values.items() if not key.startswith("probe.")}
        size = self.home.spec.architecture  # With init_from, the config's own size says nothing.
        return values | {f"model.{x}": getattr(size, x) for x in ("layers", "hidden", "heads")}

    @functools.cached_property
    def warning(self) -> str:
        home, results = self.home, self.results
        notes = [results.get("problem", "")]
        if self.is_pretraining:
            finding = chance.finding(read_metrics(home.folder), home.config, home.planned_steps)
            notes.append(finding or chance.heads_at_chance(self.metrics))
            notes.append(rollbacks.summary(rollbacks.read_rollbacks(home.folder)))
        if "score_kind" in results:
            notes.append("These are scores on the training data.")
        if results.get("step") == 0:
            notes.append("Training did not help: the starting model is kept.")
        return " ".join(filter(None, notes))

    @functools.cached_property
    def scores(self) -> dict[str, str]:
        """A finished fine-tuning's results, or else the latest evaluation."""
        if not (results := self.results):
            rows = [row for row in self.metrics if any(key.startswith("eval/") for key in row)]
            last = rows[-1] if rows else {"step": 0}
            names = sorted((key for key in last if key.startswith("eval/")), key=self.importance)
            cells = {_title(key.removeprefix("eval/")): f"{last[key]:.4f}" for key in names}
            return cells | {"Step": f"{last['step']:,}"}
        if "mean" in results:
            cells = {k: f"{x:.4f} ± {results['std'][k]:.4f}" for k, x in results["mean"].items()}
        else:
            cells = {name: f"{x:.4f}" for name, x in scores_of(results).items()}
        cells = {_title(k): cells[k] for k in sorted(cells, key=self.importance)}
        cells |= {f"{_title(k)} on test": f"{x:.4f}" for k, x in results.get("test", {}).items()}
        if "runs" in results:
            cells["Seeds"] = str(len(results["runs"]))
        if "learning_rate" in results:
            cells["Best learning rate"] = f"{results['learning_rate']:g}"
        return cells

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """The model, the sources and the phases."""
        config, sources = self.home.spec.architecture, self.sources
        shapes = jax.tree.leaves(ModelDef(config).shapes)
        cells = {"Model": str(family_of(config))}
        cells["Encoder parameters"] = f"{sum(each.size for each in shapes):,}"
        if self.is_pretraining:
            cells["Text"] = ", ".join(sources.values())
        phases = self.home.phases
        for number, phase in enumerate(phases, 1):
            cells[f"Phase {number}" if phases[1:] else "Length"] = str(phase)
        return cells

    @functools.cached_property
    def sources(self) -> dict[str, str]:
        """Each corpus's name, by the prefix of its scores."""
        if not self.is_pretraining:
            return {}
        settings = self.home.settings(PretrainSettings)
        names = [*dict(settings.data.sources), *settings.phase_sources]
        return {f"source-{n}": _short_name(name) for n, name in enumerate(names, 1)}

    def importance(self, key: str) -> tuple[int, bool]:
        """Sorts the main score first, and the scores of chance last."""
        main = [self.home.config.get("best_score"), "moved_accuracy", "masked_accuracy", "loss"]
        name = key.removeprefix("eval/")
        return main.index(name) if name in main else len(main), "chance" in name

    @functools.cached_property
    def confusion(self) -> dict[str, list[tuple[int, float]]]:
        """The counts of a classifier's commonest classes, with their shares of the row."""
        file = self._best / CONFUSION_FILE
        counts = storage.read_json(file) if file.exists() else {}
        totals = collections.Counter({label: sum(row.values()) for label, row in counts.items()})
        totals.update({label: 0 for row in counts.values() for label in row})
        labels = sorted(label for label, _ in totals.most_common(_MOST_CLASSES))
        rows = {gold: [counts.get(gold, {}).get(found, 0) for found in labels] for gold in labels}
        return {gold: [(n, n / max(totals[gold], 1)) for n in row] for gold, row in rows.items()}

    @functools.cached_property
    def mistakes(self) -> list[dict[str, Any]]:
        """A classifier's most confident wrong predictions on dev."""
        file = self._best / PREDICTIONS_FILE
        lines = map(json.loads, file.read_bytes().splitlines() if file.exists() else ())
        labelled = (line for line in lines if {"gold", "label", "score"} <= line.keys())
        wrong = (line for line in labelled if line["gold"] != line["label"])
        return heapq.nlargest(_MOST_MISTAKES, wrong, key=lambda line: line["score"])

    @functools.cached_property
    def drawings(self) -> list[list[dict[str, Any]]]:
        """The first short examples that have a move, whether the model is right or not."""
        moved = [x for x in self.examples if x.predicted_ids is not None and not x.is_kept.all()]
        moved.sort(key=lambda example: max(len(example.input_ids), _TOKENS_THAT_FIT))
        return [_cells(example, self.tokenizer) for example in moved[:_DRAWN]]


def _by_row(columns: list[dict[str, Any]], only_differing: bool = False) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for column in columns for name in column)
    rows = {name: [column.get(name, "") for column in columns] for name in names}
    return {k: row for k, row in rows.items() if not only_differing or row.count(row[0]) < len(row)}


def _cells(example: Example, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Lays an example's tokens out from left to right, with the model's answer at each slot."""

    def texts(ids: Any) -> list[str]:
        return [text or ("▁" if space else "·") for space, text in spell(ids, tokenizer)]

    pairs = zip(texts(example.input_ids), texts(example.original_ids), strict=True)
    cells: list[dict[str, Any]] = [{"shown": a, "original": b, "answer": ""} for a, b in pairs]
    for slot, answer in enumerate(texts(example.predicted_ids)):
        cell = cells[example.positions[slot]]
        cell["answer"], cell["kind"] = answer, "kept" if example.is_kept[slot] else "moved"
        cell["verdict"] = "right" if example.is_right[slot] else "wrong"
        if example.predictions is not None:
            cell["pointer"] = int(example.predictions[slot])
    left = 0.0
    for cell in cells:
        width = max(_pixels(cell[row]) for row in ("shown", "original", "answer")) + _GAP_PIXELS
        cell.update(left=left, width=width, middle=left + width / 2)
        left += width
    return cells


def _pixels(text: str) -> float:
    return _LETTER_PIXELS * sum(1.7 if unicodedata.east_asian_width(x) in "WF" else 1 for x in text)


def _short_name(source: str) -> str:
    """Returns the last part of a path. A glob keeps the folder that it searches."""
    parts = source.rstrip("/").split("/")
    first_pattern = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    return "/".join(parts[max(first_pattern - 1, 0) :])


def _title(score: str) -> str:
    head, chance, _ = score.partition("_chance_loss")
    if chance or score == "chance_loss":
        return f"{_title(f'{head}_loss' if chance else 'loss')} at chance"
    return _TITLES.get(score) or (score if "/" in score else score.replace("_", " ").capitalize())


def _curves(runs: list[Run]) -> dict[str, tuple[str, str, str]]:
    """Returns what is drawn, in order and by key: its title, its chance's key, and its unit."""
    first, found = runs[0], {}
    every = dict.fromkeys(key for run in runs for row in run.metrics for key in row)
    scores = [key for key in every if key.count("/") == 1 and "chance" not in key]
    held_out = sorted((key for key in scores if key.startswith("eval/")), key=first.importance)
    if not first.is_pretraining:  # The table has the other scores of a task.
        held_out = held_out[:2]
    trained = ["train/loss", "train/moved_accuracy"]
    others = [key for key in scores if not key.startswith(("eval/", "train/"))]
    for key in (*held_out[:1], *trained, *held_out[1:], *others):
        split, _, score = key.partition("/")
        names = dict.fromkeys(run.sources[split] for run in runs if split in run.sources)
        if names and score != "loss":
            continue
        where = {"train": "in training", "eval": "held out" if first.is_pretraining else "on dev"}
        place = f"held out from {' or '.join(names)}" if names else where.get(split, f"in {split}")
        chance = key.removesuffix("loss") + "chance_loss"
        if score in ("moved_accuracy", "kept_accuracy"):
            chance = f"{split}/chance_accuracy"
        unit = "share" if score.endswith(("accuracy", "f1")) else ""
        found[key] = f"{_title(score)}, {place}", chance, unit
    return found | {key: (title, "", unit) for key, (title, unit) in _OTHER_CURVES.items()}


def _charts(runs: list[Run]) -> dict[str, str]:
    """Returns inline SVG by caption. Runs' names stay out of it, in the page's own legend."""
    charts = {}
    for key, (title, chance_key, unit) in _curves(runs).items():
        lines = [run.curve(key) for run in runs]
        if any(len(line) > 1 for line in lines):  # The table has a lone point.
            chances = [run.curve(chance_key) if run.curve(key) else {} for run in runs]
            bounds = [[x.first_step for x in run.home.phases[1:]] for run in runs]
            charts[title] = line_chart(lines, chances, unit, bounds=bounds)
    for measure in _MEASURES:
        if any(lines := [accuracy_by(measure, run.examples) for run in runs]):
            ticks = {power: bin_name(power) for line in lines for power in line}
            charts[f"Moved tokens placed right, by {measure}"] = line_chart(
                lines, [], "share", ticks
            )
    return charts


def accuracy_by(measure: str, examples: Sequence[Example]) -> Points:
    """Returns the accuracy on moved tokens. Bin n holds the values above 2**(n - 1), up to 2**n."""
    if not examples or examples[0].targets is None or examples[0].predicted_ids is None:
        return {}
    values = np.concatenate([_MEASURES[measure](each)[~each.is_kept] for each in examples])
    is_right = np.concatenate([each.is_right[~each.is_kept] for each in examples])
    bins = np.ceil(np.log2(values)).astype(int)
    return {int(power): float(is_right[bins == power].mean()) for power in np.unique(bins)}


def bin_name(power: int) -> str:
    return str(2**power) if power < 2 else f"{2 ** (power - 1) + 1}–{2**power}"
