"""The loop with a run folder's hooks in place. It resumes, and goes back after a collapse."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence

from pert_jax.errors import Diverged
from pert_jax.runtime import host_log, storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import LATEST
from pert_jax.training import hosts, loop
from pert_jax.training.checkpoint_files import Checkpoint
from pert_jax.training.checkpoints import Checkpoints
from pert_jax.training.collapse import Collapsed, LossWatch
from pert_jax.training.hooks import Callback, Evaluation, Logging, TimeLimit
from pert_jax.training.metrics import TENSORBOARD_FOLDER, MetricsLog, Row
from pert_jax.training.recording import BestWeights, Checkpointing, FirstWrite, GivingUp, Profiling
from pert_jax.training.rollbacks import CollapseGuard
from pert_jax.training.step import State, Trainer


@dataclasses.dataclass
class ResumableRun:
    folder: storage.Path
    trainer: Trainer
    job: loop.Job
    record: Callable[[], None]  # Writes what the run is
    evaluations: Sequence[Evaluation]
    user_callbacks: Sequence[Callback] = ()
    best: BestWeights | None = None
    guard: CollapseGuard | None = None
    # Given the logged rows, it says whether to save and stop.
    is_hopeless: Callable[[Sequence[Row]], bool] = lambda rows: False

    def __post_init__(self) -> None:
        self._checkpoints = Checkpoints(self.folder / LATEST, self.trainer.settings.keep_every)
        abstract = self.trainer.abstract_state
        self._layouts = {"params": abstract.params, "optimizer": abstract.optimizer}
        self._stop_requested = threading.Event()
        self.log = hosts.run_on_all_hosts(lambda: MetricsLog(self.folder))

    def train(self) -> State:
        """To the last step, from the newest whole checkpoint if there is one."""
        found, steps = self._checkpoints.latest(self._layouts), self.trainer.steps
        is_finished = found and (found.step >= steps or found.notes.get("ended_short_of") == steps)
        if self.guard:
            self.guard.resume(found.step if found else 0)
        resumed = self._restore(found)
        del found  # As large as the state itself
        if resumed and is_finished:
            say(f"{self.folder} has already finished, at step {resumed.step:,}.")
            return resumed.state
        if resumed:
            say(f"Resuming from step {resumed.step:,}.")
        while True:
            try:
                return self._train_from(resumed)
            except Collapsed as collapse:
                if not self.guard:
                    raise
                found = self._go_back(self.guard, collapse)
            resumed = self._restore(found)  # Here, once the collapsed state has been freed
            del found

    def _go_back(self, guard: CollapseGuard, collapse: Collapsed) -> Checkpoint | None:
        period = self.trainer.settings.checkpoint_every
        try:
            with loop.stop_on_signals(self._stop_requested):
                return guard.go_back(collapse, self._checkpoints, self._layouts, period)
        except Diverged:
            if (steps := self._checkpoints.steps()) and hosts.is_leader():
                self.log.cut_off(steps[-1])
            raise

    def _restore(self, found: Checkpoint | None) -> loop.Resumed | None:
        self.log.rewind(found.step if found else 0)
        if self.guard:
            self.guard.watch = self._watch_at(found) if found else LossWatch()
        if not found:
            return None
        state = self.trainer.restored_state(found.step, **found.trees)
        return loop.Resumed(found.step, state, found.notes.get("sums", {}))

    def _watch_at(self, found: Checkpoint) -> LossWatch:
        if "watch" in found.notes:
            return LossWatch(**found.notes["watch"])
        full_length = max(batch["input_ids"].shape[1] for batch in self.job.stages.values())
        watch = LossWatch.from_metrics(self.log.rows, full_length)
        return dataclasses.replace(watch, healthy_step=found.step)

    def _train_from(self, resumed: loop.Resumed | None) -> State:
        job, guard, settings = self.job, self.guard, self.trainer.settings
        if guard:
            job = dataclasses.replace(
                job, batches=lambda step: self.job.batches(step, guard.skipped_batches)
            )
        hooks = [
            FirstWrite(functools.partial(self._begin, resumed.step if resumed else 0)),
            *filter(None, [guard]),
            TimeLimit(settings.max_minutes),
            *self.evaluations,
            *filter(None, [self.best]),
            Logging(self.trainer, self.evaluations, self.log.write, self.user_callbacks),
            GivingUp(self.log, self.is_hopeless),
            Checkpointing(
                self._checkpoints, settings, self.log, self.best, guard.watch if guard else None
            ),
            Profiling(self.folder / TENSORBOARD_FOLDER, settings.profile_steps),
        ]
        return loop.train(self.trainer, job, hooks, resumed, self._stop_requested)

    def _begin(self, step: int) -> None:
        host_log.open_files()
        if self.best:  # First, so that another run's weights never lie under this run's config.
            self.best.tidy()
        hosts.on_leader(self.record)
        self._checkpoints.tidy(after=step)
        if self.guard:
            self.guard.record()
        if hosts.is_leader():
            self.log.open()
