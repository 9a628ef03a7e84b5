"""The real training step, on made-up sequences of one example each."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pert_jax.data.phases import Phase
from pert_jax.model.families import new_architecture
from pert_jax.model.initialisation import fresh_params
from pert_jax.model.model import Batch
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretrain import make_trainer
from pert_jax.pretraining import batches
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training.mesh import AnyMesh, abstract_mesh, make_mesh, shard_batch


def full_length_batch(settings: PretrainSettings, mesh: AnyMesh) -> Batch:
    stage = Phase(settings.data.seq_len, settings.train.batch_size, 0, 1)
    return batches.abstract(objective_of(settings), stage, mesh)


def made_up_batch(settings: PretrainSettings, vocab_size: int) -> dict[str, np.ndarray]:
    shapes, length = full_length_batch(settings, abstract_mesh(1)), settings.data.seq_len
    batch = {name: np.zeros(x.shape, x.dtype) for name, x in shapes.items()}
    highs = {"input_ids": vocab_size, "positions": length, "targets": length}
    if "masked_positions" in batch:
        highs |= {"masked_positions": length, "original_ids": vocab_size}
        batch["masked_is_target"][:] = True
    for number, (name, high) in enumerate(highs.items()):
        batch[name][:] = np.random.default_rng(number).integers(high, size=batch[name].shape)
    batch["segment_ids"][:], batch["is_target"][:], batch["is_selected"][:] = 1, True, True
    batch["position_ids"][:] = np.arange(length)
    return batch


def our_step(settings: PretrainSettings, vocab_size: int, repeats: int = 1) -> Callable[[], None]:
    size = new_architecture(settings.model, vocab_size, settings.data.seq_len)
    trainer = make_trainer(settings, objective_of(settings), size, 10_000, make_mesh())
    state = trainer.initial_state(
        fresh_params(trainer.model, 0, settings.model.init, settings.data.seq_len)
    )
    batch = shard_batch(made_up_batch(settings, vocab_size), trainer.mesh)
    return stepping(trainer.jitted_step, state, (batch, None), repeats)  # It has no teacher.


def stepping(step: Any, state: Any, inputs: tuple, repeats: int) -> Callable[[], None]:
    """Compiles a step that donates its state. Each call takes `repeats` steps, and waits."""
    compiled = step.lower(state, *inputs).compile()

    def take_steps() -> None:
        nonlocal state
        for _ in range(repeats):
            state, _output = compiled(state, *inputs)
        jax.block_until_ready(state)

    return take_steps
