"""Tells from a pretraining's logged lines whether it has learnt anything.

A loss named `loss` or `NAME_loss` is compared with `chance_loss` or `NAME_chance_loss`.
"""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, float]
WINDOW = 200  # The steps that are judged together. A shorter run cannot be judged.
_WARMUPS, _GRACE_STEPS = 3, 500  # A model may stay at chance for this long, and still learn.
_LOSS_MARGIN = 0.02
_ACCURACY_MARGIN = 1.25  # A random pointer scores a little above chance half of the time.


def finding(rows: Sequence[Row], settings: Mapping[str, Any], steps: int) -> str:
    """A sentence, if every head is at chance well past the warm-up of a run of `steps`."""
    step = int(rows[-1]["step"]) if rows else 0
    patience = _WARMUPS * settings["train"]["warmup"] * steps + _GRACE_STEPS
    if step < max(min(patience, steps), WINDOW):
        return ""
    every = [_clauses(_recent(rows), "training")]
    if not every[0] and not settings.get("init_from"):
        every = [_without_a_chance_loss(rows)]
    if step >= steps:  # Until then, held-out sequences may be longer than those of the stage.
        every.append(_clauses(_scores(rows[-1], "eval/"), "held-out", by_accuracy=False))
    found = " and ".join(next((each for each in every if all(each) and each), []))
    return f"The model learnt nothing in {step:,} steps: {found}." if found else ""


def heads_at_chance(rows: Sequence[Row]) -> str:
    """Of a run that `finding` lets pass, because it is too short or another head has learnt."""
    found = list(filter(None, _clauses(_recent(rows), "training"))) if rows else []
    return f"After {rows[-1]['step']:,} steps, {' and '.join(found)}." if found else ""


def _clauses(scores: Row, split: str, by_accuracy: bool = True) -> list[str]:
    """One for each head that has a chance loss. It is empty if that head has learnt."""
    heads = [x.removesuffix("chance_loss") for x in scores if x.endswith("_chance_loss")]
    if not heads and "pointer_loss" in scores:  # Formats 2 and 3 logged no chance for the masks.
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
    if not first or first.get("seq_len") != last.get("seq_len") or first["step"] > last["step"] / 2:
        return []
    began, loss = first["train/loss"], _recent(rows).get("loss", -float("inf"))
    # The first line is a mean, so a loss that fell at once shows only as a small one.
    has_fallen = loss < began - _LOSS_MARGIN * abs(began) or abs(loss) < _LOSS_MARGIN
    return [] if has_fallen else [f"its training loss is {loss:.3f} and began at {began:.3f}"]


def _recent(rows: Sequence[Row]) -> dict[str, float]:
    """The mean of each training score over the last `WINDOW` steps of this stage."""
    last = rows[-1]
    latest = itertools.takewhile(
        lambda row: (
            row["step"] > last["step"] - WINDOW and row.get("seq_len") == last.get("seq_len")
        ),
        reversed(rows),
    )
    lines = [_scores(row, "train/") for row in latest]
    return {name: statistics.mean(x[name] for x in lines if name in x) for name in lines[0]}


def _scores(row: Row, prefix: str) -> dict[str, float]:
    return {name.removeprefix(prefix): x for name, x in row.items() if name.startswith(prefix)}
