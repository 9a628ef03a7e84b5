"""Runs the passes of a preparation: on every core, or on an Apache Beam cluster."""

import collections
import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any

from pert_jax.data import store
from pert_jax.errors import InputError, PertError
from pert_jax.runtime import storage
from pert_jax.runtime.allocator import keep_freed_memory
from pert_jax.runtime.console import Progress, say

Counts = collections.Counter[str]
Job = Callable[[Any], Any]
_FEWEST_ITEMS_FOR_A_POOL = 3
_job: Any = None  # A worker process keeps its copy of the job here, with the job's caches.


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclasses.dataclass(frozen=True)
class Workers:
    count: int = 0  # 0 means one process for every core.
    cluster: Callable[[Job, list[Any]], None] | None = None

    @property
    def processes(self) -> int:
        return self.count or core_count()

    def map(self, job: Job, items: Iterable[Any]) -> Iterator[Any]:
        """Yields the results in order. Without a cluster, only a few items are held at a time."""
        if self.cluster:  # It returns nothing, but a `Pass` caches every result in a file.
            items = list(items)
            self.cluster(job, items)
            return map(job, items)
        rest = iter(items)
        first = list(itertools.islice(rest, _FEWEST_ITEMS_FOR_A_POOL))
        if self.processes == 1 or len(first) < _FEWEST_ITEMS_FOR_A_POOL:
            return map(job, itertools.chain(first, rest))
        return _map_in_pool(job, itertools.chain(first, rest), self.processes)


@dataclasses.dataclass
class Pass:
    """Turns each work item into one file of blocks. A later start skips the finished items."""

    folder: storage.Path
    cache_folder: storage.Path

    def blocks(self, item: Any, counts: Counts) -> store.NewBlocks:
        """Yields the item's blocks, and adds its statistics to `counts`."""
        raise NotImplementedError

    def cache_key(self, item: Any) -> Any:
        raise NotImplementedError

    def review(self, counts: Counts) -> str:
        """Sees the totals after each item. Returns a note for the progress line, or raises."""
        return ""

    def run(
        self, title: str, items: Iterable[Any], workers: Workers
    ) -> tuple[store.Blocks, Counts]:
        entries, counts = [], Counts()
        total = len(items) if isinstance(items, list) else None
        with Progress(title, "work items", total) as progress:
            for done, record in enumerate(workers.map(self, enumerate(items)), 1):
                entries += record["entries"]
                counts.update(record["counts"])
                progress.update(done, self.review(counts))
        return store.Blocks.of(self.folder, entries), counts

    def __call__(self, numbered: tuple[int, Any]) -> dict[str, Any]:
        number, item = numbered

        def write() -> dict[str, Any]:
            counts = Counts()
            entries = store.write_file(self.folder, number, self.blocks(item, counts))
            return {"entries": entries, "counts": counts}

        record = self.cache_folder / f"{number:05}.json"
        return storage.remembered(record, write, self.cache_key(item))


def _map_in_pool(job: Job, items: Iterable[Any], processes: int) -> Iterator[Any]:
    # Forking is unsafe, because JAX and TensorFlow may have started threads.
    context = multiprocessing.get_context("spawn")
    pool = futures.ProcessPoolExecutor(processes, context, _start_worker, (job,))
    running: collections.deque[futures.Future] = collections.deque()
    try:
        for item in items:
            # A spawned worker would import the caller's script, and so start a second training.
            main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
            try:
                running.append(pool.submit(_run_job, item))
            finally:
                sys.modules["__main__"] = main
            if len(running) > 2 * processes:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except futures.BrokenExecutor:
        raise PertError(
            "A worker process was killed, most likely for lack of memory. Run the same command "
            "again: it keeps the finished work."
        ) from None
    finally:
        pool.shutdown(wait=bool(running), cancel_futures=True)  # Idle workers write nothing.


def _start_worker(job: Job) -> None:
    global _job
    _job = job
    keep_freed_memory()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _run_job(item: Any) -> Any:
    return _job(item)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class BeamCluster:
    """Dataflow, Flink, Spark or local processes. `arguments` are Beam's pipeline options."""

    def __init__(self, arguments: Sequence[str]) -> None:
        try:
            from apache_beam.options import pipeline_options
        except ImportError:
            raise InputError("--beam needs Beam. Run `pip install 'pert-jax[beam]'`.") from None
        local = ["--direct_running_mode=multi_processing", "--direct_num_workers=0"]
        self._options = pipeline_options.PipelineOptions([*local, *arguments])
        runner = self._options.view_as(pipeline_options.StandardOptions).runner or "DirectRunner"
        self.is_local = runner.lower() in ("direct", "directrunner", "fnapirunner")

    def __call__(self, job: Job, items: list[Any]) -> None:
        import apache_beam as beam
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        say(f"Running {len(items):,} work items on Beam.")
        runner = FnApiRunner() if self.is_local else None  # DirectRunner would download Prism.
        try:
            pipeline = beam.Pipeline(runner, self._options)
            _ = pipeline | beam.Create(items) | beam.Map(_attempt, job)
            _finish_or_cancel(pipeline.run())
        except Exception as error:  # Each runner fails in its own way.
            raise PertError(
                f"The Beam pipeline failed: {str(error).strip().splitlines()[-1][:300]} Run the "
                "same command again: it keeps the finished work."
            ) from None


def _finish_or_cancel(running: Any) -> None:
    """A cluster's job would outlive this process, and go on writing and being billed."""
    try:
        running.wait_until_finish()
    except BaseException:
        say("Cancelling the Beam job. Check in its console that it has stopped.")
        with contextlib.suppress(Exception):  # It may have ended. The first error is reported.
            running.cancel()
        raise


def _attempt(item: Any, job: Job) -> None:
    # The command then meets the same bad input itself, and reports it in one clear message.
    with contextlib.suppress(InputError):
        job(item)
