"""Training time to one held-out loss: the fast recipe against the paper's.

The paper's recipe trains for a set number of steps at its best learning rate, and its mean final
loss is the goal. The fast recipe gets the shortest whole run whose mean reaches that.
"""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.measuring import Folders, Row, alternate, pretraining, remembered
from benchmarks.our_step import our_step
from pert_jax import storage
from pert_jax.data.store import Store
from pert_jax.settings import PretrainSettings
from pert_jax.training.metrics import read_metrics
from pert_jax.workflows import corpora
from pert_jax.workflows.pretraining import pretrain

_PAPER = {"model.init": "bert", "model.dropout": 0.1}
PAPER_STEPS = {"tiny": 2000, "mini": 500}
_FIRST_PAPER_RATE = {"tiny": 1e-3, "mini": 2.5e-4}
_SHORTENINGS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 30)  # The fast runs that may be tried
_FIRST_SHORTENING = 8
_SIZES: dict[str, dict[str, Any]] = {
    "tiny": {},
    "mini": {"data.vocab_size": 4096, "train.batch_size": 8, "train.warmup": 0.05},
}


@dataclasses.dataclass(frozen=True)
class Case:
    folders: Folders
    size: str
    language: str
    seeds: int

    @functools.cached_property
    def corpus(self) -> storage.Path:
        out = storage.path(self.folders.work / f"corpus-{self.size}-{self.language}")
        keys = _SIZES[self.size] | {"data.source": self.folders.corpus(self.language)}
        corpora.prepare_ahead(pretraining(self.size, keys), out)
        return out

    def settings(self, recipe: str, steps: int, rate: float, seed: int) -> PretrainSettings:
        keys = _SIZES[self.size] | {"seed": seed, "data.source": self.corpus}
        keys |= {"train.steps": steps, "train.learning_rate": rate, "train.eval_every": 0}
        if recipe == "paper":
            return pretraining(self.size, keys | _PAPER)
        return pretraining(f"{self.size}:fast", keys)

    def folder(self, recipe: str, steps: int, rate: float, seed: int) -> storage.Path:
        name = f"{self.size}-{self.language}/{recipe}-{steps}-{rate:g}-{seed}"
        return storage.path(self.folders.work / name)

    def loss(self, recipe: str, steps: int, rate: float, seed: int = 0) -> float:
        folder = self.folder(recipe, steps, rate, seed)

        def train() -> float:
            pretrain(self.settings(recipe, steps, rate, seed), folder)
            return read_metrics(folder)[-1]["eval/loss"]

        return remembered(self.folders.work / f"{folder}-loss.json", train)

    def losses(self, recipe: str, steps: int, rate: float) -> list[float]:
        return [self.loss(recipe, steps, rate, seed) for seed in range(self.seeds)]

    def best_rate(self, recipe: str, steps: int) -> float:
        rate = _FIRST_PAPER_RATE[self.size]
        if recipe == "fast":
            rate = pretraining(f"{self.size}:fast", {}).train.learning_rate
        return _descend(functools.partial(self.loss, recipe, steps), rate)

    def step_seconds(self) -> list[float]:
        """Of the fast recipe and of the paper's."""
        vocab_size = Store.open(self.corpus).tokenizer().size
        recipes = (self.settings(recipe, 1000, 1e-3, 0) for recipe in ("fast", "paper"))
        return alternate(40, *(our_step(settings, vocab_size) for settings in recipes))


def rows(folders: Folders) -> Iterator[Row]:
    for language in ("en", "zh"):
        yield compare(Case(folders, "tiny", language, seeds=3))


def rows_for_mini(folders: Folders) -> Iterator[Row]:
    yield compare(Case(folders, "mini", "en", seeds=1))


def compare(case: Case) -> Row:
    paper_steps = PAPER_STEPS[case.size]
    paper_rate = case.best_rate("paper", paper_steps)
    paper_losses = case.losses("paper", paper_steps, paper_rate)
    goal = statistics.mean(paper_losses)
    rate = case.best_rate("fast", paper_steps // _FIRST_SHORTENING)

    def reaches(shortening: int) -> bool:
        run = ("fast", paper_steps // shortening, rate)
        # Giving up after one seed saves time, and can only lengthen the run that is found.
        return case.loss(*run) <= goal and statistics.mean(case.losses(*run)) <= goal

    first = _SHORTENINGS.index(_FIRST_SHORTENING)
    if reaches(_FIRST_SHORTENING):
        *_, shortening = itertools.takewhile(reaches, _SHORTENINGS[first:])
    else:
        shortening = next(filter(reaches, _SHORTENINGS[first::-1]))
    steps = paper_steps // shortening
    ours, theirs = case.step_seconds()
    details = {
        "paper": {"steps": paper_steps, "learning_rate": paper_rate, "losses": paper_losses},
        "fast": {"steps": steps, "learning_rate": rate, "losses": case.losses("fast", steps, rate)},
    }
    measure = f"Time to loss {goal:.2f}, {case.size}, {case.language}"
    return Row(measure, "s", ours * steps, theirs * paper_steps, details=details)


def _descend(loss_at: Callable[[float], float], rate: float) -> float:
    """Halves or doubles the rate until both neighbours are worse."""
    while (best := min((rate, rate / 2, rate * 2), key=loss_at)) != rate:
        rate = best
    return rate
