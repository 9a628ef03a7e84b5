"""Training time to one held-out loss: the fast recipe against the paper's.

The paper's recipe trains for a set number of steps at its best learning rate, and its mean final
loss is the goal. The fast recipe gets the shortest whole run whose mean reaches that.
"""

import dataclasses
import functools
import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.measuring import TUNED_RATES, Folders, Row, pretraining
from benchmarks.our_step import our_step
from benchmarks.training_runs import descend, final_scores, prepared, shortest
from pert_jax.data.store import Store
from pert_jax.errors import PertError
from pert_jax.runtime import storage
from pert_jax.runtime.stopwatch import alternate
from pert_jax.settings.pretraining import PretrainSettings

_PAPER = {"model.init": "bert", "model.dropout": 0.1}
PAPER_STEPS = 2000
_FIRST_PAPER_RATE = 1e-3
_FAST_STEPS = [PAPER_STEPS // n for n in (30, 20, 16, 12, 10, 8, 7, 6, 5, 4, 3, 2, 1)]
_FIRST_FAST_STEPS = PAPER_STEPS // 8


@dataclasses.dataclass(frozen=True)
class Case:
    folders: Folders
    language: str
    seeds: int

    def settings(self, recipe: str, steps: int, rate: float, seed: int) -> PretrainSettings:
        keys: dict[str, Any] = {"seed": seed, "data.source": prepared(self.folders, self.language)}
        keys |= {"train.steps": steps, "train.learning_rate": rate, "train.eval_every": 0}
        if recipe == "paper":
            return pretraining("tiny", keys | _PAPER)
        return pretraining("tiny:fast", keys)

    def folder(self, recipe: str, steps: int, rate: float, seed: int) -> storage.Path:
        name = f"tiny-{self.language}/{recipe}-{steps}-{rate:g}-{seed}"
        return storage.path(self.folders.work / name)

    def loss(self, recipe: str, steps: int, rate: float, seed: int = 0) -> float:
        run = recipe, steps, rate, seed
        return final_scores(self.settings(*run), self.folder(*run))["eval/loss"]

    def losses(self, recipe: str, steps: int, rate: float) -> list[float]:
        return [self.loss(recipe, steps, rate, seed) for seed in range(self.seeds)]

    def best_rate(self, recipe: str, steps: int) -> float:
        rate = _FIRST_PAPER_RATE
        if recipe == "fast":
            rate = TUNED_RATES["tiny:fast"]
        return descend(functools.partial(self.loss, recipe, steps), rate)

    def step_seconds(self) -> list[float]:
        """Of the fast recipe and of the paper's."""
        vocab_size = Store.open(prepared(self.folders, self.language)).tokenizer().size
        recipes = (self.settings(recipe, 1000, 1e-3, 0) for recipe in ("fast", "paper"))
        return alternate(40, *(our_step(settings, vocab_size) for settings in recipes))


def rows(folders: Folders) -> Iterator[Row]:
    for language in ("en", "zh"):
        yield compare(Case(folders, language, seeds=3))


def compare(case: Case) -> Row:
    paper_steps = PAPER_STEPS
    paper_rate = case.best_rate("paper", paper_steps)
    paper_losses = case.losses("paper", paper_steps, paper_rate)
    goal = statistics.mean(paper_losses)
    rate = case.best_rate("fast", _FIRST_FAST_STEPS)

    def reaches(steps: int) -> bool:
        run = ("fast", steps, rate)
        # Giving up after one seed saves time, and can only lengthen the run that is found.
        return case.loss(*run) <= goal and statistics.mean(case.losses(*run)) <= goal

    steps = shortest(reaches, _FAST_STEPS, _FIRST_FAST_STEPS)
    if steps is None:
        raise PertError(f"The fast recipe did not reach {goal:.2f} in the paper's own steps.")
    ours, theirs = case.step_seconds()
    details = {
        "paper": {"steps": paper_steps, "learning_rate": paper_rate, "losses": paper_losses},
        "fast": {"steps": steps, "learning_rate": rate, "losses": case.losses("fast", steps, rate)},
    }
    measure = f"Time to loss {goal:.2f}, tiny, {case.language}"
    return Row(measure, "s", ours * steps, theirs * paper_steps, details=details)
