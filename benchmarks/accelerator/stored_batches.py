"""The real pipeline's output for each stage, kept in one small file for a machine without it."""

import dataclasses
import io
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pert_jax.data import pipeline
from pert_jax.data.corpus import open_corpus
from pert_jax.data.phases import Phase
from pert_jax.errors import InputError
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretrain import curriculum, starting_point
from pert_jax.pretraining import batches
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training.mesh import make_mesh

Batch = dict[str, np.ndarray]
_MOST_BYTES = 40_000_000
_HELD_OUT_SEQUENCES = 256
# The rest follows from these, and would double the file.
_STORED = ("input_ids", "type_ids", "position_ids", "segment_ids", "positions", "targets")


def write(settings: PretrainSettings, source: str, tokens: int, file: Path) -> None:
    """`tokens` are shared equally among the stages."""
    settings = dataclasses.replace(settings, data=dataclasses.replace(settings.data, source=source))
    objective = objective_of(settings)
    start, lengths = starting_point(settings, objective), curriculum(settings, objective).lengths
    schedule = [
        Phase(length, max(tokens // len(lengths) // length, 1), step, step + 1)
        for step, length in enumerate(lengths)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = storage.path(scratch) / "corpus"
        corpus = open_corpus(settings.data, lengths, start.tokenizer, folder)
        tokenizer, lanes = corpus.tokenizer(), corpus.lane_count(settings.train.batch_size)
        each_stage = batches.training(settings, objective, corpus, schedule, make_mesh(), lanes, 0)
        parts = dict(zip(map(str, lengths), each_stage, strict=True))
        count = min(_HELD_OUT_SEQUENCES, len(corpus.held_out))
        (parts["held_out"],) = pipeline.evaluation_batches(
            corpus.held_out, batches.corruption(objective, tokenizer), count, count, slice(0, count)
        )
    arrays = {
        f"{part}/{name}": batch[name].astype(np.min_scalar_type(batch[name].max()))
        for part, batch in parts.items()
        for name in _STORED
    }
    arrays |= {f"{part}/is_target": batch["is_target"] for part, batch in parts.items()}
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, vocab_size=tokenizer.size, **arrays)
    if content.tell() > _MOST_BYTES:
        raise InputError(f"The input would take {content.tell() / 1e6:.0f} MB. Lower --tokens.")
    storage.write_bytes(storage.path(file), content.getvalue())
    say(f"Wrote {file}, {content.tell() / 1e6:.1f} MB.")


class StoredBatches:
    def __init__(self, file: Path, settings: PretrainSettings) -> None:
        lengths = curriculum(settings, objective_of(settings)).lengths
        try:
            with np.load(file) as stored:
                self.vocab_size = int(stored["vocab_size"])
                self._parts = {
                    part: {name: stored[f"{part}/{name}"] for name in (*_STORED, "is_target")}
                    for part in (*map(str, lengths), "held_out")
                }
        except (KeyError, ValueError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{file} is not from `prepare` with this config. Run that.") from None

    def training(self, stage: Phase) -> Iterator[Batch]:
        """Sequences repeat, with the same corruption, if the stage needs more than were stored."""
        part, random = self._parts[str(stage.seq_len)], np.random.default_rng(0)
        for _ in range(stage.steps):
            yield _batch(part, random.integers(len(part["input_ids"]), size=stage.batch_size))

    def held_out(self, batch_size: int) -> Iterator[Batch]:
        part = self._parts["held_out"]
        count = len(part["input_ids"])
        for first in range(0, max(count - batch_size, 0) + 1, batch_size):
            yield _batch(part, np.arange(first, first + batch_size) % count)


def _batch(part: Batch, rows: np.ndarray) -> Batch:
    batch = {name: part[name][rows].astype(np.int32) for name in _STORED}
    batch["is_target"] = part["is_target"][rows]
    row, slot = np.nonzero(batch["is_target"])
    selected = row, batch["positions"][row, slot]
    batch["is_selected"] = np.zeros(batch["input_ids"].shape, bool)
    batch["is_selected"][selected] = True
    batch["is_text"] = batch["segment_ids"] > 0  # The loss does not read it.
    batch["original_ids"] = batch["input_ids"].copy()
    batch["original_ids"][selected] = batch["input_ids"][row, batch["targets"][row, slot]]
    return batch
