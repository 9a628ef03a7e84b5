"""Every gcloud call goes through here, so that each has a time limit and --dry-run sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable

from launch import limits
from launch.console import show
from launch.options import Options

_TRIES = 4
_CHATTER = re.compile(r"(SSH|SCP): Attempting|Using s.. batch size|.*keys in ssh-agent|$")


@dataclasses.dataclass(frozen=True)
class Answer:
    is_ok: bool
    output: str = ""
    errors: str = ""

    def __bool__(self) -> bool:
        return self.is_ok

    @property
    def complaint(self) -> str:
        lines = dict.fromkeys(x for x in self.errors.splitlines() if not _CHATTER.match(x))
        return "\n".join(list(lines)[-30:])


class Gcloud:
    def __init__(self, options: Options) -> None:
        self.options, self.environment = options, dict(os.environ)

    def call(self, *arguments: str, minutes: float = limits.QUERY) -> Answer:
        # A custom role names its own home, which gcloud takes in place of the project.
        has_home = any(x.startswith(("--project=", "--organization=")) for x in arguments)
        project = () if has_home else self.options.project_flag
        return self._run(["gcloud", *arguments, *project, "--quiet"], minutes)

    def tpus(self, *arguments: str, minutes: float = limits.QUERY) -> Answer:
        zone = f"--zone={self.options.zone}"
        return self.call("compute", "tpus", *arguments, zone, minutes=minutes)

    def pause(self) -> None:
        time.sleep(self.options.poll)

    def retry(self, step: Callable[[], Answer]) -> Answer:
        """For a step that is safe to repeat."""
        wait = limits.Wait(limits.STEP, _TRIES)
        while not (answer := step()) and not wait.is_over():
            self.pause()
        return answer

    def _run(self, command: list[str], minutes: float) -> Answer:
        # Files, since an ssh master that outlives gcloud would keep a pipe open.
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            # In a session of its own, Ctrl-C reaches only the launcher.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=self.environment,
                start_new_session=True,
            )
            late = ""
            try:
                process.wait(60 * minutes)
            except subprocess.TimeoutExpired:
                late = f"\ngcloud gave no answer in {minutes:g} minutes."
            finally:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            output.seek(0)
            errors.seek(0)
            said, complained = (x.read().decode(errors="replace") for x in (output, errors))
        return Answer(process.returncode == 0, said, complained + late)


class DryGcloud(Gcloud):
    """Prints each command. It hears of a slice that is granted at once, and of a run that ends."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._label = None if options.verb in ("create", "train") else "manual"

    def pause(self) -> None:
        pass

    def _run(self, command: list[str], minutes: float) -> Answer:
        show(shlex.join(command))
        action = " ".join(command[3:5])
        if action == "queued-resources create":
            self._label = next(x for x in command if x.startswith("--labels=")).rpartition("=")[2]
        elif action == "queued-resources delete":
            self._label = None
        elif action == "queued-resources describe":
            return Answer(bool(self._label), f"ACTIVE|SERVICE|{self._label}|", "NOT_FOUND")
        answers = {"tpu-vm describe": "1", "tpu-vm ssh": "@ worker state exit-0 0"}
        return Answer(True, answers.get(action, ""))
