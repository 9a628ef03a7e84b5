"""One mesh axis: the batch is sharded over it, and with FSDP so are the weights."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

AnyMesh = Any  # A Mesh, or an AbstractMesh where a step is only planned or lowered
AXIS = "data"
_SMALLEST_SHARDED = 1 << 14  # Elements. Gathering less than this costs more than keeping it.


def make_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """On a TPU slice, neighbours in the mesh are neighbours on the interconnect."""
    ordered = sorted(devices or jax.devices(), key=lambda each: (each.process_index, each.id))
    if ordered[0].platform == "tpu":
        ordered = _in_a_ring(ordered)
    return Mesh(np.array(ordered), (AXIS,), axis_types=(AxisType.Auto,))


def _in_a_ring(chips: list[Any]) -> list[Any]:
    """Snakes through the grid of chips, and comes back along its first column.

    JAX's own `create_device_mesh` lays out meshes of several axes, and gives no ring for one.
    """
    coordinates = np.array([chip.coords for chip in chips])
    x, y, z = (coordinates - coordinates.min(0)).T
    row = z * (y.max() + 1) + np.where(z % 2, y.max() - y, y)
    outward = row * (x.max() + 1) + np.where(row % 2, -x, x - x.max())
    place = np.where(x > 0, outward, 2 * len(chips) - row)
    slices = [getattr(chip, "slice_index", 0) or 0 for chip in chips]
    return [chips[number] for number in np.lexsort((place, slices))]


def abstract_mesh(size: int, kind: str = "TPU v5 lite") -> AbstractMesh:
    """Stands for devices that are not here. A step can be lowered for it, and not compiled."""
    chip = jax.sharding.AbstractDevice(kind, 1, "tpu" if kind.startswith("TPU") else "gpu")
    return AbstractMesh((size,), (AXIS,), axis_types=(AxisType.Auto,), abstract_device=chip)


def in_use(mesh: AnyMesh) -> Any:
    """Returns a context in which attention can see the devices, and so choose its kernel."""
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def precision(mesh: AnyMesh, dtype: DTypeLike) -> Any:
    """Returns a context in which float32 is float32, and not TF32 or one pass of bfloat16.

    A bfloat16 model must not ask for it, because a TPU's kernels refuse it on such inputs.
    """
    is_rounded = jax.numpy.dtype(dtype) == np.float32 and not is_cpu(mesh)
    return jax.default_matmul_precision("highest") if is_rounded else contextlib.nullcontext()


def is_cpu(mesh: AnyMesh) -> bool:
    return isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == "cpu"


def has_bfloat16(mesh: AnyMesh) -> bool:
    """NVIDIA's cards compute in bfloat16 from compute capability 8.0 on, so a T4 does not."""
    if not isinstance(mesh, Mesh):
        return not mesh.abstract_device.device_kind.endswith("T4")
    capability = str(getattr(mesh.devices.flat[0], "compute_capability", ""))
    return not is_cpu(mesh) and not re.fullmatch(r"[1-7]\.\d", capability)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(AXIS))


def weight_sharding(mesh: Mesh, shape: tuple[int, ...], fsdp: bool) -> NamedSharding:
    """FSDP shards a tensor along its largest axis that divides evenly, the last of equals."""
    divisible = [axis for axis, size in enumerate(shape) if size % mesh.size == 0]
    if not fsdp or not divisible or math.prod(shape) < _SMALLEST_SHARDED:
        return replicated(mesh)
    largest = max(reversed(divisible), key=lambda axis: shape[axis])
    return NamedSharding(mesh, PartitionSpec(*[None] * largest, AXIS))


def abstract(weights: Any, mesh: AnyMesh, fsdp: bool = False) -> Any:
    """Returns each array's shape and type, with the sharding that it has on the mesh."""

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=weight_sharding(mesh, x.shape, fsdp))

    return jax.tree.map(placed, weights)


def gather(part: jax.Array, spec: PartitionSpec, dtype: DTypeLike) -> jax.Array:
    """All-gathers a weight that is sharded as `spec` says. It runs inside `shard_map`.

    The weight travels in the compute type. It is widened again, so that its gradient is float32.
    """
    if not spec:
        return part
    whole = jax.lax.all_gather(part.astype(dtype), AXIS, axis=len(spec) - 1, tiled=True)
    return whole.astype(part.dtype)


def reduce(gradient: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Returns this device's shard of the sum of all gradients. It runs inside `shard_map`."""
    if not spec:
        return jax.lax.psum(gradient, AXIS)
    return jax.lax.psum_scatter(gradient, AXIS, scatter_dimension=len(spec) - 1, tiled=True)


def padded_size(batch_size: int, mesh: AnyMesh) -> int:
    """Rounds the batch up to a multiple of the devices. The rows of padding come last."""
    return batch_size + -batch_size % mesh.size


def padding_note(batch_size: int, devices: int) -> str:
    """Returns a sentence, unless the devices share the batch evenly."""
    if not (extra := -batch_size % devices):
        return ""
    whole = batch_size + extra
    nearest = " or ".join(f"{size:,}" for size in (whole - devices, whole) if size)
    return (
        f"{devices} devices cannot share a batch of {batch_size:,} evenly, so padding wastes "
        f"{extra / whole:.0%} of a full-length step. A train.batch_size of {nearest} wastes none."
    )


def host_rows(batch_size: int, mesh: Mesh) -> np.ndarray:
    """Returns the indices of the rows of the padded batch that this host builds."""
    is_own = [each.process_index == jax.process_index() for each in mesh.devices]
    return np.flatnonzero(np.repeat(is_own, padded_size(batch_size, mesh) // mesh.size))


def shard_batch(batch: Mapping[str, np.ndarray], mesh: Mesh) -> dict[str, jax.Array]:
    """Joins every host's rows into global arrays."""
    return jax.make_array_from_process_local_data(batch_sharding(mesh), dict(batch))


def shard_whole(tree: Any, shardings: Any) -> Any:
    """Places arrays that every host holds in full."""
    return jax.tree.map(
        lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, lambda at: x[at]),
        tree,
        shardings,
    )
