"""The launcher's half of talking to the workers. worker.py is the other."""

from __future__ import annotations

import dataclasses
import re
import shlex
import shutil
import tarfile
import uuid
from pathlib import Path

from launch import limits, permissions, tracker
from launch.console import FAILED, MISTAKE, Exit, say, show
from launch.gcloud import Answer, Gcloud
from launch.options import ROOT

# Without these, ssh waits for ever on a vanished VM or a passphrase prompt.
_SSH_OPTIONS = ("-oBatchMode=yes", "-oConnectTimeout=15", "-oServerAliveInterval=15")
_PROGRAM, _ARCHIVE = "pert_jax_worker.py", "pert_jax.tgz"
_TRACKER_FILE = "pert_jax_tracker.json"
_CODE = ("pert_jax", "configs", "launch", "requirements*.txt", "pyproject.toml", "README.md")
_PROGRESS = re.compile(r"train: ([\d,]+)/([\d,]+) steps(.*)")
_SAVE_POLLS = 10


@dataclasses.dataclass
class Trainer:
    """One worker's, as last reported."""

    state: str = ""  # running, stopped, exit-N, lost or idle; empty if it did not answer
    ended_at: float = 0.0
    lines_seen: int = 0
    last_words: str = ""


class Workers:
    def __init__(self, gcloud: Gcloud, scratch: Path) -> None:
        self._gcloud, self._options, self._scratch = gcloud, gcloud.options, scratch
        self.trainers: dict[str, Trainer] = {}  # By host name
        self.count, self.progress = 0, ""
        self.new_lines: list[str] = []
        self.tracker = ""  # The run's train.tracker
        shutil.copy(ROOT / "launch/worker.py", scratch / _PROGRAM)

    def pack_code(self) -> None:
        """Once, so that a run resumes with the code that it began with."""

        def is_wanted(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
            return None if entry.name.endswith("__pycache__") else entry

        with tarfile.open(self._scratch / _ARCHIVE, "w:gz", dereference=True) as archive:
            for path in (each for pattern in _CODE for each in ROOT.glob(pattern)):
                archive.add(path, path.name, filter=is_wanted)

    def find_count(self) -> None:
        describe = ["tpu-vm", "describe", self._options.name]
        layout = "--format=value(networkEndpoints.len())"
        answer = self._gcloud.retry(lambda: self._gcloud.tpus(*describe, layout))
        self.count = int(answer.output) if answer and answer.output.strip().isdecimal() else 0
        if not self.count:
            raise Exit(FAILED, f"Could not count the workers. {answer.complaint}")

    def copy_code(self) -> None:
        say("Copying the code and installing the requirements.")
        _insist("Copying", self._gcloud.retry(lambda: self._copy(_ARCHIVE, _PROGRAM)))

    def start_guard(self, delete: str, probe: str) -> None:
        arguments = "guard", str(self._options.max_idle), delete, probe
        answer = _insist("Setup", self._gcloud.retry(lambda: self._call(*arguments)))
        if " forbidden" in answer.output:
            raise Exit(
                MISTAKE,
                "The workers' account may not delete TPUs, so an abandoned slice would be billed "
                f"for ever. {permissions.ADVICE}",
            )
        if " unguarded" in answer.output:
            say(
                "Warning: the workers cannot reach the TPU API now, so an abandoned slice may stay."
            )

    def install(self) -> None:
        seconds, minutes = str(60 * limits.INSTALL), limits.INSTALL + limits.SSH
        install = self._gcloud.retry(lambda: self._call("install", seconds, minutes=minutes))
        _insist("Setup", install)

    def start(self) -> None:
        module = f"pert_jax.{self._options.trainer}"
        is_off = self.tracker and not self._set_up_tracker()
        say(f"Starting {module}.")
        self.trainers, self.progress = {}, ""
        # By the id, a worker tells a repeated command from a new one.
        arguments = ["start", uuid.uuid4().hex, module, *self._options.trainer_arguments]
        arguments += ["--config.train.tracker="] * bool(is_off)
        _insist("Starting the trainer", self._gcloud.retry(lambda: self._call(*arguments)))

    def stop(self) -> Answer:
        seconds = min(_SAVE_POLLS * self._options.poll, 60 * limits.SAVE)
        return self._call("stop", f"{seconds:g}", minutes=seconds / 60 + limits.SSH)

    def poll(self) -> Answer:
        """Reads each trainer's state and its unseen lines. It fails unless every worker answers."""
        seen = " ".join(f"{host}={each.lines_seen}" for host, each in self.trainers.items())
        answer, self.new_lines = self._call("report", seen), []
        for trainer in self.trainers.values():
            trainer.state = ""
        for line in answer.output.split("\n"):
            if found := re.fullmatch(r"@ (\S+) state (\S+) ([\d.]+)", line):
                trainer = self.trainers.setdefault(found[1], Trainer())
                trainer.state, trainer.ended_at = found[2], float(found[3])
            elif found := re.fullmatch(r"@ (\S+) line (\d+) (.*)", line):
                self._hear(found[1], int(found[2]), found[3])
        return dataclasses.replace(answer, is_ok=len(self.states) >= self.count)

    def show_new_lines(self) -> None:
        for line in self.new_lines:
            show(line)

    @property
    def states(self) -> list[str]:
        return [each.state for each in self.trainers.values() if each.state]

    def describe(self) -> list[str]:
        states = sorted((host, x.state or "no answer") for host, x in self.trainers.items())
        return [f"{host}: {state.replace('exit-', 'exited with ')}" for host, state in states]

    def first_error(self) -> str:
        """When one host fails, the others crash or lose contact soon after."""
        failed = [
            (x.state == "exit-134" or x.last_words.startswith("Lost contact"), x.ended_at, host)
            for host, x in self.trainers.items()
            if x.state.startswith("exit-") and x.state != "exit-0"
        ]
        host = min(failed)[2] if failed else ""
        return f"{host} failed first, with: {self.trainers[host].last_words}" if host else ""

    def _set_up_tracker(self) -> bool:
        """Returns whether it worked. If not, the run goes on without its tracker."""
        tracker.write_environment(self.tracker, self._scratch / _TRACKER_FILE)
        install = "tracker", self.tracker, str(60 * limits.INSTALL)
        answer = self._gcloud.retry(lambda: self._copy(_TRACKER_FILE)) and self._gcloud.retry(
            lambda: self._call(*install, minutes=limits.INSTALL + limits.SSH)
        )
        if not answer:
            say(f"Warning: {self.tracker} could not be set up, so it is off. {answer.complaint}")
        return bool(answer)

    def _hear(self, host: str, number: int, text: str) -> None:
        trainer = self.trainers.setdefault(host, Trainer())
        if number <= trainer.lines_seen:  # gcloud may repeat a command.
            return
        trainer.lines_seen = number
        if text.strip() and not trainer.last_words.startswith("Error:"):  # An abort may follow it.
            trainer.last_words = text
        if found := _PROGRESS.match(text):
            self.progress = f"Step {found[1]} of {found[2]}{found[3]}"
        self.new_lines.append(f"[{host.rpartition('-w-')[2]}] {text}" if self.count > 1 else text)

    def _copy(self, *names: str) -> Answer:
        files = [str(self._scratch / name) for name in names]
        flags = ["--worker=all", *(f"--scp-flag={each}" for each in _SSH_OPTIONS)]
        target = f"{self._options.name}:"
        return self._gcloud.tpus("tpu-vm", "scp", *files, target, *flags, minutes=limits.COPY)

    def _call(self, *arguments: str, minutes: float = limits.SSH) -> Answer:
        command = f"--command={shlex.join(['python3', _PROGRAM, *arguments])}"
        flags = ["--worker=all", *(f"--ssh-flag={each}" for each in _SSH_OPTIONS)]
        ssh = ["tpu-vm", "ssh", self._options.name, *flags, command]
        answer = self._gcloud.tpus(*ssh, minutes=minutes)
        # A slice that is new, or that an earlier release set up, lacks the program.
        if "can't open file" in answer.errors and self._copy(_PROGRAM):
            return self._gcloud.tpus(*ssh, minutes=minutes)
        return answer


def _insist(what: str, answer: Answer) -> Answer:
    if not answer:
        raise Exit(FAILED, f"{what} failed. {answer.complaint}")
    return answer
