"""The bytes that a step's collectives send, read from its program, and the time that they take."""

import math
import re

from pert_jax.training.hardware import Slice

_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-(start))?\("
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


def seconds(program: str, hardware: Slice) -> tuple[int, float]:
    """What each chip sends in one step, and for how long, if nothing else runs meanwhile.

    `program` is HLO text. The step has no collective inside a loop, so each counts once.
    """
    sent = round(sum(_bytes_sent(line, hardware.chips) for line in program.splitlines()))
    return sent, sent / hardware.bytes_per_second


def _bytes_sent(line: str, chips: int) -> float:
    """By one chip, as a ring does it."""
    if not (found := _COLLECTIVE.search(line)):
        return 0
    result, kind, is_start = found.groups()
    sizes = [
        int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
        for bits, shape in _ARRAY.findall(result)
    ]
    group = _group_size(line, chips)
    size = float(sum(sizes))
    if is_start and kind != "all-reduce":  # Its result lists the input too.
        size /= {"all-gather": 1 + 1 / group, "reduce-scatter": 1 + group}.get(kind, 2)
    if kind == "collective-permute":
        return size
    whole = {"all-reduce": 2 * size, "reduce-scatter": group * size}.get(kind, size)
    return whole * (group - 1) / group


def _group_size(line: str, chips: int) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d, ]+)\}", line):
        return listed[1].count(",") + 1
    by_shape = re.search(r"replica_groups=\[\d+,(\d+)\]", line)
    return int(by_shape[1]) if by_shape else chips
