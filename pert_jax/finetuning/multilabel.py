"""One binary classifier for each label. Shapes: b batch, n tokens, c labels."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import optax
import scipy

from pert_jax.errors import InputError
from pert_jax.finetuning.labels import counted, for_head
from pert_jax.finetuning.scores import f1
from pert_jax.finetuning.task import IGNORED, Features, Logits, Predictions
from pert_jax.finetuning.text_files import NAMES, Text, renamed
from pert_jax.finetuning.text_task import TextTask
from pert_jax.model.dropout import Dropout
from pert_jax.model.model import Batch, Model
from pert_jax.training.criterion import Totals, total
from pert_jax.training.metrics import Scores


class Multilabel(TextTask):
    """An example's label is a tuple of names. An empty one means that none applies."""

    name = "multilabel"
    own_keys = (*TextTask.own_keys, "data.threshold")
    problem_type = "multi_label_classification"
    label_kind = NAMES

    def find_labels(self, examples: Sequence[Text], known: tuple[str, ...]) -> tuple[str, ...]:
        labels = sorted({name for example in examples for name in example.label or ()})
        if len(labels) < 2:
            raise InputError(f"The training rows have the labels {labels}. Give two or more.")
        return for_head(labels, known)

    def labels_of(self, example: Text) -> Sequence[str] | None:
        return example.label

    def failure(self, examples: Sequence[Text], predictions: Predictions, scores: Scores) -> str:
        answers = {tuple(prediction["labels"]) for prediction in predictions}
        if len(answers) > 1 or len({each.label for each in examples} - {None}) < 2:
            return ""
        return f"it predicts {list(answers.pop())} for all {len(examples):,} dev examples"

    def find_class_weights(self, features: Features, power: float) -> np.ndarray:
        """Returns the weight of a row that has the label, as PyTorch's `pos_weight`."""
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
        is_target_bn = (targets_bnc[..., 0] != IGNORED) & (batch["segment_ids"] > 0)
        return {"loss": total(losses_bnc.mean(-1), is_target_bn)}

    def decode(self, examples: Sequence[Text], features: Features, logits: Logits) -> Predictions:
        predictions = []
        for values in logits:
            probabilities = scipy.special.expit(values[0])
            above = np.flatnonzero(probabilities.astype(float) > self.options.threshold)
            names = [self.labels[index] for index in above]
            predictions.append({"labels": names, "scores": self.listed_scores(probabilities)})
        return predictions

    def score(self, examples: Sequence[Text], predictions: Predictions) -> Scores:
        names = self.matched_label_names(examples)
        pairs = [
            (set(renamed(example.label, names)), set(ours["labels"]))
            for example, ours in zip(examples, predictions, strict=True)
            if example.label is not None
        ]
        if not pairs:
            return {}
        gold, predicted = map(counted, zip(*pairs, strict=True))
        right = counted(theirs & ours for theirs, ours in pairs)
        each = {k: f1(right[k], predicted[k], gold[k]) for k in sorted({*self.labels, *gold})}
        return {
            "f1": sum(each.values()) / len(each),
            "micro_f1": f1(right.total(), predicted.total(), gold.total()),
            **{f"f1/{name}": value for name, value in each.items()},
        }
