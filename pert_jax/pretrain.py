"""A pretraining run, from top to bottom: the config, the corpus, the model, and the loop."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Protocol

from jax.sharding import Mesh

from pert_jax.data.corpus import CORPUS_FOLDER, PackedCorpus, open_corpus
from pert_jax.data.counting import sampled_counts
from pert_jax.data.phases import Curriculum, Phase, continued
from pert_jax.evaluators import Evaluator, as_hooks
from pert_jax.formats.model import ModelSpec
from pert_jax.formats.run_folder import RunFolder
from pert_jax.formats.transformers_names import check_heads
from pert_jax.model.architecture import Architecture
from pert_jax.objectives.built_in import OBJECTIVES, objective_of, unused_keys
from pert_jax.objectives.objective import Objective
from pert_jax.pretraining import batches, branching, defaults, messages
from pert_jax.pretraining.held_out import HeldOut, held_out_evaluations
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.settings import keys
from pert_jax.settings.pretraining import CorpusSettings, PretrainSettings, ProbeSettings
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training import hosts, loop
from pert_jax.training.chance import StopAtChance
from pert_jax.training.collapse import LossWatch
from pert_jax.training.criterion import check_own_name
from pert_jax.training.hooks import Callback, Evaluation, Logging
from pert_jax.training.mesh import AnyMesh
from pert_jax.training.metrics import Scores
from pert_jax.training.recording import Checkpointing, FirstWrite, Profiling
from pert_jax.training.rollbacks import CollapseGuard
from pert_jax.training.run import Run
from pert_jax.training.schedule import Schedule
from pert_jax.training.step import Trainer
from pert_jax.training.tracking import Tracking, check_installed
from pert_jax.transfer.starting_point import StartingPoint


def pretrain(
    settings: PretrainSettings,
    folder: storage.Path,
    callbacks: Sequence[Callback] = (),
    evaluators: Sequence[Evaluator] = (),
    probe: "Probe | None" = None,
) -> Scores:
    """Trains in `folder`, or resumes there. Returns the last line of metrics.jsonl.

    The last three arguments are optional additions: the user's code, and a task to track.
    """
    check_installed(settings)
    objective, mesh = objective_of(settings), hosts.start_job(settings)
    with RunFolder.claimed(folder) as home:  # `home` knows what the folder already holds.
        # 1. The config. A run that has begun refuses a change that would spoil its checkpoints.
        if not home.has_started:
            check_own_name(settings.objective, OBJECTIVES)
        settings = keys.leaving_out(settings, unused_keys(objective), objective.name)
        past = branching.history_of(settings, home)  # It is `home`, unless this is a new branch.
        settings = past.as_begun(settings)
        home.check_settings(settings, objective.name)
        start = starting_point(settings, objective, past)

        # 2. The corpus. Host 0, the leader, tokenises and packs it. The others then open its work.
        corpus = _open_corpus(settings, objective, start, home, probe)
        if not past.has_started:
            settings = defaults.cut_to_max_epochs(settings, len(corpus.full_length))
        # A batch is read in lanes, so that each host reads only its own part of a large corpus.
        lanes = past.lanes or corpus.lane_count(settings.train.batch_size)
        phases, schedule, past = _plan(settings, objective, corpus, home, past)

        # 3. The model: its jitted step, its first weights, its batches and its evaluations.
        chosen = keys.with_values(settings, {"model.attention": past.attention(settings)})
        run, spec = make_run(chosen, objective, start, corpus, phases, mesh, lanes)
        asked, settings = settings, dataclasses.replace(settings, train=run.trainer.settings)
        run.trainer.schedule = schedule = schedule or run.trainer.schedule
        tokenizer = corpus.tokenizer()
        held_out = held_out_evaluations(settings, objective, corpus, run.trainer)
        evaluations = list[Evaluation](held_out)
        if probe:
            evaluation, worked_out = probe.evaluation(spec.architecture, tokenizer, start)
            evaluations.append(evaluation)
            settings = dataclasses.replace(settings, probe=worked_out)
        evaluations += as_hooks(evaluators, spec, tokenizer)
        for evaluation in evaluations:
            evaluation.at_start = settings.eval_at_start

        # config.json records the worked-out settings, and a fingerprint of all that the run reads.
        inputs = corpus.fingerprints | objective.fingerprints(tokenizer)
        hosts.require_same(inputs, "what the objective reads")
        hosts.require_same(start.fingerprints, "the model at init_from")
        inputs |= start.fingerprints
        kept = branching.steps_to_keep(settings, schedule, home.at(past.step))
        tracked_as = home.tracked_as(
            settings, not branching.leaves_an_ending(home, past.step, run.steps)
        )
        write_config = home.config_writer(
            *(settings, spec, tokenizer, inputs, schedule, run.trainer.is_fused, phases),
            lanes=lanes,
            kept_steps=kept,
            languages=corpus.languages(),
            tracked_as=tracked_as,
        )
        keys.say_chosen(asked, settings)
        messages.announce(run.trainer, corpus, phases, past.step)
        if not home.has_started:
            _compile_and_check(run, past.step, objective, held_out[0])

        # 4. The loop. It takes steps, and between them runs the hooks that are due, in this order.
        run.loss_watch = LossWatch()
        saver = Checkpointing(run, folder, kept_steps=kept)
        if past.step and not home.has_started:
            branching.start_branch(past, folder, saver.layouts, write_config)
        saver.resume(past.step)
        keep_ending = functools.partial(branching.keep_ending, home, past.step, saver.layouts)
        guard = CollapseGuard(run, saver, settings.collapse_patience, settings.max_rollbacks)
        stop_at_chance = StopAtChance(run, keys.to_json(settings))
        hooks = [
            FirstWrite(keep_ending, write_config, saver.open, guard.record),
            guard,
            *evaluations,
            Logging(evaluations, callbacks),
            stop_at_chance,
            saver,
            Profiling(folder, settings.train.profile_steps),
            Tracking(settings, folder, tracked_as),
        ]
        loop.train(run, hooks)
        if error := stop_at_chance.error(run):
            raise error
        messages.conclude(run, folder, evaluations, guard.rollbacks)
    return run.log.rows[-1] if run.log.rows else {}


def make_run(
    settings: PretrainSettings,
    objective: Objective,
    start: StartingPoint,
    corpus: PackedCorpus,
    phases: Sequence[Phase],
    mesh: Mesh,
    lanes: int = 1,
) -> tuple[Run, ModelSpec]:
    """Returns a run at step 0, and the description of its model. Nothing is computed yet."""
    tokenizer, sequences = corpus.tokenizer(), corpus.full_length
    config = start.architecture(tokenizer)
    spec = start.with_pooling(_spec(settings, objective, config, start.trained_positions))
    objective = objective.with_token_counts(sampled_counts(sequences, config.vocab_size))
    trainer = make_trainer(settings, objective, config, phases[-1].last_step, mesh)
    first_weights = trainer.model, spec, tokenizer, settings.seed, sequences
    run = Run(
        trainer,
        initial_params=functools.partial(
            start.params, *first_weights, objective.supervised_layer(config)
        ),
        # These come from data/pipeline.py, which calls `objective.corrupt` on each.
        batches=functools.partial(
            batches.training, settings, objective, corpus, phases, mesh, lanes
        ),
        phases={
            each.last_step: batches.abstract(
                batches.in_phase(settings, objective, each), each, mesh
            )
            for each in phases
        },
    )
    return run, spec


def make_trainer(
    settings: PretrainSettings,
    objective: Objective,
    config: Architecture,
    steps: int,
    mesh: AnyMesh,
) -> Trainer:
    rate = defaults.learning_rate(settings, config, steps)
    trainer = Trainer(
        config,
        objective,
        dataclasses.replace(settings.train, learning_rate=rate),
        mesh,
        steps=steps,
        dropout=settings.model.dropout,
        seed=settings.seed,
        full_length=settings.data.seq_len,
        attention=(settings.model.attention, settings.data.seq_len),
    )
    check_heads(trainer.model.shapes, _spec(settings, objective, config))
    return trainer


def starting_point(
    settings: PretrainSettings,
    objective: Objective,
    home: RunFolder | None = None,
    corpus_folder: storage.Path | None = None,
) -> StartingPoint:
    """Finds where the model comes from: the run's folder, `init_from`, a teacher, or nothing."""
    prepared = [*(name for name, _ in settings.data.sources), *filter(None, [corpus_folder])]
    kind, teacher = objective.transformers_class, objective.teacher_model
    return StartingPoint(settings, settings.data.seq_len, kind, home, teacher, prepared)


def curriculum(settings: PretrainSettings, objective: Objective) -> Curriculum:
    seq_len, batch_size = settings.data.seq_len, settings.train.batch_size
    return Curriculum(
        settings.stages, settings.phases, seq_len, batch_size, objective.selection_rate
    )


def phases_of(
    settings: PretrainSettings, objective: Objective, corpus: PackedCorpus
) -> list[Phase]:
    """Returns the phases that the settings plan. The paper's recipe has one."""
    train = settings.train
    steps = train.steps or math.ceil(train.epochs * len(corpus.full_length) / train.batch_size)
    return list(map(corpus.identified, curriculum(settings, objective).schedule(steps)))


class Probe(Protocol):
    """Fine-tunes a copy of the model at intervals. tools/probe.py has the implementation."""

    def corpus_settings(self, corpus_folder: storage.Path) -> CorpusSettings:
        """Returns the run's, with a file of the task's texts in place of `probe:train`."""

    def evaluation(
        self, config: Architecture, tokenizer: Tokenizer, start: StartingPoint
    ) -> tuple[Evaluation, ProbeSettings]:
        """Returns its hook, and its settings with every unset value worked out."""


def _open_corpus(
    settings: PretrainSettings,
    objective: Objective,
    start: StartingPoint,
    home: RunFolder,
    probe: Probe | None,
) -> PackedCorpus:
    # A rollback may return to a phase that the settings no longer plan.
    earlier = (each.seq_len for each in home.phases if each.first_step < home.step)
    lengths = sorted({*curriculum(settings, objective).lengths, *earlier})
    where, others = home.folder / CORPUS_FOLDER, settings.phase_sources
    data = probe.corpus_settings(where) if probe else settings.data
    opening = functools.partial(open_corpus, data, lengths, start.tokenizer, where, others=others)
    corpus = hosts.on_leader(opening) or opening(is_ready=True)
    hosts.require_same(corpus.fingerprints, "the prepared corpus")
    say(corpus.summary())
    return corpus


def _plan(
    settings: PretrainSettings,
    objective: Objective,
    corpus: PackedCorpus,
    home: RunFolder,
    past: RunFolder,
) -> tuple[list[Phase], Schedule | None, RunFolder]:
    """Returns the phases, the learning rates of a run that has a past, and the past it keeps."""
    phases = phases_of(settings, objective, corpus)
    if not past.has_started:
        return phases, None, past
    steps = phases[-1].last_step
    if past is not home:
        branching.check_branch(settings, past, corpus, phases)
    has_changed, planned = past.check_schedule(settings, steps), Schedule.of(settings.train, steps)
    if past is home:
        past = branching.before_decay_if_lengthened(home, settings, steps)
    done = list(map(corpus.identified, past.phases))
    return continued(done, phases, past.step), past.continued(planned, has_changed), past


def _spec(
    settings: PretrainSettings, objective: Objective, config: Architecture, inherited: int = 0
) -> ModelSpec:
    return ModelSpec(
        config,
        objective.name,
        settings.data.seq_len,
        objective.labels,
        transformers_class=objective.transformers_class,
        trained_positions=max(settings.data.seq_len, inherited),
    )


def _compile_and_check(run: Run, step: int, objective: Objective, held_out: HeldOut) -> None:
    """Compiles in the background, while the held-out text is read and `corrupt` is checked."""
    try:
        for last_step, batch in run.phases.items():
            if last_step > step:
                run.trainer.compile(batch)
    finally:  # A faulty `corrupt` is the likelier cause of a failure to compile, so it is reported.
        batches.step_inputs(objective, held_out.batches(run.trainer)[0])
