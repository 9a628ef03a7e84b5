"""Tells from a pretraining's logged lines whether it has learnt anything.

A loss named `loss` or `NAME_loss` is compared with `chance_loss` or `NAME_chance_loss`.
"""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from pert_jax import legacy
from pert_jax.errors import LearntNothing
from pert_jax.training.hooks import Hook
from pert_jax.training.run import Run

Row = Mapping[str, float]
_WINDOW = 200  # The steps that are judged together. A shorter run cannot be judged.
_WARMUPS, _GRACE_STEPS = 3, 500  # A model may stay at chance for this long, and still learn.
_LOSS_MARGIN = 0.02
_ACCURACY_MARGIN = 1.25  # A random pointer scores a little above chance half of the time.


class StopAtChance(Hook):
    """Saves and stops a run that has learnt nothing. It comes after the logging.

    A resumed run is judged only by its own steps, since its learning rate may be new.
    """

    def __init__(self, run: Run, settings: Mapping[str, Any]) -> None:
        self._settings, self._earliest = settings, min(run.step + _WINDOW, run.steps)

    def start(self, run: Run) -> None:
        if isinstance(run.failure, LearntNothing):
            run.failure = None  # A rollback has undone the steps that showed it.

    def is_due(self, run: Run) -> bool:
        return bool(run.log.rows) and run.log.rows[-1]["step"] == run.step and not run.is_finished

    def __call__(self, run: Run) -> None:
        if error := self.error(run):
            run.failure, run.is_stopping = run.failure or error, True

    def error(self, run: Run) -> LearntNothing | None:
        settings, rows = self._settings, run.log.rows
        is_judged = settings["stop_at_chance"] and rows and rows[-1]["step"] >= self._earliest
        if not (found := is_judged and finding(rows, settings, run.steps)):
            return None
        is_plain = settings["train"]["optimizer"] != "muon" and not settings["init_from"]
        recipe = "the :fast variant of the config, " * is_plain
        return LearntNothing(
            f"{found} The run is saved. Check the text with `pert-jax show`. Then, in a new "
            f"--workdir, try {recipe}another train.learning_rate or a longer run. To go on as it "
            "is, add --config.stop_at_chance=False."
        )


def finding(rows: Sequence[Row], settings: Mapping[str, Any], steps: int) -> str:
    """Returns a sentence, if every head is at chance well past the warm-up of a run of `steps`."""
    step = int(rows[-1]["step"]) if rows else 0
    warmup = settings["train"].get("warmup_steps") or settings["train"]["warmup"] * steps
    patience = _WARMUPS * warmup + _GRACE_STEPS
    if step < max(min(patience, steps), _WINDOW):
        return ""
    every = [_clauses(_recent(rows), "training")]
    if not every[0] and not settings.get("init_from"):
        every = [_without_a_chance_loss(rows)]
    if step >= steps:  # Until then, held-out sequences may be longer than those of the phase.
        every.append(_clauses(_scores(rows[-1], "eval/"), "held-out", by_accuracy=False))
    found = " and ".join(next((each for each in every if all(each) and each), []))
    return f"The model learnt nothing in {step:,} steps: {found}." if found else ""


def heads_at_chance(rows: Sequence[Row]) -> str:
    """Names them, in a run that is too short for `finding` or in which another head has learnt."""
    found = list(filter(None, _clauses(_recent(rows), "training"))) if rows else []
    return f"After {rows[-1]['step']:,} steps, {' and '.join(found)}." if found else ""


def _clauses(scores: Row, split: str, by_accuracy: bool = True) -> list[str]:
    """Returns a clause for each head that has a chance loss. It is empty if the head has learnt."""
    heads = [x.removesuffix("chance_loss") for x in scores if x.endswith("_chance_loss")]
    if legacy.lacks_masked_chance(scores):
        return [""]
    clauses = []
    for head in heads or [""] * ("chance_loss" in scores):
        loss, chance = scores.get(f"{head}loss", 0), scores[f"{head}chance_loss"]
        moved, guessed = scores.get("moved_accuracy", 1), scores.get("chance_accuracy", 0)
        if loss >= (1 - _LOSS_MARGIN) * chance > 0:
            clauses.append(f"its {split} {head}loss is {loss:.3f} where chance is {chance:.3f}")
        elif (
            by_accuracy and head in ("", "pointer_") and moved < min(_ACCURACY_MARGIN * guessed, 1)
        ):
            # A pointer lowers its loss by pointing every slot at itself, which repairs nothing.
            clauses.append(f"its moved_accuracy is {moved:.4f} where chance is {guessed:.4f}")
        else:
            clauses.append("")
    return clauses


def _without_a_chance_loss(rows: Sequence[Row]) -> list[str]:
    """For an objective of the user's own, chance is the loss that a new model began with."""
    first, last = next((row for row in rows if "train/loss" in row), None), rows[-1]
    if not first or not _in_one_phase(first, last) or first["step"] > last["step"] / 2:
        return []
    began, loss = first["train/loss"], _recent(rows).get("loss", -float("inf"))
    # The first line is a mean, so a loss that fell at once shows only as a small one.
    has_fallen = loss < began - _LOSS_MARGIN * abs(began) or abs(loss) < _LOSS_MARGIN
    return [] if has_fallen else [f"its training loss is {loss:.3f} and began at {began:.3f}"]


def _recent(rows: Sequence[Row]) -> dict[str, float]:
    """Returns the mean of each training score over the last `_WINDOW` steps of this phase."""
    last = rows[-1]
    latest = itertools.takewhile(
        lambda row: row["step"] > last["step"] - _WINDOW and _in_one_phase(row, last),
        reversed(rows),
    )
    lines = [_scores(row, "train/") for row in latest]
    return {name: statistics.mean(x[name] for x in lines if name in x) for name in lines[0]}


def _in_one_phase(one: Row, other: Row) -> bool:
    return all(one.get(key) == other.get(key) for key in ("phase", "seq_len"))


def _scores(row: Row, prefix: str) -> dict[str, float]:
    return {name.removeprefix(prefix): x for name, x in row.items() if name.startswith(prefix)}
