"""The tf.data pipeline: packed sequences in, corrupted batches out.

A sequence's random numbers depend only on the seed and on its number in the run. So a batch is the
same after a resume, and whichever host builds each of its rows.
"""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

import numpy as np

from pert_jax.data.layout import Layout, Noise, Tensor
from pert_jax.data.sequences import Sequences, rows_by_lane
from pert_jax.runtime import tensorflow as tf

Batch = dict[str, np.ndarray]
Corruption = Callable[[Layout, Noise], dict[str, Tensor]]
Rows = slice | np.ndarray  # These are the rows of a batch that one host builds, ascending.

_EVALUATION_SEED = 20_220_314  # Runs with different seeds are scored on the same examples.
_PHILOX = 1  # This generator is counter-based, so it can jump to any sequence's numbers.
_BATCHES_AHEAD = 8


def training_batches(
    sequences: Sequences,
    corrupt: Corruption,
    seed: int,
    batch_size: int,
    first_step: int,
    own: Rows,
    lanes: Sequence[int] = (),
) -> Generator[Batch, None, None]:
    """Yields this host's `own` rows of every batch from `first_step` on.

    `lanes` are the rows at which the batch's lanes start, if it has several.
    """
    rows = np.r_[own]  # This turns a slice into its indices.
    real = rows[rows < batch_size]  # Any others pad the batch, so that the devices divide it.
    batches = rows_by_lane(sequences, seed, batch_size, first_step, real, lanes or (0,))
    padded = (np.pad(batch, [(0, len(rows) - len(real)), (0, 0)]) for batch in batches)
    numbers = itertools.count(first_step * batch_size, batch_size)
    return _corrupted(zip(numbers, padded, strict=False), corrupt, seed, rows, sequences.seq_len)


def with_position_offsets(corrupt: Corruption, positions: int) -> Corruption:
    """Starts each sequence's positions at a random offset, so that short ones train them all."""

    def corrupt_and_offset(layout: Layout, noise: Noise) -> dict[str, Tensor]:
        corrupted = corrupt(layout, noise)
        choices = positions - layout.ids.shape[1] + 1
        offsets = tf.cast(noise(1, 1)[:, 0] * choices, tf.int32)  # [batch, 1]
        position_ids = corrupted.get("position_ids", layout.position_ids)
        return corrupted | {"position_ids": position_ids + offsets}

    return corrupt_and_offset


def evaluation_batches(
    sequences: Sequences, corrupt: Corruption, count: int, batch_size: int, own: Rows
) -> list[Batch]:
    """Returns a fixed sample of at most `count` sequences, which is the same at any batch size."""
    rows = np.r_[own]
    sample = next(sequences.batches(_EVALUATION_SEED, min(count, len(sequences))))
    sample = np.pad(sample, [(0, -len(sample) % batch_size), (0, 0)])
    numbered = [(first, sample[first + rows]) for first in range(0, len(sample), batch_size)]
    return list(_corrupted(numbered, corrupt, _EVALUATION_SEED, rows, sequences.seq_len))


def _corrupted(
    numbered: Iterable[tuple[int, np.ndarray]],
    corrupt: Corruption,
    seed: int,
    rows: np.ndarray,
    seq_len: int,
) -> Generator[Batch, None, None]:
    """Runs `corrupt` on several batches at once, and yields them in order.

    For each batch, `numbered` has the number of its row 0 in the run, and [rows, seq_len] tokens.
    """
    failures: list[Exception] = []

    def read() -> Iterator[tuple[int, np.ndarray]]:
        try:
            yield from numbered
        except Exception as error:  # tf.data would wrap it, so it is raised below instead.
            failures.append(error)

    def build(first: Tensor, packed: Tensor) -> dict[str, Tensor]:
        layout = Layout.of(packed)
        return {
            "original_ids": layout.ids,
            "starts_word": layout.starts_word,
            "is_text": layout.is_text,
            "type_ids": layout.type_ids,
            "position_ids": layout.position_ids,
            "segment_ids": layout.segment_ids,
            **corrupt(layout, _noise(seed, first, rows)),
        }

    signature = (tf.TensorSpec([], tf.int64), tf.TensorSpec((len(rows), seq_len), tf.int32))
    options = tf.untuned_options()
    options.threading.max_intra_op_parallelism = 1  # Each op is too small to split.
    # The parallel map works ahead by itself. A prefetch stage would warn at every slow step.
    options.experimental_optimization.inject_prefetch = False
    build = tf.autograph.experimental.do_not_convert(build)
    dataset = tf.data.Dataset.from_generator(read, output_signature=signature)
    dataset = dataset.map(build, num_parallel_calls=_BATCHES_AHEAD, deterministic=True)
    yield from dataset.with_options(options).as_numpy_iterator()
    if failures:
        raise failures[0]


def _noise(seed: int, first: Tensor, rows: np.ndarray) -> Noise:
    """Each call of the result is a new stream, in which every sequence has its own stretch."""
    streams = itertools.count()
    consecutive_rows = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)

    def draw(draws: int, length: int) -> Tensor:
        stride = (draws * length + 3) // 4  # Philox gives four numbers for each counter value.
        key, stream = tf.constant([seed], tf.uint64), tf.constant(next(streams), tf.int64)
        values = []
        for run in consecutive_rows:
            counter = tf.cast(tf.stack([(first + int(run[0])) * stride, stream]), tf.uint64)
            values.append(
                tf.raw_ops.StatelessRandomUniformV2(
                    shape=[len(run), 4 * stride], key=key, counter=counter, alg=_PHILOX
                )
            )
        return tf.reshape(tf.concat(values, 0)[:, : draws * length], [len(rows), draws, length])

    return draw
