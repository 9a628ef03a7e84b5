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
    """Every field is a [batch, length] tensor. A sequence holds one or more whole examples."""

    ids: Tensor
    type_ids: Tensor
    position_ids: Tensor  # From the example's first token
    segment_ids: Tensor  # The example's number in its sequence, from 1; 0 for padding
    is_text: Tensor  # False for special tokens and for padding
    starts_word: Tensor
    starts_sentence: Tensor

    @classmethod
    def of(cls, packed: Tensor) -> "Layout":
        def flag(bits: int) -> Tensor:
            return tf.bitwise.bitwise_and(packed, bits) > 0

        is_real, starts_example = as_int(flag(store.TEXT | store.SPECIAL)), flag(store.FIRST)
        flat_index = tf.reshape(tf.range(tf.size(packed)), tf.shape(packed))
        example, example_starts = runs(starts_example)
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
