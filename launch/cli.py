"""The verbs, and what every one of them ends with."""

from __future__ import annotations

import sys
import tempfile
import traceback
from pathlib import Path

from launch import console, job_checks, machine_checks, permissions
from launch.console import FAILED, MISTAKE, Exit, say, show
from launch.gcloud import Answer, DryGcloud, Gcloud
from launch.options import ROOT, Options, parse
from launch.slices import GONE, OutOfTouch, Slice
from launch.supervision import Supervisor
from launch.workers import Workers


class Launcher:
    """It has a method for each verb."""

    def __init__(self, options: Options, scratch: Path) -> None:
        self.options = options
        self.gcloud = DryGcloud(options) if options.dry_run else Gcloud(options)
        self.slice, self.workers = Slice(self.gcloud), Workers(self.gcloud, scratch)

    def check_machine(self) -> None:
        verb = self.options.verb
        if verb in ("run", "train"):
            job_checks.check_arguments(self.options)
        if verb in ("setup", "train") and not (ROOT / "requirements-tpu.txt").exists():
            advice = "Run launch/tpu.sh from a full checkout."
            raise Exit(MISTAKE, f"{ROOT} has no requirements-tpu.txt. {advice}")
        machine_checks.check_gcloud(self.gcloud)
        if verb in ("create", "setup", "run", "train") and not self.options.dry_run:
            machine_checks.check_ssh(self.gcloud)

    def train(self) -> None:
        self.slice.look_up()
        if self.slice.state == GONE:
            permissions.check_self_deletion(self.gcloud)
        self.workers.tracker = job_checks.check_job(self.gcloud)
        self.workers.pack_code()
        Supervisor(self.gcloud, self.slice, self.workers).run()

    def create(self) -> None:
        self.slice.look_up()
        if self.slice.state != GONE:
            raise Exit(MISTAKE, f"{self.slice.name} already exists. Choose another --name.")
        say(f"This slice stays, and is billed once active, until: {self._command('delete')}")
        try:
            self.slice.request()
            if not self.slice.await_active():
                raise Exit(FAILED, f"Google could not grant {self.slice.name}.")
        except Exit as failure:
            if not isinstance(failure, OutOfTouch):
                console.ignore_signals()
                self.slice.release()
            raise

    def setup(self) -> None:
        self.slice.require_active()
        self.workers.pack_code()
        self.workers.copy_code()
        self.workers.install()

    def run(self) -> None:
        self.slice.require_active()
        self.workers.tracker = job_checks.check_job(self.gcloud)
        self.workers.start()
        say(f"Started. Follow it with: {self._command('logs')} --follow")

    def logs(self) -> None:
        self.slice.require_active()
        self.workers.find_count()
        while True:
            answer = self.workers.poll()
            self.workers.show_new_lines()
            _require_all(answer)
            if not self.options.follow or "running" not in self.workers.states:
                return
            self.gcloud.pause()

    def status(self) -> None:
        report = say if self.options.dry_run else show
        self.slice.look_up()
        report(f"{self.slice.name}: {self.slice.description}")
        if self.slice.state == "ACTIVE" and self.slice.owner:
            self.workers.find_count()
            answer = self.workers.poll()
            for line in filter(None, [*self.workers.describe(), self.workers.progress]):
                report(line)
            _require_all(answer)

    def stop(self) -> None:
        self.slice.require_active()
        _require_all(self.workers.stop())
        billed = f"the slice is billed until: {self._command('delete')}"
        say(f"Stopped. Unless train is following it, {billed}")

    def delete(self) -> None:
        self.slice.look_up()
        if self.slice.state == GONE:
            say(self.slice.whereabouts())
            return
        self.slice.require_label()
        self.slice.label = self.slice.owner
        self.slice.release()

    def _command(self, verb: str) -> str:
        return self.options.own_command(verb)


def _require_all(answer: Answer) -> None:
    if not answer:
        raise Exit(FAILED, f"Not every worker answered. {answer.complaint}")


def main() -> None:
    launcher = None
    try:
        console.exit_on_signals()
        options = parse(sys.argv[1:])
        console.speaker += " (dry run)" if options.dry_run else ""
        with tempfile.TemporaryDirectory(prefix="pert_jax.") as scratch:
            launcher = Launcher(options, Path(scratch))
            launcher.check_machine()
            getattr(launcher, options.verb)()
    except Exception as error:
        console.ignore_signals()
        failure = error if isinstance(error, Exit) else Exit(FAILED, traceback.format_exc())
        ending = launcher.slice.whereabouts() if launcher else "No slice was requested or deleted."
        message = str(failure).rstrip()
        is_sentence = message.endswith((".", "?")) and "\n" not in message
        say(message + (" " if is_sentence else "\n") + ending)
        sys.exit(failure.code)
