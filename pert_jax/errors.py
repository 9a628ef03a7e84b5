"""The failures that commands report as one message, and their exit codes."""


class PertError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1
    is_relayed = False  # Every host of the job knows of it, and is stopping.


class InputError(PertError):
    """A mistake in the user's input. The message names the cause and the fix."""

    exit_code = 2


class Interrupted(PertError):
    """The work stopped early and is saved: the same command continues it."""

    exit_code = 75


class LearntNothing(PertError):
    """The run is saved, and its model is no better than a guess."""


class Diverged(PertError):
    """The loss has collapsed, or it or the weights are no longer finite."""


class Collapsed(Diverged):
    """The loop raises it at `step`. A pretraining run catches it, and goes back to a checkpoint."""

    def __init__(self, step: int, finding: str) -> None:
        self.step, self.finding = step, finding
        super().__init__(
            f"Training has diverged: {finding}. Earlier checkpoints are kept. Lower "
            "train.learning_rate and run again."
        )
