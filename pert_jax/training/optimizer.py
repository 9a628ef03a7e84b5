"""AdamW with BERT's warm-up, linear decay, decay mask and clipping; or Muon inside the layers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from pert_jax.errors import InputError
from pert_jax.model.family import Family, Path, Role
from pert_jax.settings.common import TrainSettings
from pert_jax.training.muon import orthogonalise

_MOMENTUM = 0.9


class Schedule(NamedTuple):
    """Linear warm-up and decay. Neither the first step nor the last has a learning rate of zero.

    The step takes these as arguments, so that another rate or length needs no new compilation.
    """

    peak: ArrayLike
    warmup_steps: ArrayLike
    decay_steps: ArrayLike

    @classmethod
    def of(cls, settings: TrainSettings, steps: int) -> "Schedule":
        assert settings.learning_rate is not None, "The caller works an unset rate out."
        warmup = max(round(settings.warmup * steps), 1)
        decay = max(steps - warmup, 1)
        return cls(np.float32(settings.learning_rate), np.int32(warmup), np.int32(decay))

    def rate_after(self, updates: ArrayLike) -> jax.Array:
        count = jnp.asarray(updates)
        rise = (count + 1) / self.warmup_steps
        fall = 1 - (count - self.warmup_steps) / self.decay_steps
        return jnp.where(count < self.warmup_steps, rise, jnp.maximum(fall, 0)) * self.peak


def make_optimizer(
    settings: TrainSettings, family: Family, schedule: Schedule, mesh: Mesh, dtype: DTypeLike
) -> optax.GradientTransformation:
    direction = optax.scale_by_adam(b1=0.9, b2=0.999, eps=1e-6)
    if settings.optimizer == "muon":
        muon = optax.chain(
            optax.trace(_MOMENTUM, nesterov=True),
            optax.stateless(lambda momenta, _: orthogonalise(momenta, mesh, settings.fsdp, dtype)),
        )
        is_layer_matrix = _having(family, Role.LAYER_MATRIX)
        direction = optax.partition({True: muon, False: direction}, is_layer_matrix)
    return optax.chain(
        _clip_unfrozen(settings, family),
        direction,
        _decay_and_slow(settings, family),
        optax.scale_by_learning_rate(schedule.rate_after),
    )


def updates_applied(state: Any) -> int:
    return int(state[-1].count)  # The schedule's own count


def _clip_unfrozen(settings: TrainSettings, family: Family) -> optax.GradientTransformation:
    """A frozen weight's gradient has no share in the norm."""
    if settings.freeze_layers > family.config.layers:
        raise InputError(
            f"train.freeze_layers is {settings.freeze_layers}, and the model has "
            f"{family.config.layers} layers. Lower it."
        )
    clip = optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()

    def unfrozen(path: Any, gradient: jax.Array) -> jax.Array:
        is_trained = _rate_factor(settings, family, _plain(path))
        return gradient if is_trained else jnp.zeros_like(gradient)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return clip.update(jax.tree.map_with_path(unfrozen, updates), state, params)

    return optax.GradientTransformation(clip.init, update)


def _decay_and_slow(settings: TrainSettings, family: Family) -> optax.GradientTransformation:
    """One link of the chain, because stored optimiser states fix the chain's length."""
    is_decayed = _having(family, Role.LAYER_MATRIX, Role.MATRIX, Role.POSITION_TABLE)
    decay = optax.add_decayed_weights(settings.weight_decay, is_decayed)

    def slow(path: Any, update: jax.Array) -> jax.Array:
        factor = _rate_factor(settings, family, _plain(path))
        if family.role(_plain(path), update.ndim) in (Role.POSITION_TABLE, Role.POSITION_BIAS):
            factor *= settings.position_rate_factor
        return update if factor == 1 else update * factor

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = decay.update(updates, state, params)
        return jax.tree.map_with_path(slow, updates), state

    return optax.GradientTransformation(decay.init, update)


def _rate_factor(settings: TrainSettings, family: Family, path: Path) -> float:
    """By the weight's depth. It is 0 for a frozen one."""
    depth = family.depth(path)
    is_frozen = depth <= settings.freeze_layers if depth else settings.freeze_embeddings
    return 0.0 if is_frozen else settings.layer_decay ** (family.config.layers + 1 - depth)


def _plain(path: Any) -> Path:
    return tuple(part.key for part in path)


def _having(family: Family, *roles: Role) -> Callable[[Any], Any]:
    """Tells, for each weight of a tree, whether it has one of these roles."""
    return functools.partial(
        jax.tree.map_with_path,
        lambda path, x: family.role(_plain(path), x.ndim) in roles,
    )
