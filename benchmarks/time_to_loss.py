"""Training time to one held-out loss: the fast recipe against the paper's.

The paper's recipe trains for a set number of steps at its best learning rate, and its mean final
loss is the goal. The fast recipe gets the shortest whole run whose mean reaches that.
"""

import functools
import statistics
from collections.abc import Iterator

from benchmarks.measuring import TUNED_RATES, Folders, Row, pretraining
from benchmarks.our_step import our_step
from benchmarks.training_runs import final_scores, prepared, shortest, tuned_rate
from pert_jax.data.store import Store
from pert_jax.errors import PertError
from pert_jax.runtime.stopwatch import alternate
from pert_jax.settings.pretraining import PretrainSettings

_PAPER = {"model.init": "bert", "model.dropout": 0.1}
_PAPER_STEPS, _FIRST_PAPER_RATE, _SEEDS = 2000, 1e-3, 3
_FAST_STEPS = [_PAPER_STEPS // n for n in (30, 20, 16, 12, 10, 8, 7, 6, 5, 4, 3, 2, 1)]
_FIRST_FAST_STEPS = _PAPER_STEPS // 8


def rows(folders: Folders) -> Iterator[Row]:
    for language in ("en", "zh"):
        yield _row(folders, language)


def _row(folders: Folders, language: str) -> Row:
    corpus = prepared(folders, language)

    def settings(recipe: str, steps: int, rate: float, seed: int = 0) -> PretrainSettings:
        keys = {"seed": seed, "data.source": corpus, "train.eval_every": 0}
        keys |= {"train.steps": steps, "train.learning_rate": rate}
        if recipe == "paper":
            return pretraining("tiny", keys | _PAPER)
        return pretraining("tiny:fast", keys)

    def loss(recipe: str, steps: int, rate: float, seed: int = 0) -> float:
        folder = folders.work / f"tiny-{language}/{recipe}-{steps}-{rate:g}-{seed}"
        return final_scores(settings(recipe, steps, rate, seed), folder)["eval/loss"]

    def losses(recipe: str, steps: int, rate: float) -> list[float]:
        return [loss(recipe, steps, rate, seed) for seed in range(_SEEDS)]

    paper_rate = tuned_rate(functools.partial(loss, "paper", _PAPER_STEPS), _FIRST_PAPER_RATE)
    paper_losses = losses("paper", _PAPER_STEPS, paper_rate)
    goal = statistics.mean(paper_losses)
    rate = tuned_rate(functools.partial(loss, "fast", _FIRST_FAST_STEPS), TUNED_RATES["tiny:fast"])

    def reaches(steps: int) -> bool:
        run = "fast", steps, rate
        # Giving up after one seed saves time, and can only lengthen the run that is found.
        return loss(*run) <= goal and statistics.mean(losses(*run)) <= goal

    steps = shortest(reaches, _FAST_STEPS, _FIRST_FAST_STEPS)
    if steps is None:
        raise PertError(f"The fast recipe did not reach {goal:.2f} in the paper's own steps.")
    vocab_size = Store.open(corpus).tokenizer().size
    timed = (our_step(settings(recipe, 1000, 1e-3), vocab_size) for recipe in ("fast", "paper"))
    ours, theirs = alternate(40, *timed)
    details = {
        "paper": {"steps": _PAPER_STEPS, "learning_rate": paper_rate, "losses": paper_losses},
        "fast": {"steps": steps, "learning_rate": rate, "losses": losses("fast", steps, rate)},
    }
    measure = f"Time to loss {goal:.2f}, tiny, {language}"
    return Row(measure, "s", ours * steps, theirs * _PAPER_STEPS, details=details)
