"""Regression, by mean squared error. Shapes: b batch, n tokens."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from pert_jax.errors import InputError
from pert_jax.finetuning.scores import chance_failure, correlations
from pert_jax.finetuning.task import IGNORED, Features, Logits, Predictions
from pert_jax.finetuning.text_files import NUMBER, Text
from pert_jax.finetuning.text_task import TextTask
from pert_jax.model.dropout import Dropout
from pert_jax.model.model import Batch, Model
from pert_jax.runtime.console import say, table
from pert_jax.training.best_weights import MainScore
from pert_jax.training.criterion import Totals, total
from pert_jax.training.metrics import Scores

_FLAT = 0.02  # Predictions with this share of the gold scores' spread are as good as constant.


@dataclasses.dataclass(frozen=True)
class _Correlation(MainScore):
    """A correlation is blind to scale, so the error that comes of a wrong scale counts too."""

    variance: float = 0.0  # This is the gold scores' variance.

    def signed_score(self, scores: Scores) -> float:
        if not self.variance or not np.isfinite(error := scores.get("mean_squared_error", np.nan)):
            return super().signed_score(scores)
        # The best linear map of the predictions would leave this share of the variance.
        unexplained = 1 - scores.get("pearson", 0) ** 2
        return super().signed_score(scores) - (error / self.variance - unexplained)


class Regress(TextTask):
    """Targets are [tokens, 2]: a 1 where the value counts, since -1 is a value, and the value.

    In training the value is standardised, so that scores of any size are learnt alike.
    """

    name = "regress"
    problem_type = "regression"
    main_score = MainScore("spearman")
    label_kind = NUMBER

    def find_labels(self, examples: Sequence[Text], known: tuple[str, ...]) -> tuple[str, ...]:
        if len(values := _scores_in(examples)) > 1 and not np.ptp(values):
            raise InputError(
                f"Every training score is {values[0]:g}, so there is nothing to learn. Name the "
                "scores' column with --config.data.label_column."
            )
        return known if len(known) == 1 else ("score",)

    def find_scale(self, examples: Sequence[Text]) -> tuple[float, ...]:
        values = _scores_in(examples)
        return (float(values.mean()), float(values.std()) or 1.0) if len(values) else ()

    def describe_splits(self, by_split: Mapping[str, Sequence[Text]]) -> None:
        rows = [
            [split, f"{len(x):,}", *(f"{y:.6g}" for y in (x.min(), x.mean(), x.max()))]
            for split, examples in by_split.items()
            if len(x := _scores_in(examples))
        ]
        say(table([["scores", "count", "lowest", "mean", "highest"], *rows]))

    def main_score_of(self, examples: Sequence[Text]) -> MainScore:
        return self.score_named(self.main_score.name, examples)

    def score_named(self, name: str, examples: Sequence[Text]) -> MainScore:
        if name in ("pearson", "spearman") and len(gold := _scores_in(examples)):
            return _Correlation(name, variance=float(gold.var()))
        return super().score_named(name, examples)

    def failure(self, examples: Sequence[Text], predictions: Predictions, scores: Scores) -> str:
        ours, gold = np.array([each["score"] for each in predictions]), _scores_in(examples)
        if ours.std() < _FLAT * gold.std():
            return f"it predicts about {ours.mean():.4g} for all {len(examples):,} dev examples"
        return chance_failure(scores, "spearman", len(gold))

    def targets(self, label: float | None, length: int) -> np.ndarray:
        targets = np.full((length, 2), IGNORED, np.float32)
        if label is not None:
            mean, deviation = self.run_facts.target_scale or (0, 1)
            targets[0] = 1, (label - mean) / deviation
        return targets

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        errors_bn = self.logits(model, batch, dropout)[..., 0] - batch["targets"][..., 1]
        return {"loss": total(errors_bn**2, batch["targets"][..., 0] == 1)}

    def decode(self, examples: Sequence[Text], features: Features, logits: Logits) -> Predictions:
        mean, deviation = self.run_facts.target_scale or (0, 1)
        return [{"score": mean + deviation * float(values[0, 0])} for values in logits]

    def score(self, examples: Sequence[Text], predictions: Predictions) -> Scores:
        pairs = zip(examples, predictions, strict=True)
        both = np.array([(e.label, ours["score"]) for e, ours in pairs if e.label is not None]).T
        # If every gold score is the same, it is a mark for no label.
        if not both.size or (both.shape[1] > 2 and not np.ptp(both[0])):
            return {}
        found = correlations(*both)
        return found | {"mean_squared_error": float(np.mean((both[0] - both[1]) ** 2))}


def _scores_in(examples: Sequence[Text]) -> np.ndarray:
    return np.array([example.label for example in examples if example.label is not None])
