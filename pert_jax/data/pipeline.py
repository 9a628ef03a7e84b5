"""The tf.data pipeline: packed sequences in, corrupted batches out, as a function of the step."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

import numpy as np

from pert_jax.data.lanes import rows_by_lane
from pert_jax.data.layout import Layout, Noise, Tensor
from pert_jax.data.mixture import Sequences
from pert_jax.runtime import tensorflow as tf

Batch = dict[str, np.ndarray]
Corruption = Callable[[Layout, Noise], dict[str, Tensor]]
Rows = slice | np.ndarray  # Of a batch, ascending

_EVALUATION_SEED = 20_220_314  # Not the run's seed, so that runs are scored on the same examples
_PHILOX = 1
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
    """This host's `own` rows of every batch from `first_step` on. Those past its end are padding.

    `lanes` are the rows at which the batch's lanes start, if it has several.
    """
    rows = np.r_[own]
    real = rows[rows < batch_size]
    batches = rows_by_lane(sequences, seed, batch_size, first_step, real, lanes or (0,))
    padded = (np.pad(batch, [(0, len(rows) - len(real)), (0, 0)]) for batch in batches)
    numbered = zip(itertools.count(first_step * batch_size, batch_size), padded)
    return _corrupted(numbered, corrupt, seed, rows, sequences.seq_len)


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
    """A fixed sample of at most `count` sequences, the same at any batch size. Zeros pad it."""
    sample, rows = next(sequences.batches(_EVALUATION_SEED, min(count, len(sequences)))), np.r_[own]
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
    """`numbered` holds those `rows` of each batch, with its first row's number in the whole run."""
    failures: list[Exception] = []

    def read() -> Iterator[tuple[int, np.ndarray]]:
        try:
            yield from numbered
        except Exception as error:  # tf.data would bury it in an error of its own.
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
    options.threading.max_intra_op_parallelism = 1  # Batches in parallel, not each small op
    # The parallel map works ahead by itself. A prefetch stage would warn at every slow step.
    options.experimental_optimization.inject_prefetch = False
    dataset = (
        tf.data.Dataset.from_generator(read, output_signature=signature)
        .map(
            tf.autograph.experimental.do_not_convert(build),
            num_parallel_calls=_BATCHES_AHEAD,
            deterministic=True,
        )
        .with_options(options)
    )
    yield from dataset.as_numpy_iterator()
    if failures:
        raise failures[0]


def _noise(seed: int, first: Tensor, rows: np.ndarray) -> Noise:
    """A sequence's random numbers depend on its number alone, whichever host builds it."""
    streams, runs = itertools.count(), np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)

    def draw(draws: int, length: int) -> Tensor:
        counts_per_sequence = -(-draws * length // 4)  # Philox gives four numbers per count
        stream = tf.constant(next(streams), tf.int64)
        values = [
            tf.raw_ops.StatelessRandomUniformV2(
                shape=[len(run), 4 * counts_per_sequence],
                key=tf.constant([seed], tf.uint64),
                counter=tf.cast(
                    tf.stack([(first + int(run[0])) * counts_per_sequence, stream]), tf.uint64
                ),
                alg=_PHILOX,
            )
            for run in runs
        ]
        return tf.reshape(tf.concat(values, 0)[:, : draws * length], [len(rows), draws, length])

    return draw
