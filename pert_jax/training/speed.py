"""Throughput and model FLOPs utilisation."""

import contextlib
import time
from collections.abc import Callable, Iterator

from jax.sharding import Mesh

from pert_jax.model.model import Batch
from pert_jax.training import hardware


class Speedometer:
    """Counts tokens without padding, and time without compiling and evaluation."""

    def __init__(self, flops: Callable[[Batch], float], mesh: Mesh) -> None:
        self._flops, self._flops_per_step = flops, 0.0
        self._peak = (hardware.peak_flops(mesh.devices.flat[0].device_kind) or 0) * mesh.size
        self.last_lap: dict[str, float] = {}
        self._reset()

    def start(self, batch: Batch) -> None:
        self._flops_per_step = self._flops(batch) if self._peak else 0.0
        self._reset()

    def count(self, tokens: int) -> None:
        self._steps += 1
        self._tokens += tokens

    def so_far(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._since
        speed = {"tokens_per_second": self._tokens / seconds}
        if self._peak:
            speed["mfu"] = self._steps * self._flops_per_step / seconds / self._peak
        return speed

    def lap(self) -> dict[str, float]:
        self.last_lap = self.so_far()
        self._reset()
        return self.last_lap

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def _reset(self) -> None:
        self._since = time.perf_counter()
        self._steps: int = 0
        self._tokens: int = 0
