"""Whole-word N-gram selection: which tokens an objective corrupts.

For one example of N tokens, the method is:

1. Cut its words into consecutive spans, each of 1, 2, 3 or 4 words with the given probabilities.
2. Visit the spans in a random order.
3. Select each span's words from left to right, until a word would take the number of selected
   tokens past floor(rate * N).

tf.data runs this on a whole batch of packed examples at once, so the loops below are cumulative
sums. Read tests/objectives/plain_perlm.py first: it is the same method as plain Python loops.
Shapes: b batch, n tokens, k slots, s spans of a sequence.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from pert_jax.data.layout import Layout, Noise, Tensor, as_int, runs
from pert_jax.runtime import tensorflow as tf

_RANDOM_BITS = 18  # The low bits of a sort key. The 13 bits above them hold a group's number.


def select(
    layout: Layout, noise: Noise, rate: float, span_weights: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Returns two [b, n] masks: the selected tokens, and the first token of every span."""
    length_draw, order_draw = tf.unstack(noise(2, layout.ids.shape[1]), axis=1)
    starts_span = _cut_into_spans(layout, length_draw, span_weights)

    # Think of each example's text as laid out again, with its spans in their random order.
    # A token is selected if its word then ends within the example's budget:
    #     spans, in their random order    [sat] [the hedge-hog] [down]
    #     word_end, in tokens               1     2      4        5
    # With a budget of 3 tokens, "sat" and "the" are selected.

    # `text_before` counts the text tokens before each index of the flattened batch.
    text_before = tf.concat([[0], tf.cumsum(tf.reshape(as_int(layout.is_text), [-1]))], 0)
    word, word_starts = runs(layout.starts_word)
    word_end = tf.gather(tf.gather(text_before, word_starts[1:]), word)
    word_end += _shift_to_random_order(layout, starts_span, text_before, order_draw)

    example, example_starts = runs((layout.position_ids == 0) & (layout.segment_ids > 0))
    lengths = tf.math.unsorted_segment_sum(
        as_int(layout.segment_ids > 0), example, tf.size(example_starts)
    )
    budget_end = tf.gather(text_before, example_starts) + budget(lengths, rate)
    return layout.is_text & (word_end <= tf.gather(budget_end, example)), starts_span


def budget(length: Any, rate: float) -> Any:
    """Returns floor(rate * length), in integers: in floats, 0.15 * 20 may fall short of 3."""
    return length * round(rate * 10_000) // 10_000


def slot_count(seq_len: int, rate: float) -> int:
    """Returns k: a sequence has one slot for each token that could be selected."""
    return max(budget(seq_len, rate), 1)


def to_slots(is_selected: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns [b, k] the selected positions from left to right, and which slots are in use."""
    found = as_int(tf.where(is_selected))  # [selected, 2]: the sequence and the position
    counts = tf.reduce_sum(as_int(is_selected), 1)
    slots = tf.range(tf.shape(found)[0]) - tf.gather(tf.cumsum(counts, exclusive=True), found[:, 0])
    shape = [tf.shape(is_selected)[0], count]
    positions = tf.scatter_nd(tf.stack([found[:, 0], slots], 1), found[:, 1], shape)
    return positions, tf.range(count) < counts[:, None]


def random_order(groups: Tensor, is_member: Tensor, draw: Tensor) -> Tensor:
    """Returns the indices that sort each row by group and then by `draw`, with non-members last."""
    keys = tf.bitwise.left_shift(groups, _RANDOM_BITS) + as_int(draw * (1 << _RANDOM_BITS))
    keys = tf.where(is_member, keys, tf.int32.max)
    return tf.math.top_k(-keys, tf.shape(keys)[1]).indices


def excluding(layout: Layout, is_excluded: Tensor) -> Layout:
    """Returns a layout in which `select` passes over these tokens, which are whole words."""
    return dataclasses.replace(
        layout, is_text=layout.is_text & ~is_excluded, starts_word=layout.starts_word & ~is_excluded
    )


def _cut_into_spans(layout: Layout, draw: Tensor, weights: Sequence[float]) -> Tensor:
    """Returns [b, n] which tokens start a span. A span never crosses a special token."""
    batch_size, length = tf.shape(draw)[0], draw.shape[1]
    thresholds = np.cumsum(weights)[:-1] / sum(weights)
    words_per_span = sum((as_int(draw >= at) for at in thresholds), tf.ones_like(draw, tf.int32))
    # Words are numbered across the batch, with room for `length` + 1 in each sequence.
    offsets = tf.range(batch_size)[:, None] * (length + 1)
    first_words = tf.minimum(tf.cumsum(words_per_span, 1), length) + offsets
    opens = tf.math.unsorted_segment_max(words_per_span, first_words, batch_size * (length + 1)) > 0
    words = tf.cumsum(as_int(layout.starts_word), 1, exclusive=True) + offsets
    after_special = ~tf.pad(layout.is_text[:, :-1], [[0, 0], [1, 0]])
    return layout.starts_word & (tf.gather(opens, words) | after_special)


def _shift_to_random_order(
    layout: Layout, starts_span: Tensor, text_before: Tensor, draw: Tensor
) -> Tensor:
    """Returns [b, n] how far each token's span moves when its example's spans are reordered.

    Distances count text tokens, as `text_before` does for each index of the flattened batch.
    """
    # List each sequence's spans, and sort the list by example and then at random.
    span, span_starts = runs(starts_span)
    counts_b1 = tf.reduce_sum(as_int(starts_span), 1, keepdims=True)
    columns_s = tf.range(tf.maximum(tf.reduce_max(counts_b1), 1))
    exists_bs = columns_s < counts_b1
    spans_bs = (tf.cumsum(counts_b1, exclusive=True) + columns_s + 1) * as_int(exists_bs)
    examples_bs = tf.gather(tf.reshape(layout.segment_ids, [-1]), tf.gather(span_starts, spans_bs))
    order_bs = random_order(examples_bs, exists_bs, draw[:, : tf.size(columns_s)])
    spans_bs = tf.gather(spans_bs, order_bs, batch_dims=1)

    # A span's new start is the sum of the sizes of the spans before it in that list.
    old_start = tf.gather(text_before, span_starts)
    sizes_bs = tf.gather(old_start[1:] - old_start[:-1], spans_bs) * as_int(exists_bs)
    new_start = tf.math.unsorted_segment_max(
        tf.cumsum(tf.reshape(sizes_bs, [-1]), exclusive=True),
        tf.reshape(spans_bs, [-1]),
        tf.size(span_starts),
    )
    return tf.gather(tf.maximum(new_start, 0) - old_start, span)
