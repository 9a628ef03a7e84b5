"""What a fine-tuning task supplies. It is NumPy only: features go to the model, logits return."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import numpy as np

IGNORED = -1
Prediction = dict[str, Any]  # As `predict` prints it


@dataclasses.dataclass(frozen=True)
class Feature:
    """One input of the model, unpadded: `[CLS] A [SEP]` or `[CLS] A [SEP] B [SEP]`."""

    example: int  # Index of the example that it came from
    input_ids: np.ndarray  # [tokens] int32
    type_ids: np.ndarray  # [tokens] int32
    # "sequence" and "token" heads: [tokens] int32, a label's index or IGNORED. A sequence's label
    # sits at [CLS]. "span" head: [tokens, 2] int32, with a 1 at the start and a 1 at the end.
    # An unlabelled example has all IGNORED, or all 0.
    targets: np.ndarray


class Task(Protocol):
    head: Literal["sequence", "token", "span"]
    labels: tuple[str, ...]  # In the order of the logits; empty for a "span" head
    main_score: str  # The key of `score` that picks the best checkpoint

    def training_features(
        self, examples: Sequence[Any], seed: int, epoch: int
    ) -> Sequence[Feature]:
        """A pure function of its arguments, with as many features in every epoch."""

    def features(self, examples: Sequence[Any]) -> Sequence[Feature]:
        """What the model must see to predict every example, in the examples' order."""

    def decode(
        self, examples: Sequence[Any], features: Sequence[Feature], logits: Sequence[np.ndarray]
    ) -> list[Prediction]:
        """One prediction an example, from one [tokens, outputs] array a feature."""

    def score(self, examples: Sequence[Any], predictions: Sequence[Prediction]) -> dict[str, float]:
        """Fractions, over the labelled examples; empty if there are none."""
