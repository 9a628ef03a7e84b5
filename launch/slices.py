"""The slice: a queued resource with one node of the same name."""

from __future__ import annotations

import re
import shlex
import signal
from collections.abc import Sequence

from launch import console, limits
from launch.console import FAILED, INTERRUPTED, MISTAKE, Exit, say
from launch.gcloud import Answer, Gcloud

GONE = "GONE"
_FIELDS = (
    "state.state,state.stateInitiator,tpu.nodeSpec[0].node.labels.pert_jax,"
    "state.failedData.error.message"
)
_REFUSALS = re.compile("gcloud auth login|PERMISSION_DENIED|INVALID_ARGUMENT")
_DELETE_TRIES = 60
_SERVING_TYPES = ("v5litepod-1", "v5litepod-4", "v5litepod-8")


class OutOfTouch(Exit):
    """The API has long been unreachable, so the slice can be neither judged nor deleted."""


class Slice:
    def __init__(self, gcloud: Gcloud) -> None:
        self._gcloud, self._options, self.name = gcloud, gcloud.options, gcloud.options.name
        self.label = "manual"  # The pert_jax label of a slice that this command may delete
        # As last read. The state is the API's, or GONE, or empty while it is not known.
        self.state = self.initiator = self.owner = self.failure = ""
        self._was_requested = False

    @property
    def is_ours(self) -> bool:
        return self.state != GONE and self.owner == self.label

    @property
    def is_active(self) -> bool:
        return self.is_ours and self.state == "ACTIVE"

    @property
    def is_spent(self) -> bool:
        return self.state in ("FAILED", "SUSPENDING", "SUSPENDED", "DELETING")

    @property
    def description(self) -> str:
        return self.state + (f" ({self.failure})" if self.failure else "")

    def read(self) -> Answer:
        """It fails when the state cannot be read, which says nothing about the slice."""
        layout = f'--format=value[separator="|"]({_FIELDS})'
        answer = self._gcloud.tpus("queued-resources", "describe", self.name, layout)
        if answer and answer.output.count("|") >= 3:
            fields = answer.output.strip().split("|", 3)
        elif "NOT_FOUND" in answer.errors:
            fields = [GONE, "", "", ""]
        else:
            return Answer(False, errors=answer.errors or answer.output)
        self.state, self.initiator, self.owner, self.failure = fields
        return Answer(True)

    def read_patiently(self) -> None:
        """Once a slice is requested, losing touch with the API is no reason to abandon it."""
        wait = limits.Wait(limits.API_OUTAGE)
        while not (answer := self.read()):
            if wait.is_over():
                self.state = ""
                raise OutOfTouch(
                    FAILED,
                    f"The state of {self.name} could not be read for {wait.minutes:g} minutes. "
                    "Training may be going on: the same command takes it over.",
                )
            say(f"Cannot read the state of {self.name}; trying again. {answer.complaint}")
            self._gcloud.pause()

    def look_up(self) -> None:
        """The first call that needs the account, so it checks that too."""
        if answer := self.read():
            return
        if _REFUSALS.search(answer.errors):
            advice = "Check the login, project, zone and permissions (docs/tpu.md)."
            raise Exit(MISTAKE, f"gcloud refused. {advice} {answer.complaint}")
        if not (answer := self._gcloud.retry(self.read)):
            raise Exit(FAILED, f"Cannot read the state of {self.name}. {answer.complaint}")

    def require_label(self) -> None:
        if not self.owner:
            raise Exit(
                MISTAKE, f"{self.name} was not created by this launcher, so it is left alone."
            )

    def require_active(self) -> None:
        self.look_up()
        if self.state == GONE:
            raise Exit(MISTAKE, "Check --name and --zone, or run create first.")
        self.require_label()
        if self.state != "ACTIVE":
            raise Exit(MISTAKE, f"{self.name} has no workers. Wait for it, or create it again.")

    def request(self, more_flags: Sequence[str] = ()) -> None:
        options = self._options
        flags = [f"--node-id={self.name}", f"--accelerator-type={options.tpu}"]
        flags += [f"--runtime-version={options.runtime_version}", f"--labels=pert_jax={self.label}"]
        flags += ["--spot"] if options.spot else []
        flags += [f"--service-account={options.service_account}"] if options.service_account else []
        create = [
            "queued-resources",
            "create",
            self.name,
            *flags,
            *options.create_flag,
            *more_flags,
        ]

        def send() -> Answer:
            # Cut short, a request could arrive after the launcher had found nothing to delete.
            with console.signals_deferred():
                self.state, self._was_requested = "", True
                answer = self._gcloud.tpus(*create, minutes=limits.CHANGE)
            # The request may have arrived although its answer did not.
            return Answer(True) if answer or (self.read() and self.is_ours) else answer

        say(f"Requesting {self.name}, a {options.tpu} in {options.zone}.")
        if not (answer := self._gcloud.retry(send)):
            hint = "\nA v5e of up to 8 chips uses the serving quota. Try v5litepod-16."
            hint *= options.tpu in _SERVING_TYPES and "quota" in answer.errors.lower()
            raise Exit(FAILED, f"The request was refused. {answer.complaint}{hint}")

    def await_active(self) -> bool:
        """False when it never will be."""
        wait, shown = limits.Wait(self._options.max_wait), ""
        while True:
            self.read_patiently()
            if self.state != shown:
                say(f"{self.name} is {self.description}.")
            shown = self.state
            if self.is_active or self.is_spent or not self.is_ours:
                return self.is_active
            if wait.is_over():
                raise Exit(
                    INTERRUPTED,
                    f"{self.name} was not granted in {wait.minutes:g} minutes (--max-wait). Run "
                    "the command again, or try another zone or type.",
                )
            self._gcloud.pause()

    def release(self) -> None:
        """Returns only after seeing that no slice with our label is left."""
        wait = limits.Wait(limits.DELETE, _DELETE_TRIES)
        while not (answer := self._delete()):
            if wait.is_over():
                raise Exit(FAILED, f"{self.name} could not be deleted. {answer.complaint}")
            console.exit_on_signals(signal.SIGINT)  # The user may prefer to give up waiting.
            say(f"Could not delete {self.name}; trying again. {answer.complaint}")
            self._gcloud.pause()

    def _delete(self) -> Answer:
        if not (answer := self.read()):
            return answer
        if not self.is_ours:
            if self.state != GONE:
                say(f"{self.name} is not this command's slice, so it is left alone.")
            return answer
        say(f"Deleting {self.name}.")
        delete = ["queued-resources", "delete", self.name, "--force"]
        if answer := self._gcloud.tpus(*delete, minutes=limits.CHANGE):
            self.state = GONE
            say(f"{self.name} is deleted.")
        return answer

    def deletion(self, name: str) -> str:
        """Shell for a worker. Before gcloud 467, which an image may have, these were in alpha."""
        rest = ["compute", "tpus", "queued-resources", "delete", name, "--force", "--async"]
        rest += [f"--zone={self._options.zone}", *self._options.project_flag, "--quiet"]
        return f"PATH=$PATH:/snap/bin; gcloud {shlex.join(rest)} || gcloud alpha {shlex.join(rest)}"

    def whereabouts(self) -> str:
        """Whether a slice exists, and how to delete it. Every failure ends with this."""
        options = self._options
        delete = options.own_command("delete")
        if self.state == GONE:
            return f"There is no slice {self.name} in {options.zone}."
        if self.state and not self.owner:
            words = [
                "gcloud",
                "compute",
                "tpus",
                "queued-resources",
                "delete",
                self.name,
                "--force",
            ]
            delete = shlex.join([*words, f"--zone={options.zone}", *options.project_flag])
        if self.state:
            return f"{self.name} is {self.state} and MAY STILL BE BILLED. Delete it with: {delete}"
        if self._was_requested or self.owner:
            return f"{self.name} MAY STILL BE BILLED. Delete it with: {delete}"
        return (
            f"No slice was requested. If {self.name} exists from before, delete it with: {delete}"
        )
