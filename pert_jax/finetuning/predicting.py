"""Runs a fine-tuned model on this host's devices, and writes its predictions as they come."""

import copy
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from pert_jax.errors import InputError
from pert_jax.finetuning import batches
from pert_jax.finetuning.features import check_unknowns, spread_over
from pert_jax.finetuning.splits import sample
from pert_jax.finetuning.task import (
    Examples,
    Features,
    Prediction,
    Predictions,
    Task,
    read_examples,
)
from pert_jax.finetuning.task_files import Split
from pert_jax.finetuning.tasks import TASKS, task_of
from pert_jax.formats.model import EMBEDDING_TASK, SavedModel
from pert_jax.formats.onnx_running import LOGITS
from pert_jax.model.model import Model
from pert_jax.runtime.console import with_progress
from pert_jax.runtime.run_layout import FINETUNING
from pert_jax.runtime.spool import CHUNK_SIZE, chunked
from pert_jax.settings import keys
from pert_jax.settings.finetuning import FinetuneSettings, TaskOptions
from pert_jax.training.inference import Runner

_TEXT_TO_JUDGE = 1000  # So many characters of each text are checked for [UNK].


def outputs(runner: Runner, features: Features, first_only: bool = False) -> list[np.ndarray]:
    return batches.outputs(features, runner.start, runner.mesh, runner.max_positions, first_only)


def encoder_of(model: SavedModel) -> Runner:
    return Runner(model.structure(), model.params, Model.encode)


class Predictor:
    """A fine-tuned model with its task.

    `options` replace those that it was trained with. `plugins` hold the code of a user's own task.
    """

    def __init__(
        self,
        model: SavedModel,
        options: Mapping[str, Any] | None = None,
        plugins: Iterable[Any] = (),
    ) -> None:
        spec = model.spec
        self._options = checked_options(spec.options, options or {})
        task = _task_of_model(model, plugins)
        task = task.with_facts(sentence_model=spec.sentence_model)
        self.task = task.bind(model.tokenizer, spec.seq_len, spec.labels, self._options)
        # The ONNX file of a model with a standard head has that head in it.
        has_logits = model.graph and spec.transformers_class in LOGITS
        logits = Model.encode if has_logits else self.task.inference_logits
        self.runner = Runner(model.structure(self.task.heads), model.params, logits)

    def with_options(self, changes: Mapping[str, Any]) -> "Predictor":
        """Returns a copy that shares the compiled model, which must not read these options."""
        other, task = copy.copy(self), self.task
        other._options = checked_options(vars(self._options), changes)
        other.task = task.bind(task.tokenizer, task.seq_len, task.labels, other._options)
        return other

    def read(self, source: str, split: Split = "predict", most: int = 0) -> Examples:
        """To be scored, a file gives a fixed sample of `most` rows, if that is set."""
        examples = read_examples(self.task, source, self._options, split)
        if split != "predict":
            examples = self.task.with_context(sample(examples, most), self._options, False)
        step = spread_over(len(examples)).step
        texts = list(map(self.task.text_of, itertools.islice(examples, 0, None, step)))
        tokenizer, flag = self.task.tokenizer, "--" if split == "predict" else "--config.data."
        inputs = [each.ids for each in tokenizer.tokenize([x[:_TEXT_TO_JUDGE] for x in texts])]
        check_unknowns(inputs, tokenizer, self._options.max_unk_rate, f"{flag}max_unk_rate")
        return examples

    def say_truncated(self, flag: str) -> None:
        """Reports on all that was predicted. `flag` is how this command sets `truncation`."""
        self.task.say_truncated("Fine-tuning with a larger data.seq_len", flag)

    def stream(self, examples: Examples) -> Iterator[Prediction]:
        """Predicts a part at a time, so that memory does not grow with the input."""
        counted = with_progress(examples, "predict", "inputs", len(examples))
        for part in chunked(counted, CHUNK_SIZE):
            yield from self.predict(part)

    def score(self, examples: Examples, predictions: Predictions) -> dict[str, float]:
        return self.task.score(examples, predictions)

    def predict(self, examples: Examples) -> list[Prediction]:
        features = self.task.features(examples)
        logits = outputs(self.runner, features, self.task.reads_first_token)
        return list(self.task.decode(examples, features, logits))


def reranker_of(model: SavedModel, options: Mapping[str, Any] | None = None) -> Predictor:
    """Any model that gives a pair one score can order documents, whichever task it had."""
    TASKS[EMBEDDING_TASK].check_start(model)
    if not model.is_cross_encoder:
        raise InputError(f"{model.name} is not a reranker. Fine-tune it with --config=rerank.")
    spec = dataclasses.replace(
        model.spec, task="rerank", options=model.spec.options if model.spec.task == "rerank" else {}
    )
    return Predictor(dataclasses.replace(model, spec=spec, history={}), options)


def checked_options(stored: Mapping[str, Any], given: Mapping[str, Any]) -> TaskOptions:
    # These three described the training files, and not the new ones.
    options = dataclasses.replace(TaskOptions(**stored), encoding="", format="", header=None)
    options = keys.updated(options, given)
    keys.check(options, "data.")
    return options


def _task_of_model(model: SavedModel, plugins: Iterable[Any]) -> Task:
    spec, settings = model.spec, model.history.get("settings", {})
    if model.history.get("kind") == FINETUNING:
        stored = keys.updated(FinetuneSettings(), {"task": settings["task"]}).task
        return task_of(keys.with_code(stored, plugins))
    if spec.task in TASKS:
        return TASKS[spec.task]
    TASKS[EMBEDDING_TASK].check_start(model)
    for task in () if spec.task else TASKS.values():
        kind = task.transformers_class, task.problem_type
        if task.name != EMBEDDING_TASK and kind == (spec.transformers_class, spec.problem_type):
            return task
    if head := model.history.get("unsupported_head"):
        raise InputError(
            f"{model.name} ends in {head}, which pert_jax cannot run. Run it with transformers, or "
            "fine-tune its encoder with a new head."
        )
    raise InputError(
        f"{model.name} has no head for a fine-tuning task, and no pointer head or masked-token "
        f"head. Fine-tune it first: `pert-jax finetune --config.init_from={model.name} ...`."
    )


def with_inputs(
    task: Task, examples: Examples, predictions: Iterable[Prediction], rows: Sequence[int] = ()
) -> Iterator[Prediction]:
    """Adds to each prediction its row, its text and its gold label. `rows` count from 1."""
    try:
        names = task.matched_label_names(examples)
    except InputError:  # Scoring says why.
        names = {}
    numbers = rows or itertools.count(1)
    for row, example, prediction in zip(numbers, examples, predictions, strict=False):
        shown = {k: v for k, v in task.shown_input(example, names).items() if v is not None}
        yield {"row": row} | shown | prediction


def json_line(prediction: Prediction) -> str:
    return json.dumps(prediction, ensure_ascii=False, default=lambda array: array.tolist()) + "\n"


def as_lines(predictions: Iterable[Prediction], file: IO[str]) -> Iterator[Prediction]:
    for prediction in predictions:
        file.write(json_line(prediction))
        yield prediction


def as_array(predictions: Iterable[Prediction], file: IO[Any], count: int) -> Iterator[Prediction]:
    """Writes embeddings as one .npy array of [count, width] float32."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (0, 0)}
    for number, prediction in enumerate(predictions):
        if "embedding" not in prediction:
            raise InputError("Only an embedding model writes .npy. Name a .jsonl file.")
        if not number:
            shape = count, len(prediction["embedding"])
            np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
        file.write(prediction["embedding"].astype("<f4").tobytes())
        yield {}
    if not count:
        np.lib.format.write_array_header_1_0(file, header)
