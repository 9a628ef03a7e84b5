"""The examples of training's first steps, through training's own pipeline."""

import contextlib
import dataclasses
import itertools
import tempfile

from pert_jax import storage
from pert_jax.console import say
from pert_jax.data import pipeline, store
from pert_jax.errors import InputError
from pert_jax.settings import PretrainSettings
from pert_jax.tasks import perlm_examples
from pert_jax.text.documents import BUILTIN
from pert_jax.text.tokenizer import Tokenizer
from pert_jax.workflows import corpora
from pert_jax.workflows.inference import Runner
from pert_jax.workflows.pretraining import CORPUS_FOLDER, corruption
from pert_jax.workflows.run_folder import RunFolder
from pert_jax.workflows.starting_point import StartingPoint

_ROWS_AT_ONCE = 4  # The stream of examples is the same at any batch size


def run_settings(folder: storage.Path) -> PretrainSettings:
    run = RunFolder(folder)
    if "objective" not in run.config:
        raise InputError(f"{folder} holds no pretraining run. Train first, or leave --workdir out.")
    return run.settings(PretrainSettings)


def training_examples(
    settings: PretrainSettings, folder: storage.Path | None, count: int
) -> tuple[Tokenizer, list[perlm_examples.Example]]:
    """With a run `folder`, they carry its model's answers. Nothing is written there."""
    data, runner = settings.data, None
    if not data.source:
        say("No corpus is named, so these come from the built-in one.")
        data = dataclasses.replace(data, source=BUILTIN, max_unk_rate=1)
    if folder:
        model = RunFolder(folder).model()
        tokenizer, runner = model.tokenizer, Runner(model)
        prepared = folder / CORPUS_FOLDER
        if data.source == run_settings(folder).data.source and store.is_store(prepared):
            data = dataclasses.replace(data, source=str(prepared))
    named = tokenizer if folder else StartingPoint(settings).tokenizer
    with tempfile.TemporaryDirectory() as scratch:
        corpus, rows = corpora.open_corpus(data, named, storage.path(scratch) / CORPUS_FOLDER)
        own = slice(0, _ROWS_AT_ONCE)
        batches = pipeline.training_batches(
            rows["train"], corruption(settings), settings.seed, _ROWS_AT_ONCE, 0, own
        )
        with contextlib.closing(batches):
            examples = (
                example
                for batch in batches
                for example in perlm_examples.unpack(
                    batch, runner.forward(batch).argmax(-1) if runner else None
                )
            )
            return corpus.tokenizer(), list(itertools.islice(examples, count))
