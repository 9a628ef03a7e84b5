"""The real TPU compiler without a TPU, and what its output says about time and memory."""

import collections
import dataclasses
import importlib.util
import math
import os
import re
from typing import Any

import jax
from jax.experimental import topologies

from pert_jax.errors import InputError, PertError
from pert_jax.training.hardware import TPUS, Tpu

_FLAT_SHAPES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16"}
_FLAT_SHAPES |= {256: "16x16"}
_CUBE_SHAPES = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8"}
_CUBE_SHAPES |= {256: "4x8x8", 512: "8x8x8", 1024: "8x8x16"}
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_OPCODE = re.compile(r" = .*?[)}\]] ([a-z][a-z0-9-]*)\(")
_CALLED = re.compile(r"(?:to_apply|calls)=%([\w.-]+)")
# These name or regroup memory, and take no time.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id"}
# Nor do arithmetic on one number, and prefetches that run beside it.
_IDLE = re.compile(r' = \w+\[1?\]\S* |\b(copy|slice)-(start|done)\(|"(Concat|Allocate)\w+"')


@dataclasses.dataclass(frozen=True)
class Slice:
    tpu: Tpu
    chips: int

    @classmethod
    def named(cls, name: str) -> "Slice":
        """`name` is an accelerator type, such as v5litepod-16."""
        kind, _, count = name.lower().partition("-")
        for tpu in TPUS:
            if kind in (tpu.name, tpu.generation):
                sizes = [str(chips * tpu.units_a_chip) for chips in _shapes(tpu)]
                if count in sizes:
                    return cls(tpu, int(count) // tpu.units_a_chip)
                raise InputError(f"There is no {name}. Use {kind}- and one of {', '.join(sizes)}.")
        raise InputError(
            f"There is no TPU type {name!r}. Use one like v4-8, v5litepod-16, v5p-8 or v6e-8."
        )

    @property
    def name(self) -> str:
        return f"{self.tpu.name}-{self.chips * self.tpu.units_a_chip}"

    def devices(self) -> list[Any]:
        """Devices that can be compiled for, and not run on."""
        if importlib.util.find_spec("libtpu") is None:
            raise InputError(
                "Planning needs the TPU compiler. On Linux x86-64, run `pip install 'jax[tpu]'`."
            )
        # With these, libtpu asks no metadata server, and works beside another copy of itself.
        os.environ.update(
            TPU_SKIP_MDS_QUERY="1",
            TPU_WORKER_HOSTNAMES="localhost",
            TPU_ACCELERATOR_TYPE=self.name,
            ALLOW_MULTIPLE_LIBTPU_LOAD="1",
        )
        os.environ.setdefault("TPU_LOG_DIR", "disabled")
        return topologies.get_topology_desc(
            f"{self.tpu.generation}:{_shapes(self.tpu)[self.chips]}",
            "tpu",
            chip_config_name="megacore" if self.tpu.units_a_chip == 2 else "default",
            chips_per_host_bounds=(2, 2, 1) if self.chips > 1 else (1, 1, 1),
        ).devices


@dataclasses.dataclass(frozen=True)
class Estimate:
    """For one chip. A step that does not fit has no cycles."""

    memory_bytes: int
    cycles: int | None = None
    # How many times each kind of operation runs with no figure from the compiler.
    uncounted: dict[str, int] = dataclasses.field(default_factory=dict)


def estimate(function: Any, *arguments: Any) -> Estimate:
    """Compiles a jitted function for abstract, sharded arguments."""
    try:
        compiled = function.lower(*arguments).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        # The message counts either all memory, or only the temporaries.
        held = bytes_a_chip(arguments) if "HLO temporaries" in str(error) else 0
        return Estimate(_bytes_wanted(str(error)) + held)
    memory: Any = compiled.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    held = memory.argument_size_in_bytes + outputs + memory.generated_code_size_in_bytes
    return Estimate(held + memory.temp_size_in_bytes, *count_cycles(compiled.as_text() or ""))


def bytes_a_chip(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def count_cycles(program: str) -> tuple[int, dict[str, int]]:
    """Sums the figures in a compiled program's text, a loop's body once for each trip.

    Of a branch, the costlier side counts.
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


def _trip_count(loop: str, condition: str, body: str) -> int:
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop):
        return int(known[1])
    # A scan, or a product that the compiler overlaps with its traffic, counts up from zero to the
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


def _shapes(tpu: Tpu) -> dict[int, str]:
    return _CUBE_SHAPES if tpu.units_a_chip == 2 else _FLAT_SHAPES
