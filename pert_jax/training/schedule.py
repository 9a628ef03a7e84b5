"""The learning rate over a run: a warm-up, perhaps a stable stretch, and a linear decay to zero."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pert_jax.settings.common import TrainSettings


class Schedule(NamedTuple):
    """Neither the first step nor the last has a learning rate of zero.

    The step takes these scalars as arguments, so another rate or length needs no new compilation.
    """

    peak: Any
    warmup_steps: Any
    decay_start: Any  # The decay begins after this step. In `linear`, that is the warm-up's end.
    last_step: Any
    # Where a run has changed its schedule, the rate warms up again from what it was.
    changed_at: Any
    rate_then: Any

    @classmethod
    def of(cls, settings: TrainSettings, steps: int) -> "Schedule":
        assert settings.learning_rate is not None, "The caller works an unset rate out."
        peak, warmup = settings.learning_rate, max(round(settings.warmup * steps), 1)
        warmup = min(settings.warmup_steps, steps) or warmup
        stable_until = steps - round(settings.decay * steps) if settings.schedule == "wsd" else 0
        return cls(peak, warmup, max(warmup, stable_until), steps, 0, peak)

    def rate_after(self, updates: Any) -> jax.Array:
        count, decay_steps = jnp.asarray(updates), jnp.maximum(self.last_step - self.decay_start, 1)
        rise = (count + 1) / self.warmup_steps
        fall = jnp.clip(1 - (count - self.decay_start) / decay_steps, 0, 1)
        planned = jnp.where(count < self.warmup_steps, rise, fall) * self.peak
        risen = jnp.maximum(count + 1 - self.changed_at, 0) / self.warmup_steps * self.peak
        return jnp.minimum(planned, self.rate_then + risen)

    def following(self, old: "Schedule", step: int) -> "Schedule":
        """Returns this schedule for a run that has taken `step` steps under the `old` one.

        What is past stays as it was: a warm-up that has ended, and a decay that has not begun.
        """
        warmup = old.warmup_steps if step >= old.warmup_steps else self.warmup_steps
        is_linear = self.decay_start == self.warmup_steps
        start = warmup if is_linear else max(self.decay_start, min(step, old.decay_start), warmup)
        rate = float(old.rate_after(step - 1))
        return Schedule(self.peak, warmup, start, self.last_step, step, rate)

    def as_arrays(self) -> "Schedule":
        kinds: Mapping[str, Any] = {"peak": np.float32, "rate_then": np.float32}
        return Schedule(*(kinds.get(name, np.int32)(x) for name, x in self._asdict().items()))
