"""Training time to one held-out loss: the fast recipe against the paper's.

The paper's recipe trains for a set number of steps at its best learning rate, and its mean final
loss is the goal. The fast recipe gets whole runs of rising length until its mean reaches that.
"""

import dataclasses
import functools
import math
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
_PAPER_STEPS = 2000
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
        first = pretraining(self.size if recipe == "paper" else f"{self.size}:fast", {})
        return _descend(functools.partial(self.loss, recipe, steps), first.train.learning_rate)


def rows(folders: Folders) -> Iterator[Row]:
    for language in ("en", "zh"):
        yield compare(Case(folders, "tiny", language, seeds=3))


def rows_for_mini(folders: Folders) -> Iterator[Row]:
    yield compare(Case(folders, "mini", "en", seeds=1))


def compare(case: Case) -> Row:
    paper_rate = case.best_rate("paper", _PAPER_STEPS)
    paper_losses = case.losses("paper", _PAPER_STEPS, paper_rate)
    goal, rate = statistics.mean(paper_losses), case.best_rate("fast", _PAPER_STEPS // 8)
    lengths = (round(_PAPER_STEPS / math.sqrt(2) ** power) for power in range(10, -1, -1))
    steps = next(
        steps
        for steps in lengths
        if case.loss("fast", steps, rate) <= goal
        and statistics.mean(case.losses("fast", steps, rate)) <= goal
    )
    recipes = (("fast", steps, rate), ("paper", _PAPER_STEPS, paper_rate))
    vocab_size = Store.open(case.corpus).tokenizer().size
    ours, theirs = alternate(40, *(our_step(case.settings(*r, 0), vocab_size) for r in recipes))
    details = {
        "paper": {"steps": _PAPER_STEPS, "learning_rate": paper_rate, "losses": paper_losses},
        "fast": {"steps": steps, "learning_rate": rate, "losses": case.losses(*recipes[0])},
    }
    measure = f"Time to loss {goal:.2f}, {case.size}, {case.language}"
    return Row(measure, "s", ours * steps, theirs * _PAPER_STEPS, details=details)


def _descend(loss_at: Callable[[float], float], rate: float) -> float:
    """Halves or doubles the rate until both neighbours are worse."""
    while (best := min((rate, rate / 2, rate * 2), key=loss_at)) != rate:
        rate = best
    return rate
