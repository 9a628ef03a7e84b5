"""Fused attention on an NVIDIA GPU. Shapes: b batch, h heads, n queries, m keys, e head size."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pert_jax.model.devices import on_own_sequences

ALIGNMENT = 8  # Lengths and head sizes are multiples of this.
_WIDEST_HEAD = 128


def obstacle(dtype: DTypeLike, head_width: int) -> str:
    """Says why cuDNN cannot serve, if it cannot."""
    if dtype != jnp.bfloat16:
        return "cuDNN needs bfloat16"
    if head_width % ALIGNMENT or head_width > _WIDEST_HEAD:
        return f"cuDNN cannot take heads of width {head_width}"
    return ""


@on_own_sequences
def attend(
    query_bhne: jax.Array, key_bhme: jax.Array, value_bhme: jax.Array, is_visible_b1nm: jax.Array
) -> jax.Array:
    """The queries are scaled already. An axis of chunks may follow the heads'.

    cuDNN knows neither segments nor two-sided windows, so it gets a mask, which all heads share.
    """
    inputs = [jnp.moveaxis(x, 1, -2) for x in (query_bhne, key_bhme, value_bhme)]
    query_bnhe, key_bmhe, value_bmhe = (jax.lax.collapse(x, 0, x.ndim - 3) for x in inputs)
    mask_b1nm = is_visible_b1nm.reshape(-1, 1, *is_visible_b1nm.shape[-2:])
    output_bnhe = jax.nn.dot_product_attention(
        query_bnhe, key_bmhe, value_bmhe, mask=mask_b1nm, scale=1.0, implementation="cudnn"
    )
    return jnp.moveaxis(output_bnhe.reshape(inputs[0].shape), -2, 1)
