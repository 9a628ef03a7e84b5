"""Work between steps, each on its own period: the base class, evaluation and logging."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax

from pert_jax.model.model import Params
from pert_jax.runtime import process
from pert_jax.runtime.console import say
from pert_jax.training import hosts, metrics
from pert_jax.training.optimizer import updates_applied
from pert_jax.training.speed import Speedometer
from pert_jax.training.step import State, Trainer

Scores = dict[str, float]
Callback = Callable[[int, Scores], object]  # Takes a step and its line of metrics


@dataclasses.dataclass
class LoopState:
    """What hooks see. Only `stop_requested` and `failure` can differ between hosts."""

    step: int
    steps: int  # A hook may lower it to `step`, and so end the run early.
    stage_ends: tuple[int, ...]
    state: State
    sums: metrics.Sums  # Of the training scores since the last logged step
    speed: Speedometer
    seq_len: int = 0
    scores: Scores = dataclasses.field(default_factory=dict)  # Evaluated, and not yet logged
    skipped_in_a_row: int = 0
    saved_step: int | None = None
    stop_requested: threading.Event = dataclasses.field(default_factory=threading.Event)
    is_stopping: bool = False  # Every host has seen a request to stop.
    failure: BaseException | None = None  # Of the user's code

    @property
    def is_last(self) -> bool:
        return self.step == self.steps

    @property
    def is_sound(self) -> bool:
        """After a skipped step the weights may be finite but ruined, and must not be kept."""
        return not self.skipped_in_a_row or self.is_last

    def is_multiple(self, period: int) -> bool:
        return period > 0 and self.step % period == 0

    def finish_step(self) -> None:
        """Before hosts confer outside a hook's turn, or CPUs mix that with the step's messages."""
        jax.block_until_ready(self.state)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """For the user's code. If it raises, all hosts save and stop, and then it is raised."""
        try:
            yield
        except BaseException as error:
            self.failure = self.failure or error
            self.stop_requested.set()


class Hook:
    """Every host runs it at the same steps. With `every=0`, it is due after the last step only."""

    every = 0

    def start(self, loop: LoopState) -> None:
        """Before the first step that this process takes."""

    def observe(self, loop: LoopState, step: int, loss: float | None) -> None:
        """Each step, once it has run, while the next may be running. A skipped one has no loss."""

    def is_due(self, loop: LoopState) -> bool:
        return loop.is_last or loop.is_multiple(self.every)

    def __call__(self, loop: LoopState) -> None:
        """After a step at which it is due."""

    def close(self) -> None:
        """However training ends. It must not wait for other hosts, which may be gone."""


class TimeLimit(Hook):
    """Asks every host to save and stop, as Ctrl-C does. Each start takes at least one step."""

    def __init__(self, minutes: float) -> None:
        self._minutes = minutes

    def observe(self, loop: LoopState, step: int, loss: float | None) -> None:
        is_late = 0 < self._minutes <= process.minutes_running()
        if is_late and not loop.stop_requested.is_set() and not loop.is_last:
            say(f"The time limit, train.max_minutes={self._minutes:g}, has passed.")
            loop.stop_requested.set()


class Evaluation(Hook):
    """Its scores are logged as `name/score`. A run may have several, each with its own period."""

    def __init__(self, name: str, every: int, evaluate: Callable[[Params], Scores]) -> None:
        self.name, self.every, self._evaluate = name, every, evaluate
        self.at_start = False  # Whether it also runs before the first step

    def start(self, loop: LoopState) -> None:
        self.loop = loop
        if self.at_start and loop.step == 0:
            self(loop)

    def __call__(self, loop: LoopState) -> None:
        with loop.speed.paused():
            scores = self._evaluate(loop.state.params)
        loop.scores |= {f"{self.name}/{name}": score for name, score in scores.items()}
        if headline := [f"{k} {v:.4f}" for k, v in scores.items() if "/" not in k]:
            title = "held out" if self.name == "eval" else self.name
            say(f"Step {loop.step:,}, {title}: {', '.join(headline)}")


class UserEvaluation(Evaluation):
    """Gives the whole weights to the user's code, on the leader, while the other hosts wait."""

    def __init__(
        self,
        name: str,
        every: int,
        evaluate: Callable[[int, Params], Mapping[str, float]],
        trainer: Trainer,
    ) -> None:
        super().__init__(name, every, self._on_leader)
        self._user_evaluate, self._trainer = evaluate, trainer

    def _on_leader(self, sharded: Params) -> Scores:
        loop, params = self.loop, self._trainer.unshard(sharded)

        def evaluate() -> Scores:
            with loop.guarding():
                found = {} if loop.failure else self._user_evaluate(loop.step, params)
                return {name: float(value) for name, value in found.items()}
            return {}

        return hosts.on_leader(evaluate) or {}


class Logging(Hook):
    """Makes a line of metrics, and gives it to the callbacks on the leader.

    It comes after the `evaluations`, and is due whenever one of them is.
    """

    def __init__(
        self,
        trainer: Trainer,
        evaluations: Sequence[Hook],
        write: Callback | None = None,
        user_callbacks: Sequence[Callback] = (),
    ) -> None:
        self.every, self._evaluations = trainer.settings.log_every, evaluations
        self._write, self._user_callbacks = write, user_callbacks
        self._learning_rate = jax.jit(trainer.schedule.rate_after)

    def start(self, loop: LoopState) -> None:
        if loop.scores:  # Of step 0
            self._log(loop, {})

    def is_due(self, loop: LoopState) -> bool:
        # Losses at two lengths do not compare, so no line spans two stages.
        is_forced = loop.step in loop.stage_ends or any(e.is_due(loop) for e in self._evaluations)
        return is_forced or super().is_due(loop)

    def __call__(self, loop: LoopState) -> None:
        values = {f"train/{name}": mean for name, mean in metrics.means(loop.sums).items()}
        values["learning_rate"] = self._applied_rate(loop.state)
        if len(loop.stage_ends) > 1:
            values["seq_len"] = loop.seq_len
        self._log(loop, values | loop.speed.lap())

    def _applied_rate(self, state: State) -> float:
        """That of the latest update. The schedule stands still while updates are skipped."""
        count = updates_applied(state.optimizer)
        return float(self._learning_rate(count - 1)) if count else 0.0

    def _log(self, loop: LoopState, values: Scores) -> None:
        values |= loop.scores
        loop.sums, loop.scores = {}, {}
        if self._write:
            self._write(loop.step, values)
        if hosts.is_leader() and not loop.failure:
            with loop.guarding(), loop.speed.paused():
                for callback in self._user_callbacks:
                    callback(loop.step, dict(values))
