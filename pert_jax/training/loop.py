"""The one training loop. It takes steps, and hooks do everything else."""

import contextlib
import signal
import threading
import time
import traceback
from collections.abc import Generator, Iterator, Sequence
from concurrent import futures

import jax
import numpy as np

from pert_jax.errors import Collapsed, Interrupted
from pert_jax.model.model import Batch
from pert_jax.runtime import process
from pert_jax.runtime.console import Progress, duration, say, waiting
from pert_jax.training import hosts, metrics
from pert_jax.training.hooks import Hook
from pert_jax.training.mesh import host_rows, shard_batch
from pert_jax.training.run import Run
from pert_jax.training.step import StepOutput

_MOST_NON_FINITE_IN_A_ROW = 10


def train(run: Run, hooks: Sequence[Hook]) -> None:
    """Trains from `run.step` to the last step. Raises `Interrupted` if it must stop before that.

    To resume, the caller first restores the run with `Checkpointing.resume`, in recording.py.
    """
    if run.is_finished:
        return
    if run.step == 0:
        run.initialise()
    with _stopping_on_signals(run.stop_requested):
        while True:
            try:
                with _started(run, hooks):
                    _take_steps(run, hooks)
                break
            except Collapsed as collapse:
                traceback.clear_frames(collapse.__traceback__)  # They may hold the ruined state.
                if not any(hook.roll_back(run, collapse) for hook in hooks):
                    raise
    _raise_if_stopped(run)


def _take_steps(run: Run, hooks: Sequence[Hook]) -> None:
    running: list[tuple[int, StepOutput]] = []  # Steps that are started, and not yet read
    with (
        contextlib.closing(_prefetched(run)) as batches,
        Progress("train", "steps", run.steps, run.step) as progress,
    ):
        while not run.is_finished and not run.is_stopping:
            output = _start_step(run, next(batches))
            running.append((run.step, output))
            # Reading a step's output waits for it. So that the devices stay busy, the newest step
            # is left running, unless a hook is about to need it. Reading a step can make a hook
            # due, by bringing a request to stop, so they are asked again after each.
            while len(running) > (0 if run.is_finished or any(h.is_due(run) for h in hooks) else 1):
                _read_step(run, hooks, *running.pop(0))
                progress.update(run.step - len(running), _status(run))
            for hook in hooks:
                if hook.is_due(run):
                    hook(run)


def _prefetched(run: Run) -> Generator[Batch, None, None]:
    """Yields each remaining batch, made and copied to the devices during the step before it."""
    with (
        contextlib.closing(run.batches(run.step, run.skipped_batches)) as own_rows,
        futures.ThreadPoolExecutor(1) as thread,
    ):

        def fetch() -> futures.Future[dict[str, jax.Array]]:
            return thread.submit(lambda: shard_batch(next(own_rows), run.trainer.mesh))

        upcoming = fetch()
        for _ in range(run.step + 1, run.steps):
            batch = upcoming.result()
            upcoming = fetch()
            yield batch
        yield upcoming.result()


def _start_step(run: Run, batch: Batch) -> StepOutput:
    # A request to stop travels with the batch, so every host learns of it at the same step.
    mesh = run.trainer.mesh
    stop = np.full(len(host_rows(len(batch["input_ids"]), mesh)), run.stop_requested.is_set())
    batch = {**batch, **shard_batch({"stop": stop}, mesh)}
    run.step += 1
    if batch["input_ids"].shape != run.batch_shape or run.step - 1 in run.phases:
        run.batch_shape, run.smoothed_loss = batch["input_ids"].shape, None
        _wait_for_compiler(run, batch)
        if len(run.phases) > 1:
            say(f"Phase {run.phase}, from step {run.step:,}: {run.batch_shape[1]} tokens.")
        run.speed.start(batch)
    run.state, output = run.trainer.step(run.state, batch)
    return output


def _read_step(run: Run, hooks: Sequence[Hook], step: int, output: StepOutput) -> None:
    output, loss = jax.device_get(output), None
    run.is_stopping |= bool(output.stop)
    run.speed.count(int(output.tokens))
    run.non_finite_in_a_row = 0 if output.is_finite else run.non_finite_in_a_row + 1
    if output.is_finite:
        metrics.add_totals(run.sums, output.totals | {"gradient_norm": (output.gradient_norm, 1)})
        loss_sum, targets = output.totals["loss"]
        loss = float(loss_sum / targets) if targets else None
    else:
        say(f"Step {step:,} has a non-finite loss or gradient, so its update was skipped.")
    if loss is not None:
        run.smoothed_loss = 0.9 * (run.smoothed_loss or loss) + 0.1 * loss
    for hook in hooks:
        hook.observe(run, step, loss)

    minutes = run.trainer.settings.max_minutes
    is_late = 0 < minutes <= process.minutes_running()
    if is_late and not run.stop_requested.is_set() and not run.is_finished:
        say(f"The time limit, train.max_minutes={minutes:g}, has passed.")
        run.stop_requested.set()
    # One bad batch at the very end is not worth losing the run for.
    if (count := run.non_finite_in_a_row) >= (
        2 if step == run.steps else _MOST_NON_FINITE_IN_A_ROW
    ):
        raise Collapsed(step, f"{count} steps in a row were not finite, up to step {step:,}")


@contextlib.contextmanager
def _started(run: Run, hooks: Sequence[Hook]) -> Iterator[None]:
    """Starts the hooks, and closes them however the attempt ends."""
    run.batch_shape, run.scores, run.non_finite_in_a_row, run.is_stopping = (), {}, 0, False
    closing = contextlib.ExitStack()
    for hook in reversed(hooks):
        closing.callback(hook.close)
    try:
        if run.step == 0:  # A phase that does not fit must fail now, and not days into the run.
            _wait_for_compiler(run, *run.phases.values())
        for hook in hooks:
            hook.start(run)
        yield
    except Exception as error:
        if isinstance(error, Collapsed):  # The hosts go back together.
            run.wait_for_step()
        with contextlib.suppress(Exception):  # The first error is the one to report.
            closing.close()
        raise
    closing.close()


def _raise_if_stopped(run: Run) -> None:
    saved = f"Saved step {run.saved_step:,}" if run.saved_step else "Nothing was saved"

    def raise_failure() -> None:
        if run.failure:
            run.failure.add_note(f"{saved}.")
            raise run.failure

    hosts.run_on_all_hosts(raise_failure)
    # A request during the last step must still stop the next seed, or a study's next run.
    is_late_request = run.stop_requested.is_set() and jax.process_count() == 1
    if not run.is_finished or is_late_request:
        raise Interrupted(f"Interrupted. {saved}: run the same command to continue.")


def _wait_for_compiler(run: Run, *batches: Batch) -> None:
    started, compiling = time.monotonic(), list(map(run.trainer.compile, batches))
    if not all(each.done() for each in compiling):
        with waiting("Compiling"):
            futures.wait(compiling)
        say(f"Compiled, after a wait of {duration(time.monotonic() - started)}.")
    for each in compiling:
        each.result()  # It raises the compiler's error, if there was one.


def _status(run: Run) -> str:
    speed = run.speed.last_lap or run.speed.so_far()
    parts = [f"loss {run.smoothed_loss:.3f}"] if run.smoothed_loss is not None else []
    parts.append(f"{speed['tokens_per_second']:,.0f} tokens/s")
    if "mfu" in speed:
        parts.append(f"MFU {speed['mfu']:.1%}")
    return ", ".join(parts)


@contextlib.contextmanager
def _stopping_on_signals(requested: threading.Event) -> Iterator[None]:
    """Turns Ctrl-C, SIGTERM and SIGUSR1 into a flag, so that the loop can save first."""
    is_main = threading.current_thread() is threading.main_thread()
    # A handler that was not set from Python cannot be put back, so it is left alone.
    numbers = [n for n in (signal.SIGINT, *process.STOP_SIGNALS) if signal.getsignal(n) is not None]
    before = {n: signal.signal(n, lambda *_: requested.set()) for n in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
