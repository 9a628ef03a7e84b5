"""Spreads work items over every core, in order and in bounded memory."""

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
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, TypeVar

from pert_jax.errors import PertError
from pert_jax.runtime.allocator import keep_freed_memory

Result = TypeVar("Result")
_FEWEST_WORTH_A_POOL = 3
_job: Any = None


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclasses.dataclass(frozen=True)
class Workers:
    """Where jobs run. A `cluster` does each item for the files that it writes and remembers."""

    count: int = 0  # 0 means every core.
    cluster: Callable[[Callable[[Any], Any], list[Any]], None] | None = None

    def map(self, job: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
        if self.cluster is None:
            return map_in_order(job, items, self.count)
        items = list(items)
        self.cluster(job, items)
        return map(job, items)

    def unless_small(self, is_small: bool) -> "Workers":
        """For work that would take less time than starting the workers."""
        return dataclasses.replace(self, count=1) if is_small else self


def map_in_order(
    job: Callable[[Any], Result], items: Iterable[Any], workers: int = 0
) -> Iterator[Result]:
    """Like `map`. Each worker gets one copy of `job`, which may keep state between items."""
    workers = workers or core_count()
    remaining = iter(items)
    first = collections.deque(itertools.islice(remaining, _FEWEST_WORTH_A_POOL))
    is_small = len(first) < _FEWEST_WORTH_A_POOL
    every = itertools.chain((first.popleft() for _ in range(len(first))), remaining)
    if workers == 1 or is_small:
        yield from map(job, every)
        return
    # Not fork: JAX and TensorFlow may have started threads.
    context = multiprocessing.get_context("spawn")
    pool = futures.ProcessPoolExecutor(workers, context, _start, (job,))
    running: collections.deque[futures.Future[Result]] = collections.deque()
    try:
        for item in every:
            with _without_main():
                running.append(pool.submit(_run, item))
            if len(running) > 2 * workers:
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


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """A spawned worker would run the caller's script again, and start a second training."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _start(job: Callable[[Any], Any]) -> None:
    global _job
    _job = job
    keep_freed_memory()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _run(item: Any) -> Any:
    return _job(item)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
