"""The TPU compiler's estimate for base on a v5e 2x2, at 16 x 512 tokens a chip."""

import dataclasses
from collections.abc import Iterator

import jax

from benchmarks.measuring import Folders, Row, pretraining
from benchmarks.plain_bert import plain_step
from pert_jax.model.spec import Architecture
from pert_jax.tasks.pretraining_step import abstract_batch, make_trainer
from pert_jax.training.mesh import make_mesh, replicated
from pert_jax.training.tpu_compiler import Slice, estimate

_KEYS = {"train.batch_size": 64}
_VOCAB_SIZE = 30_522


def rows(_: Folders) -> Iterator[Row]:
    chips, base = Slice.named("v5litepod-4"), pretraining("base", _KEYS)
    mesh, size = make_mesh(chips.devices()), Architecture.of(base.model, _VOCAB_SIZE, 512)
    batch = abstract_batch(base, mesh)
    step, shapes = plain_step(size, base.model.dropout, batch)
    state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated(mesh)), shapes
    )
    plain = estimate(step, state, batch)
    for name in ("base", "base:fast"):
        trainer = make_trainer(pretraining(name, _KEYS), size, 1000, mesh)
        ours = estimate(trainer.step, trainer.abstract_state, batch)
        assert ours.cycles and plain.cycles
        details = {"ours": dataclasses.asdict(ours), "peer": dataclasses.asdict(plain)}
        measure = f"TPU estimate, {name}"
        yield Row(measure, "M cycles", ours.cycles / 1e6, plain.cycles / 1e6, details=details)
