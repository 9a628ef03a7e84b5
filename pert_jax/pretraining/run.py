"""Pretraining, from raw text to the last checkpoint."""

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Generator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from pert_jax.data import lanes, pipeline
from pert_jax.data.corpus import CORPUS_FOLDER, PackedCorpus, token_entropy
from pert_jax.data.mixture import Sequences
from pert_jax.data.stages import Stage
from pert_jax.errors import Interrupted, LearntNothing
from pert_jax.jobs.evaluators import Evaluator, as_hooks
from pert_jax.jobs.starting_point import StartingPoint
from pert_jax.model.model import Params
from pert_jax.pretraining import defaults, examples
from pert_jax.pretraining.probe import Probe
from pert_jax.pretraining.setup import PretrainingSetup
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.saved.run_folder import RunFolder
from pert_jax.settings.keys import say_chosen, to_json, with_values
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training import chance, hosts, loop
from pert_jax.training.hooks import Callback, Evaluation, Scores
from pert_jax.training.mesh import host_rows, make_mesh, padded_size, padding_note, shard_batch
from pert_jax.training.metrics import Row
from pert_jax.training.resumable import ResumableRun
from pert_jax.training.rollbacks import CollapseGuard, summary

_MANY_EPOCHS = 4
_SAMPLES = 3
_SAMPLE_LENGTHS = range(30, 130)  # Long enough to have moves, short enough to read


def pretrain(
    settings: PretrainSettings,
    folder: storage.Path,
    callbacks: Sequence[Callback] = (),
    evaluators: Sequence[Evaluator] = (),
) -> Scores:
    """Returns the last line of metrics.jsonl."""
    setup, mesh = PretrainingSetup(settings), start_hosts(settings)
    with (
        hosts.claim(folder),
        (run := hosts.run_on_all_hosts(lambda: RunFolder(folder))).undone_on_failure(),
    ):
        run.check_settings(settings, setup.objective.name)
        if run.has_started and settings.train.learning_rate is None:  # It is worked out only once.
            rate = run.stored_settings["train"]["learning_rate"]
            setup.settings = settings = with_values(settings, {"train.learning_rate": rate})
        start = setup.starting_point(run)
        open_corpus = functools.partial(setup.corpus, start.tokenizer, folder / CORPUS_FOLDER)
        corpus = hosts.on_leader(open_corpus) or open_corpus(is_ready=True)
        hosts.require_same(corpus.fingerprint, "the prepared corpus")
        say(corpus.summary())
        if not run.has_started:
            setup.settings = defaults.within_epochs(settings, len(corpus.full_length))
            if note := defaults.cut_note(settings, setup.settings):
                say(note)
        job = Pretraining(setup, start, corpus, setup.schedule(corpus), mesh, run.lanes)
        trainer = job.trainer
        run.check_schedule(job.settings, trainer.steps)
        sources = {"data": corpus.fingerprint, **setup.fingerprints(job.tokenizer)}
        hosts.require_same(sources, "what the objective reads")
        hosts.require_same(start.fingerprints, "the model at init_from")
        sources |= start.fingerprints
        evaluations = job.evaluations(evaluators)
        probe = next((each for each in evaluations if isinstance(each, Probe)), None)
        asked, settings = settings, job.settings
        if probe:
            settings = dataclasses.replace(settings, probe=probe.settings)
        record = run.recorder(settings, job.spec, job.tokenizer, sources, job.schedule, job.lanes)
        say_chosen(asked, settings)
        job.announce()
        if not run.has_started:
            job.start_compiling()
        guard = CollapseGuard(folder, settings.collapse_patience, settings.max_rollbacks)
        judge = _ChanceJudge(settings, trainer.steps, run.steps[-1] if run.steps else 0)
        training = ResumableRun(
            folder, trainer, job.for_loop(), record, evaluations, callbacks, None, guard, judge
        )
        try:
            params = training.train().params
        except Interrupted:
            judge.raise_if_found()
            raise
        job.show_samples(params)
        logged = training.log.rows
        if judge(logged):
            judge.raise_if_found()
        say(f"\nThe run is in {folder}. `pert-jax export` writes it for transformers.")
        if note := chance.heads_at_chance(logged):
            say(note)
        if logged and logged[0]["step"] == 0:
            say(_before_and_after(logged[0], logged[-1]))
        if probe and logged:
            say(probe.verdict(logged, params))
        if warning := summary(guard.rollbacks):
            say(warning)
    return logged[-1] if logged else {}


class _ChanceJudge:
    """A resumed run is judged only by its own steps, since its learning rate may be new."""

    def __init__(self, settings: PretrainSettings, steps: int, first_step: int) -> None:
        self._settings, self._steps, self._finding = settings, steps, ""
        self._values, self._earliest = to_json(settings), min(first_step + chance.WINDOW, steps)

    def __call__(self, rows: Sequence[Row]) -> bool:
        if self._settings.stop_at_chance and rows and rows[-1]["step"] >= self._earliest:
            self._finding = chance.finding(rows, self._values, self._steps)
        return bool(self._finding)

    def raise_if_found(self) -> None:
        if self._finding:
            is_plain = self._settings.train.optimizer != "muon" and not self._settings.init_from
            recipe = "the :fast variant of the config, " * is_plain
            raise LearntNothing(
                f"{self._finding} The run is saved. Check the text with `pert-jax show`. Then, in "
                f"a new --workdir, try {recipe}another train.learning_rate or a longer run. To go "
                "on as it is, add --config.stop_at_chance=False."
            )


def _before_and_after(first: Scores, last: Scores) -> str:
    names = [
        name for name in first if name.count("/") == 1 and "chance" not in name and name in last
    ]
    width = max(map(len, names), default=0)
    lines = (f"{name:{width}} {first[name]:8.4f} {last[name]:8.4f}" for name in names)
    return "\n".join([f"\n{'':{width}}   before    after", *lines])


def start_hosts(settings: PretrainSettings) -> Mesh:
    hosts.start(settings.train.platform)
    hosts.require_same(to_json(settings), "the config")
    return make_mesh()


class Pretraining:
    def __init__(
        self,
        setup: PretrainingSetup,
        start: StartingPoint,
        corpus: PackedCorpus,
        schedule: list[Stage],
        mesh: Mesh,
        stored_lanes: int = 0,
    ) -> None:
        self.lanes = stored_lanes or corpus.lane_count(setup.settings.train.batch_size)
        self.setup, self.start, self.corpus, self.schedule = setup, start, corpus, schedule
        self.tokenizer = corpus.tokenizer()
        self.corrupt = setup.corruption(self.tokenizer)
        self.spec = setup.spec(start.architecture(self.tokenizer), start.trained_positions)
        steps, entropy = schedule[-1].last_step, token_entropy(corpus.full_length)
        self.trainer = setup.trainer(self.spec.architecture, steps, mesh, entropy)
        self.settings = dataclasses.replace(setup.settings, train=self.trainer.settings)

    def start_compiling(self) -> None:
        """The compiler works while TensorFlow starts and the weights are drawn."""
        try:
            for batch in self.for_loop().stages.values():
                self.trainer.compile(batch)
        finally:  # A faulty objective fails before anything is recorded, and for its first fault.
            self.setup.check_corruption(self.corpus)

    @functools.cached_property
    def _held_out(self) -> list[pipeline.Batch]:
        return self._held_out_batches(self.corpus.held_out)

    def for_loop(self) -> loop.Job:
        trainer = self.trainer
        return loop.Job(
            functools.partial(
                self.start.params,
                trainer.model,
                self.spec,
                self.tokenizer,
                self.settings.seed,
                self.corpus.full_length,
            ),
            self._batches,
            {
                each.last_step: self.setup.abstract_batch(each, trainer.mesh)
                for each in self.schedule
            },
        )

    def evaluations(self, evaluators: Sequence[Evaluator]) -> list[Evaluation]:
        settings, trainer, tokenizer = self.settings, self.trainer, self.tokenizer
        every = [self.evaluation()]
        for number, source in enumerate(self.corpus.sources, 1):
            if len(self.corpus.sources) > 1 and source.eval:
                batches = functools.partial(self._held_out_batches, source.eval)
                every.append(self._evaluation(f"source-{number}", functools.cache(batches)))
        if settings.probe.data.train:
            every.append(Probe(settings, trainer, tokenizer, self.start))
        every += as_hooks(evaluators, trainer, self.spec, tokenizer)
        for each in every:
            each.at_start = settings.eval_at_start
        return every

    def evaluation(self) -> Evaluation:
        return self._evaluation("eval", lambda: self._held_out)

    def _evaluation(self, name: str, batches: Callable[[], list[pipeline.Batch]]) -> Evaluation:
        def evaluate(params: Params) -> Scores:
            return self.trainer.mean_scores(params, map(self.setup.inputs, batches()))

        return Evaluation(name, self.settings.train.eval_every, evaluate)

    def announce(self) -> None:
        trainer = self.trainer
        say(f"Model: {trainer.model.family}; {trainer.dtype} on {hosts.describe()}.")
        for number, stage in enumerate(self.schedule, 1):
            microbatches = trainer.accumulation_steps(stage.batch_size, stage.seq_len)
            epochs = stage.steps * stage.batch_size / len(self.corpus.train[stage.seq_len])
            say(
                (f"Stage {number}: {stage}" if len(self.schedule) > 1 else str(stage))
                + (f", with {microbatches} accumulation steps" if microbatches > 1 else "")
                + f": {epochs:,.2f} epochs."
            )
        if note := padding_note(self.settings.train.batch_size, trainer.mesh.size):
            say(note)
        if len(self.corpus.sources) > 1:
            self._announce_sources()
        if len(self.corpus.full_length) < self.schedule[-1].batch_size:
            say("The corpus is smaller than one batch, so a batch repeats its sequences.")
        if not self.corpus.eval:
            say("The corpus is one document, so none is held out: evaluation reads training text.")

    def _announce_sources(self) -> None:
        epochs = np.sum([self.corpus.epochs(stage) for stage in self.schedule], 0)
        for source, count in zip(self.corpus.sources, epochs, strict=True):
            say(f"{source.name} gets {count:,.2f} epochs.")
            if count > _MANY_EPOCHS:
                say(
                    f"Warning: {source.name} repeats more than {_MANY_EPOCHS} times, so the model "
                    "may memorise it. Watch its held-out loss, or lower its share."
                )

    def show_samples(self, params: Params) -> None:
        """The first held-out examples of a readable length, not the best ones."""
        batch, mesh = self._held_out[0], self.trainer.mesh
        answer = self.trainer.jit(self.setup.objective.answers)
        answers = jax.device_get(answer(params, shard_batch(self.setup.inputs(batch), mesh)))
        if hosts.is_leader():
            own = {name: each[host_rows(len(each), mesh)] for name, each in answers.items()}
            every = list(examples.unpack(batch, own))
            readable = (each for each in every if len(each.input_ids) in _SAMPLE_LENGTHS)
            chosen = list(itertools.islice(readable, _SAMPLES)) or every[:1]
            say("\nHeld-out text. " + examples.render(chosen, self.tokenizer, sys.stderr))

    def _batches(self, first_step: int, skipped: int = 0) -> Generator[pipeline.Batch, None, None]:
        for stage in self.schedule:
            step = max(first_step, stage.first_step)
            if step >= stage.last_step:
                continue
            corrupt, seed = self.corrupt, self.settings.seed
            if stage.seq_len < self.setup.seq_len:
                corrupt = pipeline.with_position_offsets(corrupt, self.setup.seq_len)
            # Each stage starts where it would be had it run from step 0. Every length reads the
            # shards in one order, so that is close to where the stage before it stopped.
            sequences, size = self.corpus.train[stage.seq_len], stage.batch_size
            own, full_size = host_rows(size, self.trainer.mesh), self.settings.train.batch_size
            starts = (
                lanes.lane_starts(self.lanes, full_size, size // full_size)
                if self.lanes > 1
                else ()
            )
            batches = pipeline.training_batches(
                sequences, corrupt, seed, size, step + skipped, own, starts
            )
            with contextlib.closing(batches):
                yield from map(self.setup.inputs, itertools.islice(batches, stage.last_step - step))

    def _held_out_batches(self, sequences: Sequences) -> list[pipeline.Batch]:
        mesh = self.trainer.mesh
        at_once = mesh.size * self.trainer.microbatch_size(sequences.seq_len)
        size = min(at_once, padded_size(self.settings.train.batch_size, mesh))
        return pipeline.evaluation_batches(
            sequences, self.corrupt, self.settings.eval_rows, size, host_rows(size, mesh)
        )
