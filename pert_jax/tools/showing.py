"""Examples through training's own pipeline, with a trained model's answers if there is one."""

import contextlib
import dataclasses
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from pert_jax import pretrain
from pert_jax.data import pipeline, store
from pert_jax.data.corpus import CORPUS_FOLDER, PackedCorpus, as_prepared, open_corpus
from pert_jax.data.sequences import lane_starts
from pert_jax.errors import InputError
from pert_jax.formats.run_folder import RunFolder
from pert_jax.objectives.built_in import objective_of
from pert_jax.objectives.objective import Objective
from pert_jax.pretraining.batches import corruption, in_phase, step_inputs
from pert_jax.pretraining.examples import Example, unpack
from pert_jax.reading.documents import BUILTIN
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.settings.keys import with_code
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.tools.probe import TaskProbe
from pert_jax.training.inference import Runner

_BATCH_SIZE = 4  # With one lane, the stream of examples is the same at any batch size.
_ALL = slice(0, _BATCH_SIZE)


def run_settings(folder: storage.Path, plugins: Iterable[Any]) -> PretrainSettings:
    """`plugins` hold the code of the run's objective, if it is a user's own."""
    run = RunFolder(folder)
    if not run.is_pretraining:
        raise InputError(f"{folder} holds no pretraining run. Train first, or leave --workdir out.")
    settings = run.settings(PretrainSettings)
    return dataclasses.replace(settings, objective=with_code(settings.objective, plugins))


def training_examples(
    settings: PretrainSettings, folder: storage.Path | None, count: int
) -> tuple[Tokenizer, list[Example]]:
    """Returns the first examples of training. With a run `folder`, its model answers them."""
    objective, full_size = objective_of(settings), settings.train.batch_size
    with _opened(settings, objective, folder) as (corpus, runner):
        phase, tokenizer = pretrain.phases_of(settings, objective, corpus)[0], corpus.tokenizer()
        objective = in_phase(settings, objective, phase)
        lanes = (folder and RunFolder(folder).lanes) or corpus.lane_count(full_size)
        size = phase.batch_size if lanes > 1 else _BATCH_SIZE
        starts = lane_starts(lanes, phase.batch_size, full_size)
        corrupt, sequences = corruption(objective, tokenizer), corpus.sequences(phase, {})
        batches = pipeline.training_batches(
            sequences, corrupt, settings.seed, size, 0, _ALL, starts
        )
        with contextlib.closing(batches):
            return tokenizer, list(itertools.islice(_answered(objective, batches, runner), count))


def held_out_examples(
    folder: storage.Path, plugins: Iterable[Any], most_tokens: int
) -> tuple[Tokenizer, list[Example]]:
    """Returns the first examples that a run is scored on, with its model's answers."""
    settings = dataclasses.replace(run_settings(folder, plugins), stages="", phases=())
    objective = objective_of(settings)
    count = min(settings.eval_rows, max(most_tokens // settings.data.seq_len, 1))
    with _opened(settings, objective, folder) as (corpus, runner):
        corrupt = corruption(objective, corpus.tokenizer())
        batches = pipeline.evaluation_batches(corpus.held_out, corrupt, count, _BATCH_SIZE, _ALL)
        return corpus.tokenizer(), list(_answered(objective, batches, runner))


def _answered(
    objective: Objective, batches: Iterable[pipeline.Batch], runner: Runner | None
) -> Iterator[Example]:
    for batch in batches:
        inputs = step_inputs(objective, batch)
        answers = runner(inputs) if runner else {}
        yield from unpack(batch, {k: x[: len(inputs["input_ids"])] for k, x in answers.items()})


@contextlib.contextmanager
def _opened(
    settings: PretrainSettings, objective: Objective, folder: storage.Path | None
) -> Iterator[tuple[PackedCorpus, Runner | None]]:
    """Yields the corpus, and the model if there is a run. Nothing is written in `folder`."""
    data, runner = settings.data, None
    if not data.sources:
        say("No corpus is named, so these come from the built-in one.")
        data = dataclasses.replace(data, source=BUILTIN, max_unk_rate=1)
    if folder:
        run = RunFolder(folder)
        model = run.model()
        structure = model.structure(objective.heads)
        if objective.name != model.spec.task or structure.shapes.keys() != model.params.keys():
            raise InputError(f"The model in {folder} has other heads. Leave that override out.")
        runner = Runner(structure, model.params, objective.answers)
        trained = run.settings(PretrainSettings).data
        if (data.sources, data.eval) == (trained.sources, trained.eval):
            data = as_prepared(data, folder / CORPUS_FOLDER)
            if all(store.is_store(name) for name, _ in data.sources):  # They are clean already.
                data = dataclasses.replace(data, exclude=())
    tokenizer = (model if folder else pretrain.starting_point(settings, objective)).tokenizer
    with tempfile.TemporaryDirectory() as scratch:
        home = storage.path(scratch) / CORPUS_FOLDER
        data = TaskProbe(dataclasses.replace(settings, data=data)).corpus_settings(home)
        lengths = pretrain.curriculum(settings, objective).lengths
        # Only the first phase is shown. Its sources go by the names that the settings give them.
        others = [x for each in settings.phases[:1] for x, _ in each.get("data.mixture", ())]
        yield open_corpus(data, lengths, tokenizer, home, others=others), runner
