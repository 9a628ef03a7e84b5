"""The TPU compiler's estimate for base on a v5e 2x2, at 16 x 512 tokens a chip."""

import dataclasses
from collections.abc import Iterator

import jax

from benchmarks.measuring import Folders, Row, pretraining
from benchmarks.our_step import full_length_batch
from benchmarks.plain_bert import plain_step
from pert_jax.model.families import new_architecture
from pert_jax.pretraining.setup import PretrainingSetup
from pert_jax.runtime.console import say
from pert_jax.tools.plan import tpu_compiler
from pert_jax.training.hardware import Slice

_KEYS = {"train.batch_size": 64}
_VOCAB_SIZE = 30_522


def rows(_: Folders) -> Iterator[Row]:
    if not tpu_compiler.is_installed():
        say("Skipping tpu: it needs libtpu, which is in requirements-tpu.txt.")
        return
    chips = Slice.named("v5litepod-4")
    mesh = tpu_compiler.mesh_of(chips)
    for name in ("base", "base:fast"):
        settings = pretraining(name, _KEYS)
        size = new_architecture(settings.model, _VOCAB_SIZE, 512)
        batch = full_length_batch(settings, mesh)
        trainer = PretrainingSetup(settings).trainer(size, 1000, mesh)
        ours = tpu_compiler.estimate(trainer.jitted_step, trainer.abstract_arguments(batch), chips)
        step, start = plain_step(size, settings.model.dropout, mesh)
        plain = tpu_compiler.estimate(step, (jax.eval_shape(start, batch), batch), chips)
        assert ours.cycles and plain.cycles
        details = {"ours": dataclasses.asdict(ours), "peer": dataclasses.asdict(plain)}
        measure = f"TPU estimate, {name}"
        yield Row(measure, "M cycles", ours.cycles / 1e6, plain.cycles / 1e6, details=details)
