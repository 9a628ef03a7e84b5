"""AdamW with BERT's warm-up, linear decay, decay mask and clipping; or Muon inside the layers."""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pert_jax.settings import TrainSettings
from pert_jax.training.mesh import by_rows

_MUON_SIZE = 0.2  # The root mean square of a typical AdamW update, so that one rate serves both
_MOMENTUM = 0.95


def learning_rate_schedule(settings: TrainSettings, steps: int) -> optax.Schedule:
    """Neither the first step nor the last has a rate of zero."""
    peak, warmup = settings.learning_rate, max(round(settings.warmup * steps), 1)
    rise = optax.linear_schedule(peak / warmup, peak, warmup - 1)
    fall = optax.linear_schedule(peak, 0, max(steps - warmup, 1))
    return optax.join_schedules([rise, fall], [warmup])


def make_optimizer(
    settings: TrainSettings, steps: int, mesh: Mesh, dtype: DTypeLike
) -> optax.GradientTransformation:
    direction = optax.scale_by_adam(b1=0.9, b2=0.999, eps=1e-6)
    if settings.optimizer == "muon":
        muon = optax.chain(
            optax.trace(_MOMENTUM, nesterov=True),
            optax.stateless(lambda momenta, _: _orthogonalise(momenta, mesh, dtype)),
        )
        direction = optax.partition({True: muon, False: direction}, _is_layer_matrix)
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        direction,
        optax.add_decayed_weights(settings.weight_decay, _is_decayed),
        optax.scale_by_learning_rate(learning_rate_schedule(settings, steps)),
    )


def _orthogonalise(matrices: Any, mesh: Mesh, dtype: DTypeLike) -> Any:
    """Matrices of one shape are stacked, so that each device works on its share of them."""
    leaves, structure = jax.tree.flatten(matrices)
    by_shape = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        by_shape[leaf.shape].append(index)
    # With no momentum of its own, this is Optax's Newton-Schulz iteration alone.
    iteration = optax.contrib.scale_by_muon(
        beta=0.0, nesterov=False, weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 2)
    )
    for shape, indices in by_shape.items():
        stack = jnp.stack([leaves[index].astype(dtype) for index in indices])
        stack = jax.lax.with_sharding_constraint(stack, by_rows(mesh))
        stack = iteration.update(stack, iteration.init(stack))[0]
        for index, matrix in zip(indices, stack, strict=True):
            leaves[index] = matrix.astype(jnp.float32) * (_MUON_SIZE * math.sqrt(max(shape)))
    return jax.tree.unflatten(structure, leaves)


def _is_layer_matrix(params: Any) -> Any:
    return jax.tree.map_with_path(
        lambda path, x: x.ndim > 1 and "layers" in jax.tree_util.keystr(path), params
    )


def _is_decayed(params: Any) -> Any:
    # Pretraining gives the pooler no gradient, so decay alone would wear it away.
    return jax.tree.map_with_path(
        lambda path, x: x.ndim > 1 and "pooler" not in jax.tree_util.keystr(path), params
    )
