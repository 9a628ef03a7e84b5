"""Fair timing of several contenders."""

import statistics
import time
from collections.abc import Callable


def alternate(rounds: int, *contenders: Callable[[], object]) -> list[float]:
    """Returns each one's median seconds. They take turns, so a noisy machine slows all alike."""
    seconds: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for times, contender in zip(seconds, contenders, strict=True):
            started = time.perf_counter()
            contender()
            times.append(time.perf_counter() - started)
    return [statistics.median(times[1:]) for times in seconds]  # The first round warms up.
