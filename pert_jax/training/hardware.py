"""Published figures for the accelerators that we know."""

import dataclasses
import re

from pert_jax.errors import InputError

_FLAT_SHAPES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16"}
_FLAT_SHAPES |= {256: "16x16"}
_CUBE_SHAPES = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8"}
_CUBE_SHAPES |= {256: "4x8x8", 512: "8x8x8", 1024: "8x8x16"}


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str  # As in a slice's type: v5litepod-16
    generation: str  # As libtpu names it. Empty for a GPU
    device_kinds: tuple[str, ...]
    peak_flops: float  # Dense, per chip, in bfloat16 if it has that
    memory_bytes: int
    clock_hertz: float  # The peak, over the matrix units' operations per cycle
    units_per_chip: int  # What the number in a slice's type counts: chips, or cores
    base_utilisation: float  # The compiler's estimate for base, from docs/measurements.md
    link_bytes: float  # The bytes a second that a chip can send over its ICI or NVLink links
    cores_per_chip: int  # The host's virtual CPUs for each chip, on Google Cloud
    network_bytes: float = 0  # The same as `link_bytes`, between machines of eight GPUs

    @property
    def usable_bytes(self) -> int:
        """JAX takes three quarters of a GPU's memory, unless it is told otherwise."""
        return self.memory_bytes if self.generation else 3 * self.memory_bytes // 4

    @property
    def topologies(self) -> dict[int, str]:
        """The shape of each slice, by its number of chips."""
        if not self.generation:
            return {1 << power: "" for power in range(11)}
        return _CUBE_SHAPES if self.units_per_chip == 2 else _FLAT_SHAPES


_GPU_UTILISATION = 0.35  # An assumption: no compiler has estimated it, and no run has measured it.
_GPUS_PER_MACHINE = 8


def _gpu(name: str, kind: str, peak: float, gib: int, link: float, cores: int, net: float) -> Chip:
    return Chip(name, "", (kind,), peak, gib << 30, 0, 1, _GPU_UTILISATION, link, cores, net)


CHIPS = (
    Chip("v4", "v4", ("TPU v4",), 275e12, 32 << 30, 1.05e9, 2, 0.31, 300e9, 60),
    Chip(
        "v5litepod", "v5e", ("TPU v5 lite", "TPU v5e"), 197e12, 16 << 30, 1.5e9, 1, 0.38, 200e9, 28
    ),
    Chip("v5p", "v5p", ("TPU v5", "TPU v5p"), 459e12, 95 << 30, 1.75e9, 2, 0.39, 600e9, 52),
    Chip("v6e", "v6e", ("TPU v6 lite", "TPU v6e"), 918e12, 32 << 30, 1.75e9, 1, 0.18, 400e9, 45),
    _gpu("t4", "T4", 8.1e12, 15, 16e9, 12, 1e9),
    _gpu("a10g", "A10G", 70e12, 22, 32e9, 12, 1e9),
    _gpu("l4", "L4", 121e12, 22, 32e9, 12, 1e9),
    _gpu("l40s", "L40S", 362e12, 45, 32e9, 12, 6e9),
    _gpu("a100", "A100", 312e12, 40, 300e9, 12, 25e9),
    _gpu("a100-80gb", "A100", 312e12, 80, 300e9, 12, 25e9),
    _gpu("h100", "H100", 989e12, 80, 450e9, 26, 50e9),
    _gpu("h200", "H200", 989e12, 140, 450e9, 26, 50e9),
    _gpu("b200", "B200", 2250e12, 178, 900e9, 26, 50e9),
)
_OTHER_GPU_PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H200 NVL": 835e12, "L40": 181e12}


@dataclasses.dataclass(frozen=True)
class Slice:
    """Some TPU chips, or some GPUs."""

    chip: Chip
    chips: int

    @classmethod
    def named(cls, name: str) -> "Slice":
        """`name` is an accelerator type, such as v5litepod-16 or h100-8."""
        kind, _, count = name.lower().rpartition("-")
        for chip in CHIPS:
            if kind and kind in (chip.name, chip.generation):
                sizes = [str(chips * chip.units_per_chip) for chips in chip.topologies]
                if count in sizes:
                    return cls(chip, int(count) // chip.units_per_chip)
                raise InputError(f"There is no {name}. Use {kind}- and one of {', '.join(sizes)}.")
        raise InputError(
            f"There is no TPU type or GPU type {name!r}. Give one of "
            f"{', '.join(chip.name for chip in CHIPS)} and a size, as in v5litepod-16 or h100-8."
        )

    @property
    def name(self) -> str:
        return f"{self.chip.name}-{self.chips * self.chip.units_per_chip}"

    @property
    def bytes_per_second(self) -> float:
        """The bandwidth of each chip in a collective."""
        chip = self.chip
        if not chip.generation:  # Past one machine, a ring crosses the network at each GPU's card.
            across = min(chip.link_bytes, _GPUS_PER_MACHINE * chip.network_bytes)
            return chip.link_bytes if self.chips <= _GPUS_PER_MACHINE else across
        # Only a whole pod, or whole cubes of 64, close their rings. An open one is half as fast.
        is_torus = self.chips >= (64 if chip.units_per_chip == 2 else 256)
        return chip.link_bytes if is_torus else chip.link_bytes / 2


def peak_flops(device_kind: str) -> float | None:
    """Matches whole names, since "TPU v5" begins "TPU v5 lite", and "A100" begins "A1000"."""
    peaks = _OTHER_GPU_PEAKS | {kind: x.peak_flops for x in CHIPS for kind in x.device_kinds}
    if device_kind.startswith("TPU"):
        return peaks.get(device_kind)
    return next((peaks[name] for name in peaks if re.search(rf"\b{name}\b", device_kind)), None)
