"""On a CPU, rows of long texts are cut short. That must change no result."""

import dataclasses

import jax
import numpy as np
import pytest
from small_models import pair_features

from pert_jax.finetuning import batches
from pert_jax.finetuning.search.embed import Embed, InBatchSampler
from pert_jax.finetuning.task import Feature
from pert_jax.finetuning.tasks import TASKS
from pert_jax.model.architecture import Architecture
from pert_jax.model.initialisation import initial_params
from pert_jax.settings.common import TrainSettings
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.training.mesh import make_mesh, shard_batch
from pert_jax.training.step import Trainer

SETTINGS = TrainSettings(learning_rate=1e-4, microbatch_size=0, clip_norm=0)


def test_long_texts_are_predicted_in_narrower_rows_and_each_gets_its_own_outputs():
    rng, shapes = np.random.default_rng(0), []
    ids = [rng.integers(5, 600, n) for n in [*rng.integers(257, 400, 200), 512, 3, 90]]

    def echo(batch):
        shapes.append(batch["input_ids"].shape)
        return batch["input_ids"][..., None]

    features = [Feature(0, x, 0 * x, 0 * x) for x in ids]
    for first_only in (False, True):
        found = batches.outputs(features, echo, make_mesh(), 512, first_only)
        for own, expected in zip(found, ids, strict=True):
            assert np.array_equal(own[:, 0], expected[: 1 if first_only else None])
    assert sum(map(np.prod, shapes)) / 2 < 0.8 * 512 * 200 and len(set(shapes)) <= 4


def test_microbatches_that_lose_their_padding_give_the_whole_batchs_gradient():
    rng, mesh, found = np.random.default_rng(0), make_mesh(), []
    # The microbatches' longest rows lie on the widths, and one token past them.
    lengths = [320, 281, 280, 241, 240, 201, 200, 170]
    features = pair_features([rng.integers(5, 600, n) for n in rng.permutation(lengths)])
    task = Embed().bind(None, 320, (), TaskOptions(pooling="mean")).with_facts(group_shape=(4, 2))
    sampler, size = InBatchSampler([2] * 4, features), Architecture(600, 16, 1, 2, 16, 320)
    batch = next(batches.training_batches(lambda _: features, sampler, 4, 0, mesh, 320, 1, 0))
    for microbatch_size in (0, 1):
        settings = dataclasses.replace(SETTINGS, microbatch_size=microbatch_size)
        trainer = Trainer(size, task, settings, mesh, steps=1, dropout=0, seed=0)
        state = trainer.initial_state(initial_params(trainer.model, 0))
        state, _ = trainer.step(state, shard_batch(batch | {"stop": np.zeros(8, bool)}, mesh))
        found.append(np.concatenate([x.ravel() for x in jax.tree.leaves(state.optimizer[1].mu)]))
    assert abs(found[0]).max() > 1e-3  # Adam's first moment is a tenth of the gradient.
    np.testing.assert_allclose(*found, atol=1e-4 * abs(found[0]).max())


@pytest.mark.parametrize(("rows", "length", "microbatches"), [(35, 256, 1), (32, 512, 8)])
def test_a_minilm_takes_a_whole_batch_only_if_a_laptop_has_the_memory(rows, length, microbatches):
    size = Architecture(600, 384, 6, 12, 1536, 512)
    trainer = Trainer(size, TASKS["rerank"], SETTINGS, make_mesh(), steps=1, dropout=0, seed=0)
    assert trainer.accumulation_steps(rows, length) == microbatches
