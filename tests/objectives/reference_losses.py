"""A real batch of an objective, and our loss on it, for comparison with PyTorch's."""

import numpy as np
import torch

from pert_jax import pretrain
from pert_jax.data import pipeline
from pert_jax.data.corpus import open_corpus
from pert_jax.model.dropout import NO_DROPOUT
from pert_jax.model.initialisation import initial_params
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretraining import batches
from pert_jax.runtime import storage
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training.inference import Runner
from pert_jax.training.mesh import make_mesh


class Case:
    def __init__(self, config, keys, folder, size=8):
        self.settings = settings = load_settings(PretrainSettings, config, keys)
        self.objective = objective_of(settings)
        self.start = pretrain.starting_point(settings, self.objective)
        self.corpus = corpus = open_corpus(
            settings.data, (), self.start.tokenizer, storage.path(folder) / "corpus"
        )
        self.tokenizer = corpus.tokenizer()
        corrupt = batches.corruption(self.objective, self.tokenizer)
        stream = pipeline.training_batches(corpus.full_length, corrupt, 0, size, 0, slice(0, size))
        self.batch = batches.step_inputs(self.objective, next(stream))
        self.packed = next(corpus.full_length.batches(0, size))

    def run(self):
        stages = pretrain.phases_of(self.settings, self.objective, self.corpus)
        parts = self.settings, self.objective, self.start, self.corpus, stages
        return pretrain.make_run(*parts, make_mesh())[0]

    def our_loss(self):
        """With the weights. Those of new heads are large, so that a mix-up shows."""
        objective, rng = self.objective, np.random.default_rng(0)
        model = self.start.model.structure(objective.heads)
        params = initial_params(model, 0, self.start.model.params)
        for name in params.keys() - self.start.model.params.keys():
            params[name] = _random_like(params[name], rng)

        def loss(bound, batch):
            return objective.loss(bound, batch, NO_DROPOUT)["loss"]

        total, count = Runner(model, params, loss, objective.teacher_weights)(self.batch)
        return total / count, params

    def examples(self):
        """Each one's row, its columns, and its inputs for transformers."""
        for row, segments in enumerate(self.batch["segment_ids"]):
            for segment in range(1, segments.max() + 1):
                columns = np.flatnonzero(segments == segment)
                names = {"input_ids": "input_ids", "token_type_ids": "type_ids"}
                inputs = {k: self.batch[v][None, row, columns] for k, v in names.items()}
                yield row, columns, {k: torch.tensor(v).long() for k, v in inputs.items()}


def _random_like(tree, rng):
    if isinstance(tree, dict):
        return {name: _random_like(each, rng) for name, each in tree.items()}
    return rng.normal(0, 0.3, tree.shape).astype(np.float32)


def linear(weights, x):
    return x @ torch.tensor(weights["kernel"]) + torch.tensor(weights["bias"])
