"""Sequence length stages: short examples first, at a constant number of tokens per step."""

import dataclasses
import itertools

from pert_jax.settings.common import SHORTEST_SEQUENCE
from pert_jax.settings.pretraining import parse_stages

UNKNOWN_STEPS = 1_000_000  # It stands in for `train.epochs` where no corpus is at hand.
_SHORT_ALREADY = 64  # `stages=auto` leaves a run of this length or less alone.
_FIRST_SELECTED = 2.4  # The first stage selects this many tokens a sequence: one could not move.
_FIRST_SHARE = 0.35
_MOST_FIRST_STEPS = 2000  # The first stage only has to get the model away from chance.
_SECOND_LENGTH, _SHORT_SHARE = 128, 0.85


@dataclasses.dataclass(frozen=True)
class Stage:
    """It trains the steps after `first_step`, up to and including `last_step`."""

    seq_len: int
    batch_size: int
    first_step: int
    last_step: int

    @property
    def steps(self) -> int:
        return self.last_step - self.first_step

    @property
    def tokens(self) -> int:
        """Counts the padding too."""
        return self.steps * self.batch_size * self.seq_len

    def __str__(self) -> str:
        return f"{self.steps:,} steps of {self.batch_size} x {self.seq_len} tokens"


@dataclasses.dataclass(frozen=True)
class Curriculum:
    stages: str  # This is the config key's text.
    seq_len: int
    batch_size: int
    selection_rate: float  # `auto` starts at a length that still has two selected tokens.

    def schedule(self, steps: int) -> list[Stage]:
        """Returns a run's stages. The last is at the full length, and none is empty."""
        short = self._short_stages(steps)
        ends = itertools.accumulate(share for _, share in short)
        last_steps = {
            self._batch_multiplier(length): min(round(end * steps), steps - 1)
            for (length, _), end in zip(short, ends, strict=True)
        } | {1: steps}
        bounds = itertools.pairwise([0, *last_steps.values()])
        return [
            Stage(self.seq_len // parts, self.batch_size * parts, first, last)
            for parts, (first, last) in zip(last_steps, bounds, strict=True)
            if first < last
        ]

    @property
    def lengths(self) -> list[int]:
        """Returns every length that a run may train at, however many steps it has."""
        wanted = [*(length for length, _ in self._short_stages(UNKNOWN_STEPS)), self.seq_len]
        return sorted({self.seq_len // self._batch_multiplier(each) for each in wanted})

    def _batch_multiplier(self, length: int) -> int:
        """It is a whole number, so a batch that divides among the devices does in every stage."""
        if length >= self.seq_len or self.seq_len < 2 * SHORTEST_SEQUENCE:
            return 1
        return max(self.seq_len // length, 2)

    def _short_stages(self, steps: int) -> list[tuple[int, float]]:
        if self.stages != "auto":
            return parse_stages(self.stages)
        if self.seq_len <= _SHORT_ALREADY:
            return []
        first = min(_FIRST_SHARE, _MOST_FIRST_STEPS / steps)
        length = max(round(_FIRST_SELECTED / self.selection_rate), SHORTEST_SEQUENCE)
        return [(length, first), (max(length, _SECOND_LENGTH), _SHORT_SHARE - first)]
