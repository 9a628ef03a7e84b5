"""A large corpus's batches come from lanes, so that a host reads only its own part."""

import itertools

import numpy as np
import pytest

from pert_jax.data import pipeline, store
from pert_jax.data.sequences import MixedSequences, PackedSequences, lane_starts, rows_by_lane
from pert_jax.runtime import storage, tensorflow

BATCH = 26
STARTS = lane_starts(8, BATCH, BATCH)


def numbered(folder, first=0):
    """Each sequence holds its own number. There are 2,600, in 100 blocks of unequal sizes."""
    cuts = np.sort(np.random.default_rng(0).choice(np.arange(1, 2600), 99, replace=False))
    parts = np.split(np.repeat(first + np.arange(2600), 4).reshape(-1, 4), cuts)
    folder = storage.path(folder)
    entries = store.write_file(folder, 0, ((0, part) for part in parts))
    return PackedSequences(store.Blocks.of(folder, entries), 4, 0.0)


def read(sequences, steps, first_step=0, rows=range(BATCH)):
    batches = rows_by_lane(sequences, 1, BATCH, first_step, np.array(rows, int), STARTS)
    return np.array([batch[:, 0] for batch in itertools.islice(batches, steps)])


def test_each_epoch_has_every_sequence_once_in_a_new_order(tmp_path):
    first, second = read(numbered(tmp_path), 200).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(2600))
    assert np.mean(first == second) < 0.05


@pytest.mark.parametrize("is_mixed", [False, True])
def test_any_host_and_any_resume_gets_its_rows_of_the_same_batches(tmp_path, is_mixed):
    sequences = numbered(tmp_path / "a")
    if is_mixed:
        sequences = MixedSequences([sequences, numbered(tmp_path / "b", 5000)], [3, 1])
    whole = read(sequences, 130)
    for step, rows in ((0, [0, 1, 2, 3, 20, 21]), (97, range(11, 26)), (100, [7]), (5, [])):
        assert np.array_equal(read(sequences, 130 - step, step, rows), whole[step:, list(rows)])
    assert np.mean(whole >= 5000) == pytest.approx(0.25 * is_mixed, abs=0.005)


def test_half_of_the_rows_take_half_of_the_blocks(tmp_path, monkeypatch):
    sequences, sizes, whole_read = numbered(tmp_path), [], store.Blocks.read

    def counted(self, number):
        values = whole_read(self, number)
        sizes.append(len(values) // 4)  # Threads read, and `+=` would lose some of their counts.
        return values

    monkeypatch.setattr(store.Blocks, "read", counted)
    read(sequences, 1000, rows=range(13))
    assert 1 <= sum(sizes) / (1000 * 13) < 1.2  # The rest is blocks that two lanes share.


def test_the_pipeline_has_no_tuner_to_wait_for_when_it_closes(tmp_path, monkeypatch):
    def options_as_a_batch(dataset):
        return [{"is_tuned": np.array(dataset.options().autotune.enabled)}]

    monkeypatch.setattr(tensorflow.data.Dataset, "as_numpy_iterator", options_as_a_batch)
    batches = pipeline.training_batches(numbered(tmp_path), lambda *_: {}, 0, 2, 0, slice(0, 2))
    assert list(batches) == [{"is_tuned": False}]
