"""Runs a saved model on this host's devices."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from pert_jax.errors import InputError
from pert_jax.model.heads import Batch, Logits, abstract_model
from pert_jax.tasks import batches, catalog
from pert_jax.tasks.options import TASK_NAMES, TaskOptions
from pert_jax.tasks.task import Feature, Prediction
from pert_jax.training.mesh import make_mesh, replicated
from pert_jax.workflows.saved_model import SavedModel


class Runner:
    def __init__(self, model: SavedModel) -> None:
        self._mesh = make_mesh(jax.local_devices())
        self._longest = model.spec.architecture.max_positions
        self._params = jax.device_put(model.whole_params(), replicated(self._mesh))
        structure, _ = abstract_model(model.spec)
        self._apply = jax.jit(lambda params, batch: nnx.merge(structure, params)(batch))

    def forward(self, batch: Batch) -> Logits:
        # Accelerators would otherwise round float32 products to bfloat16.
        with jax.default_matmul_precision("highest"):
            return jax.device_get(self._apply(self._params, batch))

    def outputs(self, features: Sequence[Feature]) -> list[np.ndarray]:
        return batches.outputs(features, self.forward, self._mesh, self._longest)


class Predictor:
    """A fine-tuned model with its task. `options` replace those that it was trained with."""

    def __init__(self, model: SavedModel, options: Mapping[str, Any] | None = None) -> None:
        spec = model.spec
        if spec.task not in TASK_NAMES:
            raise InputError(
                f"{model.name} has no head for single-label classification, tagging or answering. "
                f"Fine-tune it first: `pert-jax finetune --config.init_from={model.name} ...`."
            )
        # The encoding described the training files, not these.
        self._options = TaskOptions(**{**spec.options, "encoding": "", **(options or {})})
        self._name, self._runner = spec.task, Runner(model)
        self.task = catalog.make_task(
            spec.task, model.tokenizer, spec.seq_len, spec.labels, self._options
        )

    def read(self, source: str) -> list[catalog.Example]:
        return catalog.read_examples(self._name, source, self._options, "predict")

    def predict(self, examples: Sequence[catalog.Example]) -> list[Prediction]:
        features = self.task.features(examples)
        return self.task.decode(examples, features, self._runner.outputs(features))
