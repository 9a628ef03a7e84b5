"""The laptop config's benchmarks, with made-up runs: each side must be charged its own time."""

import itertools
import os

import pytest

from benchmarks import laptop, training_runs
from benchmarks.measuring import Folders
from pert_jax.errors import Interrupted

RUN_SECONDS, PEER_TOKENS_A_SECOND = 600, 20_480


@pytest.fixture
def runs(monkeypatch):
    """Holds each run's settings by its folder's name. Every run moves a made-up CPU clock."""
    trained, clock = {}, [0]

    def train(settings, folder):
        trained[folder.name] = settings
        clock[0] += RUN_SECONDS
        return {"tokens_per_second": PEER_TOKENS_A_SECOND * laptop.core_count()}

    def compared(_, name, models, tasks, keys, seeds=3):
        values = [0.5, 0.6, 0.7][:seeds]
        scores = {task: {"score": "accuracy", "values": values} for task in tasks}
        return [{"tasks": scores, "average_by_seed": values} for _ in models]

    monkeypatch.setattr(training_runs, "train", train)
    monkeypatch.setattr(laptop, "compared", compared)
    monkeypatch.setattr(os, "times", lambda: (clock[0] / 2, 0, clock[0] / 2, 0, 0))
    return trained


def test_a_stopped_attempt_counts_and_a_finished_run_costs_no_more(runs, tmp_path, monkeypatch):
    folders, train = Folders(tmp_path / "data", tmp_path), training_runs.train

    def stopped(*arguments):
        train(*arguments)
        raise Interrupted("Stopped.")

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(training_runs, "train", stopped)
        list(laptop.bert_tiny_rows(folders))
    hours = [next(laptop.bert_tiny_rows(folders)).ours for _ in range(2)]
    assert hours == [2 * RUN_SECONDS / 3600] * 2


def test_a_resumed_benchmark_keeps_its_peer(runs, tmp_path, monkeypatch):
    times, overhead = os.times, itertools.count()
    monkeypatch.setattr(os, "times", lambda: (next(overhead), *times()[1:]))
    folders = Folders(tmp_path / "data", tmp_path)
    first, second = (list(laptop.long_chinese_rows(folders)) for _ in range(2))
    assert first == second and len(runs) == 3  # Ours, the peer's trial and the peer


def test_the_chinese_peer_trains_for_as_long_as_our_whole_run(runs, tmp_path):
    time, *_ = laptop.chinese_rows(Folders(tmp_path / "data", tmp_path))
    _, shipped, *_, peer = runs.values()
    tokens = peer.train.steps * peer.train.batch_size * peer.data.seq_len
    assert tokens == RUN_SECONDS * PEER_TOKENS_A_SECOND and time.ours == time.peer == 10
    assert (peer.matching.weight, peer.model.init, peer.model.heads) == (0, "neighbour", 4)
    assert shipped.model == peer.model and shipped.matching.weight > 0


def test_masking_alone_differs_only_in_its_objective(runs, tmp_path):
    list(laptop.shuffling_rows(Folders(tmp_path / "data", tmp_path)))
    both, masking = runs.values()
    assert (both.objective, masking.objective) == ("perlm+mlm", "mlm")
    for section in ("data", "model", "train", "mlm", "matching"):
        assert getattr(both, section) == getattr(masking, section)
