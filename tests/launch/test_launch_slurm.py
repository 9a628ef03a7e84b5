"""The batch script: with stand-ins for Slurm's commands, and on a real Slurm of one node."""

import os
import shlex
import shutil
import socket
import stat
import subprocess
import sys
import time

import pytest
from stand_in_cloud import wait_until, write_script
from toy_runs import ROOT, steps_in

CLUSTER = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,bf_interval=1
KillWait=60
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=32 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.mark.parametrize(
    ("ending", "restarts", "status", "is_requeued"),
    [
        ("exit 0", 0, 0, False),
        ("exit 1", 0, 1, False),
        ("exit 75", 3, 75, True),
        ("exit 75", 100, 75, False),
        (
            "kill -TERM $PPID; sleep 0.2; exit 75",
            0,
            75,
            True,
        ),  # A preemption reaches the shell too.
    ],
)
def test_it_requeues_only_a_run_that_saved_and_stopped(
    tmp_path, ending, restarts, status, is_requeued
):
    for name, rest in (("srun", ending), ("scontrol", ""), ("squeue", "echo NONE")):
        (tmp_path / name).write_text(
            f'#!/bin/sh\nprintf "%s\\n" "$@" > {tmp_path}/{name}.args\n{rest}'
        )
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    command = [ROOT / "launch/slurm.sh", "train", "--config.data.source=my texts/*.txt"]
    result = subprocess.run(command, env=environment | {"SLURM_RESTART_COUNT": str(restarts)})
    assert result.returncode == status
    started = (tmp_path / "srun.args").read_text().splitlines()
    assert started[-3:] == [*command[1:], "--config.train.platform=gpu"]
    requeue = tmp_path / "scontrol.args"
    assert (
        requeue.exists() and requeue.read_text().split() == ["requeue", "Incomplete", "7"]
    ) == is_requeued


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a command on a cluster with four pretended GPUs, in a network that has only loopback."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "ip"))) or os.geteuid():
        pytest.skip("it needs root, Slurm (slurmctld, slurmd and slurm-client) and iproute2")
    home, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    (home / "slurm.conf").write_text(CLUSTER.format(host=host, home=home))
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-3]\n")
    for number in range(4):
        os.mknod(home / f"gpu{number}", stat.S_IFCHR | 0o600, os.makedev(240, number))
    # The script asks for a GPU in its last argument, which this Python drops.
    write_script(
        home / "bin/python",
        f"""exec bash -c 'exec "$0" "${{@:1:$#-1}}"' '{sys.executable}' "$@" """,
    )
    environment = os.environ | {"SLURM_CONF": f"{home}/slurm.conf", "PYTHONPATH": str(ROOT)}
    environment["PATH"] = f"{home}/bin:{environment['PATH']}"
    # Slurm resolves no IPv4 address unless the machine has one beside 127.0.0.1.
    network = "ip link set lo up; ip address add 127.0.0.2/8 dev lo; touch up"
    start = f"{network}; trap 'kill $a $b' TERM; slurmctld -D & a=$!; slurmd -D & b=$!; wait"
    daemons = subprocess.Popen(["unshare", "--net", "sh", "-c", start], env=environment, cwd=home)

    def run(*command):
        inside = ["nsenter", f"--target={daemons.pid}", "--net", *map(str, command)]
        options = {"env": environment, "cwd": home, "stdin": subprocess.DEVNULL, "text": True}
        return subprocess.run(inside, stdout=subprocess.PIPE, timeout=120, **options).stdout.strip()

    try:
        wait_until((home / "up").exists)
        wait_until(lambda: run("sinfo", "--noheader", "--format=%t") == "idle")
        yield run
        run("scancel", "--user=root")
    finally:
        daemons.terminate()
        daemons.wait()


@pytest.mark.slow
def test_a_time_limit_saves_and_requeues_and_scancel_ends_the_job(slurm, toy, tmp_path):
    rare = {f"train__{name}_every": 10**6 for name in ("checkpoint", "eval", "log")}
    train, log = toy.train(tmp_path / "run", train__steps=10**6, **rare), tmp_path / "log"
    job = slurm(
        "sbatch", "--parsable", "--time=1", f"--output={log}", ROOT / "launch/slurm.sh", *train
    )

    def state():
        return slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")

    wait_until(lambda: state() == "RUNNING")
    time.sleep(30)
    wait_until(lambda: state() == "PENDING")
    (saved,) = steps_in(tmp_path / "run")
    assert saved > 20, log.read_text()

    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    before = log.read_text().count("train: ")
    wait_until(lambda: state() == "RUNNING")
    wait_until(lambda: log.read_text().count("train: ") > before)
    slurm("scancel", job)
    wait_until(lambda: state() not in ("RUNNING", "COMPLETING"))
    time.sleep(3)
    assert state() == "CANCELLED" and steps_in(tmp_path / "run")[-1] > saved, log.read_text()


@pytest.mark.slow
def test_tasks_share_out_the_gpus_and_an_interactive_shell_is_alone(slurm):
    script = "from pert_jax.training.cluster import join_options as options\n"
    script += "print((options(False) or {}).get('local_device_ids'))"
    ask = sys.executable, "-c", script
    two = "srun", "--ntasks=2", "--gpus-per-node=4"
    assert sorted(slurm(*two, *ask).splitlines()) == ["[0, 1]", "[2, 3]"]
    assert slurm("srun", "--ntasks=2", "--gpus-per-task=2", *ask).splitlines() == ["[0, 1]"] * 2

    def in_a_terminal(*command):
        return slurm(
            "script", "--quiet", "--command", shlex.join([*two, "--pty", *command]), os.devnull
        )

    assert "None" in in_a_terminal("sh", "-c", f"{shlex.join(ask)}; true")
    nested = in_a_terminal("sh", "-c", f"[ $SLURM_PROCID = 1 ] || srun --overlap {shlex.join(ask)}")
    assert "[0, 1]" in nested and "[2, 3]" in nested
