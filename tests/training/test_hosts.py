"""Real processes that talk over loopback."""

import json
import os
import shutil
import signal
import socket

import jax
import numpy as np
import pytest
from toy_runs import Process, corpus_text, flags, metrics, poison, run, steps_in, weights

from pert_jax.errors import Diverged
from pert_jax.training import loop
from pert_jax.training.hosts import run_on_all_hosts


def start_hosts(folder, *commands, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_NUM_PROCESSES": str(len(commands)),
    } | options
    return [
        Process(folder / f"host-{index}.log", *command, **cluster, JAX_PROCESS_ID=str(index))
        for index, command in enumerate(commands)
    ]


def said_by(host):
    return [line for line in host.expect().splitlines() if not line.startswith("[Gloo]")]


def assert_same_run(folder, reference):
    for ours, theirs in zip(metrics(folder), metrics(reference), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    np.testing.assert_allclose(weights(folder), weights(reference), atol=2e-4)


def test_two_hosts_equal_one_and_resume_on_one(toy, tmp_path):
    two = tmp_path / "two"
    leader, other = start_hosts(tmp_path, *[toy.train(two, train__fsdp=True)] * 2)
    assert "on 2 hosts" in leader.expect()
    assert said_by(other) == [f"Starting tiny in {two}."]  # Before it knows which host it is
    for host in (0, 1):
        (log,) = two.glob(f"logs/*-host-{host}.log")
        assert "Step 20, held out" in log.read_text(encoding="utf-8")
    assert_same_run(two, toy.run)

    shutil.rmtree(two / "checkpoints/20")
    run(*toy.train(two))
    assert_same_run(two, toy.run)


def test_four_hosts_resume_the_run_of_one(toy, tmp_path):
    four = toy.unfinished(tmp_path / "four")
    outputs = [host.expect() for host in start_hosts(tmp_path, *[toy.train(four)] * 4)]
    assert "Resuming from step 14" in outputs[0]
    assert_same_run(four, toy.run)


@pytest.mark.slow
def test_sigterm_to_one_stops_both_and_a_dead_peer_ends_the_other(toy, tmp_path):
    folder = tmp_path / "run"
    endless = toy.train(folder, train__steps=10**6, train__checkpoint_every=10**6)
    hosts = start_hosts(tmp_path, endless, endless)
    hosts[0].wait_until(lambda: metrics(folder))
    hosts[1].process.send_signal(signal.SIGTERM)
    outputs = [host.expect(75) for host in hosts]
    (step,) = steps_in(folder)
    assert all(f"Saved step {step:,}:" in output for output in outputs)

    hosts = start_hosts(tmp_path, endless, endless)
    hosts[0].wait_until(lambda: any(row["step"] > step for row in metrics(folder)))
    hosts[1].process.kill()
    try:
        assert hosts[0].process.wait(120) != 0
    finally:
        hosts[0].process.kill()
    assert steps_in(folder) == [step]


def test_fine_tuning_on_two_hosts_with_uneven_last_batches(toy, tmp_path):
    lines = toy.corpus.read_text(encoding="utf-8").split("\n")
    records = [json.dumps({"text": line, "label": line.isascii()}) for line in lines if line]
    (tmp_path / "train.jsonl").write_text("\n".join(records[:21]))
    (tmp_path / "dev.jsonl").write_text("\n".join(records[30:47]))
    keys = flags(
        init_from=toy.run,
        data__train=tmp_path / "train.jsonl",
        data__eval=tmp_path / "dev.jsonl",
        train__batch_size=8,
        train__epochs=2,
        train__log_every=1,
        model__dropout=0,
    )
    one, two = tmp_path / "one", tmp_path / "two"
    hosts = start_hosts(
        tmp_path, *[["finetune", "--config=classify", f"--workdir={two}", *keys]] * 2
    )
    run("finetune", "--config=classify", f"--workdir={one}", *keys)
    assert [len(said_by(host)) > 1 for host in hosts] == [True, False]
    assert_same_run(two, one)
    ours, theirs = (
        [
            json.loads(line)["score"]
            for line in (each / "predictions.jsonl").read_text().splitlines()
        ]
        for each in (two, one)
    )
    assert len(ours) == 17 and ours == pytest.approx(theirs, abs=1e-5)


def test_any_number_of_features_comes_back_in_order_on_two_hosts(tmp_path):
    script = """
import jax, numpy as np
from pert_jax.finetuning import batches, task
from pert_jax.training import hosts, mesh
hosts.start("cpu")
devices = mesh.make_mesh()
forward = jax.jit(lambda batch: batch["input_ids"], out_shardings=mesh.replicated(devices))
for count in (1, 13, 17):
    given = [np.full(3 + 7 * number % 29, number + 1) for number in range(count)]
    found = batches.outputs([task.Feature(0, x, x, x) for x in given], forward, devices, 32)
    assert [x.tolist() for x in found] == [x.tolist() for x in given]
"""
    for host in start_hosts(tmp_path, [], [], python=("-c", script)):
        host.expect()


@pytest.mark.parametrize(
    ("leader", "kind", "code", "relayed"),
    [
        (0, "InputError", 2, "语料 is empty."),
        (1, "InputError", 2, "语料 is empty."),
        (0, "OSError", 1, "OSError('语料 is empty.')"),
    ],
)
def test_the_coordinator_waits_for_every_host_to_give_the_leaders_error(
    tmp_path, leader, kind, code, relayed
):
    script = f"""
import time, jax
from pert_jax.errors import InputError
from pert_jax.runtime import command
from pert_jax.training import hosts
hosts._LEADER, command._FAREWELL_SECONDS = {leader}, 0.1
def fail():
    raise {kind}("语料 is empty.")
def main(argv):
    hosts.start("cpu")
    try:
        hosts.on_leader(fail)
    finally:
        time.sleep(2 * jax.process_index())  # Cleaning up
command.run(main)
"""
    both = start_hosts(tmp_path, [], [], python=("-c", script))
    assert "Error: 语料 is empty." in both[leader].expect(code)
    assert f"Error: Host {leader} stopped the job: {relayed}" in both[1 - leader].expect(code)


@pytest.mark.slow
def test_two_hosts_go_back_from_a_collapse_and_give_up_alike(toy, tmp_path):
    folder = toy.unfinished(tmp_path / "run")
    ruinous = toy.train(
        folder, train__steps=300, train__learning_rate=3, train__warmup=0, max_rollbacks=1
    )
    endings = [host.expect(1).splitlines()[-1] for host in start_hosts(tmp_path, ruinous, ruinous)]
    assert endings[0] == endings[1] and "in 2 tries" in endings[0]
    assert steps_in(folder) == [7, 14]


def test_storage_that_is_not_shared_stops_every_host(toy, tmp_path):
    for host in start_hosts(tmp_path, toy.train(tmp_path / "a"), toy.train(tmp_path / "b")):
        assert "Host 1 cannot see what host 0 writes" in host.expect(2)


# Blocks are tiny here, so that the toy corpus has as many as a large one.
MPIRUN = ["mpirun", "-n", "2", "--oversubscribe", "--bind-to", "none"]
MPIRUN += ["--mca", "oob_tcp_if_include", "lo", *["--allow-run-as-root"] * (os.geteuid() == 0)]
COUNTING_READS = """
import os, sys
from pert_jax.__main__ import main
from pert_jax.data import pipeline, sequences, store, tokenizing, workers

tokenizing.BLOCK_TOKENS, tokenizing.BLOCKS_PER_FILE, sequences.MOST_LANES = 64, 10_000, 4
workers.core_count = lambda: 1
whole_read, whole_batches, read = store.Blocks.read, pipeline.training_batches, set()

workdir = sys.argv[2].partition("=")[2]

def noted(self, number):
    read.update([int(number)] * (self.entries["split"][number] == 0).item())
    return whole_read(self, number)

def batches(*arguments):
    store.Blocks.read = noted
    for batch in whole_batches(*arguments):
        with open(f"{workdir}-{os.getenv('OMPI_COMM_WORLD_RANK')}", "w") as file:
            print(len(batch["input_ids"]), *read.copy(), file=file)
        yield batch

pipeline.training_batches = batches
main()
"""


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI's mpirun is not installed")
def test_mpirun_starts_one_run_whose_processes_each_read_half_of_the_rows(toy, tmp_path):
    (tmp_path / "text.txt").write_text(corpus_text(800), encoding="utf-8")
    (tmp_path / "counting.py").write_text(COUNTING_READS)
    keys = {"data__source": tmp_path / "text.txt", "eval_rows": 8, "train__eval_every": 0}
    script = str(tmp_path / "counting.py")
    one = Process(tmp_path / "one.log", *toy.train(tmp_path / "one", **keys), python=[script])
    two = Process(
        tmp_path / "two.log", *toy.train(tmp_path / "two", **keys), python=[script], launcher=MPIRUN
    )
    assert "on 2 hosts" in two.expect() and "hosts" not in one.expect()
    assert_same_run(tmp_path / "two", tmp_path / "one")
    (rows, *first), (other_rows, *second) = (
        (tmp_path / f"two-{rank}").read_text().split() for rank in (0, 1)
    )
    assert (rows, other_rows) == ("4", "4")
    assert first and second and not set(first) & set(second)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI's mpirun is not installed")
def test_sigusr1_to_mpirun_saves_and_stops(toy, tmp_path):
    rare = {"train__steps": 10**6, "train__checkpoint_every": 10**6, "train__eval_every": 0}
    job = Process(tmp_path / "log", *toy.train(tmp_path / "run", **rare), launcher=MPIRUN)
    job.wait_until(lambda: metrics(tmp_path / "run"))
    job.process.send_signal(signal.SIGUSR1)
    assert "Saved step" in job.expect(75) and steps_in(tmp_path / "run")


def test_hosts_never_confer_while_a_step_is_running(toy, tmp_path, monkeypatch):
    """On CPUs the two exchanges would be mixed up. The risks are a resume and a collapse."""
    start_step, states, found = loop._start_step, [], []
    spoil = jax.jit(lambda state, delay: (poison(state), (delay @ delay).sum()))

    def slow_and_not_finite(running, batch):
        outcome = start_step(running, batch)
        running.state, _ = spoil(running.state, np.ones((1000, 1000), np.float32))
        states.append(running.state)
        return outcome

    def note_readiness(work):
        found.extend(state.step.is_ready() for state in states[-1:])
        return run_on_all_hosts(work)

    folder = toy.unfinished(tmp_path / "run")
    monkeypatch.setattr(loop, "_start_step", slow_and_not_finite)
    monkeypatch.setattr("pert_jax.training.hosts.run_on_all_hosts", note_readiness)
    rare = {"train__log_every": 50, "train__eval_every": 50, "train__checkpoint_every": 50}
    with pytest.raises(Diverged):
        run(*toy.train(folder, train__steps=40, max_rollbacks=0, **rare))
    assert len(found) > 3 and all(found), found


@pytest.mark.slow
def test_two_hosts_count_the_corpus_and_sample_the_vocabulary_as_one_does(toy, tmp_path):
    keys = {"objective": "mlm", "model__init": "counts", "mlm__sampled_tokens": 16}
    for host in start_hosts(tmp_path, *[toy.train(tmp_path / "two", **keys)] * 2):
        host.expect()
    run(*toy.train(tmp_path / "one", **keys))
    assert_same_run(tmp_path / "two", tmp_path / "one")
