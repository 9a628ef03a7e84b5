"""Long attention on a TPU, by JAX's splash kernel. Shapes: b batch, h heads, n tokens, e width."""

import jax
import jax.numpy as jnp

from pert_jax.model.devices import on_own_sequences

SHORTEST = 256  # Below this, padding to its blocks costs more than the kernel can save.
_LANES = 128  # The kernel's blocks are multiples of this.
_GLOBAL_BLOCK = 512


def block_size(length: int, window: int | None) -> int:
    """Small blocks are slow, so a global layer has a few equal ones, and is padded to fill them."""
    if window is not None:
        return _LANES
    blocks = 1 if length < 2 * _GLOBAL_BLOCK else -(-length // _GLOBAL_BLOCK)
    return -(-length // (blocks * _LANES)) * _LANES


def attend(
    query_bhne: jax.Array,
    key_bhne: jax.Array,
    value_bhne: jax.Array,
    segment_ids: jax.Array,
    window: int | None,
    interpret: bool = False,
) -> jax.Array:
    """The queries are scaled already. `interpret` runs the kernel on any device."""
    # Pallas takes a second to import, which other platforms need not wait for.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, heads, length, _ = query_bhne.shape
    block = block_size(length, window)
    extra = -length % block
    shape = length + extra, length + extra
    mask = splash.FullMask(shape) if window is None else splash.LocalMask(shape, (window,) * 2, 0)
    # JAX caches the kernel's tables, so they must be concrete.
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * heads),
            block_sizes=splash.BlockSizes(block, block, block, block, block, block, block, block),
            interpret=interpret,
        )

    @on_own_sequences
    @jax.vmap
    def sequences(
        query_hne: jax.Array, key_hne: jax.Array, value_hne: jax.Array, segments_n: jax.Array
    ) -> jax.Array:
        padded = (jnp.pad(x, [(0, 0), (0, extra), (0, 0)]) for x in (query_hne, key_hne, value_hne))
        segments_n = jnp.pad(segments_n.astype(jnp.int32), (0, extra), constant_values=-1)
        return kernel(*padded, splash.SegmentIds(segments_n, segments_n))[:, :length]

    return sequences(query_bhne, key_bhne, value_bhne, segment_ids)
