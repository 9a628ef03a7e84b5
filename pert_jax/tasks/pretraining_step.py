"""The step that a pretraining config means: `train` runs it, and `plan` compiles it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from pert_jax.model.spec import Architecture, ModelSpec
from pert_jax.settings import PretrainSettings
from pert_jax.tasks import perlm
from pert_jax.training.mesh import by_rows
from pert_jax.training.step import Trainer

_BY_TOKEN = ("input_ids", "type_ids", "position_ids", "segment_ids")
_BY_SLOT = ("positions", "targets", "is_target")


def make_trainer(settings: PretrainSettings, size: Architecture, steps: int, mesh: Mesh) -> Trainer:
    spec = ModelSpec(size, settings.objective, settings.data.seq_len)
    dropout = settings.model.dropout
    return Trainer(spec, perlm.loss, settings.train, steps, dropout, settings.seed, mesh)


def inputs(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """What the step takes of the pipeline's batch."""
    return {name: batch[name] for name in _BY_TOKEN + _BY_SLOT}


def abstract_batch(settings: PretrainSettings, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    length = settings.data.seq_len
    columns = dict.fromkeys(_BY_TOKEN, (length,))
    columns |= dict.fromkeys(_BY_SLOT, (settings.perlm.slots(length),)) | {"stop": ()}
    return {
        name: jax.ShapeDtypeStruct(
            (settings.train.batch_size, *shape),
            bool if name in ("is_target", "stop") else jnp.int32,
            sharding=by_rows(mesh),
        )
        for name, shape in columns.items()
    }
