"""The single-step verbs, the dry run and the checks on input."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from stand_in_cloud import JOB, PYTHON, ROOT, TPU, result_of, wait_until, write_script

from launch.workers import _PROGRESS
from pert_jax.runtime import console

pytest_plugins = ["stand_in_cloud"]


def test_a_run_by_hand(cloud):
    cloud.set(plan=[["train", "train"]])
    assert cloud.run("create", "--tpu", "v4-8").returncode == 0
    assert cloud.run("create", TPU).returncode == 2
    early = cloud.run("run", "--", *JOB)
    assert "Run setup first" in early.stderr and "is ACTIVE and MAY STILL BE BILLED" in early.stderr
    (cloud.folder / "progress").write_text("train: 1,200/9,000 steps, loss 3.210, 2.5 h left")
    assert cloud.run("setup").returncode == 0
    assert cloud.run("status").stdout.count(": idle") == 2

    assert cloud.run("run", "--", *JOB).returncode == 0
    wait_until(lambda: "steps" in (cloud.folder / "workers/1/pert_jax/trainer.log").read_text())
    assert cloud.run("status").stdout.splitlines() == [
        "pert-jax: ACTIVE",
        "t1v-n-0a1b2c3d-w-0: running",
        "t1v-n-0a1b2c3d-w-1: running",
        "Step 1,200 of 9,000, loss 3.210, 2.5 h left",
    ]
    for busy in (cloud.run("run", "--", *JOB), cloud.run("setup")):
        assert busy.returncode == 1
        assert "Stop it first" in busy.stderr
    assert len(cloud.starts()) == 1
    assert "[1] start 0 on worker 1" in cloud.run("logs").stdout

    follower = cloud.start("logs", "--follow")
    assert cloud.run("stop", "--poll=1").returncode == 0
    assert result_of(follower).stdout.count("saved") == 2
    assert cloud.run("status").stdout.count(": stopped") == 2

    assert cloud.run("delete").returncode == 0
    assert cloud.run("status").stdout == "pert-jax: GONE\n"
    assert cloud.run("delete").returncode == 0
    assert cloud.run("logs").returncode == 2


@pytest.mark.parametrize("command", [["delete"], ["setup"], ["train", TPU, "--", *JOB]])
def test_a_slice_made_by_someone_else_is_not_touched(cloud, command):
    cloud.set(slice={"states": ["ACTIVE"], "label": "", "by": "SERVICE"})
    assert cloud.run(*command).returncode == 2
    assert {call["kind"] for call in cloud.get("calls")} <= {
        "version",
        "config",
        "storage",
        "describe",
    }


def test_a_dry_run_runs_nothing_and_prints_what_a_real_run_does(cloud):
    options = ("--project=my-project", "--spot")
    printed = cloud.train("--dry-run", *options)
    assert (printed.returncode, cloud.get("calls")) == (0, [])
    assert "(dry run): pert-jax is deleted" in printed.stderr
    cloud.train(*options)

    def shapes(commands):
        varying = r"pert_jax\.\w{8}/|start \w+|report '.*'|absent-\w+"
        return {re.sub(varying, "", " ".join(command)) for command in commands}

    lines = [shlex.split(line) for line in printed.stdout.splitlines()]
    assert shapes(line[1:] for line in lines if line[0] == "gcloud") == shapes(
        call["arguments"]
        for call in cloud.get("calls")
        if call["kind"] not in ("probe", "number", "policy")
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("launch", "Unknown verb 'launch'"),
        ("status --zoen=x", "Unknown option '--zoen'"),
        ("status --zone=us-west4", "--zone=us-west4-a"),
        ("status --name", "--name: expected one argument"),
        ("status --name=My_TPU", "lower-case"),
        ("status --poll=0", "above 0"),
        ("status --spot", "does not apply to status"),
        ("create", "--tpu is missing"),
        ("create --tpu=v5e-16", "v5litepod-N"),
        ("create TPU --spot=false", "ignored explicit argument"),
        ("create TPU --create-flag=--labels=a=b", "lose track"),
        ("train TPU JOB", "after '--'"),
        ("train TPU --", "no config"),
        ("train TPU --trainer=export -- JOB", "train or finetune"),
        ("train TPU --max-restarts=-1 -- JOB", "whole number"),
        ("train TPU --poll=30 --max-idle=40 -- JOB", "delete itself"),
        ("train TPU -- --config=base", "--workdir=gs://BUCKET/run"),
        ("train TPU -- JOB --workdir runs/base", "lost with the slice"),
        ("train TPU -- JOB --workdir=gs://typo/run", "gs://typo does not exist"),
        ("train TPU -- JOB --config=configs/bsae.py", "will not find"),
        ("train TPU -- JOB --config.data.source=*.txt", "on this machine"),
        ("train TPU -- JOB --config.data.mixture=(('builtin',1),('*.txt',2))", "*.txt is on this"),
        ("train TPU -- JOB --config.data.source=corpus/", "which the workers lack"),
        ("train TPU -- JOB --config.data.source=gs://bucket/typo", "nothing is there"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_is_requested(cloud, command, message):
    result = cloud.run(*command.replace("TPU ", f"{TPU} ").replace("JOB", " ".join(JOB)).split())
    assert result.returncode == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert re.search("No slice was requested|There is no slice", result.stderr)
    assert cloud.count("create") == 0


def test_no_project_and_no_login_are_mistakes(cloud):
    cloud.set(project="")
    result = cloud.train()
    assert (result.returncode, "gcloud config set project" in result.stderr) == (2, True)
    cloud.set(faults={"describe": 1}, fault_message="Please run: gcloud auth login")
    result = cloud.train("--project=my-project")
    assert (result.returncode, "gcloud auth login" in result.stderr) == (2, True)


def test_help_names_every_verb_and_option(cloud):
    text = cloud.run("--help").stdout
    released = (
        "train create setup run logs status stop delete --zone --project --name --poll --dry-run "
        "--tpu --spot --service-account --runtime-version --create-flag --trainer --max-restarts "
        "--max-silence --max-idle --follow"
    )
    assert [word for word in released.split() if f"\n  {word} " not in text] == []


def test_the_status_line_is_read_from_the_trainers_own_progress(monkeypatch, capsys):
    monkeypatch.setattr(console, "_PLAIN_LINE_SECONDS", 0)
    with console.Progress("train", "steps", 9000) as progress:
        for step in (1000, 1200):
            progress.update(step, "loss 3.210")
    found = _PROGRESS.match(capsys.readouterr().err.splitlines()[-1])
    assert found.groups()[:2] == ("1,200", "9,000")
    assert re.fullmatch(", loss 3.210, .* left", found[3])


def test_with_no_python_on_the_path_it_uses_that_of_gcloud(cloud):
    (cloud.folder / "bin/python3").unlink()
    write_script(cloud.folder / "bin/python3", "exit 1")
    write_script(cloud.folder / "bin/gcloud", f'[ "$1" = info ] && echo "{PYTHON}"')
    assert "queued-resources delete" in cloud.train("--dry-run").stdout


def test_shellcheck_is_clean():
    shellcheck = shutil.which("shellcheck", path=Path(sys.executable).parent)
    shellcheck = shellcheck or shutil.which("shellcheck")
    if not shellcheck:
        pytest.skip("shellcheck is not installed")
    scripts = sorted((ROOT / "launch").glob("*.sh"))
    result = subprocess.run([shellcheck, *scripts], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
