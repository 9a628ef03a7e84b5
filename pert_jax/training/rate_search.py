"""The search for a learning rate."""

import math
from collections.abc import Callable, Sequence

from pert_jax.errors import Diverged
from pert_jax.runtime.console import say


def best_rate(rates: Sequence[float], widenings: int, loss_at: Callable[[float], float]) -> float:
    """Returns the one with the lowest loss. While that is at an edge, the grid grows twofold."""
    failures: list[str] = []  # An error itself would keep its run's weights on the devices.

    def tried(rate: float) -> float:
        try:
            return loss_at(rate)
        except Diverged as failure:
            failures.append(str(failure))
            say(f"The run at the learning rate {rate:g} diverged, so it is passed over.")
            return math.inf

    losses = {rate: tried(rate) for rate in dict.fromkeys(rates)}
    for left in range(widenings, -1, -1):
        best = min(losses, key=losses.__getitem__)  # A tie goes to the first tried.
        if min(losses) < best < max(losses):
            break
        if left:
            beyond = best / 2 if best == min(losses) else best * 2
            losses[beyond] = tried(beyond)
        elif widenings:
            say(f"The best learning rate, {best:g}, is still at the edge of those tried.")
    if len(failures) == len(losses):
        raise Diverged(failures[-1])
    return best
