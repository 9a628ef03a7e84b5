"""Multi-head attention, with a kernel for each platform and length.

Shapes: b batch, h heads, n queries, m keys, e head size, c chunks of a sequence.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pert_jax.model import cudnn, devices, splash
from pert_jax.model.dropout import NO_DROPOUT, Dropout

MASKED = -1e9  # Finite, so that a query with nothing to attend to is uniform and not NaN
_LONGEST_DENSE = 512  # Up to this length, a layer computes all of its logits at once.
_QUERY_BLOCK = 256
_OUTSIDE = -1  # The segment of what a kernel pads a sequence with

Kernel = Callable[..., jax.Array]  # It takes queries, keys, values and what each query can see.


def attend(
    query_bhne: jax.Array,
    key_bhme: jax.Array,
    value_bhme: jax.Array,
    segment_ids: jax.Array,
    window: int | None = None,
    dropout: Dropout = NO_DROPOUT,
    is_fused: bool = False,
    bias_hnm: jax.Array | None = None,
) -> jax.Array:
    """softmax(Q K' / sqrt(e)) V within each segment, as [b, h, n, e].

    With a `window`, a query sees only the keys that are at most that far away.
    With `is_fused`, the accelerator's own kernel is used wherever it can serve.
    A `bias_hnm` is added to the logits. It is as large as they are, so attention is then dense.
    """
    length, head_width = query_bhne.shape[2:]
    inputs = query_bhne * head_width**-0.5, key_bhme, value_bhme, segment_ids, window
    if bias_hnm is not None:
        return _dense(
            *inputs, functools.partial(_softmax_attention, dropout=dropout, bias_nm=bias_hnm)
        )
    if is_fused and not obstacle_to_fusing(query_bhne.dtype, head_width, length, dropout.rate):
        return splash.attend(*inputs) if devices.platform() == "tpu" else _by_cudnn(*inputs)
    plain = functools.partial(_softmax_attention, dropout=dropout)
    if uses_dense_attention(length, window):
        return _dense(*inputs, plain)
    if window is None or 3 * window > length:
        return _blockwise(*inputs, dropout)
    return _sliding_window(*inputs[:4], window, window, plain)


def obstacle_to_fusing(dtype: DTypeLike, head_width: int, length: int, dropout: float) -> str:
    """Says why the devices in use have no fused kernel for this attention, if they have none."""
    if devices.platform() == "cpu":
        return "a CPU has no fused kernel"
    if dropout:
        return "the fused kernel has no dropout"
    if devices.platform() == "tpu":
        return f"splash is for {splash.SHORTEST} tokens or more" * (length < splash.SHORTEST)
    return cudnn.obstacle(dtype, head_width)


def uses_dense_attention(length: int, window: int | None) -> bool:
    """Whether plain attention holds its [b, h, n, n] weights, until the backward pass."""
    return length <= (_LONGEST_DENSE if window is None else min(4 * window, _LONGEST_DENSE))


def _by_cudnn(
    query_bhne: jax.Array,
    key_bhme: jax.Array,
    value_bhme: jax.Array,
    segment_ids: jax.Array,
    window: int | None,
) -> jax.Array:
    vectors, length = (query_bhne, key_bhme, value_bhme), segment_ids.shape[1]
    if window is not None and length > 4 * window:
        chunk = window + -window % cudnn.ALIGNMENT
        return _sliding_window(*vectors, segment_ids, window, chunk, cudnn.attend)
    extra = 0, -length % cudnn.ALIGNMENT
    query_bhne, key_bhme, value_bhme = (_pad(x, 2, extra, 0) for x in vectors)
    segment_ids = _pad(segment_ids, 1, extra, _OUTSIDE)
    return _dense(query_bhne, key_bhme, value_bhme, segment_ids, window, cudnn.attend)[
        :, :, :length
    ]


def _dense(
    query_bhne: jax.Array,
    key_bhme: jax.Array,
    value_bhme: jax.Array,
    segment_ids: jax.Array,
    window: int | None,
    kernel: Kernel,
) -> jax.Array:
    is_visible_b1nm = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    if window is not None:
        places = jnp.arange(segment_ids.shape[1])
        is_visible_b1nm &= abs(places[:, None] - places) <= window
    return kernel(query_bhne, key_bhme, value_bhme, is_visible_b1nm)


def _blockwise(
    query_bhne: jax.Array,
    key_bhme: jax.Array,
    value_bhme: jax.Array,
    segment_ids: jax.Array,
    window: int | None,
    dropout: Dropout,
) -> jax.Array:
    """Takes a block of queries at a time. The backward pass recomputes the logits."""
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
            return _softmax_attention(block_bne, key_bme, value_bme, is_visible_bnm, own)

        blocks_cbne = _chunked(query_bne, 1, _QUERY_BLOCK).swapaxes(0, 1)
        output_bcne = jax.lax.map(block, (starts_c, blocks_cbne, segments_cbn)).swapaxes(0, 1)
        return jax.lax.collapse(output_bcne, 1, 3)[:, :length]

    numbers_h = jnp.arange(query_bhne.shape[1])
    by_head = numbers_h, *(x.swapaxes(0, 1) for x in (query_bhne, key_bhme, value_bhme))
    # One head's block fits a CPU's or a TPU's fast memory. A GPU needs all of them to stay busy.
    is_gpu = devices.platform() == "gpu"
    return (jax.vmap(head)(by_head) if is_gpu else jax.lax.map(head, by_head)).swapaxes(0, 1)


def _sliding_window(
    query_bhne: jax.Array,
    key_bhme: jax.Array,
    value_bhme: jax.Array,
    segment_ids: jax.Array,
    window: int,
    chunk: int,
    kernel: Kernel,
) -> jax.Array:
    """Each `chunk` of queries, which is no shorter than the window, meets three chunks of keys."""

    def with_neighbours(x: jax.Array, axis: int, fill: int = 0) -> jax.Array:
        chunks = _pad(_chunked(x, axis, chunk, fill), axis, (1, 1), fill)
        count = chunks.shape[axis] - 2
        shifted = [jax.lax.slice_in_dim(chunks, n, n + count, axis=axis) for n in range(3)]
        return jnp.concatenate(shifted, axis + 1)

    segments_bcn = _chunked(segment_ids, 1, chunk, _OUTSIDE)
    segments_bcm = with_neighbours(segment_ids, 1, _OUTSIDE)
    is_visible_bcnm = segments_bcn[..., None] == segments_bcm[:, :, None, :]
    is_visible_bcnm &= abs(jnp.arange(chunk)[:, None] + chunk - jnp.arange(3 * chunk)) <= window
    output_bhcne = kernel(
        _chunked(query_bhne, 2, chunk),
        with_neighbours(key_bhme, 2),
        with_neighbours(value_bhme, 2),
        is_visible_bcnm[:, None],
    )
    return jax.lax.collapse(output_bhcne, 2, 4)[:, :, : segment_ids.shape[1]]


def _softmax_attention(
    query_ne: jax.Array,
    key_me: jax.Array,
    value_me: jax.Array,
    is_visible_nm: jax.Array,
    dropout: Dropout,
    bias_nm: jax.Array | None = None,
) -> jax.Array:
    """softmax(Q K') V, over any leading axes.

    The softmax is normalised only after the matmul with V, where the tensor is smaller.
    """
    dtype, head_width = query_ne.dtype, query_ne.shape[-1]
    weights_nm = _unnormalised_weights(query_ne, key_me, is_visible_nm, bias_nm)
    if devices.platform() == "tpu" and dtype != jnp.float32 and not dropout.rate:
        # Append a column of ones to V, so that the same matmul yields the softmax denominator.
        # Padding V's kernel would be cheaper, but with FSDP it can crash the TPU compiler.
        both_ne = jnp.einsum("...nm,...me->...ne", weights_nm, _pad(value_me, -1, (0, 1), 1))
        output_ne, denominator_n1 = jnp.split(both_ne, [head_width], axis=-1)
    else:
        denominator_n1 = weights_nm.sum(-1, jnp.float32)[..., None]
        output_ne = jnp.einsum("...nm,...me->...ne", dropout(weights_nm), value_me)
    return (output_ne / denominator_n1.astype(jnp.float32)).astype(dtype)


_logits = functools.partial(jnp.einsum, "...ne,...me->...nm")


@jax.custom_jvp
def _unnormalised_weights(
    query_ne: jax.Array, key_me: jax.Array, is_visible_nm: jax.Array, bias_nm: jax.Array | None
) -> jax.Array:
    """The logits are float32, because bfloat16 would round one of 70 by up to a quarter."""
    logits_nm = _logits(query_ne, key_me, preferred_element_type=jnp.float32)
    logits_nm += jnp.where(is_visible_nm, 0 if bias_nm is None else bias_nm, MASKED)
    return jnp.exp(logits_nm - logits_nm.max(-1, keepdims=True)).astype(query_ne.dtype)


@_unnormalised_weights.defjvp
def _weights_jvp(
    inputs: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """The backward pass keeps only the weights, and multiplies in the compute type.

    The largest logit counts as a constant, because normalising cancels it.
    """
    (query_ne, key_me, *_), weights_nm = inputs, _unnormalised_weights(*inputs)
    change_nm = _logits(tangents[0], key_me) + _logits(query_ne, tangents[1])
    if tangents[3] is not None:
        change_nm += tangents[3].astype(change_nm.dtype)
    return weights_nm, weights_nm * change_nm


def _chunked(x: jax.Array, axis: int, size: int, fill: int = 0) -> jax.Array:
    """Splits an axis into [chunks, size]."""
    x = _pad(x, axis, (0, -x.shape[axis] % size), fill)
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def _pad(x: jax.Array, axis: int, widths: tuple[int, int], fill: int) -> jax.Array:
    every = [(0, 0)] * x.ndim
    every[axis] = widths
    return jnp.pad(x, every, constant_values=fill)
