"""Messages and progress. Both go to stderr, so that stdout carries only data."""

import contextlib
import os
import sys
import threading
import time
import traceback
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
_PLAIN_LINE_SECONDS = 10.0
_muted = False
listeners: list[Callable[[str], None]] = []  # They hear every message, even if it is muted.


def mute() -> None:
    """Silences this process, so that only one of several hosts prints."""
    global _muted
    _muted = True


def say(message: str) -> None:
    if not _muted:
        tqdm.write(message, file=sys.stderr)
        sys.stderr.flush()
    _tell_listeners(message)


def _tell_listeners(message: str) -> None:
    for listener in tuple(listeners):
        listener(message)


def full_traceback(error: BaseException) -> str:
    """Also shows the libraries' errors that `raise ... from None` hides."""
    whole = link = traceback.TracebackException.from_exception(error)
    while link:
        link.__suppress_context__ = False
        link = link.__cause__ or link.__context__  # type: ignore[assignment]
    return "".join(whole.format()).rstrip()


def duration(seconds: float) -> str:
    for unit, size in (("years", 365 * 86400), ("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"


@contextlib.contextmanager
def waiting(title: str) -> Iterator[None]:
    """Says now and then that a long and silent library call is still going."""
    started, done = time.monotonic(), threading.Event()

    def remind() -> None:
        while not done.wait(3 * _PLAIN_LINE_SECONDS):
            say(f"{title}: {duration(time.monotonic() - started)} so far")

    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _has_screen() -> bool:
    """Some containers give a terminal with no lines, on which a bar would never show."""
    return sys.stderr.isatty() and os.get_terminal_size(sys.stderr.fileno()).lines > 0


class Progress:
    """Shows a bar on a terminal, and elsewhere a plain line now and then."""

    def __init__(self, title: str, unit: str, total: int | None, done: int = 0) -> None:
        self._title, self._unit, self._total = title, unit, total
        self._first: tuple[float, int] | None = None
        self._last_line = time.monotonic()
        self._bar = None
        if _has_screen() and not _muted:
            layout = "{desc} {percentage:3.0f}%|{bar}| {n:,}/{total:,}{postfix}"
            self._bar = tqdm(
                desc=title,
                total=total,
                initial=done,
                dynamic_ncols=True,
                leave=False,
                bar_format=layout if total else "{desc} {n:,} " + unit + "{postfix}",
            )

    def update(self, done: int, note: str = "") -> None:
        now = time.monotonic()
        # The clock starts at the first update, so that compiling does not skew the time left.
        self._first = self._first or (now, done)
        started, done_at_start = self._first
        notes = [note] if note else []
        if self._total and done_at_start < done < self._total:
            left = (now - started) * (self._total - done) / (done - done_at_start)
            notes.append(f"{duration(left)} left")
        if self._bar is not None:
            self._bar.set_postfix_str(", ".join(notes), refresh=False)
            self._bar.update(done - self._bar.n)
        if now - self._last_line >= _PLAIN_LINE_SECONDS:
            self._last_line = now
            count = f"{done:,}/{self._total:,}" if self._total else f"{done:,}"
            tell = say if self._bar is None else _tell_listeners
            tell(", ".join([f"{self._title}: {count} {self._unit}", *notes]))

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def with_progress(
    items: Iterable[Item], title: str, unit: str, total: int | None = None
) -> Iterator[Item]:
    with Progress(title, unit, total) as progress:
        due = 0.0
        for done, item in enumerate(items):
            if time.monotonic() >= due:  # An update costs more than a short item does.
                progress.update(done)
                due = time.monotonic() + 0.1
            yield item


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligns names on the left, and numbers on the right. A cell may be a user's label."""
    cells = [[x[:40] if x.isprintable() else repr(x[:40]) for x in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def line(row: list[str]) -> str:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        return "  ".join([row[0] + gaps[0], *map(str.__add__, gaps[1:], row[1:])]).rstrip()

    return "\n".join(map(line, cells))


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(x) in "WF" else 1 for x in text)
