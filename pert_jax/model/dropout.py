"""Dropout that costs two integer operations per element.

Each vector along the last axis gets one well-mixed random number, and each column a fixed odd
multiplier. An element is dropped when their product, modulo 2**32, is small. That is cheap enough
to fuse into its consumer and to recompute in the backward pass. A sequence's masks depend on its
seed alone, so they are the same on any mesh and with any accumulation.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct


@struct.dataclass
class Dropout:
    """`Dropout()` drops nothing. `Dropout(rate, seeds)` takes one random uint32 per sequence."""

    rate: float = struct.field(pytree_node=False, default=0.0)
    seeds: Any = None

    def fork(self, number: int) -> "Dropout":
        """Returns an independent stream. Each place that drops uses its own."""
        if not self.rate:
            return self
        return Dropout(self.rate, _mix(self.seeds ^ _mix(np.array([number + 1], np.uint32))))

    def skip(self, vectors: jax.Array) -> "Dropout":
        """Returns the dropout of the part of an array that starts after so many vectors."""
        return Dropout(self.rate, self.seeds + vectors.astype(jnp.uint32)) if self.rate else self

    def __call__(self, x: jax.Array) -> jax.Array:
        """x: [batch, ..., columns]."""
        if not self.rate:
            return x
        inner = x.shape[1:-1]
        vectors = jnp.arange(math.prod(inner), dtype=jnp.uint32).reshape(inner)
        numbers = _mix(self.seeds.reshape(-1, *[1] * len(inner)) + vectors)
        multipliers = _mix(np.arange(1, x.shape[-1] + 1, dtype=np.uint32)) | 1
        is_kept = numbers[..., None] * multipliers >= np.uint32(self.rate * 2**32)
        return jnp.where(is_kept, x * (1 / (1 - self.rate)), 0)


NO_DROPOUT = Dropout()


def _mix(x: Any) -> Any:
    """MurmurHash3's finaliser: each input bit flips about half of the output bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
