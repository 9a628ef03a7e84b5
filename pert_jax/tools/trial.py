"""A few steps of the real model at each phase's length, to measure this hardware."""

import dataclasses
import tempfile
from collections.abc import Sequence

from pert_jax import pretrain
from pert_jax.data.corpus import open_corpus
from pert_jax.data.phases import UNKNOWN_STEPS, Phase
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretraining import messages
from pert_jax.pretraining.held_out import held_out_evaluations
from pert_jax.reading.documents import BUILTIN
from pert_jax.runtime import storage
from pert_jax.runtime.console import duration, say
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training import hosts, loop
from pert_jax.training.hooks import Callback, Logging
from pert_jax.training.mesh import is_cpu
from pert_jax.training.metrics import Scores

_CPU_TOKENS = 512  # Per device and step


def trial(settings: PretrainSettings, callbacks: Sequence[Callback] = ()) -> Scores:
    """Returns the last line of metrics."""
    objective, mesh, full = objective_of(settings), hosts.start_job(settings), settings.train
    steps, batch_size = 20, full.batch_size
    if is_cpu(mesh):
        steps = 4
        batch_size = min(batch_size, max(_CPU_TOKENS // settings.data.seq_len, 1) * mesh.size)
    curriculum = pretrain.curriculum(settings, objective)
    schedule = curriculum.schedule(full.steps or UNKNOWN_STEPS)
    brief = []
    for number, phase in enumerate(schedule):
        size, first = max(phase.batch_size * batch_size // full.batch_size, 1), number * steps
        brief.append(Phase(phase.seq_len, size, first, first + steps, rates=phase.rates))
    say(
        f"TRIAL RUN: no corpus is named, so this trains the real model for {brief[-1].last_step} "
        "steps on the built-in corpus, and saves nothing."
    )
    short = dataclasses.replace(
        settings,
        eval_rows=batch_size,
        data=dataclasses.replace(settings.data, source=BUILTIN, max_unk_rate=1),
        train=dataclasses.replace(
            full, batch_size=batch_size, log_every=steps // 2, eval_every=0, max_minutes=0
        ),
    )
    start = pretrain.starting_point(short, objective)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = open_corpus(short.data, curriculum.lengths, start.tokenizer, storage.path(scratch))
        run, _ = pretrain.make_run(short, objective, start, corpus, brief, mesh)
        messages.announce(run.trainer, corpus, brief)
        evaluations = held_out_evaluations(short, objective, corpus, run.trainer)
        loop.train(run, [*evaluations, Logging(evaluations, callbacks)])
    logged = {row["step"]: row for row in run.log.rows}

    say("")
    seconds = 0.0
    for phase, tried in zip(schedule, brief, strict=True):
        speed = logged[tried.last_step]["tokens_per_second"]  # The first half warms up.
        say(f"At length {phase.seq_len}, the trial measured {speed:,.0f} tokens/s.")
        seconds += phase.tokens * (1 - corpus.train[phase.seq_len].padding) / speed
    if full.steps:
        say(
            f"On {hosts.describe()}, the full recipe ({', then '.join(map(str, schedule))}) "
            f"would take {duration(seconds)}."
        )
    say(
        "To train, name a corpus: add --config.data.source=PATH, where PATH is a file, folder or "
        "glob of text, JSON Lines or Parquet, tfds:NAME, or a prepared folder."
    )
    return logged[brief[-1].last_step]
