"""Times whole steps, with the input pipeline, in each phase."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pert_jax import pretrain
from pert_jax.data.corpus import PackedCorpus
from pert_jax.objectives.built_in import objective_of
from pert_jax.runtime.stopwatch import alternate
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training.mesh import make_mesh, shard_batch

_ROUNDS, _STEPS_PER_ROUND = 5, 8


def step_seconds(recipes: Sequence[PretrainSettings], corpus: PackedCorpus) -> list[list[float]]:
    """Returns the seconds of one step, for each recipe and each of its phases."""
    with contextlib.ExitStack() as stack:
        contenders = [_phases(settings, corpus, stack) for settings in recipes]
        seconds = iter(alternate(_ROUNDS, *(x for each in contenders for x in each)))
    return [[next(seconds) / _STEPS_PER_ROUND for _ in each] for each in contenders]


def _phases(
    settings: PretrainSettings, corpus: PackedCorpus, stack: contextlib.ExitStack
) -> list[Callable[[], None]]:
    objective, steps = objective_of(settings), (_ROUNDS + 1) * _STEPS_PER_ROUND
    phases = [
        dataclasses.replace(phase, first_step=number * steps, last_step=(number + 1) * steps)
        for number, phase in enumerate(pretrain.phases_of(settings, objective, corpus))
    ]
    start, mesh = pretrain.starting_point(settings, objective), make_mesh()
    lanes = corpus.lane_count(settings.train.batch_size)
    run, _ = pretrain.make_run(settings, objective, start, corpus, phases, mesh, lanes)
    run.initialise()

    def take_steps(batches: Iterator[dict[str, np.ndarray]]) -> None:
        for batch in itertools.islice(batches, _STEPS_PER_ROUND):
            batch["stop"] = np.zeros(len(batch["input_ids"]), bool)
            run.state, _ = run.trainer.step(run.state, shard_batch(batch, mesh))
        run.wait_for_step()

    return [
        functools.partial(
            take_steps, stack.enter_context(contextlib.closing(run.batches(phase.first_step, 0)))
        )
        for phase in phases
    ]
