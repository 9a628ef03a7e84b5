"""After a collapse: which checkpoint to go back to, and the record of the batches skipped."""

import contextlib
import dataclasses

from pert_jax.errors import Collapsed, Diverged, InputError, PertError
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.training import hosts
from pert_jax.training.checkpoint_files import Checkpoint
from pert_jax.training.hooks import Hook
from pert_jax.training.recording import Checkpointing
from pert_jax.training.run import Run

ROLLBACKS_FILE = "rollbacks.json"


@dataclasses.dataclass(frozen=True)
class Rollback:
    from_step: int
    to_step: int
    skipped_batches: int  # Every step after `to_step` reads this much further on.
    finding: str


def read_rollbacks(folder: storage.Path) -> list[Rollback]:
    file = folder / ROLLBACKS_FILE
    try:
        return [Rollback(**each) for each in storage.read_json(file)] if file.exists() else []
    except TypeError:
        raise InputError(f"{file} is damaged. Restore it from a copy.") from None


def write_rollbacks(folder: storage.Path, rollbacks: list[Rollback]) -> None:
    if rollbacks:
        storage.write_json(folder / ROLLBACKS_FILE, list(map(vars, rollbacks)))
    else:
        (folder / ROLLBACKS_FILE).unlink(missing_ok=True)


def summary(rollbacks: list[Rollback]) -> str:
    """Returns a warning, if there were any rollbacks."""
    if not rollbacks:
        return ""
    steps = ", ".join(f"{each.from_step:,}" for each in rollbacks)
    skipped = sum(each.skipped_batches for each in rollbacks)
    return (
        f"Warning: the run collapsed and was rolled back (at step {steps}), and it skipped "
        f"{skipped:,} batches. {ROLLBACKS_FILE} has the details."
    )


class CollapseGuard(Hook):
    """Watches every step's loss. After a collapse it goes back, and skips the batches since."""

    def __init__(self, run: Run, saver: Checkpointing, patience: int, most_tries: int) -> None:
        """`saver` has already resumed the run."""
        self._saver, self._folder = saver, saver.folder
        self._patience, self._most_tries = patience, most_tries
        self._recorded = hosts.run_on_all_hosts(lambda: read_rollbacks(self._folder))
        # With no checkpoint, the record may be of other settings. A later rollback will recur.
        self.rollbacks = [x for x in self._recorded if run.step and x.to_step <= run.step]

    def start(self, run: Run) -> None:
        run.skipped_batches = sum(each.skipped_batches for each in self.rollbacks)

    def observe(self, run: Run, step: int, loss: float | None) -> None:
        assert run.loss_watch
        if step - 1 in run.phases:
            run.loss_watch.restart()
        if loss is not None:
            run.loss_watch.add(step, loss, self._patience, step in run.phases)

    def roll_back(self, run: Run, collapse: Collapsed) -> bool:
        assert run.loss_watch
        try:
            found = self._go_back(collapse, run.loss_watch.healthy_step)
        except Diverged:
            if (steps := self._saver.checkpoints.steps()) and hosts.is_leader():
                run.log.rewind(steps[-1])
                with contextlib.suppress(OSError, PertError):  # The collapse is the news.
                    run.log.write_to(self._folder)
            raise
        del run.state  # The devices may not have room for two.
        self._saver.restore(found)
        if not found:
            run.initialise()
        return True

    def record(self) -> None:
        if self.rollbacks != self._recorded:
            hosts.on_leader(lambda: write_rollbacks(self._folder, self.rollbacks))
            self._recorded = self.rollbacks

    def _go_back(self, collapse: Collapsed, healthy: int) -> Checkpoint | None:
        """None means to start again, which is allowed only before the first checkpoint is due."""
        checkpoints = self._saver.checkpoints
        steps = checkpoints.steps()
        candidates = [step for step in steps if step <= healthy]
        # The last healthy step's own update may be the ruinous one, so its checkpoint gets one try.
        if candidates[1:] and any(each.to_step == healthy for each in self.rollbacks):
            candidates = [step for step in candidates if step < healthy]
        found = checkpoints.newest_whole(candidates, self._saver.layouts)
        if not found and (candidates or healthy > self._saver.every):
            raise Diverged(
                f"Training has diverged: {collapse.finding}. No whole checkpoint is from before "
                "that. Restore one from a copy, or start again with a lower train.learning_rate."
            )
        target = found.step if found else 0
        # The checkpoints go first: if the job is killed before the record, it only repeats this.
        checkpoints.tidy(after=target)
        tries = sum(x.to_step >= target or x.from_step >= healthy for x in self.rollbacks)
        if tries >= self._most_tries:
            self.rollbacks = [each for each in self.rollbacks if each.to_step < target]
            self.record()
            raise Diverged(self._final_error(collapse, tries, target))
        moved = (dataclasses.replace(x, to_step=min(x.to_step, target)) for x in self.rollbacks)
        latest = Rollback(collapse.step, target, collapse.step - target, collapse.finding)
        self.rollbacks = [*moved, latest]
        self.record()
        say(
            f"Warning: {collapse.finding}. Going back to step {target:,}, and skipping "
            f"{latest.skipped_batches:,} batches (try {tries + 1} of {self._most_tries})."
        )
        return found

    def _final_error(self, collapse: Collapsed, tries: int, target: int) -> str:
        tried = f", in {tries + 1} tries with different batches" if tries else ""
        kept = f"The last healthy checkpoint, step {target:,}, is kept. " if target else ""
        return (
            f"Training has diverged{tried}: {collapse.finding}. {kept}Lower train.learning_rate "
            "and run again. If such a rise is expected, set --config.collapse_patience=0."
        )
