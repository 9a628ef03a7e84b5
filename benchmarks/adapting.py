"""Biomedical tasks after `adapt` with its defaults, beside the published model.

The fine-tuning recipes were chosen on dev with the published model. Test sets are scored.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import BERT_TINY, Folders, Row, pretraining
from benchmarks.training_runs import final_scores, fine_tuned, seeds_row

_MINILM, _FEW_LABELS, _ALL_LABELS = "sentence-transformers/all-MiniLM-L6-v2", 1000, 0
_SETS = {"ner": ("ner/bc5cdr", "f1"), "classify": ("classification/chemprot", "accuracy")}
# Only the last step is scored.
_SHARED = {"repeats": 5, "data.seq_len": 128, "train.eval_every": 10_000, "model.dropout": 0}
_RECIPES: dict[str, dict[str, dict[str, Any]]] = {  # With all labels, the steps are doubled.
    BERT_TINY: {
        "ner": {"train.learning_rate": 1e-3, "train.steps": 200},
        "classify": {"train.optimizer": "muon", "train.learning_rate": 5e-4, "train.steps": 300},
    },
    _MINILM: {
        "ner": {"train.learning_rate": 3e-4, "train.steps": 100},
        "classify": {"train.batch_size": 16, "train.learning_rate": 1e-4, "train.steps": 200},
    },
}


def tiny_rows(folders: Folders) -> Iterator[Row]:
    for labels in (_FEW_LABELS, _ALL_LABELS):
        yield from _rows(folders, BERT_TINY, labels, {})


def six_layer_rows(folders: Folders) -> Iterator[Row]:
    """It adapts for one epoch, which takes over an hour of one core."""
    return _rows(folders, _MINILM, _FEW_LABELS, {"train.epochs": 1})


def _rows(folders: Folders, model: str, labels: int, adapting: dict[str, Any]) -> Iterator[Row]:
    home = folders.work / f"adapt-{Path(model).name}"
    keys = {"init_from": model, "data.source": folders.corpus("biomedical"), **adapting}
    final_scores(pretraining("adapt", keys), home / "adapt")
    for task, (name, score) in _SETS.items():
        files, keys = folders.data / name, _SHARED | _RECIPES[model][task]
        keys |= {"data.train": files / "train.txt", "data.eval": files / "test.txt"}
        keys["data.max_train_examples"] = labels
        if labels == _ALL_LABELS:
            keys["train.steps"] *= 2
        by_seed = []
        for kind, start in (("adapt", home / "adapt"), ("published", model)):
            found = fine_tuned(task, keys | {"init_from": start}, home / f"{kind}-{task}-{labels}")
            by_seed.append([run[score] for run in found["runs"]])
        yield seeds_row(f"{Path(model).name}, {name}, {labels or 'all'} labels", score, *by_seed)
