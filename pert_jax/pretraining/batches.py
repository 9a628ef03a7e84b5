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
from pert_jax.data.sequences import lane_starts
from pert_jax.data.stages import Stage
from pert_jax.errors import InputError
from pert_jax.model.model import ENCODER_INPUTS, Batch
from pert_jax.objectives.objective import Objective, Shapes
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.mesh import AnyMesh, batch_sharding, host_rows, padded_size


def training(
    settings: PretrainSettings,
    objective: Objective,
    corpus: PackedCorpus,
    stages: Sequence[Stage],
    mesh: Mesh,
    lanes: int,
    first_step: int,
    skipped: int = 0,
) -> Generator[pipeline.Batch, None, None]:
    """Yields this host's rows of each batch. A batch depends only on the seed and its step."""
    full_length, full_size = settings.data.seq_len, settings.train.batch_size
    for stage in stages:
        if (step := max(first_step, stage.first_step)) >= stage.last_step:
            continue
        corrupt, size = corruption(objective, corpus.tokenizer()), stage.batch_size
        if stage.seq_len < full_length:
            corrupt = pipeline.with_position_offsets(corrupt, full_length)
        # Each stage starts where it would be had it run from step 0. Every length reads the
        # shards in one order, so that is close to where the stage before it stopped.
        sequences, own = corpus.train[stage.seq_len], host_rows(size, mesh)
        starts = lane_starts(lanes, full_size, size // full_size)
        batches = pipeline.training_batches(
            sequences, corrupt, settings.seed, size, step + skipped, own, starts
        )
        with contextlib.closing(batches):
            for batch in itertools.islice(batches, stage.last_step - step):
                yield step_inputs(objective, batch)


def corruption(objective: Objective, tokenizer: Tokenizer) -> pipeline.Corruption:
    return functools.partial(objective.corrupt, tokenizer=tokenizer)


def abstract(objective: Objective, stage: Stage, mesh: AnyMesh) -> Batch:
    """Returns the shapes of a stage's batch, so that its step can compile before any exists."""
    size, sharding = padded_size(stage.batch_size, mesh), batch_sharding(mesh)
    shapes = _shapes(objective, stage.seq_len) | {"stop": ((), bool)}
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
