"""The real TPU compiler without a TPU, and what a step's HLO says of time, memory and traffic."""

import collections
import dataclasses
import importlib.util
import math
import os
import re
from typing import Any

import jax
from jax.experimental import topologies

from pert_jax.errors import PertError
from pert_jax.training.hardware import Slice
from pert_jax.training.mesh import AnyMesh, make_mesh

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_OPCODE = re.compile(r" = .*?[)}\]] ([a-z][a-z0-9-]*)\(")
_CALLED = re.compile(r"(?:to_apply|calls)=%([\w.-]+)")
# These name or regroup memory, and take no time.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id"}
# Nor do arithmetic on one number, and prefetches that run beside it.
_IDLE = re.compile(r' = \w+\[1?\]\S* |\b(copy|slice)-(start|done)\(|"(Concat|Allocate)\w+"')
_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-(start))?\("
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The figures are for one chip. A step that does not fit has no time."""

    memory_bytes: int
    seconds: float | None = None
    # Only the compiler gives these. The second counts the operations that have no cycle figure.
    cycles: int | None = None
    uncounted: dict[str, int] | None = None
    program: str = ""  # The compiled HLO


def is_installed() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def mesh_of(tpu_slice: Slice) -> AnyMesh:
    """Its devices can be compiled for, and not run on."""
    # With these, libtpu asks no metadata server, and works beside another copy of itself.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE=tpu_slice.name,
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    tpu, chips = tpu_slice.chip, tpu_slice.chips
    topology = topologies.get_topology_desc(
        f"{tpu.generation}:{tpu.topologies[chips]}",
        "tpu",
        chip_config_name="megacore" if tpu.units_per_chip == 2 else "default",
        chips_per_host_bounds=(2, 2, 1) if chips > 1 else (1, 1, 1),
    )
    return make_mesh(topology.devices)


def estimate(function: Any, arguments: tuple[Any, ...], tpu_slice: Slice) -> Estimate:
    """Compiles a jitted function for abstract, sharded arguments."""
    try:
        compiled = function.lower(*arguments).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        # The message counts either all memory, or only the temporaries.
        held = bytes_per_chip(arguments) if "HLO temporaries" in str(error) else 0
        return Estimate(_bytes_wanted(str(error)) + held)
    memory: Any = compiled.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    held = memory.argument_size_in_bytes + outputs + memory.generated_code_size_in_bytes
    cycles, uncounted = count_cycles(program := compiled.as_text() or "")
    seconds = cycles / tpu_slice.chip.clock_hertz
    return Estimate(held + memory.temp_size_in_bytes, seconds, cycles, uncounted, program)


def bytes_per_chip(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def count_cycles(program: str) -> tuple[int, dict[str, int]]:
    """Sums the figures in a compiled program's text, a loop's body once for each trip.

    A conditional counts as its costlier branch.
    """
    found = _COMPUTATION.findall(program)
    bodies = {name: body for _, name, body in found}
    uncounted: collections.Counter[str] = collections.Counter()

    def total(name: str, times: int) -> int:
        cycles = 0
        for line in bodies[name].splitlines():
            opcode = _search(_OPCODE, line)
            if opcode == "while":
                test, body = (_search(rf"{key}=%([\w.-]+)", line) for key in ("condition", "body"))
                cycles += total(body, times * _trip_count(line, bodies[test], bodies[body]))
            elif opcode == "conditional":
                branches = re.findall(r"%([\w.-]+)", _search(r"_computations?=(.*)", line))
                cycles += max(total(branch, times) for branch in branches)
            elif figure := re.search(r'"estimated_cycles":"(\d+)"', line):
                cycles += times * int(figure[1])
            elif opcode == "call":
                cycles += total(_search(_CALLED, line), times)
            elif opcode not in _FREE and not _IDLE.search(line):
                uncounted[opcode] += times
        return cycles

    return total(next(name for is_entry, name, _ in found if is_entry), 1), dict(uncounted)


def bytes_sent(program: str, chips: int) -> int:
    """Returns what each chip sends in a step. No collective is in a loop, so each counts once."""
    return round(sum(_ring_bytes(line, chips) for line in program.splitlines()))


def _ring_bytes(line: str, chips: int) -> float:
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


def _trip_count(loop: str, condition: str, body: str) -> int:
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop):
        return int(known[1])
    # A scan, or a matmul that the compiler overlaps with its traffic, counts up from zero to the
    # one constant in its condition.
    limits = re.findall(r"[su]32\[\]\S* constant\((\d+)\)", condition)
    if len(limits) != 1 or "direction=LT" not in condition:
        raise PertError("The compiled step has a loop of unknown length, so it has no estimate.")
    defined = dict(re.findall(r"%([\w.-]+) = (.*)", body))
    results = re.findall(r"%([\w.-]+)", _search(r"ROOT .* tuple\((.*?)\)", body))
    counter = results[int(_search(r"get-tuple-element\(.*\), index=(\d+)", condition))]

    def stride(name: str) -> int:
        if constant := re.search(r" constant\((\d+)\)", defined[name]):
            return int(constant[1])
        terms = re.search(r" (?:add|copy)\((.*?)\)", defined[name])
        return sum(map(stride, re.findall(r"%([\w.-]+)", terms[1]))) if terms else 0

    return math.ceil(int(limits[0]) / (stride(counter) or 1))


def _bytes_wanted(message: str) -> int:
    sizes = re.search(r"(?:Used|temporaries \(|size=) ?([\d.]+)([KMGT]?)", message)
    if sizes is None:
        raise PertError(f"The compiler ran out of memory: {message.splitlines()[0]}")
    return math.ceil(float(sizes[1]) * 1024 ** " KMGT".index(sizes[2] or " "))


def _search(pattern: str | re.Pattern[str], line: str) -> str:
    if match := re.search(pattern, line):
        return match[1]
    raise PertError(f"The compiler's output has a new form, so it has no estimate: {line[:200]}")
