"""One model on one task: the search for a learning rate, and then every seed at the best.

Each seed at each rate is an ordinary run folder, and a finished one is only read.
"""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from pert_jax.errors import Diverged
from pert_jax.finetuning.results import Results, summarise
from pert_jax.finetuning.run import finetune
from pert_jax.finetuning.splits import Splits
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import BEST, LATEST, RESULTS_FILE, seed_name
from pert_jax.settings import keys
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.training.best_weights import MainScore
from pert_jax.training.rate_search import best_rate


@dataclasses.dataclass(frozen=True)
class FineTunings:
    folder: storage.Path
    name: str  # The runs at each rate are in NAME-RATE/ of the folder.
    settings: FinetuneSettings  # Its `repeats` are the seeds.
    splits: Splits
    score: str

    def search(self, rates: Sequence[float], widenings: int) -> float:
        """Returns the learning rate that scores best with the first seed."""
        seed, tried = self.settings.seed, list[float]()

        def error(rate: float) -> float:
            tried.append(rate)
            return -self._results(rate, seed)[self.score]

        def work() -> float:
            best = best_rate(rates, widenings, error)
            for rate in set(tried) - {best}:  # For a base model, they would fill the disk.
                storage.remove_folder(self.folder / self._run(rate) / seed_name(seed) / BEST)
            return best

        return remembered_rate(self.folder / f"{self.name}-rate.json", rates, work)

    def scores(self, rate: float) -> dict[str, Any]:
        """Returns the task's entry in results.json."""
        seeds = range(self.settings.seed, self.settings.seed + self.settings.repeats)
        every = [self._results(rate, seed) for seed in seeds]
        if finished := [each for each in every if "step" in each]:
            file = self.folder / self._run(rate) / RESULTS_FILE
            best = {"best_run": seed_name(finished[0]["seed"])}
            storage.write_json(file, best | summarise(finished, MainScore(self.score)))
        values = [each[self.score] for each in every]
        return {
            "score": self.score,
            **spread(values),
            "values": values,
            "learning_rate": rate,
            "run": self._run(rate),
            "problems": [each["problem"] for each in every if "problem" in each],
        }

    def _run(self, rate: float) -> str:
        return f"{self.name}-{rate:g}"

    def _results(self, rate: float, seed: int) -> Results:
        home = self.folder / self._run(rate) / seed_name(seed)
        failure = home.with_name(f"diverged-{seed}.json")
        if not (home / RESULTS_FILE).exists() and not failure.exists():
            say(f"\n== {self._run(rate)}, seed {seed}")
            own = {"seed": seed, "repeats": 1, "train.learning_rate": rate}
            try:
                finetune(keys.with_values(self.settings, own), home, splits=self.splits)
            except Diverged:
                say("This fine-tuning diverged, so it scores 0.")
                storage.write_json(failure, {self.score: 0.0, "problem": "It diverged."})
            storage.remove_folder(home / LATEST)  # They serve only to resume.
        return storage.read_json(failure if failure.exists() else home / RESULTS_FILE)


def remembered_rate(
    file: storage.Path, rates: Sequence[float], search: Callable[[], float]
) -> float:
    """With one rate, there is nothing to search for."""
    return storage.remembered(file, search) if rates[1:] else rates[0]


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"mean": statistics.mean(values), "std": statistics.stdev(values) if values[1:] else 0.0}


def with_average(tasks: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns a model's entry in results.json. The average's noise is that of each seed's own."""
    by_seed = list(map(statistics.mean, zip(*(x["values"] for x in tasks.values()), strict=True)))
    return {"average": statistics.mean(by_seed), "average_by_seed": by_seed, "tasks": tasks}
