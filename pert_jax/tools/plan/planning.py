"""What a pretraining run would need on some chips, by the compiler's estimate or by arithmetic."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax

from pert_jax import pretrain
from pert_jax.data import stages, store
from pert_jax.data.stages import Stage
from pert_jax.errors import InputError
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretraining import batches, defaults
from pert_jax.reading import tfds
from pert_jax.reading.documents import Corpus
from pert_jax.runtime import storage
from pert_jax.runtime.console import duration, say
from pert_jax.settings.common import TrainSettings
from pert_jax.settings.pretraining import PROBE_SOURCE, PretrainSettings
from pert_jax.tools.plan import step_estimate, tpu_compiler, traffic
from pert_jax.tools.plan.tpu_compiler import Estimate
from pert_jax.training.hardware import Slice
from pert_jax.training.mesh import abstract_mesh, padded_size, padding_note
from pert_jax.training.step import Trainer

Plan = dict[str, Any]
_MEMORY_KEYS = ("microbatch_size", "fsdp", "remat")
_USABLE = 0.9  # Of a chip's memory, when guessing at settings that fit
_MEMORY_ERROR = 0.3  # The most that the arithmetic is known to differ from the compiler
_TOKENS_PER_CORE = 2.6e6  # A second, through the input pipeline (docs/measurements.md)
_BYTES_PER_TOKEN, _MOST_BYTES_READ = 4, 32 << 20
_METHODS = {
    "compiler": "These are the TPU compiler's estimates, not measurements. The times leave out "
    "evaluation and saving.",
    "arithmetic": "These are estimates by arithmetic, because the TPU compiler is not installed "
    "(on Linux x86-64: pip install 'jax[tpu]'). The times assume the utilisation that the compiler "
    "estimated for base on this chip, which a smaller model will not reach. Memory may be off by "
    f"{_MEMORY_ERROR:.0%}, so a close fit is uncertain.",
    "gpu": "These are estimates by arithmetic, at a utilisation that is assumed and has not been "
    "measured on a GPU. A trial run (`train` with no data.source) measures yours.",
}


def plan(settings: PretrainSettings, tpu_type: str) -> Plan:
    """The figures for one step are the last stage's. Memory is the most that any stage needs."""
    asked, tokens = settings, _corpus_tokens(settings)
    settings = defaults.within_epochs(settings, tokens / settings.data.seq_len)
    planner = _Planner(settings, Slice.named(tpu_type))
    trainer = planner.trainer(settings.train)
    estimates = {stage: planner.estimate(trainer, stage) for stage in planner.schedule}
    parts = [planner.describe(trainer, *each) for each in estimates.items()]
    fits = all(each.seconds for each in estimates.values())
    largest = max(estimates, key=lambda stage: estimates[stage].memory_bytes)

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


def render(found: Plan) -> str:
    lines = {"Model": found["model"], "Slice": f"{found['tpu']}, {found['chips']} chips"}
    for number, stage in enumerate(found["stages"], 1):
        title = f"Stage {number}" if len(found["stages"]) > 1 else "Step"
        lines[title] = _render_stage(stage)
    if found["total_tokens"]:
        lines["Budget"] = f"{found['total_tokens']:,} tokens, {found['total_flops']:.3g} FLOPs"
        if tokens := found["corpus_tokens"]:
            lines["Corpus"] = (
                f"about {tokens:,} tokens: {found['total_tokens'] / tokens:,.1f} epochs"
            )
        lines["Rate"] = f"{found['learning_rate']:g}"
    used, capacity = found["hbm_bytes"], found["hbm_capacity_bytes"]
    verdict = "fits" if found["fits"] else "DOES NOT FIT"
    if found["method"] == "arithmetic" and abs(used / capacity - 1) < _MEMORY_ERROR:
        verdict += ", but it is too close to be sure"
    lines["Memory"] = f"{used / 2**30:.2f} of {capacity / 2**30:.0f} GiB per chip: {verdict}"
    if days := found["estimated_days"]:
        lines["Whole run"] = f"{duration(days * 86400)} (estimate)"
    if needed := found["cores_needed_per_chip"]:
        verdict = "keep up" if needed <= found["cores_per_chip"] else "CANNOT KEEP UP"
        cores = f"about {needed:.2g} of the host's {found['cores_per_chip']} cores per chip"
        lines["Input"] = f"{cores}: they {verdict}"
    is_gpu = not Slice.named(found["tpu"]).chip.generation
    notes = list(filter(None, [found["length_note"], found["padding_note"]]))
    notes.append(_METHODS["gpu" if is_gpu else found["method"]])
    if changes := found["settings_that_fit"]:
        flags = " ".join(f"--config.{name}={value}" for name, value in changes.items())
        notes.append(f"It fits, with the same batch and results, if you add: {flags}")
    elif not found["fits"]:
        notes.append("No accumulation, rematerialisation or FSDP setting fits. Use a larger slice.")
    return "\n".join([*(f"{name:13}{value}" for name, value in lines.items()), "", *notes])


def _corpus_tokens(settings: PretrainSettings) -> int:
    """A prepared corpus's count, or an estimate for raw files. It is 0 if any is unknown."""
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


def _render_stage(stage: Plan) -> str:
    microbatches = stage["accumulation_steps"]
    text = (
        (f"{stage['steps']:,} steps of " if stage["steps"] else "")
        + f"{stage['batch_size']:,} x {stage['seq_len']} tokens"
        + (f" with {microbatches} accumulation steps" if microbatches > 1 else "")
        + f", {stage['flops_per_step'] / 1e12:,.3g} TFLOP"
    )
    if seconds := stage["estimated_step_seconds"]:
        text += f", {seconds * 1000:,.1f} ms at {stage['estimated_mfu']:.0%} utilisation"
        text += f", of which {stage['communication_seconds'] * 1000:,.1f} ms is communication"
    return text


class _Planner:
    def __init__(self, settings: PretrainSettings, tpu_slice: Slice) -> None:
        self.settings, self.objective, self.slice = settings, objective_of(settings), tpu_slice
        if tpu_slice.chip.generation and tpu_compiler.is_installed():
            self.method, self.mesh = "compiler", tpu_compiler.mesh_of(tpu_slice)
        else:
            self.method, self.mesh = "arithmetic", abstract_mesh(tpu_slice.chips)
        start = pretrain.starting_point(settings, self.objective)
        tokenizer = start.tokenizer
        for source, _ in settings.data.sources:
            if not tokenizer and store.is_store(source):
                tokenizer = store.Store.open(storage.path(source)).tokenizer()
        self.config = start.architecture(tokenizer or settings.data.vocab_size)
        curriculum = pretrain.curriculum(settings, self.objective)
        self.schedule = curriculum.schedule(settings.train.steps or stages.UNKNOWN_STEPS)

    def trainer(self, train: TrainSettings) -> Trainer:
        settings = dataclasses.replace(self.settings, train=train)
        steps = self.schedule[-1].last_step
        return pretrain.make_trainer(settings, self.objective, self.config, steps, self.mesh)

    def estimate(self, trainer: Trainer, stage: Stage) -> Estimate:
        batch = batches.abstract(self.objective, stage, self.mesh)
        if self.method == "arithmetic":
            return step_estimate.estimate(trainer, batch, self.slice)
        chosen = ", ".join(f"{name} {getattr(trainer.settings, name)}" for name in _MEMORY_KEYS)
        say(f"Compiling length {stage.seq_len} with {chosen}. Base takes a few minutes.")
        return tpu_compiler.estimate(
            trainer.jitted_step, trainer.abstract_arguments(batch), self.slice
        )

    @functools.cached_property
    def _lowered(self) -> str:
        """The step as a compiler would get it. Its collectives are the same at any length."""
        trainer, (first, *_) = self.trainer(self.settings.train), self.schedule
        traced = trainer.jitted_step.trace(
            *trainer.abstract_arguments(batches.abstract(self.objective, first, self.mesh))
        )
        return traced.lower(lowering_platforms=("tpu",)).as_text("hlo")

    def describe(self, trainer: Trainer, stage: Stage, estimate: Estimate) -> Plan:
        flops = trainer.flops(stage.batch_size, stage.seq_len)
        peak, tokens = (
            self.slice.chips * self.slice.chip.peak_flops,
            stage.batch_size * stage.seq_len,
        )
        sent, sending = traffic.seconds(estimate.program or self._lowered, self.slice)
        seconds = estimate.seconds and estimate.seconds + sending
        microbatches = trainer.accumulation_steps(stage.batch_size, stage.seq_len)
        return {
            "steps": stage.steps if self.settings.train.steps else None,
            "batch_size": stage.batch_size,
            "seq_len": stage.seq_len,
            "accumulation_steps": microbatches,
            "hbm_bytes": estimate.memory_bytes,
            "tokens_per_step": tokens,
            "padding_share": 1 - stage.batch_size / padded_size(stage.batch_size, self.mesh),
            "flops_per_step": flops,
            "estimated_cycles": estimate.cycles,
            "communication_bytes": sent,
            "communication_seconds": sending,
            "estimated_step_seconds": seconds,
            "cores_needed_per_chip": seconds
            and tokens / seconds / self.slice.chips / _TOKENS_PER_CORE,
            "estimated_mfu": seconds and flops / seconds / peak,
            "uncounted_operations": estimate.uncounted,
        }

    def settings_that_fit(
        self, trainer: Trainer, stage: Stage, estimate: Estimate
    ) -> dict[str, Any] | None:
        """The first candidate with which the largest stage fits, as changes to the config."""
        before = self.settings.train
        for train in self._candidates(trainer, estimate):
            if train != before and self.estimate(self.trainer(train), stage).seconds:
                changed = (key for key in _MEMORY_KEYS if vars(train)[key] != vars(before)[key])
                return {f"train.{key}": vars(train)[key] for key in changed}
        return None

    def _candidates(self, trainer: Trainer, estimate: Estimate) -> Iterator[TrainSettings]:
        """Cheapest first: accumulation costs little, FSDP some traffic, and remat a third more."""
        train, room = self.settings.train, _USABLE * self.slice.chip.memory_bytes
        weights = sum(4 * x.size for x in jax.tree.leaves(trainer.abstract_state.params))
        held = (
            tpu_compiler.bytes_per_chip(trainer.abstract_arguments({})) + weights
        )  # And a gradient
        per_chip = min(train.microbatch_size, -(-train.batch_size // self.slice.chips))
        bytes_per_sequence = max(estimate.memory_bytes - held, 1) / per_chip
        fsdp = train.fsdp or (held > room / 2 and self.slice.chips > 1)
        guess = min(int((room - held - weights) / bytes_per_sequence), per_chip - 1)
        for size in dict.fromkeys((max(guess, 1), max(guess // 2, 1))):
            yield dataclasses.replace(train, microbatch_size=size, fsdp=fsdp)
        for size in dict.fromkeys((min(per_chip, 4), 1)):
            sharded = self.slice.chips > 1
            yield dataclasses.replace(train, microbatch_size=size, fsdp=sharded, remat=True)
