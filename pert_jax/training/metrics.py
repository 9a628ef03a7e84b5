"""A run's measurements, as metrics.jsonl and as TensorBoard events."""

import functools
import io
import json
import math
import time
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.logs import GrowingFile

METRICS_FILE = "metrics.jsonl"
TENSORBOARD_FOLDER = "tensorboard"
Row = dict[str, Any]
Scores = dict[str, float]
Sums = dict[str, list[float]]  # Each score's running sum and count


def add_totals(sums: Sums, totals: Mapping[str, Iterable[Any]]) -> None:
    for name, (value, weight) in totals.items():
        before = sums.get(name, [0.0, 0.0])
        sums[name] = [before[0] + float(value), before[1] + float(weight)]


def means(sums: Sums) -> dict[str, float]:
    return {name: value / weight for name, (value, weight) in sums.items() if weight}


def mean_scores(totals: Iterable[Mapping[str, Iterable[Any]]]) -> Scores:
    """Takes the totals of several batches."""
    sums: Sums = {}
    for each in totals:
        add_totals(sums, each)
    return means(sums)


def read_metrics(folder: storage.Path) -> list[Row]:
    file = folder / METRICS_FILE
    lines = file.read_bytes().split(b"\n") if file.exists() else []
    rows = list(map(_parsed, lines))
    # The last has no line end: a job may be writing it, or may have been killed while it was.
    if damaged := [n for n, line in enumerate(lines[:-1], 1) if line.strip() and not rows[n - 1]]:
        _note_damage(str(file), damaged[0], len(damaged))
    return [row for row in rows if row]


def _parsed(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
        numbers = (type(x) in (int, float) and math.isfinite(x) for x in row.values())
        return row if type(row["step"]) is int and all(numbers) else None
    except (ValueError, KeyError, AttributeError, OverflowError, RecursionError):
        return None


@functools.cache  # A command may read the file several times.
def _note_damage(file: str, first: int, count: int) -> None:
    others = f", as are {count - 1:,} more" if count > 1 else ""
    say(f"Line {first:,} of {file} is damaged, so it is skipped{others}.")


class MetricsLog:
    """Every host keeps the rows. The one that calls `open` also writes them into a folder."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.rows, self._files = list(rows), list[GrowingFile]()

    def rewind(self, step: int) -> None:
        """Drops the later rows, since those steps will run again."""
        self.rows = [row for row in self.rows if step and row["step"] <= step]

    def write_to(self, folder: storage.Path) -> None:
        """Stores the rows as they are now. TensorBoard keeps showing any that were dropped."""
        storage.write_bytes(folder / METRICS_FILE, b"".join(map(_line, self.rows)))

    def open(self, folder: storage.Path, step: int) -> None:
        name = f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
        # A START event makes TensorBoard forget what it has read from that step on.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        opening = _event(file_version="brain.Event:2")
        opening += _event(step=step + 1, session_log=start)
        self._files = [
            GrowingFile(folder / METRICS_FILE, b"".join(map(_line, self.rows))),
            GrowingFile(folder / TENSORBOARD_FOLDER / name, opening),
        ]

    def write(self, step: int, values: Mapping[str, float]) -> None:
        values = {name: value for name, value in values.items() if math.isfinite(value)}
        self.rows.append({"step": step, **values})
        if self._files:
            lines, events = self._files
            lines.append(_line(self.rows[-1]))
            scalars = [summary_pb2.Summary.Value(tag=k, simple_value=v) for k, v in values.items()]
            events.append(_event(step=step, summary=summary_pb2.Summary(value=scalars)))

    def flush(self) -> None:
        """It does not wait for an upload that has been failing."""
        for file in self._files:
            if not file.is_failing:
                file.flush()

    def close(self) -> None:
        for file in self._files:
            file.close()


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _event(**fields: Any) -> bytes:
    record = io.BytesIO()
    RecordWriter(record).write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
    return record.getvalue()
