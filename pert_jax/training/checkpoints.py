"""A run's checkpoints. The leader gathers the state, and writes it in the background.

With one writer, a failed save needs no other host in order to be retried, checked or cleaned up.
"""

import copy
import itertools
import math
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from pert_jax.errors import Collapsed, InputError, Interrupted, PertError
from pert_jax.runtime import storage
from pert_jax.runtime.console import say, waiting
from pert_jax.runtime.run_layout import saved_steps
from pert_jax.training import checkpoint_files as files
from pert_jax.training import hosts
from pert_jax.training.checkpoint_files import Checkpoint

_GATHERED_BYTES = 256 << 20


class Checkpoints:
    """Every host makes the same calls. A step that `is_kept` is never removed to make room."""

    def __init__(
        self, folder: storage.Path, is_kept: Callable[[int], bool] = lambda _: False
    ) -> None:
        self.folder, self._is_kept = folder, is_kept
        self._damaged: list[int] = []
        self._saving = futures.Future[None]()
        self._saving.set_result(None)
        self._previous = self._saving  # The save before that one, which it waits for

    def steps(self) -> list[int]:
        self.wait()
        return hosts.run_on_all_hosts(lambda: saved_steps(self.folder))

    def newest_whole(self, steps: list[int], layouts: Mapping[str, Any]) -> Checkpoint | None:
        """Names each damaged one that it passes over. `tidy` then sets those aside."""

        def read() -> Checkpoint | None:
            for step in reversed(steps):
                try:
                    with waiting(f"Reading step {step:,}"):
                        return files.read(self.folder, step, layouts)
                except files.Damaged as damage:
                    say(f"Warning: {damage.finding}")
                    self._damaged.append(step)
            return None

        found = hosts.run_on_all_hosts(read)
        if not hosts.agree(found and found.step):
            raise Interrupted(f"The hosts read {self.folder} differently. Run the command again.")
        return found

    def latest(self, layouts: Mapping[str, Any], up_to: float = math.inf) -> Checkpoint | None:
        steps = [step for step in self.steps() if step <= up_to]
        found = self.newest_whole(steps, layouts)
        if steps and not found:
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a copy, or name "
                "a new --workdir to start again."
            )
        return found

    def tidy(self, after: int) -> None:
        """Sets damaged steps aside, and removes unfinished ones and those later than `after`."""

        def work() -> None:
            for step in self._damaged:
                say(f"Step {step:,} is set aside, as {files.set_aside(self.folder, step)}.")
            files.remove_unfinished(self.folder)
            for step in reversed(saved_steps(self.folder)):
                if step > after:
                    files.remove(self.folder, step)

        hosts.on_leader(work)
        self._damaged.clear()

    def save(
        self,
        step: int,
        notes: dict[str, Any],
        trees: dict[str, Any],
        keep: int | None,
        first: Callable[[], None] = lambda: None,
    ) -> None:
        """Returns once the leader has a copy, even if the last save is still being written.

        In the background it runs `first`, writes, and only then removes all but the newest `keep`.
        """
        if not _all_finite(trees):
            raise Collapsed(step, f"the weights are not finite at step {step:,}")
        # Only two copies may wait in memory. A failure of either stops every host here.
        hosts.on_leader(lambda: (self._saving if self._saving.done() else self._previous).result())
        checkpoint = Checkpoint(step, copy.deepcopy(notes), _on_leader(trees))
        if hosts.is_leader():
            writer, self._previous = futures.ThreadPoolExecutor(1), self._saving
            self._saving = writer.submit(self._write, self._previous, checkpoint, keep, first)
            writer.shutdown(wait=False)

    @property
    def has_failed(self) -> bool:
        """Only the leader knows. `wait` tells the others."""
        return self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        hosts.on_leader(self._saving.result)

    def close(self) -> None:
        """Lets a save finish. It raises nothing, and needs no other host."""
        self._saving.exception()

    def _write(
        self,
        previous: futures.Future[None],
        checkpoint: Checkpoint,
        keep: int | None,
        first: Callable[[], None],
    ) -> None:
        previous.result()
        first()
        try:
            files.write(self.folder, checkpoint)
            for step in saved_steps(self.folder)[:-keep] if keep else ():
                if not self._is_kept(step):
                    files.remove(self.folder, step)
        except PertError:
            raise
        except Exception as error:  # TensorStore reports I/O failures in several ways.
            staging = " (it is staged in TMPDIR)" if storage.is_remote(self.folder) else ""
            raise PertError(
                f"Could not write a checkpoint in {self.folder}{staging}: {files.cause_of(error)}. "
                "The earlier ones are kept. Check the free space and permissions, and run the "
                "same command again."
            ) from None


def _on_leader(trees: dict[str, Any]) -> dict[str, Any]:
    """Copies a few arrays at a time, so that no device has to hold a whole optimiser state."""
    arrays, structure = jax.tree.flatten(trees)
    ends = itertools.accumulate(each.nbytes for each in arrays)
    copies: list[np.ndarray | None] = []
    for _, group in itertools.groupby(arrays, lambda _: next(ends) // _GATHERED_BYTES):
        some = list(group)
        if not all(each.is_fully_addressable or each.is_fully_replicated for each in some):
            whole = NamedSharding(some[0].sharding.mesh, PartitionSpec())
            some = jax.jit(_same, out_shardings=whole)(some)
        if hosts.is_leader():
            jax.copy_to_host_async(some)
        jax.block_until_ready(some)
        # A copy, since on a CPU the next step would overwrite a view.
        copies += [np.array(each) if hosts.is_leader() else None for each in some]
    return jax.tree.unflatten(structure, copies)


def _same(arrays: list[jax.Array]) -> list[jax.Array]:
    return arrays


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]))
