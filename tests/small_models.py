"""Small models with every weight random, and batches for them."""

import jax
import numpy as np

from pert_jax.finetuning import batches
from pert_jax.finetuning.search.embed import Embed, InBatchSampler
from pert_jax.finetuning.task import Feature
from pert_jax.formats.model import ModelSpec
from pert_jax.model.architecture import Architecture
from pert_jax.model.model import ModelDef
from pert_jax.objectives.perlm import Perlm
from pert_jax.settings.common import TrainSettings
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.settings.objectives import PerlmSettings
from pert_jax.training.mesh import make_mesh, shard_batch
from pert_jax.training.step import Trainer

SIZE = Architecture(600, 32, 2, 2, 64, 64)
SPEC, PERLM = ModelSpec(SIZE, "perlm", 64), Perlm(PerlmSettings())


def random_params(criterion=PERLM, scale=0.3):
    rng, shapes = np.random.default_rng(0), ModelDef(SIZE, criterion.heads).shapes
    return jax.tree.map(lambda x: rng.normal(0, scale, x.shape).astype(np.float32), shapes)


def example(length, moves, seed=0):
    """(ids, positions, targets), with `moves` tokens moved in one cycle."""
    rng = np.random.default_rng(seed)
    positions = np.sort(rng.permutation(np.arange(1, length - 1))[:moves])
    return rng.integers(5, 600, length), positions, np.roll(positions, 1)


def collate(rows, length, slots=8):
    """`rows` is a list of lists of examples."""
    names = ("input_ids", "type_ids", "position_ids", "segment_ids")
    batch = {name: np.zeros((len(rows), length), np.int32) for name in names}
    batch |= {name: np.zeros((len(rows), slots), np.int32) for name in ("positions", "targets")}
    batch |= {"is_target": np.zeros((len(rows), slots), bool), "stop": np.zeros(len(rows), bool)}
    for row, examples in enumerate(rows):
        start = slot = 0
        for segment, (ids, positions, targets) in enumerate(examples, 1):
            tokens, chosen = (
                np.s_[row, start : start + len(ids)],
                np.s_[row, slot : slot + len(targets)],
            )
            batch["input_ids"][tokens], batch["segment_ids"][tokens] = ids, segment
            batch["position_ids"][tokens] = np.arange(len(ids))
            batch["positions"][chosen], batch["targets"][chosen] = (
                positions + start,
                targets + start,
            )
            batch["is_target"][chosen] = True
            start, slot = start + len(ids), slot + len(targets)
    return batch | {"original_ids": batch["input_ids"], "is_selected": batch["segment_ids"] > 0}


def uneven_batch(rows=16):
    return collate([[example(10 + row % 22, row % 7, row)] for row in range(rows)], 32)


def trainer(devices=1, dropout=0.1, **settings):
    settings = TrainSettings(**{"steps": 10, "learning_rate": 1e-3} | settings)
    mesh = make_mesh(jax.devices()[:devices])
    return Trainer(SIZE, PERLM, settings, mesh, steps=10, dropout=dropout, seed=0)


def take_steps(trainer, batch, steps=2):
    """The losses, and then the state. Its optimiser's moments show the gradients."""
    state, losses = trainer.initial_state(random_params()), []
    for _ in range(steps):
        state, outcome = trainer.step(state, shard_batch(batch, trainer.mesh))
        losses.append(float(outcome.totals["loss"][0]))
    return losses, state


def assert_same_steps(first, second):
    np.testing.assert_allclose(first[0], second[0], rtol=1e-5)
    for ours, theirs in zip(
        *(jax.tree.leaves(each[1].optimizer) for each in (first, second)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-6)


def pretend_gpu(monkeypatch, spoil=lambda output: output):
    """JAX's portable attention stands in for cuDNN. Returns each call's two lengths."""
    portable, calls = jax.nn.dot_product_attention, []

    def stand_in(query, key, value, implementation, **options):
        assert implementation == "cudnn"
        calls.append((query.shape[1], key.shape[1]))
        return spoil(portable(query, key, value, implementation="xla", **options))

    monkeypatch.setattr("pert_jax.model.devices.platform", lambda: "gpu")
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return calls


def pair_features(ids):
    return [
        Feature(n // 2, each, 0 * each, np.zeros((len(each), 2), np.float32))
        for n, each in enumerate(ids)
    ]


def check_cached_gradient():
    """It needs four devices."""
    rng = np.random.default_rng(0)
    features = pair_features(
        [rng.integers(5, 600, rng.integers(9, 17)) for _ in range(12)] + [np.arange(9)] * 4
    )
    task = Embed().bind(None, 16, (), TaskOptions(pooling="mean"))
    task, found = task.with_facts(group_shape=(8, 2)), []
    for devices, size in ((1, 16), (4, 1)):
        mesh = make_mesh(jax.devices()[:devices])
        settings = TrainSettings(
            learning_rate=1e-4, microbatch_size=size, clip_norm=0, fsdp=devices > 1
        )
        trainer = Trainer(SIZE, task, settings, mesh, steps=1, dropout=0.1, seed=0)
        groups = InBatchSampler([2] * 8, features)
        batch = next(batches.training_batches(lambda _: features, groups, 8, 0, mesh, 16, 1, 0))
        assert trainer.accumulation_steps(*batch["input_ids"].shape) == mesh.size == devices
        batch = shard_batch(batch | {"stop": np.zeros(16, bool)}, mesh)
        state, _ = trainer.step(trainer.initial_state(random_params(task)), batch)
        found.append(np.concatenate([x.ravel() for x in jax.tree.leaves(state.optimizer[1].mu)]))
    assert abs(found[0]).max() > 1e-3  # Adam's first moment is a tenth of the gradient.
    np.testing.assert_allclose(*found, atol=1e-5 * abs(found[0]).max())
