"""Published figures for the accelerators that we know."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tpu:
    name: str  # As in a slice's type: v5litepod-16
    generation: str  # As libtpu names it
    device_kinds: tuple[str, ...]
    peak_flops: float  # bfloat16, a chip
    memory_bytes: int
    clock_hertz: float  # The peak, over the matrix units' operations a cycle
    units_a_chip: int  # What the number in a slice's type counts: chips, or cores


TPUS = (
    Tpu("v4", "v4", ("TPU v4",), 275e12, 32 << 30, 1.05e9, 2),
    Tpu("v5litepod", "v5e", ("TPU v5 lite", "TPU v5e"), 197e12, 16 << 30, 1.5e9, 1),
    Tpu("v5p", "v5p", ("TPU v5", "TPU v5p"), 459e12, 95 << 30, 1.75e9, 2),
    Tpu("v6e", "v6e", ("TPU v6 lite", "TPU v6e"), 918e12, 32 << 30, 1.75e9, 1),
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


def peak_flops(device_kind: str) -> float | None:
    for tpu in TPUS:
        if device_kind in tpu.device_kinds:  # Whole names: "TPU v5" begins "TPU v5 lite".
            return tpu.peak_flops
    return next((peak for name, peak in _GPU_PEAK_FLOPS.items() if name in device_kind), None)
