"""What the benchmarks share: where their files are, their rows, and their settings."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings

VOCABULARIES = {"en": "bert-base-uncased", "zh": "bert-base-chinese"}
TUNED_RATES = {"tiny:fast": 1.5e-3, "tiny:modern": 3e-3}
# These undo what `tiny:fast` takes from the laptop recipe.
WITHOUT_COUNTS = {"model.init": "neighbour", "train.vector_rate_factor": 1}
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# STS-B's files have no header.
STSB_COLUMNS = {"data.text_column": "1", "data.pair_column": "2", "data.label_column": "3"}


@dataclasses.dataclass(frozen=True)
class Folders:
    data: Path  # The public data, laid out as docs/measurements.md says.
    work: Path  # Training runs stay here, so that a benchmark resumes.

    def corpus(self, language: str) -> Path:
        return self.data / "corpus" / language

    def vocabulary(self, language: str) -> Path:
        return self.data / "vocab" / VOCABULARIES[language] / "vocab.txt"


@dataclasses.dataclass(frozen=True)
class Row:
    measure: str
    unit: str
    ours: float
    peer: float | None = None
    higher_is_better: bool = False
    details: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        """It is above 1 when ours is the better."""
        if self.peer is None:
            return None
        better, worse = (self.ours, self.peer) if self.higher_is_better else (self.peer, self.ours)
        return better / worse if worse else math.inf

    def __str__(self) -> str:
        """Returns a row of a Markdown table."""
        beside = " |" if self.peer is None else f"{self.peer:.4g} | {self.ratio:.2f}"
        return f"| {self.measure} ({self.unit}) | {self.ours:.4g} | {beside} |"


def passages(file: Path) -> list[str]:
    """Returns the contexts of a file in SQuAD's layout."""
    articles = json.loads(file.read_bytes())["data"]
    return [each["context"] for article in articles for each in article["paragraphs"]]


def pretraining(name: str, keys: Mapping[str, Any]) -> PretrainSettings:
    """BERTs are measured with the paper's objective, and a peer at chance is a result too.

    These runs measure one change each, so they leave out `wsd`, the matching loss and the counts.
    """
    is_bert = name.removesuffix(":fast") in ("tiny", "mini", "base", "large")
    shared: dict[str, Any] = {
        "stop_at_chance": False,
        "train.schedule": "linear",
        "matching.weight": 0,
    }
    shared |= {"objective": "perlm"} if is_bert else {}
    if name in TUNED_RATES:
        shared |= WITHOUT_COUNTS | {"train.learning_rate": TUNED_RATES[name]}
    return load_settings(PretrainSettings, name, {**shared, **keys})


def finetuning(task: str, keys: Mapping[str, Any]) -> FinetuneSettings:
    """As in published results, the splits stay as they are and accuracy chooses a classifier."""
    best_score = "accuracy" if task == "classify" else ""
    shared = {"data.drop_shared_rows": False, "best_score": best_score}
    return load_settings(FinetuneSettings, task, {**shared, **keys})
