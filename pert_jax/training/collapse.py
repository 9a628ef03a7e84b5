"""Tells a lasting rise of the training loss from noise. Every host sees the same losses."""

import dataclasses

import numpy as np

from pert_jax.errors import Collapsed

_FEWEST_USUAL, _MOST_USUAL = 30, 2000  # Steps that the usual loss is taken from
_LEAST_RISE = 0.2
_LAST_PATIENCE = 5  # At the end of a phase, there is no time to wait and see.


@dataclasses.dataclass
class LossWatch:
    """Its fields are saved with each checkpoint, so a resumed run judges as the whole one would."""

    healthy_step: int = 0  # The last at which nothing was in doubt
    first: float = 0.0  # The phase's first loss
    seen: int = 0  # The phase's healthy steps
    usual: list[float] = dataclasses.field(default_factory=list)  # The latest healthy losses
    doubtful: list[float] = dataclasses.field(default_factory=list)  # The losses since then
    excess: int = 0  # How many more of those were high than not

    def restart(self) -> None:
        """The losses of two phases do not compare, so each is judged by its own."""
        self.seen, self.usual, self.doubtful, self.excess = 0, [], [], 0

    def add(self, step: int, loss: float, patience: int, is_end: bool) -> None:
        """Raises once the excess reaches `patience`. With 0, it trusts every loss."""
        if not self.usual:
            self.first = loss
        is_high = bool(patience and self.usual) and loss > self.ceiling()
        self.excess = max(self.excess + (1 if is_high else -1), 0) if patience else 0
        self.doubtful.append(loss)
        if not self.excess:
            self.seen += len(self.doubtful)
            self.usual += self.doubtful
            # The latest quarter of the phase: short while the loss falls fast, and long later.
            del self.usual[: -min(max(self.seen // 4, _FEWEST_USUAL), _MOST_USUAL)]
            self.healthy_step, self.doubtful = step, []
        elif self.excess >= (min(patience, _LAST_PATIENCE) if is_end else patience):
            raise Collapsed(
                step,
                f"the loss rose from {np.median(self.usual):.3g} to {np.median(self.doubtful):.3g} "
                f"after step {self.healthy_step:,}, and was still high at step {step:,}",
            )

    def ceiling(self) -> float:
        """Returns the highest loss that still counts as healthy."""
        losses = np.array(self.usual)
        usual = float(np.median(losses))
        if len(losses) < _FEWEST_USUAL:  # Too few to show how noisy the loss is
            return usual + max(_LEAST_RISE, abs(usual) / 2)
        deviation = 1.48 * float(np.median(np.abs(losses - usual)))  # The MAD, as a deviation
        # A model that has learnt little cannot lose a quarter, even by falling back to chance.
        setback = min(usual / 4, (self.first - usual) / 3)
        return usual + max(_LEAST_RISE, 2 * deviation, setback)
