"""Classification: one class for a text or a pair."""

import collections
import math
import re
from collections.abc import Sequence

import numpy as np

from pert_jax.errors import InputError
from pert_jax.finetuning.labels import counted, for_head
from pert_jax.finetuning.scores import chance_failure, fraction, from_counts, log_softmax
from pert_jax.finetuning.task import IGNORED, Features, Logits, Predictions
from pert_jax.finetuning.text_files import CLASS, Text
from pert_jax.finetuning.text_task import TextTask
from pert_jax.training.best_weights import MainScore
from pert_jax.training.metrics import Scores

_UNBALANCED = 2  # The commonest class has this many times the rows of the rarest.


class Classify(TextTask):
    name = "classify"
    label_kind = CLASS
    main_score = MainScore("accuracy")

    def find_labels(self, examples: Sequence[Text], known: tuple[str, ...]) -> tuple[str, ...]:
        found = {example.label for example in examples} - {None}
        # Numbers sort by value, so that the label "10" has index 10.
        labels = sorted(found, key=lambda label: (float(label) if label.isdecimal() else -1, label))
        if len(labels) < 2:
            raise InputError(f"The training rows have the labels {labels}. Give two or more.")
        if _look_like_scores(labels):
            raise InputError(
                f"The training rows have {len(labels):,} different numbers as labels, such as "
                f"{labels[1]}. To predict a number in place of a class, use --config=regress."
            )
        return for_head(labels, known)

    def labels_of(self, example: Text) -> Sequence[str] | None:
        return None if example.label is None else (example.label,)

    def targets(self, label: str | None, length: int) -> np.ndarray:
        targets = np.full(length, IGNORED, np.int32)
        targets[0] = IGNORED if label is None else self.label_index.get(label, IGNORED)
        return targets

    def decode(self, examples: Sequence[Text], features: Features, logits: Logits) -> Predictions:
        predictions = []
        for values in logits:
            probabilities = np.exp(log_softmax(values[0]))
            best = int(np.argmax(probabilities))
            score, listed = float(probabilities[best]), self.listed_scores(probabilities)
            predictions.append({"label": self.labels[best], "score": score, "scores": listed})
        return predictions

    def confusion(self, examples: Sequence[Text], predictions: Predictions) -> dict[str, dict]:
        names = self.matched_label_names(examples)
        counts: dict[str, dict[str, int]] = collections.defaultdict(collections.Counter)
        for example, prediction in zip(examples, predictions, strict=True):
            if example.label is not None:
                counts[names[example.label]][prediction["label"]] += 1
        return dict(counts)

    def score(self, examples: Sequence[Text], predictions: Predictions) -> Scores:
        if not (counts := self.confusion(examples, predictions)):
            return {}
        gold = collections.Counter({label: sum(row.values()) for label, row in counts.items()})
        right = collections.Counter({label: row.get(label, 0) for label, row in counts.items()})
        predicted = collections.Counter[str]()
        for row in counts.values():
            predicted.update(row)
        total, labels = gold.total(), sorted(gold | predicted)

        def covariance(agreed: int, a: collections.Counter, b: collections.Counter) -> int:
            return agreed * total - sum(a[label] * b[label] for label in labels)

        spread = math.sqrt(covariance(total, gold, gold) * covariance(total, predicted, predicted))
        by_class = {k: from_counts(right[k], predicted[k], gold[k]) for k in labels}
        return {
            "accuracy": right.total() / total,
            "f1": sum(each["f1"] for each in by_class.values()) / len(labels),
            "matthews": fraction(covariance(right.total(), gold, predicted), spread),
            **{f"{name}/{k}": value for k in labels for name, value in by_class[k].items()},
        }

    def main_score_of(self, examples: Sequence[Text]) -> MainScore:
        """Accuracy hardly sees a rare class, and macro F1 weighs every class alike."""
        counts = counted(map(self.labels_of, examples)).values()
        is_unbalanced = counts and max(counts) >= _UNBALANCED * min(counts)
        is_usual = self.main_score is Classify.main_score and type(self).score is Classify.score
        return MainScore("f1") if is_unbalanced and is_usual else self.main_score

    def failure(self, examples: Sequence[Text], predictions: Predictions, scores: Scores) -> str:
        if len(counts := counted(map(self.labels_of, examples))) < 2:
            return ""
        if len(answers := {prediction["label"] for prediction in predictions}) == 1:
            return f"it predicts {answers.pop()!r} for all {len(examples):,} dev examples"
        return chance_failure(scores, "matthews", counts.total())


def _look_like_scores(labels: Sequence[str]) -> bool:
    """Ratings in whole or half stars are classes."""
    labels = [label.replace(",", ".") for label in labels]
    if len(labels) < 10 or not all(re.fullmatch(r"-?\d+(\.\d+)?(e-\d+)?", x) for x in labels):
        return False
    return any(float(label) % 0.5 for label in labels)
