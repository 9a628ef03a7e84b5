"""A checkout, a cloud and its workers, all inside one temporary folder.

PYTEST_DONT_REWRITE: tests import this plugin before pytest loads it.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import stand_in_gcloud

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
JOB = ("--config=base", "--workdir=gs://bucket/run")
DEFAULT_ACCOUNT = "serviceAccount:123-compute@developer.gserviceaccount.com"
TPU = "--tpu=v5litepod-8"
# Outside the virtual environment, so it has no packages. Name another to try an older one.
PYTHON = os.environ.get("LAUNCHER_PYTHON") or os.path.realpath(sys.executable)
# The launcher leaves alone a signal that pytest inherited as ignored, as it does under nohup.
DEFAULT_SIGNALS = ("env", "--default-signal")

WORKER_TOOLS = {
    "python3": f"""
        [ "$1" = -m ] || exec '{PYTHON}' -IS "$@"
        mkdir -p uv/bin && cp "$STAND_IN_CLOUD/worker_bin/uv" uv/bin""",
    "uv": f"""
        echo "$*" >>"$STAND_IN_CLOUD/uv_calls"
        if [ "$1" = venv ]; then mkdir -p venv/bin && ln -s '{PYTHON}' venv/bin/python
        else for last; do :; done; ! grep no-such-package "$last"; fi""",
    "sudo": 'echo "$*" >>"$STAND_IN_CLOUD/sudo_calls"; exit 1',
}


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.03)


class Cloud:
    def __init__(self, folder):
        if sys.platform != "linux" or not (shutil.which("ssh") and shutil.which("setsid")):
            pytest.skip("the stand-in workers need Linux with ssh and setsid")
        self.folder = folder.resolve()
        self.checkout = self.folder / "my checkout"
        self._launchers = []
        self._write_checkout()
        gcloud = f"""exec '{sys.executable}' -IS '{HERE / "stand_in_gcloud.py"}' "$@" """
        write_script(self.folder / "bin/gcloud", gcloud)
        (self.folder / "bin/python3").symlink_to(PYTHON)
        for name, body in WORKER_TOOLS.items():
            write_script(self.folder / "worker_bin" / name, body)
        (self.folder / "tmp").mkdir()
        self.environment = {
            "PATH": f"{self.folder / 'bin'}:/usr/bin:/bin",
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder / "tmp"),
            "STAND_IN_CLOUD": str(self.folder),
            "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        }
        (self.folder / "cloud.json").write_text("{}")
        self.set(project="my-project", workers=2, plan=[[0, 0]], lives=[], slice=None, calls=[])
        self.set(faults={}, fault_message="UNAVAILABLE", lost_replies={}, unreachable=[], repeat=1)
        self.set(hangs={}, objects=[], version=528, worker_version=528)
        self.set(grants=[["roles/editor", DEFAULT_ACCOUNT]])

    def _write_checkout(self):
        shutil.copytree(
            ROOT / "launch", self.checkout / "launch", ignore=shutil.ignore_patterns("__py*")
        )
        configs = ("configs/base.py", "configs/tiny.py", "configs/finetune/ner.py")
        for name in (*configs, "pert_jax/__init__.py", ".env"):
            (self.checkout / name).parent.mkdir(exist_ok=True)
            (self.checkout / name).touch()
        (self.checkout / "requirements-tpu.txt").write_text("jax\n")
        for name in ("train.py", "finetune.py"):
            shutil.copy(HERE / "stand_in_trainer.py", self.checkout / "pert_jax" / name)

    def install_pert_jax(self):
        for name in ("pert_jax", "configs"):
            shutil.rmtree(self.checkout / name)
            (self.checkout / name).symlink_to(ROOT / name)
        write_script(self.checkout / ".venv/bin/python", f"""exec '{sys.executable}' "$@" """)

    def shorten(self, **minutes):
        file = self.checkout / "launch/limits.py"
        for name, value in minutes.items():
            text, count = re.subn(rf"(?m)^{name} = \d+", f"{name} = {value}", file.read_text())
            assert count == 1
            file.write_text(text)

    def close(self):
        for launcher in self._launchers:
            launcher.kill()
            launcher.communicate()
        with stand_in_gcloud.editing(self.folder):
            stand_in_gcloud.destroy_workers(self.folder)

    def set(self, **values):
        with stand_in_gcloud.editing(self.folder) as cloud:
            cloud.update(values)

    def get(self, key):
        return json.loads((self.folder / "cloud.json").read_text())[key]

    def count(self, kind):
        return sum(call["kind"] == kind for call in self.get("calls"))

    def starts(self, worker=0):
        record = self.folder / f"starts_{worker}.jsonl"
        lines = record.read_text().splitlines() if record.exists() else []
        return [json.loads(line) for line in lines]

    def saved(self):
        return len(list(self.folder.glob("saved_*")))

    def wait_for_trainers(self, starts=1):
        wait_until(lambda: all(len(self.starts(worker)) >= starts for worker in (0, 1)))
        self.wait_for_polls(1)

    def wait_for_polls(self, polls):
        target = self.count("report") + polls
        wait_until(lambda: self.count("report") >= target)

    def finish_training(self):
        (self.folder / "finish").touch()

    def suspend(self, by="SERVICE"):
        with stand_in_gcloud.editing(self.folder) as cloud:
            cloud["slice"].update(states=["SUSPENDING"] * 3 + ["SUSPENDED"], by=by)
            stand_in_gcloud.destroy_workers(self.folder)

    def run_startup_script(self):
        create = next(call for call in self.get("calls") if call["kind"] == "create")
        script = stand_in_gcloud.flag(create["arguments"], "metadata=startup-script")
        home = self.folder / "workers/0"
        home.mkdir(parents=True, exist_ok=True)
        environment = stand_in_gcloud.worker_environment(home, self.environment)
        subprocess.run(["sh", "-c", script], cwd=home, env=environment, check=True)

    def reboot(self, worker):
        stand_in_gcloud.kill_processes(self.folder / "workers" / str(worker))

    def start(self, verb, *arguments, output=subprocess.PIPE):
        script = self.checkout / "launch/tpu.sh"
        launcher = subprocess.Popen(
            [*DEFAULT_SIGNALS, script, verb, "--zone=us-west4-a", "--poll=0.02", *arguments],
            cwd=self.checkout,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            text=True,
            start_new_session=True,
        )
        self._launchers.append(launcher)
        return launcher

    def start_train(self, *options, job=JOB, **keywords):
        return self.start("train", TPU, *options, "--", *job, **keywords)

    def run(self, verb, *arguments):
        return result_of(self.start(verb, *arguments))

    def train(self, *options, job=JOB):
        return result_of(self.start_train(*options, job=job))


def result_of(launcher):
    stdout, stderr = launcher.communicate(timeout=90)
    return subprocess.CompletedProcess(launcher.args, launcher.returncode, stdout, stderr)


@pytest.fixture
def cloud(tmp_path):
    cloud = Cloud(tmp_path)
    yield cloud
    cloud.close()
