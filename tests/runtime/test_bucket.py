"""The real gcsfs, against a stand-in bucket that also fails."""

import itertools
import json
import time

import google.auth.credentials
import numpy as np
import pytest
from stand_in_bucket import Bucket
from toy_runs import Process, before_each_step, metrics, run, steps_in, weights

from pert_jax.errors import InputError, Interrupted, PertError
from pert_jax.reading import spans
from pert_jax.reading.documents import Corpus
from pert_jax.reading.listing import find_files
from pert_jax.runtime import bucket as buckets
from pert_jax.runtime import locks, storage

RUN = "gs://bucket/run"


@pytest.fixture(autouse=True)
def quick_clocks(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.25)
    monkeypatch.setattr(buckets, "_CLEAN_UP_SECONDS", 0)
    monkeypatch.setattr(buckets, "_LONGEST_PAUSE_SECONDS", 0.05)


def test_prepare_train_resume_and_export_in_a_bucket(toy, bucket, tmp_path, capsys):
    for folder in ("text/", "[v1]/ready/", "[v1]/out/"):  # As the console's "Create folder" does
        bucket.put(folder, b"")
    bucket.put("text/a.txt", toy.corpus.read_bytes())
    bucket.put("text/notes.md", b"Not part of the corpus")
    bucket.put("v/run/checkpoints/7/x", b"What [v1] matches, as a pattern")
    ready, folder, out = (f"gs://bucket/[v1]/{name}" for name in ("ready", "run", "out"))
    assert len(storage.visible_entries(storage.path("gs://bucket/text"))) == 2
    run("prepare", *toy.config(data__source="gs://bucket/text/*.txt"), f"--out={ready}")
    train = toy.train(folder, data__source=ready, train__keep_checkpoints=2)
    run(*train)
    assert steps_in(folder) == [14, 20] and not bucket.contents("[v1]/run/checkpoints/7")
    assert bucket.contents("v/")

    del bucket.objects["[v1]/run/checkpoints/20/commit_success.txt"]  # As if killed while saving
    run(*train)
    assert "Resuming from step 14" in capsys.readouterr().err
    bucket.put("[v1]/run/checkpoints/20/params/_METADATA", b"{}")
    run(*train)
    assert "set aside" in capsys.readouterr().err and bucket.contents(
        "[v1]/run/checkpoints/damaged"
    )

    run("export", folder, out, "--format=orbax")
    assert np.array_equal(weights(out), weights(toy.run))
    assert metrics(folder) == metrics(toy.run)
    assert bucket.contents("[v1]/run/tensorboard/events") and bucket.contents("[v1]/run/logs/")
    with locks.exclusive(storage.path(folder)), pytest.raises(InputError, match="Another process"):
        run(*train)


def test_the_client_that_users_get_waits_out_more_failures_than_gcsfs_would(tmp_path):
    script = """
import sys
from pert_jax.runtime import bucket, command, storage
bucket._LONGEST_PAUSE_SECONDS = 0.01
def main(argv):
    storage.write_json(storage.path("gs://bucket/a"), 1)
    storage.read_json(storage.path("gs://bucket/b"))
command.run(main)
"""
    with Bucket() as bucket:
        count = itertools.count()
        bucket.fails = lambda _, name: name == "b" or (name == "a" and next(count) < 10)
        environment = bucket.environment() | {"PERT_JAX_BUCKET_SECONDS": "3"}
        output = Process(tmp_path / "log", python=("-c", script), **environment).expect(75)
        bucket.shutdown()
    assert json.loads(bucket.contents()["a"]) == 1
    assert output.startswith("The bucket kept failing for 3 s (Backend Error, 503)")


def test_failed_uploads_of_metrics_never_end_a_run(toy, bucket, monkeypatch, capsys):
    monkeypatch.setattr(buckets, "BRIEF_SECONDS", 0.5)
    bucket.fails = lambda method, name: method == "POST" and ("metrics" in name or "events" in name)
    run(*toy.train(RUN))
    assert f"Could not write {RUN}/metrics.jsonl" in capsys.readouterr().err
    assert np.array_equal(weights(RUN), weights(toy.run))


def test_saves_that_keep_failing_end_in_75_and_the_run_resumes(toy, bucket, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="kept failing"):
        patch.setenv("PERT_JAX_BUCKET_SECONDS", "2")
        bucket.fails = lambda method, name: method == "POST" and "checkpoints/14/notes" in name
        run(*toy.train(RUN, train__keep_checkpoints=1))
    assert steps_in(RUN) == [7]
    count = itertools.count()
    bucket.fails = bucket.loses_answer = lambda *_: next(count) % 23 == 0
    run(*toy.train(RUN))
    assert np.array_equal(weights(RUN), weights(toy.run)) and metrics(RUN) == metrics(toy.run)


def test_a_job_that_has_lost_its_lease_writes_nothing_more(toy, bucket, monkeypatch):
    before = {}

    def stall_while_another_job_takes_over(step, _):
        if step == 6:
            bucket.put("run/.lease", b"another job")
            time.sleep(6 * locks.RENEW_SECONDS)
            before.update(bucket.contents())

    before_each_step(monkeypatch, stall_while_another_job_takes_over)
    with pytest.raises(PertError, match="Another job has taken"):
        run(*toy.train(RUN))
    assert bucket.contents() == before and before["run/.lease"] == b"another job"


def test_a_lease_outlasts_lost_answers_and_an_outage_but_allows_no_write_during_it(
    bucket, monkeypatch
):
    folder, count = storage.path(RUN), itertools.count()
    bucket.put("run/.lease", b"a job that was killed")
    bucket.loses_answer = lambda method, _: method == "POST" and next(count) % 2 == 0
    with locks.exclusive(folder):
        bucket.fails = lambda _, name: name == "run/.lease"
        time.sleep(5 * locks.RENEW_SECONDS)
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            patch.setenv("PERT_JAX_BUCKET_SECONDS", "1")
            storage.write_text(folder / "early", "")
        bucket.fails = lambda *_: False
        storage.write_text(folder / "late", "")
    assert list(bucket.contents()) == ["run/late"]


def test_a_stalled_request_is_made_again_and_a_slow_one_is_waited_for(bucket, monkeypatch):
    monkeypatch.setenv("PERT_JAX_BUCKET_SECONDS", "2")
    file, stalls = storage.path("gs://bucket/file"), [3]
    bucket.fails = lambda *_: bool(stalls) and not time.sleep(stalls.pop())
    file.write_bytes(b"x" * 50)
    for pauses in ([3], [0.05] * 50):  # The answer stops, or it outlasts the whole time limit.
        bucket.logins.clear()
        bucket.byte_seconds = lambda left=pauses: left.pop() if left else 0
        tries = 2 if len(pauses) == 1 else 1
        assert file.read_range(0, 50) == b"x" * 50 and len(bucket.logins) == tries


def test_a_shard_that_ends_early_reads_as_short(bucket):
    bucket.put("shard", b"1234")
    shard = storage.path("gs://bucket/shard")
    assert [storage.read_range(shard, start, 4) for start in (2, 8)] == [b"34", b""]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("**/*.txt", ["a.txt", "x/b.txt", "x/y/c.txt"]),
        ("x/**/*.txt", ["x/b.txt", "x/y/c.txt"]),
        ("*/*.txt", ["x/b.txt"]),
        ("?", ["x/b.txt", "x/y/c.txt", "x/y/d.md"]),
        ("x", ["x/b.txt", "x/y/c.txt", "x/y/d.md"]),
        ("x/b.txt", ["x/b.txt"]),
    ],
)
def test_a_glob_matches_the_same_files_in_a_bucket_as_on_a_disk(bucket, tmp_path, source, expected):
    names = ["a.txt", "x/b.txt", "x/y/c.txt", "x/y/d.md", "x/.cache/e.txt", "x/run/f.txt"]
    for name in [*names, "x/run/.lease"]:
        bucket.put(f"text/{name}", b"words")
        storage.write_bytes(storage.path(tmp_path / name), b"words")
    for top in ("gs://bucket/text", tmp_path):
        assert list(map(str, find_files(f"{top}/{source}"))) == [f"{top}/{x}" for x in expected]


def test_scanning_a_corpus_takes_a_few_requests_however_many_files_it_has(bucket):
    for number in range(200):
        bucket.put(f"text/{number}.txt", b"words")
    requests = []
    bucket.fails = lambda *request: requests.append(request)
    corpus = Corpus("gs://bucket/text")
    assert len(corpus.stamp()) > 200 and sum(map(len, spans.work_items(corpus))) == 200
    assert len(requests) < 20


@pytest.mark.parametrize("may_pass", [False, True])
def test_an_expired_login_is_not_waited_for(bucket, monkeypatch, may_pass):
    class Login(google.auth.credentials.Credentials):
        def refresh(self, request):
            raise google.auth.exceptions.RefreshError("invalid_grant", retryable=may_pass)

    monkeypatch.setenv("PERT_JAX_BUCKET_SECONDS", "1")
    monkeypatch.setattr(bucket.login, "credentials", Login())
    kind, advice = (Interrupted, "kept failing") if may_pass else (InputError, "gcloud auth")
    with pytest.raises(kind, match=advice):
        storage.path("gs://bucket/a").read_bytes()


class CountingLogin(google.auth.credentials.Credentials):
    def __init__(self, bucket):
        super().__init__()
        self.bucket = bucket

    def refresh(self, request):
        self.token = "token"

    def apply(self, headers, token=None):
        headers["authorization"] = f"Bearer {len(self.bucket.logins)}"


def test_the_login_does_not_follow_a_redirect_to_another_server(bucket):
    with Bucket() as other:
        other.put("a", b"whole")
        bucket.login.credentials = CountingLogin(bucket)
        bucket.moved_to = other.environment()["STORAGE_EMULATOR_HOST"]
        assert storage.read_range(storage.path("gs://bucket/a"), 0, 5) == b"whole"
        other.shutdown()
    assert (bucket.logins, other.logins) == (["Bearer 0"], [None])


def test_every_try_has_the_login_of_its_moment_and_a_cut_answer_is_asked_for_again(bucket):
    bucket.put("a", b"whole")
    bucket.login.credentials = CountingLogin(bucket)
    bucket.cuts_answer = lambda *_: len(bucket.logins) < 9
    assert storage.read_range(storage.path("gs://bucket/a"), 0, 5) == b"whole"
    assert bucket.logins == [f"Bearer {number}" for number in range(9)]
