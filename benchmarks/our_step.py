"""The real training step, on made-up rows of one example each."""

from collections.abc import Callable

import jax
import numpy as np

from pert_jax.model.initialisation import initial_params
from pert_jax.model.spec import Architecture
from pert_jax.settings import PretrainSettings
from pert_jax.tasks.pretraining_step import abstract_batch, make_trainer
from pert_jax.training import hosts
from pert_jax.training.mesh import make_mesh, put_rows


def made_up_batch(settings: PretrainSettings, vocab_size: int) -> dict[str, np.ndarray]:
    shapes, length = abstract_batch(settings, make_mesh()), settings.data.seq_len
    batch = {name: np.zeros(x.shape, x.dtype) for name, x in shapes.items()}
    highs = {"input_ids": vocab_size, "positions": length, "targets": length}
    for number, (name, high) in enumerate(highs.items()):
        batch[name][:] = np.random.default_rng(number).integers(high, size=batch[name].shape)
    batch["segment_ids"][:], batch["is_target"][:], batch["is_selected"][:] = 1, True, True
    batch["position_ids"][:] = np.arange(length)
    return batch


def our_step(settings: PretrainSettings, vocab_size: int) -> Callable[[], None]:
    hosts.start("cpu")
    size = Architecture.of(settings.model, vocab_size, settings.data.seq_len)
    trainer = make_trainer(settings, size, 10_000, make_mesh())
    state = trainer.initial_state(initial_params(trainer.spec, 0, settings.model.init))
    batch = made_up_batch(settings, vocab_size)

    def step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(trainer.step(state, put_rows(batch, trainer.mesh)))

    return step
