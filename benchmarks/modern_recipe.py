"""`tiny:modern` beside `tiny:fast` with `perlm+mlm`, at equal training time, and at 2,048 tokens.

Each gets its own best learning rate, in pretraining and in fine-tuning.
"""

import functools
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.measuring import Folders, Row, pretraining, remembered
from benchmarks.training_runs import descend, final_scores, fine_tuned, prepared
from pert_jax.pretraining.setup import PretrainingSetup
from pert_jax.tools.study.timing import step_seconds
from pert_jax.runtime import storage
from pert_jax.settings.pretraining import PretrainSettings

_STEPS, _RATE, _SEEDS = 1500, 1.5e-3, 2  # `tiny:fast`'s steps, and where the searches start
_VARIANTS = ("modern", "fast")
_FINE_TUNING = {"model.dropout": 0, "train.optimizer": "muon", "repeats": 3}
_ENTITIES = {"data.seq_len": 64, "train.steps": 400, "train.eval_every": 400}
_ENTITIES |= {"data.max_train_examples": 12_800, "data.max_eval_examples": 2000}
_LONG: dict[str, Any] = {"data.seq_len": 2048, "train.batch_size": 1, "eval_rows": 64}
_LONG |= {"train.learning_rate": _RATE}
_LONG_SCHEDULES: dict[str, dict[str, Any]] = {
    "en": {"train.steps": 2000},
    "zh": {"train.steps": 8000, "stages": "16:0.1,128:0.5,512:0.32"},
}
_ARTICLES = {"train.batch_size": 8, "train.epochs": 3, "train.eval_every": 10_000}


def english_rows(folders: Folders) -> Iterator[Row]:
    return Race(folders, "en").rows()


def chinese_rows(folders: Folders) -> Iterator[Row]:
    race = Race(folders, "zh")
    yield from race.rows()
    home = folders.data / "ner/peopledaily"
    files = {"data.train": home / "train.txt", "data.eval": home / "dev.txt"}
    found = []
    for variant in _VARIANTS:
        model = race.folder(variant, race.best_rate(variant), 0)
        tuned = functools.partial(_fine_tuned, "ner", model, files | _ENTITIES)
        rate = descend(lambda rate: -tuned(rate)["mean"]["f1"], 2e-3)  # noqa: B023
        found.append({"rate": rate, **{x: tuned(rate)[x]["f1"] for x in ("mean", "std")}})
    details = dict(zip(_VARIANTS, found, strict=True))
    yield Row("People's Daily entities", "F1", found[0]["mean"], found[1]["mean"], True, details)


def long_rows(folders: Folders) -> Iterator[Row]:
    for language in ("en", "zh"):
        scores = final_scores(*_long_run(folders, language))
        accuracies = scores["eval/moved_accuracy"], scores["eval/chance_accuracy"]
        yield Row(f"Moved accuracy at 2,048 beside chance, {language}", "share", *accuracies, True)


def article_rows(folders: Folders) -> Iterator[Row]:
    """The last step is scored, on the dev and the test articles together."""
    settings, model = _long_run(folders, "en")
    final_scores(settings, model)
    home = folders.data / "classification/hyperpartisan"
    both = folders.work / "hyperpartisan.jsonl"
    both.write_bytes(b"".join((home / f"{x}.jsonl").read_bytes() for x in ("dev", "test")))
    keys = {"data.train": home / "train.jsonl", "data.eval": both, **_ARTICLES}
    found = [
        _fine_tuned("classify", Path(model), keys | {"data.seq_len": length}, 5e-4)
        for length in (2048, 512)
    ]
    means, spreads = ([each[x]["accuracy"] for each in found] for x in ("mean", "std"))
    yield Row(
        "Hyperpartisan at 2,048 beside 512", "accuracy", means[0], means[1], True, {"std": spreads}
    )


class Race:
    def __init__(self, folders: Folders, language: str) -> None:
        self.language, self.home = language, folders.work / f"modern-{language}"
        self.keys = {"data.source": prepared(folders, language), "objective": "perlm+mlm"}
        self.keys |= {"train.eval_every": 0}
        # Kept, so that a resumed benchmark finds the runs that it started.
        self.steps = remembered(self.home / "steps.json", self._equal_steps)

    def rows(self) -> Iterator[Row]:
        rates = {variant: self.best_rate(variant) for variant in _VARIANTS}
        for score, is_accuracy in (("loss", False), ("moved_accuracy", True)):
            ours, theirs = (
                [self.scores(variant, rate, seed)[f"eval/{score}"] for seed in range(_SEEDS)]
                for variant, rate in rates.items()
            )
            details = {"ours": ours, "peer": theirs, "steps": self.steps, "rates": rates}
            means = statistics.mean(ours), statistics.mean(theirs)
            yield Row(f"Held-out {score}, {self.language}", "mean", *means, is_accuracy, details)

    def best_rate(self, variant: str) -> float:
        return descend(lambda rate: self.scores(variant, rate, 0)["eval/loss"], _RATE)

    def folder(self, variant: str, rate: float, seed: int) -> Path:
        return self.home / f"{variant}-{rate:g}-{seed}"

    def scores(self, variant: str, rate: float, seed: int) -> dict[str, float]:
        own = {"train.steps": self.steps[variant], "train.learning_rate": rate, "seed": seed}
        settings = pretraining(f"tiny:{variant}", self.keys | own)
        return final_scores(settings, storage.path(self.folder(variant, rate, seed)))

    def _equal_steps(self) -> dict[str, int]:
        setups = [
            PretrainingSetup(pretraining(f"tiny:{variant}", self.keys)) for variant in _VARIANTS
        ]
        corpus = setups[0].corpus(None, storage.path(self.home / "corpus"))
        modern, fast = (each[setups[0].seq_len] for each in step_seconds(setups, corpus))
        return {"modern": int(_STEPS * fast / modern), "fast": _STEPS}


def _long_run(folders: Folders, language: str) -> tuple[PretrainSettings, storage.Path]:
    keys = {**_LONG, "data.source": prepared(folders, language), "train.eval_every": 0}
    keys |= _LONG_SCHEDULES[language]
    return pretraining("tiny:modern", keys), storage.path(folders.work / f"modern-2048-{language}")


def _fine_tuned(task: str, model: Path, keys: Mapping[str, Any], rate: float) -> dict[str, Any]:
    given = {**_FINE_TUNING, **keys, "init_from": model, "train.learning_rate": rate}
    return fine_tuned(task, given, Path(f"{model}-{task}-{keys['data.seq_len']}-{rate:g}"))
