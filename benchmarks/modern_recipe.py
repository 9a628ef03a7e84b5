"""`tiny:modern` beside `tiny:fast` with `perlm+mlm`, at equal training time.

Each gets its own best learning rate, in pretraining and in fine-tuning.
"""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import Folders, Row, pretraining
from benchmarks.training_runs import final_scores, fine_tuned, opened, prepared, tuned_rate
from pert_jax.runtime import storage
from pert_jax.tools.study.timing import step_seconds

_FAST_STEPS, _FIRST_RATE, _SEEDS = 1500, 1.5e-3, 2
_VARIANTS = ("modern", "fast")
_ENTITIES = {"model.dropout": 0, "train.optimizer": "muon", "repeats": 3}
_ENTITIES |= {"data.seq_len": 64, "train.steps": 400, "train.eval_every": 400}
_ENTITIES |= {"data.max_train_examples": 12_800, "data.max_eval_examples": 2000}


def english_rows(folders: Folders) -> Iterator[Row]:
    return Race(folders, "en").rows()


def chinese_rows(folders: Folders) -> Iterator[Row]:
    race = Race(folders, "zh")
    yield from race.rows()
    found = {x: _entity_f1(folders, race.folder(x, race.best_rate(x), 0)) for x in _VARIANTS}
    means = found["modern"]["mean"], found["fast"]["mean"]
    yield Row("People's Daily entities", "F1", *means, True, found)


def _entity_f1(folders: Folders, model: Path) -> dict[str, float]:
    home = folders.data / "ner/peopledaily"
    keys = {"init_from": model, "data.train": home / "train.txt", "data.eval": home / "dev.txt"}

    def results(rate: float) -> dict[str, Any]:
        given = {**_ENTITIES, **keys, "train.learning_rate": rate}
        return fine_tuned("ner", given, f"{model}-ner-64-{rate:g}")

    rate = tuned_rate(lambda rate: -results(rate)["mean"]["f1"], 2e-3)
    return {"rate": rate, "mean": results(rate)["mean"]["f1"], "std": results(rate)["std"]["f1"]}


class Race:
    def __init__(self, folders: Folders, language: str) -> None:
        self.language, self.home = language, folders.work / f"modern-{language}"
        self.keys = {"data.source": prepared(folders, language), "objective": "perlm+mlm"}
        self.keys |= {"train.eval_every": 0}
        # The steps are stored, so that a resumed benchmark finds the runs that it started.
        self.steps = storage.remembered(storage.path(self.home / "steps.json"), self._equal_steps)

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
        return tuned_rate(lambda rate: self.scores(variant, rate, 0)["eval/loss"], _FIRST_RATE)

    def folder(self, variant: str, rate: float, seed: int) -> Path:
        return self.home / f"{variant}-{rate:g}-{seed}"

    def scores(self, variant: str, rate: float, seed: int) -> dict[str, float]:
        own = {"train.steps": self.steps[variant], "train.learning_rate": rate, "seed": seed}
        settings = pretraining(f"tiny:{variant}", self.keys | own)
        return final_scores(settings, self.folder(variant, rate, seed))

    def _equal_steps(self) -> dict[str, int]:
        recipes = [pretraining(f"tiny:{variant}", self.keys) for variant in _VARIANTS]
        timed = step_seconds(recipes, opened(recipes[0]))
        modern, fast = (each[-1] for each in timed)
        return {"modern": int(_FAST_STEPS * fast / modern), "fast": _FAST_STEPS}
