"""Pretrain, fine-tune and use PERT encoders in JAX. docs/python.md describes `run` and `load`."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pert_jax.runtime import process

if TYPE_CHECKING:
    from pert_jax.api import LoadedModel
    from pert_jax.settings.loading import Config

__all__ = ["load", "run"]

# Both import their work when called, so that `--help` and preparation workers do not wait for JAX.


def run(
    config: "Config",
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    hooks: Iterable[Any] = (),
) -> dict[str, Any]:
    """Runs or resumes a pretraining or fine-tuning config, and returns the final scores.

    `config` is a ConfigDict, a path or a shipped name, and `overrides` has dotted keys. A hook is
    called as `hook(step, values)` at each logged step, or is a `pert_jax.api.Evaluator`.
    Raises a `pert_jax.errors.PertError` where the command would exit with a message.
    """
    with process.borrowed():
        from pert_jax import api

        return api.run_config(config, workdir, overrides or {}, list(hooks))


def load(
    model: str | os.PathLike[str],
    step: int | None = None,
    config: "Config | None" = None,
    dtype: str = "float32",
) -> "LoadedModel":
    """Opens a run folder, an export, or a Hugging Face name or folder.

    A run gives its latest step, or its best if it is a fine-tuning run, unless `step` is set.
    To predict with a task of your own, give the `config` that defines it.
    With `dtype="bfloat16"` it computes faster on an accelerator, and still returns float32.
    Raises `pert_jax.errors.InputError` for anything that cannot be opened.
    """
    with process.borrowed():
        from pert_jax.api import LoadedModel
        from pert_jax.formats.opening import open_model
        from pert_jax.settings.loading import plugins_in

        return LoadedModel(
            open_model(os.fspath(model), step, with_mlm_head=True).computing_in(dtype),
            plugins_in(config),
        )
