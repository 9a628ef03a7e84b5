"""Pretrain, fine-tune and use PERT encoders in JAX. `load` is the Python entry point."""

import os
from typing import TYPE_CHECKING

from pert_jax.quiet import skip_absent_tpu

if TYPE_CHECKING:
    from pert_jax.api import LoadedModel

__all__ = ["load"]


def load(model: str | os.PathLike[str], step: int | None = None) -> "LoadedModel":
    """Opens a run folder, an export, or a Hugging Face BERT name or folder.

    A run gives its latest step, or its best if it is a fine-tuning run, unless `step` is set.
    Raises `pert_jax.errors.InputError` for anything that cannot be opened.
    """
    skip_absent_tpu()
    # Imported here, so that `--help` and the preparation workers do not wait for JAX.
    from pert_jax.api import LoadedModel
    from pert_jax.workflows.opening import open_model

    return LoadedModel(open_model(os.fspath(model), step))
