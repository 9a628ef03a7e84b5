"""Biomedical tasks after `adapt` with its defaults, beside the published model and plain MLM.

The fine-tuning recipes were chosen on dev with the published model. Test sets are scored.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import Folders, Row, pretraining, remembered
from benchmarks.training_runs import final_scores, fine_tuned, seeds_row
from pert_jax.pretraining.setup import PretrainingSetup
from pert_jax.tools.study.timing import step_seconds
from pert_jax.runtime import storage

_SEEDS, _FEW = 5, 1000
_SETS = {"ner": ("ner/bc5cdr", "f1"), "classify": ("classification/chemprot", "accuracy")}


@dataclasses.dataclass(frozen=True)
class _Model:
    name: str
    adapting: dict[str, Any]  # Where it leaves the defaults
    recipes: dict[str, dict[str, Any]]  # By task, for 1,000 labels


_TINY = _Model(
    "google/bert_uncased_L-2_H-128_A-2",
    {},
    {
        "ner": {"train.learning_rate": 1e-3, "train.steps": 200},
        "classify": {"train.optimizer": "muon", "train.learning_rate": 5e-4, "train.steps": 300},
    },
)
_SIX_LAYERS = _Model(
    "sentence-transformers/all-MiniLM-L6-v2",
    {"train.epochs": 1},  # Each takes over an hour of one core.
    {
        "ner": {"train.learning_rate": 3e-4, "train.steps": 100},
        "classify": {"train.batch_size": 16, "train.learning_rate": 1e-4, "train.steps": 200},
    },
)


def tiny_rows(folders: Folders) -> Iterator[Row]:
    return _Comparison(folders, _TINY).rows("adapt", _FEW)


def all_label_rows(folders: Folders) -> Iterator[Row]:
    return _Comparison(folders, _TINY).rows("adapt", 0)


def six_layer_rows(folders: Folders) -> Iterator[Row]:
    return _Comparison(folders, _SIX_LAYERS).rows("adapt", _FEW)


def mlm_rows(folders: Folders) -> Iterator[Row]:
    for labels in (_FEW, 0):
        yield from _Comparison(folders, _TINY).rows("adapt:mlm", labels)


class _Comparison:
    def __init__(self, folders: Folders, model: _Model) -> None:
        self.folders, self.model = folders, model
        self.home = folders.work / f"adapt-{Path(model.name).name}"
        self.keys = {"init_from": model.name, "data.source": folders.corpus("biomedical")}
        self.keys |= model.adapting

    def rows(self, config: str, labels: int) -> Iterator[Row]:
        """With 0 `labels`, it uses all."""
        run = self.adapted(config)
        for task, (name, score) in _SETS.items():
            by_seed = (self.test_scores(task, labels, start) for start in (run, None))
            measure = f"{Path(self.model.name).name}, {name}, {labels or 'all'} labels, {config}"
            yield seeds_row(measure, score, *by_seed)

    def adapted(self, config: str) -> Path:
        run, keys = self.home / config.replace(":", "-"), dict(self.keys)
        if config != "adapt":
            steps = remembered(self.home / "steps.json", self._equal_steps)
            keys |= {"train.steps": steps, "train.epochs": 0}
        final_scores(pretraining(config, keys), storage.path(run))
        return run

    def test_scores(self, task: str, labels: int, run: Path | None) -> list[float]:
        """With no `run`, of the published model."""
        (name, score), recipe = _SETS[task], self.model.recipes[task]
        home, start = self.folders.data / name, run or self.model.name
        keys = {"data.train": home / "train.txt", "data.eval": home / "test.txt"} | recipe
        keys |= {"data.seq_len": 128, "data.max_train_examples": labels, "init_from": start}
        keys |= {"train.steps": recipe["train.steps"] * (1 if labels else 2), "repeats": _SEEDS}
        keys |= {"train.eval_every": 10_000, "model.dropout": 0}  # Only the last step is scored.
        folder = self.home / f"{run.name if run else 'published'}-{task}-{labels}"
        return [each[score] for each in fine_tuned(task, keys, folder)["runs"]]

    def _equal_steps(self) -> int:
        setups = [PretrainingSetup(pretraining(x, self.keys)) for x in ("adapt", "adapt:mlm")]
        tokenizer = setups[0].starting_point().tokenizer
        corpus = setups[0].corpus(tokenizer, storage.path(self.home / "corpus"))
        both, plain = (each[setups[0].seq_len] for each in step_seconds(setups, corpus))
        return round(setups[0].schedule(corpus)[-1].last_step * both / plain)
