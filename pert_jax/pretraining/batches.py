"""A run's batches: the corpus's sequences, corrupted by the objective, as the step takes them."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from pert_jax.data import pipeline
from pert_jax.data.corpus import PackedCorpus
from pert_jax.data.phases import Phase, reading_origins
from pert_jax.data.sequences import lane_starts
from pert_jax.errors import InputError
from pert_jax.model.model import ENCODER_INPUTS, Batch
from pert_jax.objectives.built_in import objective_of
from pert_jax.objectives.objective import Objective, Shapes
from pert_jax.settings import keys
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.mesh import AnyMesh, batch_sharding, host_rows, padded_size


def training(
    settings: PretrainSettings,
    objective: Objective,
    corpus: PackedCorpus,
    phases: Sequence[Phase],
    mesh: Mesh,
    lanes: int,
    first_step: int,
    skipped: int = 0,
) -> Generator[pipeline.Batch, None, None]:
    """Yields this host's rows of each batch. A batch depends only on the seed and its step."""
    full_length, full_size = settings.data.seq_len, settings.train.batch_size
    phases = list(map(corpus.identified, phases))
    for phase, (origin, tokens_read) in zip(phases, reading_origins(phases), strict=True):
        if (step := max(first_step, phase.first_step)) >= phase.last_step:
            continue
        own_objective, size = in_phase(settings, objective, phase), phase.batch_size
        corrupt = corruption(own_objective, corpus.tokenizer())
        if phase.seq_len < full_length:
            corrupt = pipeline.with_position_offsets(corrupt, full_length)
        sequences, own = corpus.sequences(phase, tokens_read), host_rows(size, mesh)
        starts = lane_starts(lanes, size, full_size)
        batches = pipeline.training_batches(
            sequences, corrupt, settings.seed, size, step - origin + skipped, own, starts
        )
        with contextlib.closing(batches):
            for batch in itertools.islice(batches, phase.last_step - step):
                yield step_inputs(own_objective, batch)


def in_phase(settings: PretrainSettings, objective: Objective, phase: Phase) -> Objective:
    """Returns the objective that corrupts a phase's batches. The loss is the same in all."""
    for name, _ in phase.rates:
        if name.partition(".")[0] not in objective.own_keys:
            raise InputError(f"A phase sets {name}, which {objective.name} does not read.")
    if not phase.rates:
        return objective
    return objective_of(keys.with_values(settings, dict(phase.rates)))


def corruption(objective: Objective, tokenizer: Tokenizer) -> pipeline.Corruption:
    return functools.partial(objective.corrupt, tokenizer=tokenizer)


def abstract(objective: Objective, phase: Phase, mesh: AnyMesh) -> Batch:
    """Returns the shapes of a phase's batch, so that its step can compile before any exists."""
    size, sharding = padded_size(phase.batch_size, mesh), batch_sharding(mesh)
    shapes = _shapes(objective, phase.seq_len) | {"stop": ((), bool)}
    return {
        name: jax.ShapeDtypeStruct((size, *shape), dtype, sharding=sharding)
        for name, (shape, dtype) in shapes.items()
    }


def step_inputs(objective: Objective, batch: pipeline.Batch) -> pipeline.Batch:
    """Returns the arrays that the loss reads, checked against the shapes that were declared."""
    shapes = _shapes(objective, batch["segment_ids"].shape[1])
    for name, (shape, dtype) in shapes.items():
        array = batch.get(name)
        if array is None or (array.shape[1:], array.dtype) != (tuple(shape), dtype):
            found = "none" if array is None else f"{array.shape[1:]} of {array.dtype}"
            raise InputError(
                f"For each sequence, {objective.name} must give {name!r} as {shape} of "
                f"{jax.numpy.dtype(dtype)}, and it gives {found}. Correct its `corrupt` or its "
                "`batch_shapes`."
            )
    return {name: batch[name] for name in shapes}


def check_corruption(objective: Objective, corpus: PackedCorpus) -> None:
    """Corrupts one held-out sequence, so a faulty objective or damaged text fails at the start."""
    corrupt = corruption(objective, corpus.tokenizer())
    (batch,) = pipeline.evaluation_batches(corpus.held_out, corrupt, 1, 1, slice(0, 1))
    step_inputs(objective, batch)


def _shapes(objective: Objective, seq_len: int) -> Shapes:
    integers = dict.fromkeys((*ENCODER_INPUTS, "original_ids"), ((seq_len,), np.int32))
    flags = dict.fromkeys(("is_text", "is_selected"), ((seq_len,), bool))
    return {**integers, **flags, **objective.batch_shapes(seq_len)}
