"""What the tasks that give a whole text or pair one answer share."""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from pert_jax.finetuning.classify.files import Text
from pert_jax.finetuning.features import CompactFeatures, cut
from pert_jax.finetuning.task import Feature, Task, strings_in
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.family import SEQUENCES
from pert_jax.model.model import Batch, Model
from pert_jax.runtime.console import with_progress
from pert_jax.runtime.spool import chunked
from pert_jax.tokenization.bulk_encoder import BulkEncoder

_TEXTS_AT_ONCE = 8192
_SHARED_TARGETS = 4096  # Texts with the same label and length share one array.
_MOST_LISTED, _LIKELIEST = (
    1000,
    20,
)  # With more labels, a run's predictions list only the likeliest.


class TextTask(Task):
    transformers_class = SEQUENCES
    own_keys: ClassVar[tuple[str, ...]] = ("data.truncation", "data.unlabelled")
    reads_first_token = True
    input_forms = "a string or a (text, pair) tuple"

    @abc.abstractmethod
    def targets(self, label: Any, length: int) -> np.ndarray:
        """[length, ...], with the label at the first token. The rest, and no label, are IGNORED."""

    def gold(self, label: Any, names: Mapping[str, str]) -> Any:
        """A label as a line of predictions has it, with the model's `names` for classes."""
        return label

    @functools.cached_property
    def label_index(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}

    def listed_scores(self, probabilities: np.ndarray) -> dict[str, float]:
        """By label, for one prediction."""
        if not self.run_facts.is_run or len(self.labels) <= _MOST_LISTED:
            return dict(zip(self.labels, probabilities.tolist(), strict=True))
        likeliest = np.sort(np.argpartition(-probabilities, _LIKELIEST)[:_LIKELIEST])
        return {self.labels[index]: float(probabilities[index]) for index in likeliest}

    def shown_input(self, example: Text, names: Mapping[str, str]) -> dict[str, Any]:
        gold = None if example.label is None else self.gold(example.label, names)
        fields = {"id": example.id, "text": example.text, "pair": example.pair, "gold": gold}
        return {name: value for name, value in fields.items() if value is not None}

    def from_input(self, number: int, value: Any) -> Text | None:
        parts = strings_in(value) or ()
        return Text(*parts) if len(parts) in (1, 2) else None

    def text_of(self, example: Text) -> str:
        return example.text

    def identities_of(self, example: Text) -> Sequence[Sequence[str]]:
        return [(example.text, example.pair or "")]

    def is_labelled(self, example: Text) -> bool:
        return example.label is not None

    def logits(self, model: Model, batch: Batch, dropout: Dropout = NO_DROPOUT) -> jax.Array:
        # At every token, since a packed sequence has several texts. Only their first are read.
        pooled_bnd = model.encoder.pool(model.encode(batch, dropout), batch["segment_ids"])
        return model.head(pooled_bnd, dropout.fork(1))

    def features(self, examples: Sequence[Text]) -> Sequence[Feature]:
        return list(self._compact(examples))

    def training_features(self, examples: Sequence[Text]) -> Sequence[Feature]:
        every = self._compact(examples)
        kept = np.flatnonzero([example.label is not None for example in examples])
        return CompactFeatures(every.lengths[kept], lambda number: every.make(int(kept[number])))

    @functools.cached_property
    def _encoder(self) -> BulkEncoder:
        return BulkEncoder(self.tokenizer)

    def _compact(self, examples: Sequence[Text]) -> CompactFeatures:
        ids, counts = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)]
        counted = with_progress(examples, "tokenise", "texts", len(examples))
        for some in chunked(counted, _TEXTS_AT_ONCE):
            texts = [x for e in some for x in (e.text, e.pair or "")]
            each = self._encoder.encode_each(list(filter(None, texts)))
            ids.append(np.concatenate([ids[0], *each]))
            counts.append(np.zeros(len(texts), np.int64))
            counts[-1][list(map(bool, texts))] = list(map(len, each))
        tokens, bounds = np.concatenate(ids), np.append(0, np.cumsum(np.concatenate(counts)))
        frame = self.tokenizer.frame
        lengths = np.diff(bounds[::2]) + [frame.added(e.pair is not None) for e in examples]
        self.truncation_counts.add(lengths, self.seq_len)
        targets = functools.lru_cache(_SHARED_TARGETS)(self.targets)

        def feature(number: int) -> Feature:
            example, part = examples[number], self.options.truncation
            start, middle, end = bounds[2 * number : 2 * number + 3].tolist()
            room = self.seq_len - frame.added(example.pair is not None)
            if example.pair is None:
                parts = [cut(tokens[start:middle], room, part)]
            else:
                rooms = _shares(middle - start, end - middle, room)
                parts = list(
                    map(cut, (tokens[start:middle], tokens[middle:end]), rooms, [part] * 2)
                )
            ids, types = frame(*parts)
            return Feature(number, ids, types, targets(example.label, len(ids)))

        return CompactFeatures(np.minimum(lengths, self.seq_len).astype(np.int32), feature)


def _shares(text: int, pair: int, room: int) -> tuple[int, int]:
    """The room for each, given their lengths. The longer is cut first, as in transformers."""
    shorter = min(text, pair, room // 2)
    first = shorter if text <= pair else room - shorter
    return first, room - first
