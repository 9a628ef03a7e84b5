"""The arithmetic that the tasks' scores share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

FEWEST_TO_JUDGE = 100  # With fewer dev examples, a useful model may score as a guess does.


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.asarray(logits, np.float64)
    shifted = shifted - shifted.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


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


def is_chance(correlation: float, count: int) -> bool:
    """Whether guesses reach it one time in twenty."""
    return count >= FEWEST_TO_JUDGE and correlation < 1.645 / count**0.5


def correlations(gold: Sequence[Any], ours: Sequence[float]) -> dict[str, float]:
    """Where one side is constant they are undefined, and given as 0."""
    if not (np.ptp(gold) and np.ptp(ours)):
        return {"pearson": 0.0, "spearman": 0.0}
    tests = {"pearson": scipy.stats.pearsonr, "spearman": scipy.stats.spearmanr}
    return {name: float(test(gold, ours).statistic) for name, test in tests.items()}
