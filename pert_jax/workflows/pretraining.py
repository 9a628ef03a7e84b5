"""Pretraining, from raw text to the last checkpoint."""

import contextlib
import dataclasses
import functools
import itertools
import math
import sys
import tempfile
from collections.abc import Generator

import jax
from jax.sharding import Mesh

from pert_jax import storage
from pert_jax.console import duration, say
from pert_jax.data import masking, pipeline, shuffling
from pert_jax.data.rows import Rows
from pert_jax.errors import InputError
from pert_jax.model.heads import Params
from pert_jax.settings import PretrainSettings
from pert_jax.tasks import pretraining_examples
from pert_jax.tasks.pretraining_step import inputs, make_trainer
from pert_jax.text.documents import BUILTIN
from pert_jax.text.tokenizer import Tokenizer
from pert_jax.training import hosts, loop, metrics
from pert_jax.training.mesh import check_divides, make_mesh, own_rows, put_rows
from pert_jax.training.records import Records
from pert_jax.workflows import corpora
from pert_jax.workflows.run_folder import RunFolder
from pert_jax.workflows.starting_point import StartingPoint, describe

CORPUS_FOLDER = "corpus"
_SAMPLES = 3
_SAMPLE_LENGTHS = range(30, 130)  # Long enough to have moves, short enough to read
_TRIAL_CPU_TOKENS = 512


def pretrain(settings: PretrainSettings, folder: storage.Path) -> None:
    mesh = _start(settings)
    with hosts.claim(folder):
        run = RunFolder(folder)
        run.check_settings(settings)
        start = StartingPoint(settings, run)
        arguments = settings.data, start.tokenizer, folder / CORPUS_FOLDER
        opened = hosts.on_leader(lambda: corpora.open_corpus(*arguments))
        corpus, rows = opened or corpora.open_prepared(*arguments)
        hosts.require_same(corpus.fingerprint, "the prepared corpus")
        say(corpora.summary(corpus, rows))
        tokenizer = corpus.tokenizer()
        job = _Pretraining(settings, start, tokenizer, rows, mesh)
        run.check_schedule(settings, job.trainer.steps)
        run.record(settings, job.trainer.spec, tokenizer, corpus.fingerprint)
        job.announce()
        state, _ = loop.train(job.trainer, job.for_loop(), Records(folder, settings.train))
        job.show_samples(state.params)
        say(f"\nThe run is in {folder}. `pert-jax export` writes it for transformers.")


def trial(settings: PretrainSettings) -> None:
    """A few steps of the real model on the built-in corpus, to measure this hardware."""
    mesh = _start(settings)
    full, length = settings.train, settings.data.seq_len
    on_cpu = jax.default_backend() == "cpu"
    batch_size = full.batch_size
    if on_cpu:
        batch_size = min(batch_size, max(_TRIAL_CPU_TOKENS // length, 1) * mesh.size)
    steps = 4 if on_cpu else 20
    say(
        f"TRIAL RUN: no corpus is named, so this trains the real model for {steps} steps of "
        f"{batch_size} rows on the built-in corpus, and saves nothing."
    )
    short = dataclasses.replace(
        settings,
        eval_rows=batch_size,
        data=dataclasses.replace(settings.data, source=BUILTIN, max_unk_rate=1),
        train=dataclasses.replace(
            full, steps=steps, epochs=0, batch_size=batch_size, log_every=steps // 2, eval_every=0
        ),
    )
    start = StartingPoint(short)
    with tempfile.TemporaryDirectory() as scratch:
        corpus, rows = corpora.open_corpus(short.data, start.tokenizer, storage.path(scratch))
        job = _Pretraining(short, start, corpus.tokenizer(), rows, mesh)
        job.announce()
        _, last = loop.train(job.trainer, job.for_loop(), None)
    speed = last["tokens_per_second"]
    say(f"\nThe trial measured {speed:,.0f} tokens/s on {hosts.describe()}.")
    if full.steps:
        seconds = full.steps * full.batch_size * length * (1 - rows["train"].padding) / speed
        say(
            f"At that speed the full recipe ({full.steps:,} steps of {full.batch_size} x {length} "
            f"tokens) would take {duration(seconds)}."
        )
    say(
        "To train, name a corpus: add --config.data.source=PATH, where PATH is a file, folder or "
        "glob of text or JSON Lines, tfds:NAME, or a prepared folder."
    )


def corruption(settings: PretrainSettings, tokenizer: Tokenizer) -> pipeline.Corruption:
    if settings.objective == "perlm":
        return functools.partial(shuffling.shuffle, settings=settings.perlm)
    if tokenizer.mask_id is None:
        raise InputError("The vocabulary has no [MASK]. Add that line, or use objective=perlm.")
    return functools.partial(
        masking.mask, settings=settings.mlm, mask_id=tokenizer.mask_id, vocab_size=tokenizer.size
    )


def _start(settings: PretrainSettings) -> Mesh:
    hosts.start(settings.train.platform)
    hosts.require_same(settings, "the config")
    mesh = make_mesh()
    check_divides(settings.train.batch_size, mesh)
    return mesh


class _Pretraining:
    def __init__(
        self,
        settings: PretrainSettings,
        start: StartingPoint,
        tokenizer: Tokenizer,
        rows: dict[str, Rows],
        mesh: Mesh,
    ) -> None:
        self.settings, self.start, self.tokenizer, self.rows = settings, start, tokenizer, rows
        self.corrupt, train = corruption(settings, tokenizer), settings.train
        steps = train.steps or math.ceil(train.epochs * len(rows["train"]) / train.batch_size)
        self.trainer = make_trainer(settings, start.architecture(tokenizer.size), steps, mesh)

    def for_loop(self) -> loop.Job:
        initial = functools.partial(self.start.params, self.trainer.spec, self.settings.seed)
        return loop.Job(initial, self._batches, self._evaluate, self.settings.train.eval_every)

    def announce(self) -> None:
        trainer, batch_size = self.trainer, self.settings.train.batch_size
        passes = trainer.passes(batch_size, trainer.spec.seq_len)
        say(f"Model: {describe(trainer.spec)}; {trainer.dtype} on {hosts.describe()}.")
        say(
            f"{trainer.steps:,} steps of {batch_size} rows"
            + (f", in {passes} passes each" if passes > 1 else "")
            + f": {trainer.steps * batch_size / len(self.rows['train']):,.2f} epochs."
        )
        if len(self.rows["train"]) < batch_size:
            say(
                "The corpus is smaller than one batch, so a batch repeats rows over several epochs."
            )
        if not self.rows["eval"]:
            say("The corpus is one document, so none is held out: evaluation reads training text.")

    def show_samples(self, params: Params) -> None:
        """The first held-out examples of a readable length, not the best ones."""
        batch = self._held_out[0]
        mesh = self.trainer.mesh
        every = jax.device_get(self.trainer.choices(params, put_rows(inputs(batch), mesh)))
        if hosts.is_leader():
            own = {name: rows[own_rows(len(rows), mesh)] for name, rows in every.items()}
            examples = list(pretraining_examples.unpack(batch, own))
            readable = (each for each in examples if len(each.input_ids) in _SAMPLE_LENGTHS)
            chosen = list(itertools.islice(readable, _SAMPLES)) or examples[:1]
            say(
                "\nHeld-out text. "
                + pretraining_examples.render(chosen, self.tokenizer, sys.stderr)
            )

    def _batches(self, first_step: int) -> Generator[pipeline.Batch, None, None]:
        settings, size = self.settings, self.settings.train.batch_size
        own = own_rows(size, self.trainer.mesh)
        batches = pipeline.training_batches(
            self.rows["train"], self.corrupt, settings.seed, size, first_step, own
        )
        with contextlib.closing(batches):
            yield from map(inputs, batches)

    @functools.cached_property
    def _held_out(self) -> list[pipeline.Batch]:
        mesh, rows = self.trainer.mesh, self.rows["eval"] or self.rows["train"]
        one_pass = mesh.size * self.trainer.microbatch_size(rows.seq_len)
        size = min(one_pass, self.settings.train.batch_size)
        return pipeline.evaluation_batches(
            rows, self.corrupt, self.settings.eval_rows, size, own_rows(size, mesh)
        )

    def _evaluate(self, params: Params) -> dict[str, float]:
        sums: dict[str, list[float]] = {}
        for batch in self._held_out:
            totals = self.trainer.totals(params, put_rows(inputs(batch), self.trainer.mesh))
            metrics.add_totals(sums, jax.device_get(totals))
        return metrics.means(sums)
