"""Which weights train, and how: AdamW, or Muon for the layers' matrices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import traverse_util
from jax.sharding import Mesh

from pert_jax.errors import InputError
from pert_jax.model.family import Path
from pert_jax.model.layers import Role
from pert_jax.model.model import ModelDef, Params
from pert_jax.settings.common import TrainSettings
from pert_jax.training.muon import orthogonalise
from pert_jax.training.schedule import Schedule

_MOMENTUM = 0.9
_map_weights: Callable[..., Any] = traverse_util.path_aware_map  # Its function takes a path too.


def split_trainable(settings: TrainSettings, model: ModelDef, params: Params) -> tuple[Any, Any]:
    """Returns the trainable weights as a tree, and the frozen ones by their paths."""
    if settings.freeze_layers > model.config.layers:
        raise InputError(
            f"train.freeze_layers is {settings.freeze_layers}, and the model has "
            f"{model.config.layers} layers. Lower it."
        )
    trainable, frozen = dict[Any, Any](), dict[Any, Any]()
    for path, weight in traverse_util.flatten_dict(params).items():
        depth = model.depth(path)
        is_frozen = depth <= settings.freeze_layers if depth else settings.freeze_embeddings
        (frozen if is_frozen else trainable)[path] = weight
    return traverse_util.unflatten_dict(trainable), frozen


def merge(trainable: Params, frozen: Any) -> Params:
    return traverse_util.unflatten_dict(traverse_util.flatten_dict(trainable) | frozen)


def make_optimizer(
    settings: TrainSettings, model: ModelDef, schedule: Schedule, mesh: Mesh
) -> optax.GradientTransformation:
    """It updates the trainable weights. Checkpoints store a state for each of its four links."""

    def has_role(*roles: Role) -> Callable[[Params], Any]:
        return functools.partial(_map_weights, lambda path, x: model.role(path, x.ndim) in roles)

    direction = optax.scale_by_adam(b1=0.9, b2=0.999, eps=1e-6)
    if settings.optimizer == "muon":
        muon = optax.chain(
            optax.trace(_MOMENTUM, nesterov=True),
            optax.stateless(lambda x, _: orthogonalise(x, mesh, settings.fsdp, model.dtype)),
        )
        direction = optax.partition({True: muon, False: direction}, has_role(Role.LAYER_MATRIX))

    is_decayed = has_role(Role.LAYER_MATRIX, Role.MATRIX, Role.POSITION_TABLE)
    decay = optax.add_decayed_weights(settings.weight_decay, is_decayed)

    def scaled(path: Path, update: jax.Array) -> jax.Array:
        factor = settings.layer_decay ** (model.config.layers + 1 - model.depth(path))
        if model.role(path, update.ndim) in (Role.POSITION_TABLE, Role.POSITION_BIAS):
            factor *= settings.position_rate_factor
        elif update.ndim == 1:
            factor *= settings.vector_rate_factor
        return update if factor == 1 else update * factor

    def decay_and_scale(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = decay.update(updates, state, params)
        return _map_weights(scaled, updates), state

    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        direction,
        optax.GradientTransformation(decay.init, decay_and_scale),
        optax.scale_by_learning_rate(schedule.rate_after),
    )


def updates_applied(state: Any) -> int:
    """The schedule's own count, which a skipped step does not advance."""
    return int(state[-1].count)
