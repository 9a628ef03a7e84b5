"""The hooks that write into a run folder, and the restoring of a run from it."""

import math
import tempfile
from collections.abc import Callable, Collection

import jax

from pert_jax import legacy
from pert_jax.errors import PertError
from pert_jax.runtime import folders, locks, logs, storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import LATEST
from pert_jax.training import hosts
from pert_jax.training.checkpoint_files import Checkpoint
from pert_jax.training.checkpoints import Checkpoints
from pert_jax.training.collapse import LossWatch
from pert_jax.training.hooks import Hook
from pert_jax.training.metrics import TENSORBOARD_FOLDER, MetricsLog, read_metrics
from pert_jax.training.run import Run


class FirstWrite(Hook):
    """Calls `writes` once. A resumed run first takes a step, so a bad resume changes nothing."""

    def __init__(self, *writes: Callable[[], object]) -> None:
        self._writes = logs.open_host_logs, *writes

    def start(self, run: Run) -> None:
        self._is_pending = True
        if run.step == 0:
            self.observe(run, 0, None)

    def observe(self, run: Run, step: int, loss: float | None) -> None:
        if self._is_pending:
            self._is_pending = False
            run.wait_for_step()
            for write in self._writes:
                write()


class Checkpointing(Hook):
    """Saves and restores a run. It comes after the hooks whose work a checkpoint must include.

    `before_save` waits for other saves, since a resumed run will not redo them.
    `kept_steps` are saved and never removed, as the multiples of `train.keep_every` are.
    """

    def __init__(
        self,
        run: Run,
        folder: storage.Path,
        before_save: Callable[[], None] = lambda: None,
        kept_steps: Collection[int] = (),
    ) -> None:
        self._run, self.folder, self._before_save = run, folder, before_save
        self._settings, state = run.trainer.settings, run.trainer.abstract_state
        self.every = self._settings.checkpoint_every
        self._kept_steps = kept_steps
        self.checkpoints = Checkpoints(folder / LATEST, self._is_kept)
        self.layouts = {"params": state.params, "optimizer": state.optimizer}

    def resume(self, up_to: float = math.inf) -> None:
        """Takes the run to the newest whole checkpoint, if there is one."""
        run = self._run
        run.log = MetricsLog(hosts.run_on_all_hosts(lambda: read_metrics(self.folder)))
        self.restore(found := self.checkpoints.latest(self.layouts, up_to))
        if found and found.notes.get("ended_short_of") == run.steps:
            run.steps = run.step
        if run.is_finished:
            say(f"{self.folder} has already finished, at step {run.step:,}.")
        elif found:
            say(f"Resuming from step {run.step:,}.")

    def restore(self, found: Checkpoint | None) -> None:
        """With None, the run starts again."""
        run = self._run
        run.step = run.saved_step = found.step if found else 0
        run.sums = found.notes.get("sums", {}) if found else {}
        run.log.rewind(run.step)
        if run.loss_watch:
            stored = legacy.loss_watch(found.notes, run.log.rows, run.step) if found else {}
            run.loss_watch = LossWatch(**stored)
        if found:
            run.state = run.trainer.restored_state(found.step, **found.trees)

    def open(self) -> None:
        """Removes what lies past the restored step, and starts to write the log."""
        self.checkpoints.tidy(after=self._run.saved_step)
        if hosts.is_leader():
            self._run.log.open(self.folder, self._run.saved_step)

    def observe(self, run: Run, step: int, loss: float | None) -> None:
        # Only the leader knows of these. All hosts stop, and the save then raises the error on all.
        if self.checkpoints.has_failed or locks.is_any_lost():
            run.stop_requested.set()

    def is_due(self, run: Run) -> bool:
        return run.is_stopping or self._is_kept(run.step) or super().is_due(run)

    def __call__(self, run: Run) -> None:
        self._before_save()
        if run.is_worth_saving:
            notes = dict[str, object](sums=run.sums)
            if run.steps < run.trainer.steps:
                notes["ended_short_of"] = run.trainer.steps
            if run.loss_watch:
                notes["watch"] = vars(run.loss_watch)
            trees = {"params": run.state.params, "optimizer": run.state.optimizer}
            self.checkpoints.save(run.step, notes, trees, self._count_to_keep(run), run.log.flush)
            run.saved_step = run.step
        if run.is_finished or run.is_stopping:
            self.checkpoints.wait()

    def close(self) -> None:
        self.checkpoints.close()
        self._run.log.close()

    def _is_kept(self, step: int) -> bool:
        period = self._settings.keep_every
        return step in self._kept_steps or (period > 0 and step % period == 0)

    def _count_to_keep(self, run: Run) -> int | None:
        keep = self._settings.keep_checkpoints
        if run.loss_watch is None:
            return keep
        if run.loss_watch.excess:  # Keep them all: the loss may be collapsing.
            return None
        return keep if run.is_finished else max(keep, 2)  # The newest may already have diverged.


class Profiling(Hook):
    """Traces the leader's devices from the first of `steps` to the second."""

    def __init__(self, folder: storage.Path, steps: tuple[int, ...]) -> None:
        self._folder = folder / TENSORBOARD_FOLDER
        self._edges = [steps[0] - 1, steps[1]] if steps else []
        self._trace: tempfile.TemporaryDirectory[str] | None = None

    def start(self, run: Run) -> None:
        if self.is_due(run):
            self(run)

    def is_due(self, run: Run) -> bool:
        return run.step in self._edges

    def __call__(self, run: Run) -> None:
        jax.block_until_ready(run.state)
        if run.step == self._edges[1]:
            self.close()
        elif hosts.is_leader() and not run.is_finished:
            self._trace = tempfile.TemporaryDirectory()
            jax.profiler.start_trace(self._trace.name)

    def close(self) -> None:
        if self._trace is None:
            return
        jax.profiler.stop_trace()
        trace, self._trace = self._trace, None
        with trace as traced:
            try:
                for name in folders.file_names(storage.path(traced)):
                    storage.write_bytes(
                        self._folder / name, storage.path(f"{traced}/{name}").read_bytes()
                    )
                say(f"The profiler's trace is in {self._folder}.")
            except (OSError, PertError) as error:  # A trace is not worth the run.
                say(f"The profiler's trace could not be stored: {error}")
