"""The arithmetic that the tasks' scores share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

FEWEST_TO_JUDGE = 100  # With fewer dev examples, a useful model may score as a guess does.


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return scipy.special.log_softmax(np.asarray(logits, np.float64), axis=-1)


def fraction(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def f1(right: int, predicted: int, gold: int) -> float:
    return fraction(2 * right, predicted + gold)


def from_counts(right: int, predicted: int, gold: int) -> dict[str, float]:
    return {
        "precision": fraction(right, predicted),
        "recall": fraction(right, gold),
        "f1": f1(right, predicted, gold),
    }


def set_scores(gold: set, predicted: set) -> dict[str, float]:
    return from_counts(len(gold & predicted), len(predicted), len(gold))


def chance_failure(scores: dict[str, float], correlation: str, count: int) -> str:
    """Returns a clause if `count` guesses would reach that correlation one time in twenty."""
    if count >= FEWEST_TO_JUDGE and (value := scores.get(correlation, 1)) < 1.645 / count**0.5:
        return f"its dev answers are no better than guesses ({correlation.title()} {value:.3f})"
    return ""


def correlations(gold: Sequence[Any], ours: Sequence[float]) -> dict[str, float]:
    """If one side is constant, the correlations are undefined and are given as 0."""
    if not (np.ptp(gold) and np.ptp(ours)):
        return {"pearson": 0.0, "spearman": 0.0}
    tests = {"pearson": scipy.stats.pearsonr, "spearman": scipy.stats.spearmanr}
    return {name: float(test(gold, ours).statistic) for name, test in tests.items()}
