"""One binary classifier for each label. Shapes: b batch, n tokens, c labels."""

import collections
import functools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
import optax
import scipy

from pert_jax.errors import InputError
from pert_jax.finetuning import scores
from pert_jax.finetuning.classify import files
from pert_jax.finetuning.classify.files import Text
from pert_jax.finetuning.classify.texts import TextTask
from pert_jax.finetuning.columns import Split, read_source
from pert_jax.finetuning.label_cells import NAMES
from pert_jax.finetuning.labels import for_head
from pert_jax.finetuning.task import IGNORED, Feature, Prediction
from pert_jax.model.dropout import Dropout
from pert_jax.model.model import Batch, Model
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.training.criterion import Totals, total


class Multilabel(TextTask):
    """An example's label is a tuple of names. An empty one means that none applies."""

    name = "multilabel"
    own_keys = (*TextTask.own_keys, "data.threshold")
    problem_type = "multi_label_classification"

    def read(self, source: str, options: TaskOptions, split: Split) -> Sequence[Text]:
        return read_source(functools.partial(files.read, kind=NAMES), source, options, split)

    def find_labels(self, examples: Sequence[Text], known: tuple[str, ...]) -> tuple[str, ...]:
        found = {name for example in examples for name in example.label or ()}
        if len(found) < 2:
            raise InputError(
                f"The training rows have the labels {sorted(found)}. Give two or more."
            )
        return for_head(sorted(found), known)

    def labels_of(self, example: Text) -> Sequence[str] | None:
        return example.label

    def gold(self, label: tuple[str, ...], names: Mapping[str, str]) -> list[str]:
        return [names.get(name, name) for name in label]

    def failure(
        self, examples: Sequence[Text], predictions: Sequence[Prediction], found: dict[str, float]
    ) -> str:
        answers = {tuple(prediction["labels"]) for prediction in predictions}
        if len(answers) > 1 or len({each.label for each in examples} - {None}) < 2:
            return ""
        return f"it predicts {list(answers.pop())} for all {len(examples):,} dev examples"

    def find_class_weights(self, features: Sequence[Feature], power: float) -> np.ndarray:
        """The weight of a row that has the label, beside one that does not."""
        having = np.sum([each.targets[0] for each in features], 0, np.int64)
        odds = np.maximum(len(features) - having, 1) / np.maximum(having, 1)
        return (odds**power).astype(np.float32)

    def targets(self, label: tuple[str, ...] | None, length: int) -> np.ndarray:
        targets = np.full((length, len(self.labels)), IGNORED, np.int8)
        if label is not None:
            targets[0] = 0
            targets[0, [self.label_index[x] for x in label if x in self.label_index]] = 1
        return targets

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        logits_bnc, targets_bnc = self.logits(model, batch, dropout), batch["targets"]
        losses_bnc = optax.sigmoid_binary_cross_entropy(logits_bnc, targets_bnc)
        if self.run_facts.class_weights is not None:
            losses_bnc *= jnp.where(targets_bnc == 1, self.run_facts.class_weights, 1)
        losses_bn = losses_bnc.mean(-1)
        return {
            "loss": total(losses_bn, (targets_bnc[..., 0] != IGNORED) & (batch["segment_ids"] > 0))
        }

    def decode(
        self, examples: Sequence[Text], features: Sequence[Feature], logits: Sequence[np.ndarray]
    ) -> list[Prediction]:
        predictions = []
        for values in logits:
            probabilities = scipy.special.expit(values[0])
            above = np.flatnonzero(probabilities.astype(float) > self.options.threshold)
            names = [self.labels[index] for index in above]
            predictions.append({"labels": names, "scores": self.listed_scores(probabilities)})
        return predictions

    def score(
        self, examples: Sequence[Text], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        names = self.matched_label_names(examples)
        pairs = [
            (set(self.gold(example.label, names)), set(ours["labels"]))
            for example, ours in zip(examples, predictions, strict=True)
            if example.label is not None
        ]
        if not pairs:
            return {}
        gold, predicted, right = (
            collections.Counter(name for each in side for name in each)
            for side in zip(*((a, b, a & b) for a, b in pairs), strict=True)
        )
        each = {
            k: scores.f1(right[k], predicted[k], gold[k]) for k in sorted({*self.labels, *gold})
        }
        return {
            "f1": sum(each.values()) / len(each),
            "micro_f1": scores.f1(right.total(), predicted.total(), gold.total()),
            **{f"f1/{name}": value for name, value in each.items()},
        }
