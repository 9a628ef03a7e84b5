"""Everything that the loop writes into a run folder."""

import pathlib
import tempfile
from typing import Any

import jax

from pert_jax import storage
from pert_jax.console import say
from pert_jax.model.heads import Params
from pert_jax.settings import TrainSettings
from pert_jax.training import hosts
from pert_jax.training.checkpoints import BEST, LATEST, Checkpoints
from pert_jax.training.metrics import TENSORBOARD_FOLDER, MetricsLog
from pert_jax.training.step import State


class Records:
    """With a `main_score`, the weights that score best on it are kept too."""

    def __init__(self, folder: storage.Path, settings: TrainSettings, main_score: str = "") -> None:
        self.folder = folder
        self.checkpoints = Checkpoints(
            folder / LATEST, settings.keep_checkpoints, settings.keep_every
        )
        self._main_score = main_score
        self._best = Checkpoints(folder / BEST, keep=1) if main_score else None
        self._best_notes = self._best.notes() if self._best else {}
        first_step = self.checkpoints.latest_step or 0
        self._log = hosts.on_leader(lambda: MetricsLog(folder, first_step))
        self._profile_steps = settings.profile_steps
        self._trace: tempfile.TemporaryDirectory[str] | None = None

    def log(self, step: int, values: dict[str, float]) -> None:
        if self._log:
            self._log.write(step, values)
        self.checkpoints.check()

    def offer_best(self, step: int, scores: dict[str, float], params: Params) -> None:
        if self._best is None or step <= self._best_notes.get("step", 0):
            return  # A resumed run has already offered the steps up to its best.
        best = self._best_notes.get("scores", {}).get(self._main_score)
        if best is None or scores[self._main_score] > best:
            self._best_notes = {"step": step, "scores": scores}
            self._best.save(step, self._best_notes, params)

    def save(self, step: int, state: State, notes: dict[str, Any]) -> None:
        # What came before a checkpoint must be stored before it: resuming will not redo it.
        self._flush_others()
        self.checkpoints.save(step, notes, state.params, state.optimizer)

    def profile(self, next_step: int, state: State) -> None:
        """Traces the leader's devices during the chosen steps."""
        if not self._profile_steps or not hosts.is_leader():
            return
        if next_step == self._profile_steps[0]:
            jax.block_until_ready(state)
            self._trace = tempfile.TemporaryDirectory()
            jax.profiler.start_trace(self._trace.name)
        elif next_step > self._profile_steps[1] and self._trace:
            jax.block_until_ready(state)
            self._end_trace()

    def finish(self) -> None:
        self._end_trace()
        self._flush_others()
        self.checkpoints.wait()

    def _flush_others(self) -> None:
        if self._log:
            self._log.flush()
        if self._best:
            self._best.wait()

    def _end_trace(self) -> None:
        if self._trace is None:
            return
        jax.profiler.stop_trace()
        target = self.folder / TENSORBOARD_FOLDER
        with self._trace as traced:
            for file in pathlib.Path(traced).rglob("*"):
                if file.is_file():
                    storage.write_bytes(target / file.relative_to(traced), file.read_bytes())
        self._trace = None
        say(f"The profiler's trace is in {target}.")
