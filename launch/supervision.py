"""The train verb: keeps a run going across preemptions, and never leaves the slice behind."""

from __future__ import annotations

import enum
import shlex
import subprocess
import time
import uuid

from launch import console, limits
from launch.console import FAILED, INTERRUPTED, MISTAKE, Exit, say
from launch.gcloud import Answer, Gcloud
from launch.options import Options
from launch.slices import GONE, OutOfTouch, Slice
from launch.workers import Workers

_SETTLE_POLLS, _UNREACHABLE_POLLS = 7, 10


class Outcome(enum.Enum):
    """How one start of the trainer ended, unless that ends the command with an error."""

    FINISHED = "Training finished."
    INTERRUPTED = "The trainer was interrupted."
    UNREACHABLE = "A worker has stopped answering."
    SLICE_LOST = "The slice was preempted."


def job_label(options: Options) -> str:
    """The same command has the same label, in every release, and so takes its slice over."""
    words = shlex.join([options.tpu, options.trainer, *options.trainer_arguments])
    line = words.replace("'\"'\"'", "'\\''").encode(errors="surrogateescape") + b"\n"
    checksum = subprocess.run(["cksum"], input=line, capture_output=True, check=True).stdout
    return f"train-{int(checksum.split()[0])}"


class Supervisor:
    def __init__(self, gcloud: Gcloud, tpu: Slice, workers: Workers) -> None:
        self._gcloud, self._options, self._slice, self._workers = (
            gcloud,
            gcloud.options,
            tpu,
            workers,
        )
        self._self_delete = tpu.deletion(tpu.name)
        # Deleting what is not there shows the permission, which seeing the slice would not.
        self._probe = tpu.deletion(f"absent-{uuid.uuid4().hex}")
        self._was_active = self._may_be_training = False

    def run(self) -> None:
        """The slice has been looked up."""
        tpu = self._slice
        tpu.label = job_label(self._options)
        if tpu.is_ours and tpu.is_spent:
            tpu.release()
        elif tpu.is_ours:
            say(f"{tpu.name} is left from an earlier run of this command; taking it over.")
        elif tpu.state != GONE:
            raise Exit(MISTAKE, f"{tpu.name} is not this run's slice. Choose another --name.")
        try:
            self._keep_going()
        except OutOfTouch:
            raise
        except BaseException as error:
            try:
                self._wind_down()
            except Exit as failure:
                raise Exit(FAILED, f"{error} {failure}") from None
            raise
        self._wind_down()

    def _keep_going(self) -> None:
        most = self._options.max_restarts
        for restart in range(most + 1):
            is_new = not self._slice.is_ours
            if is_new:
                self._slice.request([self._startup_flag()])
            outcome = self._attempt(is_new)
            self._may_be_training = False
            if outcome is Outcome.SLICE_LOST:
                self._check_loss()
            say(outcome.value)
            if outcome is Outcome.FINISHED:
                return
            if restart < most:
                say(f"Restart {restart + 1} of {most}, from the last checkpoint.")
                if outcome is not Outcome.INTERRUPTED:
                    self._slice.release()
        raise Exit(
            INTERRUPTED,
            f"Giving up after {most} restarts (--max-restarts). The same command resumes.",
        )

    def _startup_flag(self) -> str:
        """A slice may be granted while the launcher is away, and so never get its guard."""
        marker = "${TMPDIR:-/var/tmp}/pert_jax.guarded"
        check = f"sleep {self._options.max_idle}; test -e {marker} || {{ {self._self_delete}; }}"
        return f"--metadata=startup-script=setsid sh -c {shlex.quote(check)} >/dev/null 2>&1 &"

    def _check_loss(self) -> None:
        """Raises unless the slice was lost in a way that a new one can cure."""
        tpu = self._slice
        is_by_user = tpu.state.startswith("SUSPEND") and tpu.initiator == "USER"
        if not tpu.is_ours or tpu.state == "DELETING" or is_by_user:
            raise Exit(
                INTERRUPTED,
                f"{tpu.name} was deleted by another command, so it is not recreated. The same "
                "command resumes.",
            )
        if tpu.state == "FAILED" and not self._was_active:
            advice = "Check the quota, or try another zone or type."
            raise Exit(FAILED, f"Google could not grant {tpu.name}. {advice}")

    def _attempt(self, is_new: bool) -> Outcome:
        if not self._slice.await_active():
            return Outcome.SLICE_LOST
        self._was_active = True
        try:
            self._ensure_running(is_new)
        except Exit as failure:
            if failure.code == INTERRUPTED:
                raise
            self._slice.read_patiently()
            if self._slice.is_active:
                raise
            return Outcome.SLICE_LOST
        return self._follow()

    def _ensure_running(self, is_new: bool) -> None:
        workers = self._workers
        workers.find_count()
        if not is_new:
            self._may_be_training = True
            # One dropped connection must not cost a healthy run its start.
            has_answered = self._gcloud.retry(self._poll)
            if has_answered and set(workers.states) == {"running"}:
                return
            workers.stop()
        workers.copy_code()
        workers.start_guard(self._self_delete, self._probe)
        workers.install()
        self._may_be_training = True
        workers.start()

    def _poll(self) -> Answer:
        answer = self._workers.poll()
        self._workers.show_new_lines()
        return answer

    def _follow(self) -> Outcome:
        workers, heard = self._workers, time.monotonic()
        unreachable = settling = None
        while True:
            self._slice.read_patiently()
            if not self._slice.is_active:
                return Outcome.SLICE_LOST
            asked, has_answered, states = time.monotonic(), self._poll(), set(workers.states)
            heard = asked if workers.new_lines else heard
            unreachable = None if has_answered else unreachable
            if not has_answered:
                unreachable = unreachable or limits.Wait(limits.UNREACHABLE, _UNREACHABLE_POLLS)
                if unreachable.is_over():
                    return Outcome.UNREACHABLE
                say(f"Not every worker answered. Trying for up to {limits.UNREACHABLE} minutes.")
            elif states == {"exit-0"}:
                return Outcome.FINISHED
            elif states - {"running", "exit-0"}:
                settling = settling or limits.Wait(limits.SETTLE, _SETTLE_POLLS)
                is_clear = "running" not in states and states & {"stopped", "exit-2"}
                if is_clear or settling.is_over():
                    return self._judge(states)
            elif asked - heard > self._options.max_silence:
                silence = f"No worker printed anything for {self._options.max_silence} s"
                raise Exit(FAILED, f"{silence}, so the run counts as hung.")
            self._gcloud.pause()

    def _judge(self, states: set[str]) -> Outcome:
        """When one host goes, its peers crash or hang, so the most telling state decides."""
        workers, self._may_be_training = self._workers, False
        if "stopped" in states:
            raise Exit(INTERRUPTED, "The trainer was stopped. The same command resumes.")
        if "exit-2" in states:
            raise Exit(MISTAKE, f"The trainer rejected its input. {workers.first_error()}")
        if states & {"exit-75", "exit-143", "lost"}:
            return Outcome.INTERRUPTED
        every = "; ".join(workers.describe())
        raise Exit(FAILED, f"Training failed and is not retried ({every}). {workers.first_error()}")

    def _wind_down(self) -> None:
        console.ignore_signals()
        if self._may_be_training:
            say("Asking the trainer to save before the slice is deleted.")
            if self._workers.stop():
                self._poll()
        self._slice.release()
