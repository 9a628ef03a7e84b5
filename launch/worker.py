"""Runs on each TPU VM, under the image's own Python. workers.py calls it.

gcloud repeats a command after a dropped connection, so every verb is safe to run again, even while
its first copy is still going.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any

_UV, _PYTHON_VERSION = "uv==0.13.15", "3.12"
_SELF, _BASE = os.path.abspath(__file__), Path.home() / "pert_jax"
_HOST = os.environ.get("HOSTNAME") or socket.gethostname()
_KILL_SECONDS, _PROBE_SECONDS = 60, 45


def install(seconds: str) -> None:
    with _turn():
        if _is_running():
            sys.exit(f"{_HOST}: A trainer is running. Stop it first.")
        Path("installed").unlink(missing_ok=True)
        shutil.rmtree("code", ignore_errors=True)
        os.mkdir("code")
        subprocess.run(["tar", "-xzf", Path.home() / "pert_jax.tgz", "-C", "code"], check=True)
        # Otherwise systemd removes the trainer's semaphores and shared memory when ssh logs out.
        _errors_of(f"sudo -n loginctl enable-linger {os.getuid()}")
        # JAX starts slowly without them on v5e and later.
        _errors_of("sudo -n sh -c 'echo always >/sys/kernel/mm/transparent_hugepage/enabled'")
        try:
            _install_packages(time.monotonic() + float(seconds))
        except subprocess.SubprocessError as error:
            ending = Path("install.log").read_text(errors="replace").splitlines()[-20:]
            sys.exit("\n".join([*ending, f"{_HOST}: Installing the requirements failed. {error}"]))
        Path("installed").touch()


def _install_packages(deadline: float) -> None:
    """The images' Python is too old for the pinned JAX, so uv brings another."""
    steps = {  # By what each makes
        "uv/bin/uv": f"python3 -m pip install --upgrade --target uv {_UV}",
        "venv/bin/python": f"uv/bin/uv venv --clear --python {_PYTHON_VERSION} venv",
        "installed": "uv/bin/uv pip install --python venv/bin/python -r code/requirements-tpu.txt",
    }
    with open("install.log", "wb") as log:
        for command in (steps[made].split() for made in steps if not os.path.exists(made)):
            left = deadline - time.monotonic()
            subprocess.run(command, stdout=log, stderr=log, check=True, timeout=left)


def tracker(name: str, seconds: str) -> None:
    """Takes the tracker's variables, which the launcher has copied here, and installs it."""
    with _turn(), open("install.log", "ab") as log:
        with contextlib.suppress(FileNotFoundError):  # A repeated command finds it moved.
            os.replace(Path.home() / "pert_jax_tracker.json", "tracker.json")
        os.chmod("tracker.json", 0o600)
        command = [
            "uv/bin/uv",
            "pip",
            "install",
            "--python",
            "venv/bin/python",
            "-c",
            "code/requirements.txt",
        ]
        command += ["-r", "code/pyproject.toml", "--extra", name]
        if subprocess.call(command, stdout=log, stderr=log, timeout=float(seconds)):
            sys.exit(f"{_HOST}: Installing {name} failed. ~/pert_jax/install.log has the cause.")


def start(job_id: str, *module_and_arguments: str) -> None:
    with _turn() as turn, open("trainer.lock", "w") as lock:
        if _read("job_id") == job_id:
            return
        if not os.path.exists("installed"):
            sys.exit(f"{_HOST}: Nothing is installed. Run setup first.")
        if not _lock(lock, fcntl.LOCK_EX, 0.3):
            sys.exit(f"{_HOST}: A trainer is already running. Stop it first.")
        for name in ("exit_code", "stopped"):
            Path(name).unlink(missing_ok=True)
        Path("job_id").write_text(job_id)
        locks = turn.fileno(), lock.fileno()
        with open("trainer.log", "wb") as log:
            _detach(log, "train", *map(str, locks), *module_and_arguments, pass_fds=locks)


def train(turn: str, lock: str, *module_and_arguments: str) -> None:
    """Inherits both locks. The trainer's is held for as long as it lives; a reboot frees it."""
    trainer = subprocess.Popen(
        [_BASE / "venv/bin/python", "-m", *module_and_arguments],
        cwd="code",
        env={**os.environ, **json.loads(_read("tracker.json") or "{}"), "PYTHONUNBUFFERED": "1"},
        pass_fds=[int(lock)],
    )
    Path("pids").write_text(f"{os.getpid()} {trainer.pid}")
    os.close(int(turn))  # Only now can `stop` find the trainer.
    code = trainer.wait()
    Path("heartbeat").touch()
    Path("exit_code.new").write_text(str(code if code >= 0 else 128 - code))
    os.rename("exit_code.new", "exit_code")


def stop(seconds_to_save: str) -> None:
    with _turn():
        if not _is_running():
            return
        group, trainer = map(int, _read("pids").split())
        if not os.path.exists("stopped") and not os.path.exists("exit_code"):
            Path("stopped").touch()
            with contextlib.suppress(ProcessLookupError):
                os.kill(trainer, signal.SIGTERM)
        if _is_running(float(seconds_to_save)):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
            if _is_running(_KILL_SECONDS):
                sys.exit(f"{_HOST}: The trainer could not be killed.")


def report(lines_seen: str) -> None:
    """Takes "HOST=COUNT ...". All workers share one output, so each line names its host."""
    seen = int(dict(pair.split("=") for pair in lines_seen.split()).get(_HOST, 0))
    state = _state()  # First, so that an exit is never reported without its last lines
    Path("trainer.log").touch()
    *lines, unfinished = Path("trainer.log").read_bytes().split(b"\n")
    if unfinished and state != "running":
        lines.append(unfinished)
    for number, line in enumerate(lines[seen:], seen + 1):
        os.write(1, f"@ {_HOST} line {number} ".encode() + line + b"\n")
    ended_at = os.path.getmtime("exit_code") if state.startswith("exit") else 0
    print(f"@ {_HOST} state {state} {ended_at:.3f}")


def guard(seconds: str, delete: str, probe: str) -> None:
    """Releases the slice when the launcher's machine is asleep or gone."""
    # This calls off the startup script's own check.
    Path(os.environ.get("TMPDIR", "/var/tmp"), "pert_jax.guarded").touch()
    with open("guard.log", "ab") as log:
        _detach(log, "watch", seconds, delete)
    if "NOT_FOUND" not in (errors := _errors_of(probe)):
        print(f"@ {_HOST} {'forbidden' if 'PERMISSION_DENIED' in errors else 'unguarded'}")


def watch(seconds: str, delete: str) -> None:
    """Runs `delete` after that long with no trainer and no call from the launcher."""
    with open("guard.lock", "w") as lock:
        while _lock(lock, fcntl.LOCK_EX, 0):
            time.sleep(int(seconds) // 30 + 1)
            if _is_running():
                Path("heartbeat").touch()
            is_idle = time.time() - os.path.getmtime("heartbeat") > int(seconds)
            if is_idle and subprocess.run(["sh", "-c", delete]).returncode == 0:
                return


def _state() -> str:
    if not os.path.exists("exit_code") and _is_running():
        return "running"
    if os.path.exists("stopped"):
        return "stopped"
    if os.path.exists("exit_code"):
        return f"exit-{_read('exit_code')}"
    return "lost" if os.path.exists("job_id") else "idle"


def _turn() -> IO[str]:
    """Lets one verb at a time change anything."""
    file = open("control.lock", "w")  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _is_running(seconds_to_wait: float = 0) -> bool:
    with open("trainer.lock", "a") as lock:
        return not _lock(lock, fcntl.LOCK_SH, seconds_to_wait)


def _lock(file: IO[str], kind: int, seconds_to_wait: float) -> bool:
    deadline = time.monotonic() + seconds_to_wait
    while True:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.02)


def _detach(log: IO[bytes], *arguments: str, **options: Any) -> None:
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    command = [sys.executable, _SELF, *arguments]
    subprocess.Popen(command, start_new_session=True, **streams, **options)


def _errors_of(command: str) -> str:
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    try:
        return subprocess.run(["sh", "-c", command], timeout=_PROBE_SECONDS, **pipes).stderr
    except subprocess.TimeoutExpired:
        return ""


def _read(name: str) -> str:
    return Path(name).read_text().strip() if os.path.exists(name) else ""


if __name__ == "__main__":
    _BASE.mkdir(exist_ok=True)
    os.chdir(_BASE)
    Path("heartbeat").touch()
    verbs: list[Any] = [install, tracker, start, train, stop, report, guard, watch]
    {verb.__name__: verb for verb in verbs}[sys.argv[1]](*sys.argv[2:])
