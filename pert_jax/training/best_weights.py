"""Keeps the weights with the best dev score, and stops early when none are better."""

import dataclasses
import math
from collections.abc import Callable

from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import BEST
from pert_jax.training.checkpoints import Checkpoints
from pert_jax.training.hooks import Evaluation, Hook
from pert_jax.training.metrics import Scores
from pert_jax.training.run import Run


@dataclasses.dataclass(frozen=True)
class MainScore:
    """The dev score that chooses the best weights."""

    name: str
    higher_is_better: bool = True

    def signed_score(self, scores: Scores) -> float:
        """Returns a number that is higher for better scores. Any number beats NaN."""
        if math.isnan(score := scores[self.name]):
            return -math.inf
        return score if self.higher_is_better else -score


class BestWeights(Hook):
    """Saves the best weights, and ends the run once `patience` evaluations have found none better.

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

    def start(self, run: Run) -> None:
        if any(name.startswith(self._prefix) for name in run.scores):  # Step 0 was scored.
            self(run)

    def __call__(self, run: Run) -> None:
        # A resumed run has already compared the steps up to its best.
        if not run.is_worth_saving or run.step <= self._best.get("step", -1):
            return
        own = (name for name in run.scores if name.startswith(self._prefix))
        scores = {name.removeprefix(self._prefix): run.scores[name] for name in own}
        best, score, loss = self._best, self._score.signed_score(scores), self._dev_loss()
        is_better = not best or score > self._score.signed_score(best["scores"])
        reached = run.step if is_better else best.get("first_reached", best["step"])
        is_tie = not is_better and score == self._score.signed_score(best["scores"])
        if is_better or (is_tie and not loss >= best.get("loss", math.nan)):
            self._best = {"step": run.step, "scores": scores, "first_reached": reached}
            self._best |= {"loss": loss} if math.isfinite(loss) else {}
            self.checkpoints.save(run.step, self._best, {"params": run.state.params}, keep=1)
        if 0 < self._patience * self.every <= run.step - reached and not run.is_finished:
            say(f"No better {self._score.name} since step {reached:,}, so it stops.")
            run.steps = run.step

    def tidy(self) -> None:
        self.checkpoints.tidy(after=self._best.get("step", -1))

    def close(self) -> None:
        self.checkpoints.close()
