"""Estimates that need no TPU: the compiler's cycles for a step, and `plan`'s days by slice."""

import dataclasses
from collections.abc import Iterator

import jax
from matplotlib.figure import Figure

from benchmarks.measuring import Folders, Row, pretraining
from benchmarks.our_step import full_length_batch
from benchmarks.plain_bert import plain_step
from pert_jax.model.families import new_architecture
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretrain import make_trainer
from pert_jax.runtime.console import say
from pert_jax.tools.plan import tpu_compiler
from pert_jax.tools.plan.planning import plan
from pert_jax.training.hardware import Slice

_VOCAB_SIZE = 30_522
_CHIPS = (4, 8, 16, 32, 64, 128, 256)
_CONFIGS = ("base", "base:fast", "base:modern", "large")


def cycle_rows(_: Folders) -> Iterator[Row]:
    """Compiles base's step and the plain one for a v5e 2x2, at 16 x 512 tokens a chip."""
    if not tpu_compiler.is_installed():
        say("Skipping tpu: it needs libtpu, which is in requirements-tpu.txt.")
        return
    chips = Slice.named("v5litepod-4")
    mesh = tpu_compiler.mesh_of(chips)
    for name in ("base", "base:fast"):
        settings = pretraining(name, {"train.batch_size": 64})
        size = new_architecture(settings.model, _VOCAB_SIZE, 512)
        batch = full_length_batch(settings, mesh)
        trainer = make_trainer(settings, objective_of(settings), size, 1000, mesh)
        ours = tpu_compiler.estimate(trainer.jitted_step, trainer.abstract_arguments(batch), chips)
        step, start = plain_step(size, settings.model.dropout, mesh)
        plain = tpu_compiler.estimate(step, (jax.eval_shape(start, batch), batch), chips)
        assert ours.cycles and plain.cycles
        details = {"ours": dataclasses.asdict(ours), "peer": dataclasses.asdict(plain)}
        measure = f"TPU estimate, {name}"
        yield Row(measure, "M cycles", ours.cycles / 1e6, plain.cycles / 1e6, details=details)


def slice_rows(folders: Folders) -> Iterator[Row]:
    """It also draws slices.svg."""
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(_CHIPS, [chips / _CHIPS[0] for chips in _CHIPS], ":", color="grey", label="ideal")
    for name in _CONFIGS:
        days = [plan(pretraining(name, {}), f"v5e-{chips}")["estimated_days"] for chips in _CHIPS]
        axes.plot(_CHIPS, [days[0] / each for each in days], "o-", markersize=4, label=name)
        yield Row(
            f"{name} on 256 v5e chips beside 4", "days", days[-1], days[0], details={"days": days}
        )
    axes.set(xscale="log", yscale="log", xlabel="v5e chips", ylabel="Estimated speed, over 4 chips")
    axes.set_xticks(_CHIPS, map(str, _CHIPS))
    axes.set_yticks([1, 4, 16, 64], ["1", "4", "16", "64"])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(folders.work / "slices.svg", metadata={"Date": None, "Creator": None})
