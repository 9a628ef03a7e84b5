"""A fine-tuning task is three parts: a reader, a head with its loss, and a metric.

Shapes: b batch, n tokens, c outputs.
"""

import abc
import collections
import copy
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.errors import InputError
from pert_jax.finetuning import holdout
from pert_jax.finetuning import labels as label_sets
from pert_jax.finetuning.scores import log_softmax
from pert_jax.finetuning.task_files import Split
from pert_jax.formats.model import SavedModel
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.family import TOKENS
from pert_jax.model.heads import LinearHead
from pert_jax.model.model import Batch, Heads, Model
from pert_jax.runtime.console import say
from pert_jax.settings.common import LONGEST_SEQUENCE
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.tokenization.bulk_encoder import BulkEncoder
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.best_weights import MainScore
from pert_jax.training.criterion import Criterion, Totals, cross_entropy, total
from pert_jax.training.metrics import Scores

IGNORED = -1


@dataclasses.dataclass(frozen=True)
class Feature:
    """One input of the model, unpadded: a text or a pair in the tokenizer's frame."""

    example: int  # Index of the example that it came from
    input_ids: np.ndarray  # [tokens] int32
    type_ids: np.ndarray  # [tokens] int32
    # [tokens, ...], which the loss gets as batch["targets"]. For the default loss: a label's
    # index or IGNORED. A whole text's label sits at its first token.
    targets: np.ndarray


Example = Any  # Each task has its own kind, which only that task looks into.
Prediction = dict[str, Any]  # As `predict` prints it
Examples = Sequence[Example]
Features = Sequence[Feature]
Predictions = Sequence[Prediction]
Logits = Sequence[np.ndarray]  # One [tokens, outputs] array for each feature


class Sampler:
    """Deals a shuffled epoch into steps. It counts in items, and each has `size` features."""

    size = 1

    def __init__(self, count: int) -> None:
        self.count = count

    def steps(self, order: np.ndarray, batch_size: int) -> list[np.ndarray]:
        """Returns the indices of each step's features. The last step has the rest."""
        return np.split(order, range(batch_size, self.count, batch_size))

    def slots(self, step: np.ndarray) -> np.ndarray:
        """For a loss of the whole batch: each feature's place in [items, size], flattened."""
        return step[:0]

    def shared_arrays(self, step: np.ndarray, batch_size: int, rows: int) -> dict[str, np.ndarray]:
        """Returns [rows, ...] arrays that describe the whole step."""
        return {}


@dataclasses.dataclass(frozen=True)
class RunFacts:
    """What a fine-tuning run tells its task. `predict` and `evaluate` set only the last."""

    is_run: bool = False  # A run holds all its predictions at once, so each must be small.
    key_prefix: str = ""  # Where its keys are in a probe's or a study's config, for advice
    target_scale: tuple[float, ...] = ()  # From `find_scale`
    class_weights: np.ndarray | None = None  # [outputs], from `find_class_weights`
    group_shape: tuple[int, int] = (0, 0)  # The examples of a batch, and the features of each
    sentence_model: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # As in ModelSpec


class Reader(abc.ABC):
    """From files to examples, and what is in an example. It needs no model."""

    input_forms: ClassVar[str] = "a string"  # What `from_input` takes, for messages

    @abc.abstractmethod
    def read(self, source: str, options: TaskOptions, split: Split) -> Examples:
        """Returns the examples in a file. If `split` is "predict", they may have no labels."""

    def from_input(self, number: int, value: Any) -> Example | None:
        """Returns an unlabelled example from a Python value, or None if it has another form."""
        return value

    @abc.abstractmethod
    def text_of(self, example: Example) -> str:
        """Returns what a tokenizer is trained on, and what two splits must not have in common."""

    def identities_of(self, example: Example) -> Sequence[Sequence[str]]:
        """Returns groups of texts. Two examples that have a group in common are the same row."""
        return [(self.text_of(example),)]

    def is_labelled(self, example: Example) -> bool:
        return True

    def labels_of(self, example: Example) -> Sequence[str] | None:
        """Returns the classes in an example's gold answer, or None if it has no such answer."""
        return None

    def find_labels(self, examples: Examples, known: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the names of the outputs. `known` are those of a head that could be kept."""
        return ()

    def find_scale(self, examples: Examples) -> tuple[float, ...]:
        """Returns the mean and the deviation of targets that are learnt standardised."""
        return ()

    def describe_splits(self, by_split: Mapping[str, Examples]) -> None:
        """Shows what the files hold, before a model is loaded. The training data comes first."""
        counts = {k: label_sets.counted(map(self.labels_of, v)) for k, v in by_split.items()}
        if any(counts.values()):
            label_sets.describe(counts)

    def hold_out(self, examples: Examples, stratify: bool) -> tuple[Examples, Examples]:
        """Returns training and dev examples, for a run with no `data.eval`."""
        labels = list(map(self.labels_of, examples)) if stratify else ()
        return holdout.split(examples, list(map(self.text_of, examples)), labels)

    def with_context(self, examples: Examples, options: TaskOptions, is_training: bool) -> Examples:
        """Adds what a split needs beside its rows, such as the documents to search."""
        return examples


class Head(Criterion):
    """From examples to features, logits, a loss and predictions. By default it tags each token."""

    transformers_class = TOKENS
    problem_type: ClassVar[str] = ""  # For the config of a classifier of whole texts
    reads_first_token: ClassVar[bool] = False  # If so, `decode` gets [1, outputs] for each feature.
    works_untrained: ClassVar[bool] = False  # Whether an encoder alone can already do the task
    longest_window: ClassVar[int] = LONGEST_SEQUENCE  # Unless the user sets `data.seq_len`

    # `Task.bind` sets these, and `labels`.
    tokenizer: Tokenizer
    seq_len: int
    options: TaskOptions
    run_facts: RunFacts = RunFacts()

    def check_start(self, model: SavedModel) -> None:
        """Refuses a model that this task cannot use."""

    def inherited_options(self, options: TaskOptions, start: Mapping[str, Any]) -> TaskOptions:
        """Fills in what is unset. `start` are the options of a model that had this task."""
        return options

    def negatives_to_mine(self, options: TaskOptions) -> int:
        """Returns how many wrong documents the starting model must find for each training row."""
        return 0

    @abc.abstractmethod
    def features(self, examples: Examples) -> Features:
        """Returns what the model must see to predict every example, in the examples' order."""

    def training_features(self, examples: Examples) -> Features:
        """Returns the features that have a target."""
        return [each for each in self.features(examples) if (each.targets != IGNORED).any()]

    def epochs(self, examples: Examples) -> Callable[[int, int], Features]:
        """Returns the training features by seed and epoch. Every epoch must have as many."""
        features = self.training_features(examples)
        return lambda seed, epoch: features

    def sampler(self, examples: Examples, features: Features) -> Sampler:
        return Sampler(len(features))

    def find_class_weights(self, features: Features, power: float) -> np.ndarray:
        """Returns [outputs]. The mean weight of a target is 1, so that the loss keeps its size."""
        targets = np.concatenate([each.targets[each.targets != IGNORED] for each in features])
        counts = np.bincount(targets, minlength=len(self.labels))
        weights = np.maximum(counts, 1) ** -power
        return (weights * counts.sum() / (weights @ counts)).astype(np.float32)

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        return {"head": LinearHead(size, len(self.labels), rngs)}

    def logits(self, model: Model, batch: Batch, dropout: Dropout = NO_DROPOUT) -> jax.Array:
        """Returns [b, n, c]. A sequence may hold several features, each in its own segment."""
        return model.head(model.encode(batch, dropout), dropout.fork(1))

    def inference_logits(self, model: Model, batch: Batch) -> jax.Array:
        return self.logits(model, batch, NO_DROPOUT)

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        losses_bn = cross_entropy(self.logits(model, batch, dropout), batch["targets"])
        if (weights := self.run_facts.class_weights) is not None:
            losses_bn *= (jax.nn.one_hot(batch["targets"], len(weights)) * weights).sum(-1)
        is_target_bn = (batch["targets"] != IGNORED) & (batch["segment_ids"] > 0)
        return {"loss": total(losses_bn, is_target_bn)}

    def dev_loss(self, features: Features, logits: Logits) -> float:
        """It settles a tie between two checkpoints. It is NaN if the task has a loss of its own."""
        if type(self).loss is not Head.loss:
            return math.nan
        loss = 0.0
        for feature, values in zip(features, logits, strict=True):
            places = np.flatnonzero(feature.targets != IGNORED)
            loss -= log_softmax(values[places])[range(len(places)), feature.targets[places]].sum()
        return loss

    @abc.abstractmethod
    def decode(self, examples: Examples, features: Features, logits: Logits) -> Predictions:
        """Returns one prediction per example."""


class Metric(abc.ABC):
    """From examples and their predictions to scores, and to the files that a run writes."""

    main_score: ClassVar[MainScore] = MainScore("f1")  # It picks the best checkpoint.

    @abc.abstractmethod
    def score(self, examples: Examples, predictions: Predictions) -> Scores:
        """Scores the labelled examples. The result is empty if there are none."""

    def main_score_of(self, examples: Examples) -> MainScore:
        return self.main_score

    def score_named(self, name: str, examples: Examples) -> MainScore:
        """Returns the score that the user's `best_score` names."""
        if name == self.main_score.name:
            return self.main_score
        return MainScore(name, not name.endswith(("error", "loss", "wrongly_changed")))

    def failure(self, examples: Examples, predictions: Predictions, scores: Scores) -> str:
        """If these dev predictions show that nothing was learnt, returns a clause that says how."""
        return ""

    def confusion(self, examples: Examples, predictions: Predictions) -> dict[str, dict[str, int]]:
        """If each example has one class: for each true one, how often each was predicted."""
        return {}

    def stored_predictions(self, examples: Examples, predictions: Predictions) -> Predictions:
        """Returns what predictions.jsonl keeps, for the first so many examples."""
        return predictions

    def official_predictions(self, examples: Examples, predictions: Predictions) -> Any:
        """Returns what predictions.json holds, if a public scorer has a format of its own."""
        return None


class Task(Reader, Head, Metric):
    """Subclass it, and give an instance to `finetuning_config`. Its fields are config keys."""

    def bind(
        self, tokenizer: Tokenizer, seq_len: int, labels: tuple[str, ...], options: TaskOptions
    ) -> Self:
        """Returns a copy that knows its model. `Head` and `Metric` are used only on such a copy."""
        return self._copy(tokenizer=tokenizer, seq_len=seq_len, labels=labels, options=options)

    def with_facts(self, **facts: Any) -> Self:
        """Returns a copy with these fields of `RunFacts`."""
        return self._copy(run_facts=dataclasses.replace(self.run_facts, **facts))

    def matched_label_names(self, examples: Examples) -> dict[str, str]:
        """Returns the model's name for each class in `examples`."""
        counts = label_sets.counted(map(self.labels_of, examples))
        return label_sets.match(counts, self.labels, self.say_once)

    def shown_input(self, example: Example, names: Mapping[str, str]) -> dict[str, Any]:
        """Returns what a line of predictions says of its input, with the matched label `names`."""
        return {"text": self.text_of(example)}

    def say_once(self, note: str) -> None:
        """Each evaluation would repeat it, and so would each part of a file, with other counts."""
        kind = note if self.run_facts.is_run else re.sub(r"[\d,]", "", note)
        if kind not in self._said:
            self._said.add(kind)
            say(note)

    def say_truncated(self, longer: str, flag: str) -> None:
        """`longer` says how this command gets a larger length, and `flag` how it sets the part."""
        counts, part = vars(self).pop("truncation_counts", {}), self.options.truncation
        if counts.get("long_texts"):
            middle = f", and {flag}=middle keeps the start and the end" if part == "end" else ""
            self.say_once(
                f"{counts['long_texts']:,} of {counts['texts']:,} texts are longer than "
                f"{self.seq_len} tokens and lose their {part}s: "
                f"{counts['lost'] / counts['all']:.1%} of all tokens. {longer} keeps more{middle}."
            )

    @functools.cached_property
    def truncation_counts(self) -> collections.Counter[str]:
        """`EncodedTexts` adds to these counts, since a long file is tokenised in parts."""
        return collections.Counter()

    @functools.cached_property
    def bulk_encoder(self) -> BulkEncoder:
        return BulkEncoder(self.tokenizer)

    @functools.cached_property
    def label_index(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}

    @functools.cached_property
    def _said(self) -> set[str]:
        return set()

    def _copy(self, **attributes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(attributes)  # A subclass may be a frozen dataclass.
        return changed


def read_examples(task: Reader, source: str, options: TaskOptions, split: Split) -> Examples:
    examples = task.read(source, options, split)
    if not isinstance(examples, Sequence):
        examples = list(examples)
    if not examples and split != "predict":
        raise InputError(f"{source} holds no examples. Name a file that does.")
    return examples


def examples_from_inputs(task: Task, inputs: Iterable[Any]) -> list[Example]:
    if isinstance(inputs, str | Mapping):
        raise InputError(f"Give a list of inputs, each {task.input_forms}.")
    examples = []
    for number, value in enumerate(inputs):
        examples.append(task.from_input(number, value))
        if examples[-1] is None:
            raise InputError(
                f"Input {number} is {value!r:.80}. For {task.name}, give {task.input_forms}."
            )
    return examples


def strings_in(value: Any) -> Sequence[str] | None:
    """For `from_input`: a string, or a list or tuple of strings, as a sequence of them."""
    parts = [value] if isinstance(value, str) else value
    is_valid = isinstance(parts, list | tuple) and all(isinstance(part, str) for part in parts)
    return parts if is_valid else None
