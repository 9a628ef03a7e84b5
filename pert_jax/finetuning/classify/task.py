"""Features, predictions and scores for classification."""

import collections
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from pert_jax.errors import InputError
from pert_jax.finetuning import scores
from pert_jax.finetuning.classify import files
from pert_jax.finetuning.classify.files import Text
from pert_jax.finetuning.classify.texts import TextTask
from pert_jax.finetuning.columns import Split, read_source
from pert_jax.finetuning.labels import counted, for_head
from pert_jax.finetuning.task import IGNORED, Feature, Prediction
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.training.best_weights import MainScore

_UNBALANCED = 2  # The commonest class over the rarest


def _find_labels(examples: Sequence[Text]) -> tuple[str, ...]:
    found = {example.label for example in examples if example.label is not None}
    # Numbers sort by value, so that the label "10" has index 10.
    labels = sorted(found, key=lambda label: (float(label) if label.isdecimal() else -1, label))
    if len(labels) < 2:
        raise InputError(f"The training rows have the labels {labels}. Give two or more classes.")
    if _look_like_scores(labels):
        raise InputError(
            f"The training rows have {len(labels):,} different numbers as labels, such as "
            f"{labels[1]}, which would each be a class. To predict a number, use --config=regress."
        )
    return tuple(labels)


def _look_like_scores(labels: Sequence[str]) -> bool:
    """Ratings in whole or half stars are classes."""
    labels = [label.replace(",", ".") for label in labels]
    if len(labels) < 10 or not all(re.fullmatch(r"-?\d+(\.\d+)?(e-\d+)?", x) for x in labels):
        return False
    return any(float(label) % 0.5 for label in labels)


class Classify(TextTask):
    name = "classify"
    main_score = MainScore("accuracy")

    def read(self, source: str, options: TaskOptions, split: Split) -> Sequence[Text]:
        return read_source(files.read, source, options, split)

    def find_labels(self, examples: Sequence[Text], known: tuple[str, ...]) -> tuple[str, ...]:
        return for_head(_find_labels(examples), known)

    def labels_of(self, example: Text) -> Sequence[str] | None:
        return None if example.label is None else (example.label,)

    def gold(self, label: str, names: Mapping[str, str]) -> str:
        return names.get(label, label)

    def main_score_of(self, examples: Sequence[Text]) -> MainScore:
        """Accuracy hardly sees a rare class, and macro F1 weighs every class alike."""
        counts = counted(map(self.labels_of, examples)).values()
        is_unbalanced = counts and max(counts) >= _UNBALANCED * min(counts)
        is_usual = self.main_score is Classify.main_score and type(self).score is Classify.score
        return MainScore("f1") if is_unbalanced and is_usual else self.main_score

    def failure(
        self, examples: Sequence[Text], predictions: Sequence[Prediction], found: dict[str, float]
    ) -> str:
        counts = counted(map(self.labels_of, examples))
        if len(counts) < 2:
            return ""
        if len(answers := {prediction["label"] for prediction in predictions}) == 1:
            return f"it predicts {answers.pop()!r} for all {len(examples):,} dev examples"
        if scores.is_chance(matthews := found.get("matthews", 1), counts.total()):
            return (
                f"its dev answers are no better than guesses (Matthews correlation {matthews:.3f})"
            )
        return ""

    def targets(self, label: str | None, length: int) -> np.ndarray:
        targets = np.full(length, IGNORED, np.int32)
        targets[0] = IGNORED if label is None else self.label_index.get(label, IGNORED)
        return targets

    def decode(
        self, examples: Sequence[Text], features: Sequence[Feature], logits: Sequence[np.ndarray]
    ) -> list[Prediction]:
        predictions = []
        for values in logits:
            probabilities = np.exp(scores.log_softmax(values[0]))
            best = int(np.argmax(probabilities))
            score, listed = float(probabilities[best]), self.listed_scores(probabilities)
            predictions.append({"label": self.labels[best], "score": score, "scores": listed})
        return predictions

    def confusion(
        self, examples: Sequence[Text], predictions: Sequence[Prediction]
    ) -> dict[str, dict[str, int]]:
        names = self.matched_label_names(examples)
        counts: dict[str, dict[str, int]] = collections.defaultdict(collections.Counter)
        for example, prediction in zip(examples, predictions, strict=True):
            if example.label is not None:
                counts[names[example.label]][prediction["label"]] += 1
        return dict(counts)

    def score(
        self, examples: Sequence[Text], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        counts = self.confusion(examples, predictions)
        return _scores(counts) if counts else {}


def _scores(counts: dict[str, dict[str, int]]) -> dict[str, float]:
    gold = collections.Counter({label: sum(row.values()) for label, row in counts.items()})
    right = collections.Counter({label: row.get(label, 0) for label, row in counts.items()})
    predicted = collections.Counter[str]()
    for row in counts.values():
        predicted.update(row)
    total, labels = gold.total(), sorted(gold | predicted)

    def chance_gap(agreed: int, a: collections.Counter, b: collections.Counter) -> int:
        return agreed * total - sum(a[label] * b[label] for label in labels)

    spread = math.sqrt(chance_gap(total, gold, gold) * chance_gap(total, predicted, predicted))
    by_class = {k: scores.from_counts(right[k], predicted[k], gold[k]) for k in labels}
    return {
        "accuracy": right.total() / total,
        "f1": sum(each["f1"] for each in by_class.values()) / len(labels),
        "matthews": scores.fraction(chance_gap(right.total(), gold, predicted), spread),
        **{f"{name}/{k}": value for k in labels for name, value in by_class[k].items()},
    }
