"""A batch of packed sequences as TensorFlow tensors, before an objective corrupts it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from pert_jax.data import store
from pert_jax.runtime import tensorflow as tf

Tensor = Any
# `noise(draws, length)` returns new uniform numbers in [0, 1), as [batch, draws, length].
Noise = Callable[[int, int], Tensor]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Every field is a [batch, length] tensor. A sequence holds one or more whole examples:

                  [CLS] a b [SEP] c [SEP] [CLS] d [SEP] [PAD]
    type_ids        0   0 0   0   1   1     0   0   0     0
    position_ids    0   1 2   3   4   5     0   1   2     0
    segment_ids     1   1 1   1   1   1     2   2   2     0
    """

    ids: Tensor
    type_ids: Tensor
    position_ids: Tensor
    segment_ids: Tensor
    is_text: Tensor  # It is false for special tokens and for padding.
    starts_word: Tensor
    starts_sentence: Tensor

    @classmethod
    def of(cls, packed: Tensor) -> "Layout":
        """Decodes the stored integers, which have an id in the low bits and flags above it."""

        def flag(bits: int) -> Tensor:
            return tf.bitwise.bitwise_and(packed, bits) > 0

        is_real = as_int(flag(store.TEXT | store.SPECIAL))
        example, example_starts = runs(flag(store.FIRST))
        flat_index = tf.reshape(tf.range(tf.size(packed)), tf.shape(packed))
        return cls(
            ids=tf.bitwise.bitwise_and(packed, store.ID_MASK),
            type_ids=as_int(flag(store.SECOND)),
            position_ids=(flat_index - tf.gather(example_starts, example)) * is_real,
            segment_ids=(example - example[:, :1] + 1) * is_real,
            is_text=flag(store.TEXT),
            starts_word=flag(store.WORD),
            starts_sentence=flag(store.SENTENCE),
        )


def runs(starts: Tensor) -> tuple[Tensor, Tensor]:
    """Numbers the runs of tokens, such as words, that begin where `starts` is true.

    Returns each token's run, counted from 1 across the whole batch, and each run's first index in
    the flattened batch. The batch's size comes last, so a run's length is a difference.
    """
    flat = tf.reshape(starts, [-1])
    begins = tf.concat([[0], as_int(tf.where(flat)[:, 0]), [tf.size(flat)]], 0)
    return tf.reshape(tf.cumsum(as_int(flat)), tf.shape(starts)), begins


def as_int(values: Tensor) -> Tensor:
    return tf.cast(values, tf.int32)
