"""Work between steps, each on its own period: the base class, evaluation and logging."""

from collections.abc import Callable, Sequence

import jax

from pert_jax.errors import Collapsed
from pert_jax.runtime.console import say
from pert_jax.training import hosts, metrics
from pert_jax.training.metrics import Scores
from pert_jax.training.optimizer import updates_applied
from pert_jax.training.run import Run
from pert_jax.training.schedule import Schedule

Callback = Callable[[int, Scores], object]  # The user's. It takes a step and its line of metrics.
_LOG_PERIODS = {20: 1, 100: 5, 500: 10, 1000: 50}  # Up to each step, so a short run draws a curve
_USUAL_LOG_PERIOD = 100
_rate_after = jax.jit(Schedule.rate_after)


class Hook:
    """Every host runs it at the same steps. Hooks that are due together run in their order."""

    every = 0  # With 0, it is due after the last step only.

    def start(self, run: Run) -> None:
        """Runs before the first step of this process, and again after a rollback."""

    def observe(self, run: Run, step: int, loss: float | None) -> None:
        """Sees every step, while the next one may be running. A skipped step has no loss."""

    def is_due(self, run: Run) -> bool:
        return run.is_finished or run.is_multiple(self.every)

    def __call__(self, run: Run) -> None:
        """Runs after a step at which it is due, once that step has ended."""

    def roll_back(self, run: Run, collapse: Collapsed) -> bool:
        """Returns whether it has taken the run back to an earlier step, to try again."""
        return False

    def close(self) -> None:
        """Runs however training ends. It must not wait for other hosts, which may be gone."""


class Evaluation(Hook):
    """Its scores are logged as `name/score`. A run may have several, each with its own period."""

    def __init__(self, name: str, every: int, evaluate: Callable[[Run], Scores]) -> None:
        self.name, self.every, self._evaluate = name, every, evaluate
        self.at_start = False  # Whether it also runs before the first step

    def start(self, run: Run) -> None:
        if self.at_start and run.step == 0:
            self(run)

    def __call__(self, run: Run) -> None:
        with run.speed.paused():
            scores = self._evaluate(run)
        run.scores |= {f"{self.name}/{name}": score for name, score in scores.items()}
        if headline := [f"{k} {v:.4f}" for k, v in scores.items() if "/" not in k]:
            title = "held out" if self.name == "eval" else self.name
            say(f"Step {run.step:,}, {title}: {', '.join(headline)}")

    def conclusion(self, run: Run) -> str:
        """Returns what it has to tell the user about a finished run, if anything."""
        return ""


class Logging(Hook):
    """Adds a line to the run's log, and gives it to the callbacks on the leader.

    It comes after the `evaluations`, and is due whenever one of them is.
    """

    def __init__(self, evaluations: Sequence[Hook], callbacks: Sequence[Callback] = ()) -> None:
        self._evaluations, self._callbacks = evaluations, callbacks

    def start(self, run: Run) -> None:
        if run.step in run.phases:  # A branch may begin a phase in the middle of its parent's line.
            run.sums = {}
        if run.scores:  # Step 0 was evaluated.
            self._log(run, {})

    def is_due(self, run: Run) -> bool:
        early = (period for last, period in _LOG_PERIODS.items() if run.step <= last)
        period = run.trainer.settings.log_every or next(early, _USUAL_LOG_PERIOD)
        # The losses of two phases do not compare, so no line spans both.
        is_forced = run.step in run.phases or any(x.is_due(run) for x in self._evaluations)
        return is_forced or run.is_finished or run.is_multiple(period)

    def __call__(self, run: Run) -> None:
        values = {f"train/{name}": mean for name, mean in metrics.means(run.sums).items()}
        updates, schedule = updates_applied(run.state.optimizer), run.trainer.schedule.as_arrays()
        values["learning_rate"] = float(_rate_after(schedule, updates - 1)) if updates else 0.0
        if len(run.phases) > 1:
            values |= {"phase": run.phase, "seq_len": run.batch_shape[1]}
        self._log(run, values | run.speed.lap())

    def _log(self, run: Run, values: Scores) -> None:
        values |= run.scores
        run.sums, run.scores = {}, {}
        run.log.write(run.step, values)
        if hosts.is_leader() and not run.failure:
            with run.catching_failure(), run.speed.paused():
                for callback in self._callbacks:
                    callback(run.step, dict(values))
