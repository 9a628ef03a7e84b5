"""Upgrades what earlier releases stored, as it is read. No other module knows an old format.

Each function takes stored data of any format, and returns it as today's. The stored files are not
changed. docs/code.md lists the formats.
"""

import contextlib
import copy
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Json = dict[str, Any]
_TASK_SECTIONS = ("probe", "classify", "ner", "qa", "word_order")
_CLASSES_BY_TASK = {  # Format 1 stored only the task.
    "mlm": "BertForMaskedLM",
    "classify": "BertForSequenceClassification",
    "ner": "BertForTokenClassification",
    "word_order": "BertForTokenClassification",
    "qa": "BertForQuestionAnswering",
}
_TOKENIZER = r"(tokenizer\.json|tokenizer_config\.json|vocab\.txt|sentencepiece\.model)"
_BY_FORMAT = {
    "hf": rf"{_TOKENIZER}|(model|pointer_head|heads)\.safetensors",
    "orbax": rf"tokenizer/{_TOKENIZER}|params/.*",
}
_IN_ANY_FORMAT = (
    r"onnx/model(_quantized)?\.onnx(\.data)?"
    r"|(modules|sentence_bert_config|config_sentence_transformers|(1_Pooling/)?config)\.json"
)


def run_config(stored: Json) -> Json:
    """Upgrades a run folder's config.json."""
    config = settings(stored, stored["spec"]["architecture"]["hidden"])
    config["spec"] = _spec(config["spec"], config)
    config.setdefault("kind", _kind(config))
    config.setdefault("lanes", 1)
    if "schedule" not in config:  # Format 1 has one stage. Its length in epochs is not known.
        train = config["train"]
        stage = {"seq_len": config["data"]["seq_len"], "batch_size": train["batch_size"]}
        is_known = config["kind"] == "pretraining" and train["steps"]
        config["schedule"] = [stage | {"first_step": 0, "last_step": train["steps"]}] * bool(
            is_known
        )
    for phase in config["schedule"]:  # Every phase of formats 1 to 3 reads the run's whole corpus.
        phase.setdefault("mixture", [[config["fingerprints"]["data"], 1.0]])
    return config


def export_manifest(stored: Json) -> Json:
    """Upgrades our part of an export's config.json."""
    manifest = copy.deepcopy(stored)
    history = manifest["history"]
    if "settings" in history:
        history["settings"] = settings(
            history["settings"], stored["spec"]["architecture"]["hidden"]
        )
        history.setdefault("kind", _kind(history["settings"]))
        if "withheld" not in history:  # Without their paths, two files may look alike.
            history |= score_kind(history["settings"])
    manifest["spec"] = _spec(manifest["spec"], history.get("settings", {}))
    has_pointer = manifest["spec"]["task"] == "perlm"
    manifest.setdefault("head_files", ["pointer_head.safetensors"] * has_pointer)
    return manifest


def is_exported_file(name: str, export_format: str) -> bool:
    """An export of formats 1 to 3 does not list its files, so they are known by their names."""
    return bool(re.fullmatch(f"{_BY_FORMAT[export_format]}|{_IN_ANY_FORMAT}", name))


def settings(stored: Json, hidden: int = 0) -> Json:
    """Formats 1 to 3 get the values that they trained with. `hidden` is the model's width."""
    found = copy.deepcopy(stored)
    if "task" not in found:
        found["data"].setdefault("deduplicate", "none")
    plans = [found] if "task" in found else [found.get(name) for name in _TASK_SECTIONS]
    files = [plan["data"] for plan in plans if plan]
    if any("drop_shared_rows" in each for each in files):  # Format 4 always has it.
        return found
    for each in files:
        each.update(
            stratify=each.get("stratify", False), drop_shared_rows=False, max_unusable_rate=1.0
        )
    found.pop("recipe_version", None)
    if found.get("task") == "classify":
        found["best_score"] = found.get("best_score") or "accuracy"
    if found.get("rate_times_hidden") and not found["train"]["learning_rate"] and hidden:
        found["train"]["learning_rate"] = found["rate_times_hidden"] / hidden
    return found


def keys_that_name_the_recipe(record: Json) -> set[str]:
    """Formats 1 to 3 do not name their config. These keys tell the shipped ones apart."""
    if "recipe" in record:
        return set()
    return {"task", "model.family", "model.layers", "model.hidden", "train.optimizer"}


def score_kind(run_settings: Json) -> Json:
    """Formats 1 to 3 did not record that a run's dev file was its training file."""
    data = run_settings["data"]
    file = "" if data.get("drop_shared_rows") else data.get("train", "")
    # A folder or a data set has splits of its own, and has no suffix.
    is_same = file and file == data["eval"] and os.path.splitext(file)[1]
    return {"score_kind": "training"} if is_same else {}


def lacks_masked_chance(scores: Mapping[str, float], prefix: str = "") -> bool:
    """In formats 2 and 3, the `chance_loss` of perlm+mlm is only its pointer's."""
    return f"{prefix}pointer_loss" in scores and f"{prefix}pointer_chance_loss" not in scores


def metrics_row(row: Json) -> Json:
    """Gives that `chance_loss` its present name, for drawing."""
    row = dict(row)
    for prefix in ("train/", "eval/"):
        if lacks_masked_chance(row, prefix):
            row[f"{prefix}pointer_chance_loss"] = row.pop(f"{prefix}chance_loss", 0)
    return row


def loss_watch(notes: Json, rows: Sequence[Json], step: int) -> Json:
    """Returns the fields of a checkpoint's `LossWatch`. Format 1 has only the logged means."""
    if "watch" in notes:
        return {name: x for name, x in notes["watch"].items() if name != "seq_len"}
    losses: list[float] = []
    for row in rows:
        if "train/loss" in row:
            losses += [row["train/loss"]] * (row["step"] - len(losses))
    recent = losses[-min(max(len(losses) // 4, 30), 2000) :]
    watch = {"healthy_step": step, "seen": len(losses), "usual": recent}
    return watch | {"first": losses[0] if losses else 0.0}


@contextlib.contextmanager
def merged_checkpoint(folder: Any, merge: Callable[[Any], None]) -> Iterator[Any]:
    """Format 1, under a path with square brackets: Orbax never merged the hosts' parts."""
    if (folder / "manifest.ocdbt").exists() or not (folder / "ocdbt.process_0").exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for entry in folder.iterdir():
            os.symlink(entry, f"{scratch}/{entry.name}")
        merge(merged := type(folder)(scratch))
        yield merged


def corpus_recipe(stored: Json, asked: Json) -> Json:
    """A corpus that does not record its cleaning had none, and it still serves the default."""
    uncleaned = {"data.deduplicate": "none"} if asked["data.deduplicate"] == "near" else {}
    return {"data.exclude": "", **uncleaned} | stored


def listed_blocks(manifest: Json, width: int) -> tuple[list[list[int]], list[str]] | None:
    """A corpus of format 1 lists a file for each block. Returns their index entries and names."""
    if manifest["format_version"] > 1:
        return None
    by_split = manifest.get("shards") or {k: x["shards"] for k, x in manifest["splits"].items()}
    shards = [(n, shard) for n, split in enumerate(("train", "eval")) for shard in by_split[split]]
    entries = [
        [split, file, 0, shard["length"] * width, shard["checksum"]]
        for file, (split, shard) in enumerate(shards)
    ]
    return entries, [shard["name"] for _, shard in shards]


def _kind(run_settings: Json) -> str:
    return "finetuning" if "task" in run_settings else "pretraining"


def _spec(spec: Json, run_settings: Json) -> Json:
    """Formats 1 and 2 hold only BERTs, and do not record the longest input that was trained on."""
    is_from_scratch = run_settings and not run_settings.get("init_from")
    usual = {
        "transformers_class": _CLASSES_BY_TASK.get(spec["task"], "BertModel"),
        "trained_positions": spec["seq_len"] if is_from_scratch else 0,
    }
    filled = {name: spec.get(name) or value for name, value in usual.items()}
    if (options := spec.get("options", {})).get("pooling"):  # Format 3 compares only by cosine.
        filled["options"] = {"similarity": "cosine", "width": 0} | options
    return spec | filled | {"architecture": {"family": "bert"} | spec["architecture"]}
