"""The hooks that write into a run folder."""

import dataclasses
import math
import tempfile
from collections.abc import Callable, Sequence

import jax

from pert_jax.errors import PertError
from pert_jax.runtime import folders, locks, storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import BEST
from pert_jax.settings.common import TrainSettings
from pert_jax.training import hosts
from pert_jax.training.checkpoints import Checkpoints
from pert_jax.training.collapse import LossWatch
from pert_jax.training.hooks import Evaluation, Hook, LoopState, Scores
from pert_jax.training.metrics import MetricsLog, Row


@dataclasses.dataclass(frozen=True)
class MainScore:
    """The score of the first evaluation that chooses the best weights."""

    name: str
    higher_is_better: bool = True

    def merit(self, scores: Scores) -> float:
        """Any number beats NaN."""
        if math.isnan(score := scores[self.name]):
            return -math.inf
        return score if self.higher_is_better else -score


class FirstWrite(Hook):
    """Calls `write` once. A resumed run must first have taken a step, or it changes nothing."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._pending = [write]

    def start(self, loop: LoopState) -> None:
        if loop.step == 0:
            self.observe(loop, 0, None)

    def observe(self, loop: LoopState, step: int, loss: float | None) -> None:
        if self._pending:
            loop.finish_step()
            self._pending.pop()()


class BestWeights(Hook):
    """Keeps them, and ends the run once `patience` evaluations have found none better.

    `dev_loss` gives the latest evaluation's loss, which settles a tie. If it is NaN, the later
    weights win. A stored best from after `last_trusted_step` belongs to a run that will not recur.
    """

    def __init__(
        self,
        folder: storage.Path,
        evaluation: Evaluation,
        score: MainScore,
        dev_loss: Callable[[], float],
        patience: int,
        last_trusted_step: float,
    ) -> None:
        self._patience, self._dev_loss = patience, dev_loss
        self.every, self._prefix, self._score = evaluation.every, f"{evaluation.name}/", score
        self.checkpoints = Checkpoints(folder / BEST)
        trusted = [step for step in self.checkpoints.steps() if step <= last_trusted_step]
        stored = self.checkpoints.newest_whole(trusted, {"params": None})
        self._best = stored.notes if stored else {}

    def start(self, loop: LoopState) -> None:
        if any(name.startswith(self._prefix) for name in loop.scores):  # Step 0 was scored.
            self(loop)

    def __call__(self, loop: LoopState) -> None:
        # A resumed run has already compared the steps up to its best.
        if not loop.is_sound or loop.step <= self._best.get("step", -1):
            return
        own = (name for name in loop.scores if name.startswith(self._prefix))
        scores = {name.removeprefix(self._prefix): loop.scores[name] for name in own}
        best, merit, loss = self._best, self._score.merit(scores), self._dev_loss()
        is_better = not best or merit > self._score.merit(best["scores"])
        reached = loop.step if is_better else best.get("first_reached", best["step"])
        is_tie = not is_better and merit == self._score.merit(best["scores"])
        if is_better or (is_tie and not loss >= best.get("loss", math.nan)):
            self._best = {"step": loop.step, "scores": scores, "first_reached": reached}
            self._best |= {"loss": loss} if math.isfinite(loss) else {}
            self.checkpoints.save(loop.step, self._best, {"params": loop.state.params}, keep=1)
        if 0 < self._patience * self.every <= loop.step - reached and not loop.is_last:
            say(f"No better {self._score.name} since step {reached:,}, so it stops.")
            loop.steps = loop.step

    def tidy(self) -> None:
        self.checkpoints.tidy(after=self._best.get("step", -1))

    def close(self) -> None:
        self.checkpoints.close()


class GivingUp(Hook):
    """After a logged line that shows no hope, every host saves and stops."""

    def __init__(self, log: MetricsLog, is_hopeless: Callable[[Sequence[Row]], bool]) -> None:
        self._log, self._is_hopeless = log, is_hopeless

    def is_due(self, loop: LoopState) -> bool:
        rows = self._log.rows
        return bool(rows) and rows[-1]["step"] == loop.step and not loop.is_last

    def __call__(self, loop: LoopState) -> None:
        loop.is_stopping |= self._is_hopeless(self._log.rows)


class Checkpointing(Hook):
    """The log and the best weights are stored first, since a resumed run will not redo them."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        settings: TrainSettings,
        log: MetricsLog,
        best: BestWeights | None,
        watch: LossWatch | None,
    ) -> None:
        self.every, self._settings = settings.checkpoint_every, settings
        self._checkpoints, self._log, self._best, self._watch = checkpoints, log, best, watch

    def start(self, loop: LoopState) -> None:
        loop.saved_step, self._planned = loop.step, loop.steps

    def observe(self, loop: LoopState, step: int, loss: float | None) -> None:
        # Only the leader knows of these. All hosts stop, and the save then raises the error on all.
        if self._checkpoints.has_failed or locks.is_any_lost():
            loop.stop_requested.set()

    def is_due(self, loop: LoopState) -> bool:
        return (
            loop.is_stopping or loop.is_multiple(self._settings.keep_every) or super().is_due(loop)
        )

    def __call__(self, loop: LoopState) -> None:
        if self._best:
            self._best.checkpoints.wait()
        if loop.is_sound:
            notes = dict[str, object](sums=loop.sums)
            if loop.steps < self._planned:
                notes["ended_short_of"] = self._planned
            if self._watch:
                notes["watch"] = vars(self._watch)
            trees = {"params": loop.state.params, "optimizer": loop.state.optimizer}
            self._checkpoints.save(loop.step, notes, trees, self._keep(loop), self._log.flush)
            loop.saved_step = loop.step
        if loop.is_last or loop.is_stopping:
            self._checkpoints.wait()

    def close(self) -> None:
        self._checkpoints.close()
        self._log.close()

    def _keep(self, loop: LoopState) -> int | None:
        keep = self._settings.keep_checkpoints
        if self._watch is None:
            return keep
        if self._watch.excess:  # The new one may be no better than a collapse.
            return None
        return keep if loop.is_last else max(keep, 2)  # No loss has vouched for the new one yet.


class Profiling(Hook):
    """Traces the leader's devices from the first of `steps` to the second."""

    def __init__(self, folder: storage.Path, steps: tuple[int, ...]) -> None:
        self._folder, self._edges = folder, [steps[0] - 1, steps[1]] if steps else []
        self._trace: tempfile.TemporaryDirectory[str] | None = None

    def start(self, loop: LoopState) -> None:
        if self.is_due(loop):
            self(loop)

    def is_due(self, loop: LoopState) -> bool:
        return loop.step in self._edges

    def __call__(self, loop: LoopState) -> None:
        jax.block_until_ready(loop.state)
        if loop.step == self._edges[1]:
            self.close()
        elif hosts.is_leader() and not loop.is_last:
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
