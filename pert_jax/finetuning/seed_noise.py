"""Whether two sets of scores differ by more than their seeds explain."""

import statistics
import warnings
from collections.abc import Sequence

import scipy

SIGNIFICANCE = 0.05


def clear_gap(values: Sequence[float], reference: Sequence[float]) -> float | None:
    """Returns the difference of the means, if Welch's t-test finds one."""
    with warnings.catch_warnings(action="ignore"):  # Equal scores have no spread, and p is NaN.
        chance = scipy.stats.ttest_ind(values, reference, equal_var=False).pvalue
    return statistics.mean(values) - statistics.mean(reference) if chance < SIGNIFICANCE else None


def summary(values: Sequence[float], layout: str = ".3f") -> str:
    """Returns the mean ± the standard deviation."""
    spread = f" ± {statistics.stdev(values):{layout}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{layout}}{spread}"
