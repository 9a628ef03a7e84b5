"""PerLM's step as one would first write it in JAX: the yardstick on accelerators."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen

from pert_jax.model.architecture import Architecture
from pert_jax.training.mesh import AnyMesh, batch_sharding, replicated

_DENSE: dict[str, Any] = {"dtype": jnp.bfloat16}
_NORM: dict[str, Any] = {"dtype": jnp.bfloat16, "epsilon": 1e-12}


class PlainPert(linen.Module):
    size: Architecture
    rate: float

    @linen.compact
    def __call__(self, batch: dict[str, Any]) -> jax.Array:
        size, segments = self.size, batch["segment_ids"]
        drop = linen.Dropout(self.rate, deterministic=False)
        tables = {"input_ids": size.vocab_size, "position_ids": size.max_positions, "type_ids": 2}
        x = sum(linen.Embed(count, size.hidden)(batch[name]) for name, count in tables.items())
        x = drop(linen.LayerNorm(**_NORM)(x))
        is_visible = segments[:, None, :, None] == segments[:, None, None, :]
        for _ in range(size.layers):
            query, key, value = (
                linen.Dense(size.hidden, **_DENSE)(x).reshape(*x.shape[:2], size.heads, -1)
                for _ in range(3)
            )
            scores = jnp.einsum("bnhe,bmhe->bhnm", query, key) * query.shape[-1] ** -0.5
            weights = jax.nn.softmax(jnp.where(is_visible, scores.astype(jnp.float32), -1e9))
            mixed = jnp.einsum("bhnm,bmhe->bnhe", drop(weights.astype(x.dtype)), value)
            mixed = linen.Dense(size.hidden, **_DENSE)(mixed.reshape(x.shape))
            x = linen.LayerNorm(**_NORM)(x + drop(mixed))
            wide = jax.nn.gelu(linen.Dense(size.intermediate, **_DENSE)(x), approximate=False)
            x = linen.LayerNorm(**_NORM)(x + drop(linen.Dense(size.hidden, **_DENSE)(wide)))

        slots = jnp.take_along_axis(x, batch["positions"][..., None], axis=1)
        slots = jax.nn.gelu(linen.Dense(size.hidden, **_DENSE)(slots), approximate=False)
        logits = jnp.einsum("bkd,bnd->bkn", linen.LayerNorm(**_NORM)(drop(slots)), x)
        bias = self.param("bias", linen.initializers.zeros, (size.max_positions,))
        logits = logits.astype(jnp.float32) + bias[batch["position_ids"]][:, None]
        owners = jnp.take_along_axis(segments, batch["positions"], axis=1)
        logits = jnp.where(owners[..., None] == segments[:, None], logits, -1e9)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return losses.mean(where=batch["is_target"])


def plain_step(size: Architecture, rate: float, mesh: AnyMesh) -> tuple[Any, Any]:
    """Returns the jitted step, and the jitted function that makes its first state from a batch."""
    model = PlainPert(size, rate)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, eps=1e-6))

    def start(batch: dict[str, Any]) -> Any:
        params = model.init(jax.random.key(0), batch)
        # These keys are the usual way to make dropout cheap on a TPU.
        return jax.random.key(1, impl="unsafe_rbg"), params, optimizer.init(params)

    def step(state: Any, batch: dict[str, Any]) -> Any:
        key, params, moments = state
        key, now = jax.random.split(key)
        loss, gradients = jax.value_and_grad(model.apply)(params, batch, rngs={"dropout": now})
        updates, moments = optimizer.update(gradients, moments, params)
        return (key, optax.apply_updates(params, updates), moments), loss

    whole = replicated(mesh)
    return (
        jax.jit(
            step, in_shardings=(whole, batch_sharding(mesh)), out_shardings=whole, donate_argnums=0
        ),
        jax.jit(start, out_shardings=whole),
    )
