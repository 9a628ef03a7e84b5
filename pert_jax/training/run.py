"""The state of a run in progress. The loop advances it, and the hooks read it."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Generator, Iterator, Mapping

import jax

from pert_jax.model.model import Batch, Params
from pert_jax.training.collapse import LossWatch
from pert_jax.training.metrics import MetricsLog, Scores, Sums
from pert_jax.training.speed import Speedometer
from pert_jax.training.step import HostBatch, Trainer, TrainState


@dataclasses.dataclass
class Run:
    """Every host has an equal one. Only `stop_requested` and `failure` can differ between them."""

    trainer: Trainer
    initial_params: Callable[[], Params]  # A resumed run never calls it.
    # `batches(step, skipped)` yields the batches after that step, from `skipped` further on.
    batches: Callable[[int, int], Generator[HostBatch, None, None]]
    # Each phase's batch shapes, by its last step. Without them, the step compiles on demand.
    phases: Mapping[int, Batch] = dataclasses.field(default_factory=dict)

    # A checkpoint stores these.
    step: int = 0
    state: TrainState = dataclasses.field(init=False, repr=False)
    sums: Sums = dataclasses.field(default_factory=dict)  # Training scores since the last line
    loss_watch: LossWatch | None = None  # Only a run that guards against a collapse has one.

    log: MetricsLog = dataclasses.field(default_factory=MetricsLog)
    scores: Scores = dataclasses.field(default_factory=dict)  # Evaluated, and not yet logged
    saved_step: int = 0
    batch_shape: tuple[int, ...] = ()  # [batch, length] of the latest step
    smoothed_loss: float | None = None  # For the progress bar
    skipped_batches: int = 0  # Rollbacks have skipped so many.
    non_finite_in_a_row: int = 0

    stop_requested: threading.Event = dataclasses.field(default_factory=threading.Event)
    is_stopping: bool = False  # Every host has seen a request to stop.
    failure: BaseException | None = None  # It is raised once the run has saved and stopped.

    def __post_init__(self) -> None:
        self.steps = self.trainer.steps  # A hook may lower it to `step`, to end the run early.
        self.speed = Speedometer(self.trainer.flops, self.trainer.mesh)

    @property
    def is_finished(self) -> bool:
        return self.step >= self.steps

    @property
    def phase(self) -> int:
        """The phase of the latest step, counted from 1."""
        return 1 + sum(last_step < self.step for last_step in self.phases)

    @property
    def is_worth_saving(self) -> bool:
        """After a step that was not finite, the weights may be finite but ruined."""
        return not self.non_finite_in_a_row or self.is_finished

    def initialise(self) -> None:
        self.state = self.trainer.initial_state(self.initial_params())

    def is_multiple(self, period: int) -> bool:
        return period > 0 and self.step % period == 0

    def wait_for_step(self) -> None:
        """Call it before hosts confer outside a hook's turn, or CPUs mix the two exchanges up."""
        jax.block_until_ready(self.state)

    @contextlib.contextmanager
    def catching_failure(self) -> Iterator[None]:
        """For the user's code. If it raises, all hosts save and stop, and then it is raised."""
        try:
            yield
        except BaseException as error:
            error.add_note("Training stopped because this hook failed.")
            self.failure = self.failure or error
            self.stop_requested.set()
