"""Published figures for the accelerators that we know."""

import dataclasses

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
    peak_flops: float  # bfloat16, per chip
    memory_bytes: int
    clock_hertz: float  # The peak, over the matrix units' operations per cycle
    units_per_chip: int  # What the number in a slice's type counts: chips, or cores
    base_utilisation: float  # The compiler's estimate for base, from docs/measurements.md
    link_bytes: float  # The bytes a second that a chip can send over its ICI or NVLink links
    cores_per_chip: int  # The host's virtual CPUs for each chip, on Google Cloud
    network_bytes: float = 0  # The same as `link_bytes`, between machines of eight GPUs

    @property
    def topologies(self) -> dict[int, str]:
        """The shape of each slice, by its number of chips."""
        if not self.generation:
            return {1 << power: "" for power in range(11)}
        return _CUBE_SHAPES if self.units_per_chip == 2 else _FLAT_SHAPES


_GPU_UTILISATION = 0.35  # An assumption: no compiler has estimated it, and no run has measured it.
_GPUS_PER_MACHINE = 8
CHIPS = (
    Chip("v4", "v4", ("TPU v4",), 275e12, 32 << 30, 1.05e9, 2, 0.31, 300e9, 60),
    Chip(
        "v5litepod", "v5e", ("TPU v5 lite", "TPU v5e"), 197e12, 16 << 30, 1.5e9, 1, 0.38, 200e9, 28
    ),
    Chip("v5p", "v5p", ("TPU v5", "TPU v5p"), 459e12, 95 << 30, 1.75e9, 2, 0.39, 600e9, 52),
    Chip("v6e", "v6e", ("TPU v6 lite", "TPU v6e"), 918e12, 32 << 30, 1.75e9, 1, 0.18, 400e9, 45),
    Chip("a100", "", (), 312e12, 40 << 30, 0, 1, _GPU_UTILISATION, 300e9, 12, 25e9),
    Chip("a100-80gb", "", (), 312e12, 80 << 30, 0, 1, _GPU_UTILISATION, 300e9, 12, 25e9),
    Chip("h100", "", (), 989e12, 80 << 30, 0, 1, _GPU_UTILISATION, 450e9, 26, 50e9),
)
# Dense bfloat16. The first name found in the device's kind counts.
_GPU_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
    "L40": 181e12,
    "L4": 121e12,
}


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
            f"There is no TPU type or GPU type {name!r}. Use one like v4-8, v5litepod-16, v5p-8, "
            "v6e-8, a100-1, a100-80gb-4 or h100-8."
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
    for chip in CHIPS:
        if device_kind in chip.device_kinds:  # Whole names: "TPU v5" begins "TPU v5 lite".
            return chip.peak_flops
    return next((peak for name, peak in _GPU_PEAK_FLOPS.items() if name in device_kind), None)
