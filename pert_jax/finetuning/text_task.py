"""What the tasks that give a whole text or pair one answer share."""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from pert_jax.finetuning import text_files
from pert_jax.finetuning.features import EncodedTexts, LazyFeatures
from pert_jax.finetuning.task import Feature, Features, Task, strings_in
from pert_jax.finetuning.task_files import Split, read_file
from pert_jax.finetuning.text_files import LabelKind, Text, renamed
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.family import SEQUENCES
from pert_jax.model.model import Batch, Model
from pert_jax.settings.finetuning import TaskOptions

_SHARED_TARGETS = 4096  # Texts with the same label and length share one array.
_MOST_LISTED, _LIKELIEST = 1000, 20  # With more labels, a run lists only the likeliest.


def pooled_logits(model: Model, batch: Batch, dropout: Dropout) -> jax.Array:
    """A packed sequence has several texts, so every token gets logits. Only first ones are read."""
    pooled_bnd = model.encoder.pool(model.encode(batch, dropout), batch["segment_ids"])
    return model.head(pooled_bnd, dropout.fork(1))


class TextTask(Task):
    transformers_class = SEQUENCES
    own_keys: ClassVar[tuple[str, ...]] = ("data.truncation", "data.unlabelled")
    reads_first_token = True
    input_forms = "a string or a (text, pair) tuple"
    label_kind: ClassVar[LabelKind]

    def read(self, source: str, options: TaskOptions, split: Split) -> Sequence[Text]:
        return read_file(
            lambda file: text_files.read(file, self.label_kind), source, options, split
        )

    def from_input(self, number: int, value: Any) -> Text | None:
        parts = strings_in(value) or ()
        return Text(*parts) if len(parts) in (1, 2) else None

    def text_of(self, example: Text) -> str:
        return example.text

    def identities_of(self, example: Text) -> Sequence[Sequence[str]]:
        return [(example.text, example.pair or "")]

    def is_labelled(self, example: Text) -> bool:
        return example.label is not None

    def shown_input(self, example: Text, names: Mapping[str, str]) -> dict[str, Any]:
        gold = renamed(example.label, names)
        return {"id": example.id, "text": example.text, "pair": example.pair, "gold": gold}

    @abc.abstractmethod
    def targets(self, label: Any, length: int) -> np.ndarray:
        """Returns [length, ...], which is IGNORED except for a label at the first token."""

    def features(self, examples: Sequence[Text]) -> Features:
        return list(self._lazy_features(examples))

    def training_features(self, examples: Sequence[Text]) -> Features:
        every = self._lazy_features(examples)
        kept = np.flatnonzero([example.label is not None for example in examples])
        return LazyFeatures(every.lengths[kept], lambda number: every.make(int(kept[number])))

    def _lazy_features(self, examples: Sequence[Text]) -> LazyFeatures:
        texts = EncodedTexts(self, ((each.text, each.pair) for each in examples), len(examples))
        targets = functools.lru_cache(_SHARED_TARGETS)(self.targets)

        def feature(number: int) -> Feature:
            ids, types = texts.framed(number)
            return Feature(number, ids, types, targets(examples[number].label, len(ids)))

        return LazyFeatures(texts.lengths, feature)

    def logits(self, model: Model, batch: Batch, dropout: Dropout = NO_DROPOUT) -> jax.Array:
        return pooled_logits(model, batch, dropout)

    def listed_scores(self, probabilities: np.ndarray) -> dict[str, float]:
        """Returns one prediction's probabilities by label."""
        if not self.run_facts.is_run or len(self.labels) <= _MOST_LISTED:
            return dict(zip(self.labels, probabilities.tolist(), strict=True))
        likeliest = np.sort(np.argpartition(-probabilities, _LIKELIEST)[:_LIKELIEST])
        return {self.labels[index]: float(probabilities[index]) for index in likeliest}
