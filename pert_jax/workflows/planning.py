"""What a pretraining run would need on a TPU slice, by the compiler's estimate."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from pert_jax import storage
from pert_jax.console import duration, say
from pert_jax.data import store
from pert_jax.settings import PretrainSettings, TrainSettings
from pert_jax.tasks.pretraining_step import abstract_batch, make_trainer
from pert_jax.training import tpu_compiler
from pert_jax.training.mesh import check_divides, make_mesh
from pert_jax.training.step import Trainer
from pert_jax.training.tpu_compiler import Estimate, Slice
from pert_jax.workflows.starting_point import StartingPoint, describe

Plan = dict[str, Any]
_MEMORY_KEYS = ("microbatch_size", "fsdp", "remat")
_USABLE = 0.9  # Of a chip's memory, when guessing at settings that fit


def plan(settings: PretrainSettings, tpu_type: str) -> Plan:
    planner = _Planner(settings, Slice.named(tpu_type))
    tpu, chips = planner.slice.tpu, planner.slice.chips
    rows, length, steps = settings.train.batch_size, settings.data.seq_len, settings.train.steps
    trainer, estimate = planner.compile(settings.train)
    flops = planner.size.training_flops(rows, length)
    seconds = None if estimate.cycles is None else estimate.cycles / tpu.clock_hertz
    return {
        "tpu": planner.slice.name,
        "chips": chips,
        "model": describe(trainer.spec),
        "batch_size": rows,
        "seq_len": length,
        "passes": trainer.passes(rows, length),
        "fits": seconds is not None,
        "hbm_bytes": estimate.memory_bytes,
        "hbm_capacity_bytes": tpu.memory_bytes,
        "flops_per_step": flops,
        "estimated_cycles": estimate.cycles,
        "estimated_step_seconds": seconds,
        "estimated_mfu": seconds and flops / seconds / chips / tpu.peak_flops,
        "estimated_days": seconds * steps / 86400 if seconds and steps else None,
        "uncounted_operations": estimate.uncounted,
        "settings_that_fit": None if seconds else planner.settings_that_fit(trainer, estimate),
    }


def render(found: Plan) -> str:
    lines = {
        "Model": found["model"],
        "Slice": f"{found['tpu']}, {found['chips']} chips",
        "Step": f"{found['batch_size']} x {found['seq_len']} tokens in {found['passes']} "
        f"pass{'es' * (found['passes'] > 1)}, {found['flops_per_step'] / 1e12:,.3g} TFLOP",
        "Memory": f"{found['hbm_bytes'] / 2**30:.2f} of {found['hbm_capacity_bytes'] / 2**30:.0f} "
        f"GiB a chip: {'fits' if found['fits'] else 'DOES NOT FIT'}",
    }
    if found["fits"]:
        lines["Step time"] = f"{found['estimated_step_seconds'] * 1000:,.1f} ms (estimate)"
        lines["Utilisation"] = f"{found['estimated_mfu']:.1%} (estimate)"
        if days := found["estimated_days"]:
            lines["Whole run"] = f"{duration(days * 86400)} (estimate)"
        note = (
            "These times are the compiler's estimate, not a measurement. They leave out traffic "
            "between chips, evaluation and saving."
        )
    elif changes := found["settings_that_fit"]:
        flags = " ".join(f"--config.{name}={value}" for name, value in changes.items())
        note = f"It compiles and fits, with the same batch and results, if you add: {flags}"
    else:
        note = "No accumulation, rematerialisation or FSDP setting fits. Use a larger slice."
    return "\n".join([*(f"{name:13}{value}" for name, value in lines.items()), "", note])


class _Planner:
    def __init__(self, settings: PretrainSettings, tpu_slice: Slice) -> None:
        self.settings, self.slice = settings, tpu_slice
        self.mesh = make_mesh(tpu_slice.devices())
        check_divides(settings.train.batch_size, self.mesh)
        start, source = StartingPoint(settings), settings.data.source
        tokenizer = start.tokenizer
        if not tokenizer and source and store.is_store(source):
            tokenizer = store.Store.open(storage.path(source)).tokenizer()
        self.size = start.architecture(tokenizer.size if tokenizer else settings.data.vocab_size)

    def compile(self, train: TrainSettings) -> tuple[Trainer, Estimate]:
        settings = dataclasses.replace(self.settings, train=train)
        chosen = ", ".join(f"{name} {getattr(train, name)}" for name in _MEMORY_KEYS)
        say(f"Compiling for {self.slice.name} with {chosen}. Base takes a few minutes.")
        trainer = make_trainer(settings, self.size, train.steps or 1000, self.mesh)
        batch = abstract_batch(settings, self.mesh)
        return trainer, tpu_compiler.estimate(trainer.step, trainer.abstract_state, batch)

    def settings_that_fit(self, trainer: Trainer, estimate: Estimate) -> dict[str, Any] | None:
        """The first of the candidates that the compiler accepts, as changes to the config."""
        before = self.settings.train
        for train in self._candidates(trainer, estimate):
            if train != before and self.compile(train)[1].cycles is not None:
                changed = (key for key in _MEMORY_KEYS if vars(train)[key] != vars(before)[key])
                return {f"train.{key}": vars(train)[key] for key in changed}
        return None

    def _candidates(self, trainer: Trainer, estimate: Estimate) -> Iterator[TrainSettings]:
        """Cheapest first: accumulation costs little, FSDP some traffic, and remat a third more."""
        train, room = trainer.settings, _USABLE * self.slice.tpu.memory_bytes
        weights = sum(4 * x.size for x in jax.tree.leaves(trainer.abstract_state.params))
        held = tpu_compiler.bytes_a_chip(trainer.abstract_state) + weights  # And one gradient
        rows = min(train.microbatch_size, train.batch_size // self.slice.chips)
        bytes_a_row = max(estimate.memory_bytes - held, 1) / rows
        fsdp = train.fsdp or (held > room / 2 and self.slice.chips > 1)
        guess = min(int((room - held - weights) / bytes_a_row), rows - 1)
        for size in dict.fromkeys((max(guess, 1), max(guess // 2, 1))):
            yield dataclasses.replace(train, microbatch_size=size, fsdp=fsdp)
        for size in dict.fromkeys((min(rows, 4), 1)):
            sharded = self.slice.chips > 1
            yield dataclasses.replace(train, microbatch_size=size, fsdp=sharded, remat=True)
