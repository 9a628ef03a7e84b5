"""What a fine-tuning task supplies. Shapes: b batch, n tokens, c outputs."""

import abc
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.errors import InputError
from pert_jax.finetuning import holdout
from pert_jax.finetuning import labels as label_sets
from pert_jax.finetuning.columns import Split
from pert_jax.finetuning.coverage import Truncation
from pert_jax.finetuning.scores import log_softmax
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.family import TOKENS
from pert_jax.model.heads import LinearHead
from pert_jax.model.model import Batch, Heads, Model
from pert_jax.runtime.console import say
from pert_jax.saved.model import SavedModel
from pert_jax.settings.common import LONGEST_SEQUENCE
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.criterion import Criterion, Totals, cross_entropy, total
from pert_jax.training.hooks import Scores
from pert_jax.training.recording import MainScore

IGNORED = -1
Example = Any  # Each task has its own kind, which only that task looks into.
Prediction = dict[str, Any]  # As `predict` prints it


@dataclasses.dataclass(frozen=True)
class Feature:
    """One input of the model, unpadded: a text or a pair in the tokenizer's frame."""

    example: int  # Index of the example that it came from
    input_ids: np.ndarray  # [tokens] int32
    type_ids: np.ndarray  # [tokens] int32
    # [tokens, ...], which the loss gets as batch["targets"]. For the default loss: a label's
    # index or IGNORED. A whole text's label sits at its first token.
    targets: np.ndarray


class Task(Criterion):
    """Subclass it, and give an instance to `finetuning_config`. Dataclass fields are config keys.

    The defaults are those of a classifier at every token.
    """

    transformers_class = TOKENS
    main_score: ClassVar[MainScore] = MainScore("f1")  # It picks the best checkpoint.
    problem_type: ClassVar[str] = ""  # For the config of a classifier of whole texts
    input_forms: ClassVar[str] = "a string"  # What `from_input` takes, for messages

    reads_first_token: ClassVar[bool] = False  # If so, `decode` gets [1, outputs] for each feature.
    scores_start: ClassVar[bool] = False  # Whether a model with no head for it can do the task
    longest_window: ClassVar[int] = LONGEST_SEQUENCE  # Unless the user sets `data.seq_len`

    # `bind` sets these, and `labels`, before any method from `features` on is called.
    tokenizer: Tokenizer
    seq_len: int
    options: TaskOptions
    # Found from the training data, and set only while training
    found_class_weights: np.ndarray | None = None  # [outputs]
    found_target_scale: tuple[float, ...] = ()
    is_in_a_run: bool = False  # Then all predictions are held at once, so each must be small.
    key_prefix: str = ""  # Of the config's keys in a probe or a study, for advice

    @abc.abstractmethod
    def read(self, source: str, options: TaskOptions, split: Split) -> Sequence[Example]:
        """The examples in a file. To `predict`, they may have no labels."""

    def from_input(self, number: int, value: Any) -> Example | None:
        """An unlabelled example from a Python value, or None if the value has another form."""
        return value

    @abc.abstractmethod
    def text_of(self, example: Example) -> str:
        """What a tokenizer is trained on, and what two splits must not have in common."""

    def identities_of(self, example: Example) -> Sequence[Sequence[str]]:
        """Groups of texts. Two examples that have a group in common are the same row."""
        return [(self.text_of(example),)]

    def is_labelled(self, example: Example) -> bool:
        return True

    def labels_of(self, example: Example) -> Sequence[str] | None:
        """The classes in an example's gold answer, or None if it has no such answer."""
        return None

    def has_classes(self, examples: Sequence[Example]) -> bool:
        return any(map(self.labels_of, examples))

    def describe_splits(self, by_split: Mapping[str, Sequence[Example]]) -> None:
        """Shows what the files hold, before a model is loaded. The training data comes first."""
        counts = {k: label_sets.counted(map(self.labels_of, v)) for k, v in by_split.items()}
        if any(counts.values()):
            label_sets.describe(counts)

    def matched_label_names(self, examples: Sequence[Example]) -> dict[str, str]:
        """The model's name for each class in `examples`."""
        counts = label_sets.counted(map(self.labels_of, examples))
        return label_sets.match(counts, self.labels, self.say_once)

    def shown_input(self, example: Example, names: Mapping[str, str]) -> dict[str, Any]:
        """What a line of predictions says of its input. `names` come from `matched_label_names`."""
        return {"text": self.text_of(example)}

    def failure(
        self, examples: Sequence[Example], predictions: Sequence[Prediction], scores: Scores
    ) -> str:
        """If these dev predictions show that nothing was learnt, a clause that says how."""
        return ""

    def dev_loss(self, features: Sequence[Feature], logits: Sequence[np.ndarray]) -> float:
        """It settles a tie between two checkpoints. It is NaN if the task has a loss of its own."""
        if type(self).loss is not Task.loss:
            return math.nan
        loss = 0.0
        for feature, values in zip(features, logits, strict=True):
            places = np.flatnonzero(feature.targets != IGNORED)
            loss -= log_softmax(values[places])[range(len(places)), feature.targets[places]].sum()
        return loss

    def stored_predictions(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> Sequence[Prediction]:
        """What a run's files of predictions keep, for the first so many examples."""
        return predictions

    def main_score_of(self, examples: Sequence[Example]) -> MainScore:
        return self.main_score

    def score_named(self, name: str, examples: Sequence[Example]) -> MainScore:
        """For the user's `best_score`."""
        if name == self.main_score.name:
            return self.main_score
        return MainScore(name, not name.endswith(("error", "loss", "wrongly_changed")))

    def check_start(self, model: SavedModel) -> None:
        """Refuses a model that this task cannot use."""

    def inherited_options(self, options: TaskOptions, start: Mapping[str, Any]) -> TaskOptions:
        """With what is unset filled in. `start` are those of a model that had this task."""
        return options

    def find_scale(self, examples: Sequence[Example]) -> tuple[float, ...]:
        """The mean and the deviation of targets that are numbers, and are learnt standardised."""
        return ()

    def find_class_weights(self, features: Sequence[Feature], power: float) -> np.ndarray:
        """[outputs]. The mean weight of a target is 1, so that the loss keeps its size."""
        targets = np.concatenate([each.targets[each.targets != IGNORED] for each in features])
        counts = np.bincount(targets, minlength=len(self.labels))
        weights = np.maximum(counts, 1) ** -power
        return (weights * counts.sum() / (weights @ counts)).astype(np.float32)

    def find_labels(self, examples: Sequence[Example], known: tuple[str, ...]) -> tuple[str, ...]:
        """The names of the outputs. `known` are those of a head that could be kept."""
        return ()

    def hold_out(self, examples: Sequence[Example]) -> tuple[Sequence[Example], Sequence[Example]]:
        """Training and dev examples, for a run with no `data.eval`."""
        return holdout.split(examples, list(map(self.text_of, examples)))

    def bind(
        self, tokenizer: Tokenizer, seq_len: int, labels: tuple[str, ...], options: TaskOptions
    ) -> Self:
        """A copy that knows its model."""
        bound = copy.copy(self)
        vars(bound).update(tokenizer=tokenizer, seq_len=seq_len, labels=labels, options=options)
        return bound

    @abc.abstractmethod
    def features(self, examples: Sequence[Example]) -> Sequence[Feature]:
        """What the model must see to predict every example, in the examples' order."""

    def training_features(self, examples: Sequence[Example]) -> Sequence[Feature]:
        """Those that have a target."""
        return [each for each in self.features(examples) if (each.targets != IGNORED).any()]

    def epochs(self, examples: Sequence[Example]) -> Callable[[int, int], Sequence[Feature]]:
        """The training features, by seed and epoch. Every epoch must have the same number."""
        features = self.training_features(examples)
        return lambda seed, epoch: features

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        return {"head": LinearHead(size, len(self.labels), rngs)}

    def logits(self, model: Model, batch: Batch, dropout: Dropout = NO_DROPOUT) -> jax.Array:
        """[b, n, c]. A sequence of the batch may hold several features, each in its own segment."""
        return model.head(model.encode(batch, dropout), dropout.fork(1))

    def inference_logits(self, model: Model, batch: Batch) -> jax.Array:
        """The logits, outside training."""
        return self.logits(model, batch, NO_DROPOUT)

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        losses_bn = cross_entropy(self.logits(model, batch, dropout), batch["targets"])
        if (weights := self.found_class_weights) is not None:
            losses_bn *= (jax.nn.one_hot(batch["targets"], len(weights)) * weights).sum(-1)
        return {
            "loss": total(losses_bn, (batch["targets"] != IGNORED) & (batch["segment_ids"] > 0))
        }

    @abc.abstractmethod
    def decode(
        self, examples: Sequence[Example], features: Sequence[Feature], logits: Sequence[np.ndarray]
    ) -> list[Prediction]:
        """One prediction per example, from one [tokens, outputs] array per feature."""

    @abc.abstractmethod
    def score(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        """Over the labelled examples; empty if there are none."""

    def official_predictions(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> Any:
        """What predictions.json holds, if the task has a public scorer with a format of its own."""
        return None

    def confusion(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> dict[str, dict[str, int]]:
        """If each example has one class: for each true one, how often each was predicted."""
        return {}

    @functools.cached_property
    def say_once(self) -> Callable[[str], None]:
        """For a note that every evaluation would repeat."""
        return functools.cache(say)

    @functools.cached_property
    def truncation_counts(self) -> Truncation:
        """Of the texts that `features` has cut since `say_truncated`."""
        return Truncation()

    def say_truncated(self, longer: str, flag: str) -> None:
        """`longer` says how this command gets a larger length, and `flag` how it sets the part."""
        counts, part = vars(self).pop("truncation_counts", Truncation()), self.options.truncation
        if counts.long_texts:
            middle = f", and {flag}=middle keeps the start and the end" if part == "end" else ""
            self.say_once(counts.note(self.seq_len, part, f"{longer} keeps more{middle}."))


def read_examples(task: Task, source: str, options: TaskOptions, split: Split) -> Sequence[Example]:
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
