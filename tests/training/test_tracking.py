"""The real trackers, on this machine's disk. None of them may reach a server."""

import json
import signal
import sqlite3
import time

import numpy as np
import pytest
from toy_runs import Process, metrics, run, steps_in, weights

from pert_jax.errors import InputError
from pert_jax.training import tracking

KILLED_AT_STEP_12 = """
import os, signal, time
from pert_jax.__main__ import main
from pert_jax.training import loop
start_step = loop._start_step
def start_or_die(run, batch):
    while run.step == 11 and not os.path.exists(os.environ["MAY_DIE"]):
        time.sleep(0.05)
    if run.step == 11:
        os.kill(os.getpid(), signal.SIGKILL)
    return start_step(run, batch)
loop._start_step = start_or_die
main()
"""
SECRET = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture
def offline(tmp_path, monkeypatch):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": SECRET}
    variables |= {"TRACKIO_DIR": tmp_path / "trackio", "HF_HUB_OFFLINE": "1", "HOME": tmp_path}
    variables |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db", "DO_NOT_TRACK": "true"}
    for name, value in (variables | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)


def rows_of(file, query):
    with sqlite3.connect(file) as database:
        return database.execute(query).fetchall()


def in_mlflow(home):
    query = "SELECT run_uuid, step, value FROM metrics WHERE key = 'train/loss' ORDER BY step"
    return rows_of(home / "mlflow.db", query)


def in_trackio(home):
    rows = rows_of(home / "trackio/pert_jax.db", "SELECT run_id, step, metrics FROM metrics")
    return [(run, step, json.loads(values)["train/loss"]) for run, step, values in rows]


def in_wandb(home):
    """Offline, each start has a folder of its own, and the newest holds the whole curve."""
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(home.glob("run/wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1 < len(files)  # The name is the run's id.
    content, at, record, found = files[-1].read_bytes(), 7, b"", []
    while at + 7 < len(content):  # LevelDB's log: blocks of pieces, each with a header of 7 bytes
        at += -at % 32768 if -at % 32768 < 7 else 0
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            history, record = Record.FromString(record).history, b""
            values = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in history.item}
            found += [(files[-1].name, values["_step"], values["train/loss"])] if values else []
    return found


@pytest.mark.parametrize("read", [in_trackio, in_mlflow, in_wandb])
def test_a_killed_and_resumed_run_is_one_curve(toy, tmp_path, offline, capfd, read):
    folder = tmp_path / "run"
    command = toy.train(folder, train__tracker=read.__name__.removeprefix("in_"))
    script, flag = ("-c", KILLED_AT_STEP_12), tmp_path / "may-die"
    killed = Process(tmp_path / "log", *command, python=script, MAY_DIE=str(flag))
    killed.wait_until(lambda: "Tracked in" in killed.output and steps_in(folder) == [7])
    flag.touch()
    killed.expect(-signal.SIGKILL)
    time.sleep(1)  # Its tracker sends the last lines.

    assert run(*command) == "" and "failed" not in capfd.readouterr().err
    held = read(tmp_path)
    assert len({run_id for run_id, _, _ in held}) == 1
    assert [x[1:] for x in held] == [(row["step"], row["train/loss"]) for row in metrics(toy.run)]
    files = (file for file in folder.rglob("*") if file.is_file())
    assert not [file for file in files if SECRET.encode() in file.read_bytes()]


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_failing_tracker_neither_stops_training_nor_leaks(
    toy, tmp_path, offline, monkeypatch, capfd, fault
):
    program = tmp_path / "tracker.py"
    crash = f"raise SystemExit('{SECRET} at https://me:hunter2@host/x?write_token=hunter3 failed')"
    program.write_text(crash if fault == "crash" else "import time; time.sleep(100)")
    monkeypatch.setattr(tracking, "_PROGRAM", program)
    monkeypatch.setattr(tracking, "CLOSING_SECONDS", 1)
    run(*toy.train(tmp_path / "run", train__tracker="wandb"))
    assert np.array_equal(weights(tmp_path / "run"), weights(toy.run))
    (log,) = tmp_path.glob("run/logs/*")
    said = "".join(capfd.readouterr()) + log.read_text()
    assert (
        "*** at https://***@host/x?*** failed" if fault == "crash" else "did not answer"
    ) in said
    assert SECRET not in said and "hunter" not in said


def test_a_tracker_that_is_not_installed_is_refused_at_once(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install 'pert-jax\[mlflow\]'"):
        run(*toy.train(tmp_path / "run", train__tracker="mlflow"))
    assert not (tmp_path / "run").exists()
