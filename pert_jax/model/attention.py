"""Multi-head attention, with a kernel for each platform and length.

Shapes: b batch, h heads, n queries, m keys, e head size, c chunks of a sequence.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pert_jax.model import splash
from pert_jax.model.dropout import NO_DROPOUT, Dropout

MASKED = -1e9  # Finite, so that a query with nothing to attend to is uniform and not NaN
_LONGEST_DENSE = 512  # Up to this length, a layer computes all of its logits at once.
_QUERY_BLOCK = 256
_OUTSIDE = -1  # The segment of what a kernel pads a sequence with


def attend(
    query_bhne: jax.Array,
    key_bhme: jax.Array,
    value_bhme: jax.Array,
    segment_ids: jax.Array,
    window: int | None = None,
    dropout: Dropout = NO_DROPOUT,
) -> jax.Array:
    """softmax(Q K' / sqrt(e)) V within each segment, as [b, h, n, e].

    With a `window`, a query sees only the keys that are at most that far away.
    """
    length, head_width = query_bhne.shape[2:]
    inputs = query_bhne * head_width**-0.5, key_bhme, value_bhme, segment_ids
    if uses_dense_attention(length, window):
        return _dense(*inputs, window, dropout)
    if splash.is_available() and not dropout.rate:  # It has no dropout.
        return splash.attend(*inputs, window)
    if window is None or 3 * window > length:
        return _blockwise(*inputs, window, dropout)
    return _sliding_window(*inputs, window, dropout)


def uses_dense_attention(length: int, window: int | None) -> bool:
    """Whether a layer holds its [b, h, n, n] logits, and keeps them for the backward pass."""
    return length <= (_LONGEST_DENSE if window is None else min(4 * window, _LONGEST_DENSE))


def _dense(
    query_bhne: jax.Array,
    key_bhme: jax.Array,
    value_bhme: jax.Array,
    segment_ids: jax.Array,
    window: int | None,
    dropout: Dropout,
) -> jax.Array:
    is_visible_b1nm = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    if window is not None:
        places = jnp.arange(segment_ids.shape[1])
        is_visible_b1nm &= abs(places[:, None] - places) <= window
    return _softmax_attention(
        query_bhne, key_bhme, value_bhme, is_visible_b1nm, dropout, query_bhne.dtype
    )


def _blockwise(
    query_bhne: jax.Array,
    key_bhme: jax.Array,
    value_bhme: jax.Array,
    segment_ids: jax.Array,
    window: int | None,
    dropout: Dropout,
) -> jax.Array:
    """Takes one head's block of queries at a time. The backward pass recomputes the logits."""
    length = segment_ids.shape[1]
    segments_cbn = _chunked(segment_ids, 1, _QUERY_BLOCK, _OUTSIDE).swapaxes(0, 1)
    starts_c = _QUERY_BLOCK * jnp.arange(len(segments_cbn))

    def head(inputs: tuple[jax.Array, ...]) -> jax.Array:
        number, query_bne, key_bme, value_bme = inputs

        @jax.checkpoint
        def block(inputs: tuple[jax.Array, ...]) -> jax.Array:
            start, block_bne, segments_bn = inputs
            is_visible_bnm = segments_bn[:, :, None] == segment_ids[:, None, :]
            if window is not None:
                places_n = start + jnp.arange(_QUERY_BLOCK)
                is_visible_bnm &= abs(places_n[:, None] - jnp.arange(length)) <= window
            own = dropout.skip(number * length + start)
            return _softmax_attention(
                block_bne, key_bme, value_bme, is_visible_bnm, own, jnp.float32
            )

        blocks_cbne = _chunked(query_bne, 1, _QUERY_BLOCK).swapaxes(0, 1)
        output_bcne = jax.lax.map(block, (starts_c, blocks_cbne, segments_cbn)).swapaxes(0, 1)
        return jax.lax.collapse(output_bcne, 1, 3)[:, :length]

    by_head = (x.swapaxes(0, 1) for x in (query_bhne, key_bhme, value_bhme))
    return jax.lax.map(head, (jnp.arange(query_bhne.shape[1]), *by_head)).swapaxes(0, 1)


def _sliding_window(
    query_bhne: jax.Array,
    key_bhme: jax.Array,
    value_bhme: jax.Array,
    segment_ids: jax.Array,
    window: int,
    dropout: Dropout,
) -> jax.Array:
    """Each chunk of `window` queries sees the keys of its own chunk and of the two beside it."""

    def with_neighbours(x: jax.Array, axis: int, fill: int = 0) -> jax.Array:
        chunks = _pad(_chunked(x, axis, window, fill), axis, (1, 1), fill)
        count = chunks.shape[axis] - 2
        shifted = [jax.lax.slice_in_dim(chunks, n, n + count, axis=axis) for n in range(3)]
        return jnp.concatenate(shifted, axis + 1)

    segments_bcn = _chunked(segment_ids, 1, window, _OUTSIDE)
    segments_bcm = with_neighbours(segment_ids, 1, _OUTSIDE)
    is_visible_bcnm = segments_bcn[..., None] == segments_bcm[:, :, None, :]
    is_visible_bcnm &= abs(jnp.arange(window)[:, None] + window - jnp.arange(3 * window)) <= window
    output_bhcne = _softmax_attention(
        _chunked(query_bhne, 2, window),
        with_neighbours(key_bhme, 2),
        with_neighbours(value_bhme, 2),
        is_visible_bcnm[:, None],
        dropout,
        jnp.float32,
    )
    return jax.lax.collapse(output_bhcne, 2, 4)[:, :, : segment_ids.shape[1]]


def _softmax_attention(
    query_ne: jax.Array,
    key_me: jax.Array,
    value_me: jax.Array,
    is_visible_nm: jax.Array,
    dropout: Dropout,
    logits_dtype: DTypeLike,
) -> jax.Array:
    """softmax(Q K') V, over any leading axes.

    The order of the operations and their layouts were tuned with the TPU compiler.
    """
    dtype, head_width = query_ne.dtype, query_ne.shape[-1]
    logits_nm = jnp.einsum(
        "...ne,...me->...nm", query_ne, key_me, preferred_element_type=logits_dtype
    )

    # The mask is added and not selected, so that the backward pass does not need it.
    logits_nm += jnp.where(is_visible_nm, 0, MASKED).astype(logits_dtype)

    # The softmax is normalised only after the matmul with V, where the tensor is smaller.
    largest_n1 = jax.lax.stop_gradient(logits_nm).max(-1, keepdims=True)
    weights_nm = jnp.exp(logits_nm - largest_n1).astype(dtype)
    if dropout.rate or dtype == jnp.float32:
        denominator_n1 = weights_nm.sum(-1, jnp.float32)[..., None]
        output_ne = jnp.einsum("...nm,...me->...ne", dropout(weights_nm), value_me)
    else:
        # Append a column of ones to V, so that the same matmul yields the softmax denominator.
        # Padding V's kernel would be cheaper, but with FSDP it can crash the TPU compiler.
        both_ne = jnp.einsum("...nm,...me->...ne", weights_nm, _pad(value_me, -1, (0, 1), 1))
        output_ne, denominator_n1 = jnp.split(both_ne, [head_width], axis=-1)
    return (output_ne / denominator_n1.astype(jnp.float32)).astype(dtype)


def _chunked(x: jax.Array, axis: int, size: int, fill: int = 0) -> jax.Array:
    """Splits an axis into [chunks, size]."""
    x = _pad(x, axis, (0, -x.shape[axis] % size), fill)
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def _pad(x: jax.Array, axis: int, widths: tuple[int, int], fill: int) -> jax.Array:
    every = [(0, 0)] * x.ndim
    every[axis] = widths
    return jnp.pad(x, every, constant_values=fill)
