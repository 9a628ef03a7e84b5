"""What a pretraining run would need on some chips, by the compiler's estimate or by arithmetic."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from pert_jax import pretrain
from pert_jax.data import store
from pert_jax.data.phases import UNKNOWN_STEPS, Phase
from pert_jax.errors import InputError
from pert_jax.model.attention import obstacle_to_fusing
from pert_jax.model.dropout import NO_DROPOUT
from pert_jax.model.model import Batch, ModelDef
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretraining import batches, defaults
from pert_jax.reading import tfds
from pert_jax.reading.documents import Corpus
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.settings.common import TrainSettings
from pert_jax.settings.pretraining import PROBE_SOURCE, PretrainSettings
from pert_jax.tools.plan import tpu_compiler
from pert_jax.tools.plan.tpu_compiler import Estimate, bytes_per_chip
from pert_jax.training.flops import head_matmuls
from pert_jax.training.hardware import Slice
from pert_jax.training.mesh import abstract_mesh, in_use, padded_size, padding_note
from pert_jax.training.step import Trainer

Plan = dict[str, Any]
_MEMORY_KEYS = ("microbatch_size", "fsdp", "remat")
_USABLE = 0.9  # Suggested settings aim to fill this share of a chip's memory.
_TOKENS_PER_CORE = 2.6e6  # The input pipeline makes this many in a second.
_BYTES_PER_TOKEN, _MOST_BYTES_READ = 4, 32 << 20


def plan(settings: PretrainSettings, tpu_type: str) -> Plan:
    """The figures for one step are the last phase's. Memory is the most that any phase needs."""
    asked, tokens = settings, _corpus_tokens(settings)
    settings = defaults.within_epochs(settings, tokens / settings.data.seq_len)
    planner = _Planner(settings, Slice.named(tpu_type))
    trainer = planner.trainer(settings.train)
    estimates = {phase: planner.estimate(trainer, phase) for phase in planner.schedule}
    parts = [planner.describe(trainer, *each) for each in estimates.items()]
    fits = all(each.seconds for each in estimates.values())
    largest = max(estimates, key=lambda phase: estimates[phase].memory_bytes)

    def total(key: str) -> Any:
        return sum(part["steps"] * part[key] for part in parts) if settings.train.steps else None

    seconds = total("estimated_step_seconds") if fits else None
    return {
        "method": planner.method,
        "tpu": planner.slice.name,
        "chips": planner.slice.chips,
        "model": str(trainer.model.family),
        **parts[-1],
        "steps": settings.train.steps or None,
        "learning_rate": trainer.settings.learning_rate if settings.train.steps else None,
        "corpus_tokens": tokens or None,
        "length_note": defaults.cut_note(asked, settings) or None,
        "fits": fits,
        "hbm_bytes": estimates[largest].memory_bytes,
        "hbm_capacity_bytes": planner.slice.chip.memory_bytes,
        "hbm_usable_bytes": planner.slice.chip.usable_bytes,
        "total_tokens": total("tokens_per_step"),
        "total_flops": total("flops_per_step"),
        "estimated_days": seconds and seconds / 86400,
        "settings_that_fit": (
            None if fits else planner.settings_that_fit(trainer, largest, estimates[largest])
        ),
        "padding_note": padding_note(settings.train.batch_size, planner.slice.chips) or None,
        "cores_per_chip": planner.slice.chip.cores_per_chip,
        "cores_needed_per_chip": max(part["cores_needed_per_chip"] or 0 for part in parts) or None,
        "stages": parts,
    }


def _corpus_tokens(settings: PretrainSettings) -> int:
    """Counts a prepared corpus, and estimates raw files. Returns 0 if any source is unknown."""
    data, tokens = settings.data, 0
    for source, _ in data.sources:
        corpus = Corpus(source, data.encoding, data.text_field, data.format)
        if store.is_store(source):
            tokens += store.Store.open(storage.path(source)).manifest["counts"]["tokens"]
        elif source != PROBE_SOURCE:
            try:
                tokens += _text_bytes(corpus) // _BYTES_PER_TOKEN
            except InputError as error:  # It may lie where only the chips' hosts can read it.
                say(f"The corpus is not counted, so `train` may cut the length. {error}")
                return 0
    return tokens


def _text_bytes(corpus: Corpus) -> int:
    """A small corpus is read, and a large one is taken to be as large as its files."""
    if corpus.source.startswith(tfds.PREFIX) or storage.is_remote(corpus.source):
        raise InputError(f"Only local files and prepared folders are: prepare {corpus.source}.")
    size = 0
    for document in corpus:
        if (size := size + len(document.encode())) > _MOST_BYTES_READ:
            return max(size, sum(corpus.stats[name].length for name in corpus.names))
    return size


class _Planner:
    def __init__(self, settings: PretrainSettings, tpu_slice: Slice) -> None:
        self.settings, self.objective, self.slice = settings, objective_of(settings), tpu_slice
        if tpu_slice.chip.generation and tpu_compiler.is_installed():
            self.method, self.mesh = "compiler", tpu_compiler.mesh_of(tpu_slice)
        else:
            self.method, self.mesh = (
                "arithmetic",
                abstract_mesh(tpu_slice.chips, tpu_slice.chip.device_kinds[0]),
            )
        start = pretrain.starting_point(settings, self.objective)
        tokenizer = start.tokenizer
        for source, _ in settings.data.sources:
            if not tokenizer and store.is_store(source):
                tokenizer = store.Store.open(storage.path(source)).tokenizer()
        self.config = start.architecture(tokenizer or settings.data.vocab_size)
        curriculum = pretrain.curriculum(settings, self.objective)
        self.schedule = curriculum.schedule(settings.train.steps or UNKNOWN_STEPS)

    def trainer(self, train: TrainSettings, attention: str = "") -> Trainer:
        chosen = dataclasses.replace(
            self.settings.model, attention=attention or self.settings.model.attention
        )
        settings = dataclasses.replace(self.settings, train=train, model=chosen)
        steps = self.schedule[-1].last_step
        return pretrain.make_trainer(settings, self.objective, self.config, steps, self.mesh)

    def estimate(self, trainer: Trainer, phase: Phase) -> Estimate:
        batch = self._batch(phase)
        if self.method == "arithmetic":
            return _by_arithmetic(trainer, batch, self.slice)
        chosen = ", ".join(f"{name} {getattr(trainer.settings, name)}" for name in _MEMORY_KEYS)
        say(f"Compiling length {phase.seq_len} with {chosen}. Base takes a few minutes.")
        arguments = trainer.abstract_arguments(batch)
        return tpu_compiler.estimate(trainer.jitted_step, arguments, self.slice)

    def _batch(self, phase: Phase) -> Batch:
        objective = batches.in_phase(self.settings, self.objective, phase)
        return batches.abstract(objective, phase, self.mesh)

    @functools.cached_property
    def _lowered(self) -> str:
        """The step as a compiler would get it. Its collectives are the same at any length."""
        trainer = self.trainer(self.settings.train, "plain")  # cuDNN's kernel needs a real GPU.
        batch = batches.abstract(self.objective, self.schedule[0], self.mesh)
        traced = trainer.jitted_step.trace(*trainer.abstract_arguments(batch))
        platform = "tpu" if self.slice.chip.generation else "cuda"
        return traced.lower(lowering_platforms=(platform,)).as_text("hlo")

    def describe(self, trainer: Trainer, phase: Phase, estimate: Estimate) -> Plan:
        used = phase.batch_size / padded_size(phase.batch_size, self.mesh)
        flops, chips = used * trainer.flops(self._batch(phase)), self.slice.chips
        tokens = phase.batch_size * phase.seq_len
        sent = tpu_compiler.bytes_sent(estimate.program or self._lowered, chips)
        sending = sent / self.slice.bytes_per_second  # It is taken not to overlap with compute.
        seconds = estimate.seconds and estimate.seconds + sending
        return {
            "steps": phase.steps if self.settings.train.steps else None,
            "batch_size": phase.batch_size,
            "seq_len": phase.seq_len,
            **dict(phase.rates),
            "accumulation_steps": trainer.accumulation_steps(phase.batch_size, phase.seq_len),
            "hbm_bytes": estimate.memory_bytes,
            "tokens_per_step": tokens,
            "padding_share": 1 - used,
            "flops_per_step": flops,
            "estimated_cycles": estimate.cycles,
            "communication_bytes": sent,
            "communication_seconds": sending,
            "estimated_step_seconds": seconds,
            "cores_needed_per_chip": seconds and tokens / seconds / chips / _TOKENS_PER_CORE,
            "estimated_mfu": seconds and flops / seconds / (chips * self.slice.chip.peak_flops),
            "uncounted_operations": estimate.uncounted,
        }

    def settings_that_fit(
        self, trainer: Trainer, phase: Phase, estimate: Estimate
    ) -> dict[str, Any] | None:
        """Returns the first candidate with which `phase` fits, as changes to the config."""
        before = self.settings.train
        for train in self._candidates(trainer, estimate):
            if train != before and self.estimate(self.trainer(train), phase).seconds:
                changed = (key for key in _MEMORY_KEYS if vars(train)[key] != vars(before)[key])
                return {f"train.{key}": vars(train)[key] for key in changed}
        return None

    def _candidates(self, trainer: Trainer, estimate: Estimate) -> Iterator[TrainSettings]:
        """The cheapest come first. Accumulation costs little, FSDP traffic, and remat more."""
        train, room = self.settings.train, _USABLE * self.slice.chip.usable_bytes
        weights = sum(4 * x.size for x in jax.tree.leaves(trainer.abstract_state.params))
        held = bytes_per_chip(trainer.abstract_arguments({})) + weights  # A gradient is held too.
        per_chip = min(train.microbatch_size, -(-train.batch_size // self.slice.chips))
        bytes_per_sequence = max(estimate.memory_bytes - held, 1) / per_chip
        can_shard = self.slice.chips > 1
        fsdp = train.fsdp or (held > room / 2 and can_shard)
        guess = min(int((room - held - weights) / bytes_per_sequence), per_chip - 1)
        for size in dict.fromkeys((max(guess, 1), max(guess // 2, 1))):
            yield dataclasses.replace(train, microbatch_size=size, fsdp=fsdp)
        for size in dict.fromkeys((min(per_chip, 4), 1)):
            yield dataclasses.replace(train, microbatch_size=size, fsdp=can_shard, remat=True)


def _by_arithmetic(trainer: Trainer, batch: Batch, hardware: Slice) -> Estimate:
    """The time is at the utilisation that the compiler estimated for base on this chip."""
    memory, chip = _memory_bytes(trainer, batch), hardware.chip
    if memory > chip.usable_bytes:
        return Estimate(memory)
    flops = trainer.flops(batch)
    return Estimate(memory, flops / (hardware.chips * chip.peak_flops * chip.base_utilisation))


def _memory_bytes(trainer: Trainer, batch: Batch) -> int:
    """A chip holds the state, copies of the weights, and one microbatch's activations."""
    config, state = trainer.model.config, trainer.abstract_state
    batch_size, length = batch["input_ids"].shape
    accumulation_steps = trainer.accumulation_steps(batch_size, length)
    microbatch_size = -(-batch_size // (trainer.mesh.size * accumulation_steps))
    item_bytes = jnp.dtype(trainer.dtype).itemsize

    # The weights in the compute type, a gradient and what FSDP gathers are whole on every chip.
    parameters = sum(x.size for x in jax.tree.leaves(state.params))
    weights = parameters * (item_bytes + 4 + 4 * trainer.settings.fsdp)
    accumulated = 4 * parameters if accumulation_steps > 1 else 0

    with in_use(trainer.mesh):  # A short phase may have no fused kernel.
        width = config.hidden // config.heads
        is_fused = trainer.is_fused and not obstacle_to_fusing(
            trainer.model.dtype, width, length, 0
        )
    kept = trainer.model.family.activations(length, is_fused, trainer.settings.remat)
    logits = 2 * 4 * _logits_per_sequence(trainer, batch)  # In float32, with their gradients
    activations = microbatch_size * (length * kept * item_bytes + logits)
    return bytes_per_chip(trainer.abstract_arguments(batch)) + weights + accumulated + activations


def _logits_per_sequence(trainer: Trainer, batch: Batch) -> int:
    """Counts the outputs of the heads' float32 matmuls. A loop holds only one trip's."""
    criterion, teacher = trainer.criterion, trainer.criterion.teacher_weights
    model = ModelDef(trainer.model.family.lowest_layers(1), criterion.heads, jnp.bfloat16)
    one = {name: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for name, x in batch.items()}
    trace = jax.make_jaxpr(
        lambda params, teacher, x: criterion.loss(model.bind(params, teacher), x, NO_DROPOUT)
    )
    outputs = (each.output for each in head_matmuls(trace(model.shapes, teacher, one)))
    return sum(each.size for each in outputs if each.dtype == jnp.float32)
