"""A run's phases: stretches of steps with one length, batch, mixture and selection rate."""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pert_jax.errors import InputError
from pert_jax.settings.common import SHORTEST_SEQUENCE
from pert_jax.settings.phases import RATE_KEYS, parse_stages

UNKNOWN_STEPS = 1_000_000  # It stands in for `train.epochs` where no corpus is at hand.
_SHORT_ALREADY = 64  # `stages=auto` leaves a run of this length or less alone.
_FIRST_SELECTED = 2.4  # The first stage selects this many tokens a sequence: one could not move.
_FIRST_SHARE = 0.35
_MOST_FIRST_STEPS = 2000  # The first stage only has to get the model away from chance.
_SECOND_LENGTH, _SHORT_SHARE = 128, 0.85

Pairs = tuple[tuple[str, float], ...]


@dataclasses.dataclass(frozen=True)
class Phase:
    """It trains the steps after `first_step`, up to and including `last_step`."""

    seq_len: int
    batch_size: int
    first_step: int
    last_step: int
    # Each source and its share. A config names the sources, and with none it means `data`'s own.
    # Once they are open they go by fingerprint, which stays the same when a corpus is moved.
    mixture: Pairs = ()
    rates: Pairs = ()  # The selection rates that differ from the config's, by key

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Phase":
        pairs = {name: tuple(map(tuple, fields.get(name, ()))) for name in ("mixture", "rates")}
        return cls(**{**fields, **pairs})

    @property
    def steps(self) -> int:
        return self.last_step - self.first_step

    @property
    def tokens(self) -> int:
        """Counts the padding too."""
        return self.steps * self.batch_size * self.seq_len

    def between(self, first_step: int, last_step: int) -> "Phase":
        first, last = max(self.first_step, first_step), min(self.last_step, last_step)
        return dataclasses.replace(self, first_step=first, last_step=max(last, first))

    def __str__(self) -> str:
        rates = "".join(f", {name}={rate:g}" for name, rate in self.rates)
        return f"{self.steps:,} steps of {self.batch_size} x {self.seq_len} tokens{rates}"


@dataclasses.dataclass(frozen=True)
class Curriculum:
    """The config's keys. A phase that sets no length takes those that `stages` gives its steps."""

    stages: str
    phases: Sequence[Mapping[str, Any]]
    seq_len: int
    batch_size: int
    selection_rate: float  # `auto` starts at a length that still has two selected tokens.

    def schedule(self, steps: int) -> list[Phase]:
        """Returns the phases of a run of so many steps. None is empty."""
        phases = self.phases or [{}]
        bounds = itertools.pairwise([0, *_last_steps(phases, steps)])
        return _joined(
            self._with_keys(stage.between(first, last), keys)
            for keys, (first, last) in zip(phases, bounds, strict=True)
            for stage in self._stages(steps)
        )

    @property
    def lengths(self) -> list[int]:
        """Returns every length that a run may train at, however many steps it has."""
        own = [phase.get("data.seq_len") for phase in self.phases]
        short = [] if own and all(own) else self._short_stages(UNKNOWN_STEPS)
        staged = (self.seq_len // self._batch_multiplier(length) for length, _ in short)
        return sorted({self.seq_len, *staged, *filter(None, own)})

    def _with_keys(self, stage: Phase, keys: Mapping[str, Any]) -> Phase:
        """Unless a phase sets both its length and its batch, a shorter one has more sequences."""
        seq_len, batch = keys.get("data.seq_len", stage.seq_len), keys.get("train.batch_size")
        if not (batch and "data.seq_len" in keys):
            batch = (batch or self.batch_size) * (self.seq_len // seq_len)
        rates = tuple((name, keys[name]) for name in RATE_KEYS if name in keys)
        mixture = keys.get("data.mixture", ())
        return Phase(seq_len, batch, stage.first_step, stage.last_step, mixture, rates)

    def _stages(self, steps: int) -> list[Phase]:
        short = self._short_stages(steps)
        ends = itertools.accumulate(share for _, share in short)
        last_steps = {
            self._batch_multiplier(length): min(round(end * steps), steps - 1)
            for (length, _), end in zip(short, ends, strict=True)
        } | {1: steps}
        bounds = itertools.pairwise([0, *last_steps.values()])
        return [
            Phase(self.seq_len // parts, self.batch_size * parts, first, last)
            for parts, (first, last) in zip(last_steps, bounds, strict=True)
        ]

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


def _last_steps(phases: Sequence[Mapping[str, Any]], steps: int) -> list[int]:
    sizes = [each.get("steps") or each.get("share", 0) * steps for each in phases]
    rest = steps - sum(sizes)
    if round(rest) < 0 or (round(rest) and all(sizes)):
        raise InputError(
            f"The phases take {round(sum(sizes)):,} steps, and the run has {steps:,}. Change "
            "train.steps, or leave the length of one phase out, so that it takes the rest."
        )
    return [round(end) for end in itertools.accumulate(size or rest for size in sizes)]


def continued(past: Sequence[Phase], planned: Sequence[Phase], step: int) -> list[Phase]:
    """Returns what a run has done up to `step`, and then what its settings now plan."""
    done = [each.between(0, step) for each in past or planned]
    return _joined([*done, *(each.between(step, each.last_step) for each in planned)])


def _joined(phases: Iterable[Phase]) -> list[Phase]:
    """Drops the empty phases, and makes one of neighbours that are alike."""
    kind = operator.attrgetter("seq_len", "batch_size", "mixture", "rates")
    groups = itertools.groupby((each for each in phases if each.steps), kind)
    every = (list(group) for _, group in groups)
    return [dataclasses.replace(group[0], last_step=group[-1].last_step) for group in every]


def reading_origins(phases: Sequence[Phase]) -> Iterator[tuple[int, dict[str, int]]]:
    """Yields the step from which each phase counts its batches, and the tokens read before it.

    So every source goes on from where it stopped, and a new one starts at its beginning. Every
    length reads a source's blocks in one order, so a change of length alone keeps the origin.
    """
    read = collections.Counter[str]()
    origin: tuple[int, dict[str, int]] = 0, {}
    for before, phase in itertools.pairwise([phases[0], *phases]):
        if not _read_alike(before, phase):
            origin = phase.first_step, dict(read)
        yield origin
        whole = sum(share for _, share in phase.mixture)
        for source, share in phase.mixture:
            read[source] += round(phase.tokens * share / whole)


def _read_alike(one: Phase, other: Phase) -> bool:
    """A stage's length is rounded down, so its step may lack up to a token for each sequence."""
    rounding = 0 if one.seq_len == other.seq_len else max(one.batch_size, other.batch_size)
    difference = abs(one.batch_size * one.seq_len - other.batch_size * other.seq_len)
    return one.mixture == other.mixture and difference <= rounding
