"""Runs a model forward, without training it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from pert_jax.model.initialisation import initial_params
from pert_jax.model.model import Batch, Model, ModelDef, Params, Teacher
from pert_jax.training import hosts, kernels
from pert_jax.training.mesh import in_use, make_mesh, precision, replicated, shard_batch

_TRIAL_LENGTH = 1024  # The kernels are compared at this length, if the model takes it.


def jit(
    model: ModelDef, function: Callable[[Model, Batch], Any], mesh: Mesh, is_fused: bool
) -> Callable[[Params, Batch, Teacher | None], Any]:
    """Compiles `function` for a sharded batch. Every host gets the whole result."""

    def apply(params: Params, batch: Batch, teacher: Teacher | None) -> Any:
        # Without this, the compiler may shard the activations to suit FSDP's weights.
        params = jax.lax.with_sharding_constraint(params, replicated(mesh))
        with in_use(mesh), precision(mesh, model.dtype):
            return function(model.bind(params, teacher, is_fused), batch)

    return jax.jit(apply, out_shardings=replicated(mesh))


class Runner:
    """Runs `function` with a saved model's weights, on this host's devices.

    A published model may lack the pooler, which then starts anew.
    """

    def __init__(
        self,
        model: ModelDef,
        params: Params,
        function: Callable[[Model, Batch], Any],
        teacher: Teacher | None = None,
    ) -> None:
        hosts.warn_of_idle_gpu()
        self.mesh, self.max_positions = make_mesh(jax.local_devices()), model.config.max_positions
        weights = initial_params(model, 0, params), teacher
        self._params, self._teacher = jax.device_put(weights, replicated(self.mesh))
        length = min(self.max_positions, _TRIAL_LENGTH)
        is_fused = kernels.use_fused("auto", length, model, self.mesh, dropout=0)
        self._apply = jit(model, function, self.mesh, is_fused)

    def __call__(self, batch: Batch) -> Any:
        return jax.device_get(self.start(batch))

    def start(self, batch: Batch) -> Any:
        """Returns the result on the devices, without waiting for it.

        Each device takes some of the sequences. Rows of zeros pad them, and the result too.
        """
        if not isinstance(batch["input_ids"], jax.Array):
            extra = -len(batch["input_ids"]) % self.mesh.size
            padded = {
                k: np.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1)) for k, x in batch.items()
            }
            batch = shard_batch(padded, self.mesh)
        return self._apply(self._params, batch, self._teacher)
