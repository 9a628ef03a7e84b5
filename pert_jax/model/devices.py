"""The devices that the code being traced will run on."""

import functools
from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec


def platform() -> str:
    """Returns "cpu", "gpu" or "tpu": by the mesh in use, or else by the machine."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()


def on_own_sequences(kernel: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Runs a kernel on each device's part of the batch, which the compiler cannot do by itself."""

    @functools.wraps(kernel)
    def sharded(*arrays: jax.Array) -> jax.Array:
        mesh = jax.sharding.get_abstract_mesh()
        if not mesh.auto_axes:
            return kernel(*arrays)
        rows = PartitionSpec(mesh.axis_names)
        return jax.shard_map(kernel, in_specs=rows, out_specs=rows, check_vma=False)(*arrays)

    return sharded
