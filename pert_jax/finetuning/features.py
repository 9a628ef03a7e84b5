"""How tokens become the model's inputs: whole texts that are truncated, or sliding windows."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pert_jax.errors import InputError
from pert_jax.finetuning.task import Feature, Features, Logits, Task
from pert_jax.runtime.console import with_progress
from pert_jax.runtime.spool import chunked
from pert_jax.tokenization.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 8192
_INPUTS_TO_JUDGE, _FEWEST_TOKENS = 2000, 2000  # A few lines may well be all emoji.


@dataclasses.dataclass(frozen=True)
class LazyFeatures(Sequence[Feature]):
    """Each is made when it is read, because a million small arrays would take a gigabyte."""

    lengths: np.ndarray  # [features]
    make: Callable[[int], Feature]

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Feature]:
        return map(self.make, range(len(self)))

    def __getitem__(self, number: Any) -> Any:
        return self.make(range(len(self))[number])


def lengths_of(features: Features) -> np.ndarray:
    if isinstance(features, LazyFeatures):
        return features.lengths
    return np.array([len(feature.input_ids) for feature in features], np.int32)


class EncodedTexts:
    """`count` inputs in one flat array of tokens. Each is a text, and its pair or None."""

    def __init__(self, task: Task, inputs: Iterable[tuple[str, str | None]], count: int) -> None:
        self._task, added = task, task.tokenizer.frame.added
        chunks, sizes, self._is_pair = [np.zeros(0, np.int32)], [0], list[bool]()
        for some in chunked(with_progress(inputs, "tokenise", "texts", count), _TEXTS_AT_ONCE):
            ids = task.bulk_encoder.encode_each([text or "" for both in some for text in both])
            chunks.append(np.concatenate(ids))
            sizes += map(len, ids)
            self._is_pair += [pair is not None for _, pair in some]
        self._tokens, self._bounds = np.concatenate(chunks), np.cumsum(sizes)
        whole = np.diff(self._bounds[::2]) + np.where(self._is_pair, added(True), added(False))
        self.lengths = np.minimum(whole, task.seq_len).astype(np.int32)
        lost = whole - self.lengths
        counts = {"texts": count, "long_texts": np.count_nonzero(lost), "lost": lost.sum()}
        task.truncation_counts.update(counts | {"all": whole.sum()})

    def framed(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and the token types of one input, truncated to the model's length."""
        start, middle, end = self._bounds[2 * number : 2 * number + 3].tolist()
        text, pair = self._tokens[start:middle], self._tokens[middle:end]
        frame = self._task.tokenizer.frame
        room = self._task.seq_len - frame.added(self._is_pair[number])
        if not self._is_pair[number]:
            return frame(self._truncated(text, room))
        # The longer text is cut first, as in transformers.
        shorter = min(len(text), len(pair), room // 2)
        text_room = shorter if len(text) <= len(pair) else room - shorter
        return frame(self._truncated(text, text_room), self._truncated(pair, room - text_room))

    def _truncated(self, ids: np.ndarray, room: int) -> np.ndarray:
        if len(ids) <= room or self._task.options.truncation == "end":
            return ids[:room]
        return np.concatenate([ids[: room - room // 2], ids[len(ids) - room // 2 :]])


def windows(length: int, size: int, stride: int) -> list[tuple[int, int]]:
    """Returns the (start, end) of windows that cover `length` tokens. There is at least one."""
    step = max(1, min(stride, 2 * size // 3))  # Neighbours overlap whatever the stride.
    starts = range(0, max(length - size, 0) + step, step)
    return [(start, min(start + size, length)) for start in starts]


def by_example(count: int, features: Features, logits: Logits) -> list[list[Any]]:
    """Returns, for each of `count` examples, a (feature, logits) pair for each of its windows."""
    groups: list[list[Any]] = [[] for _ in range(count)]
    for feature, values in zip(features, logits, strict=True):
        groups[feature.example].append((feature, values))
    return groups


def spread_over(count: int) -> range:
    """Returns the indices of enough inputs to judge a file by."""
    return range(0, count, count // _INPUTS_TO_JUDGE + 1)


def check_unknowns(inputs: list[np.ndarray], tokenizer: Tokenizer, most: float, flag: str) -> None:
    """Refuses token ids of which too many are [UNK]. `flag` is how the user sets `most`."""
    ids = np.concatenate([np.zeros(0, np.int32), *inputs])
    ids = ids[(ids != tokenizer.cls_id) & (ids != tokenizer.sep_id)]
    if len(ids) >= _FEWEST_TOKENS and (rate := np.mean(ids == tokenizer.unk_id)) > most:
        raise InputError(
            f"{rate:.1%} of the tokens are [UNK], over data.max_unk_rate ({most:.1%}). The model's "
            "vocabulary is likely for another language, or lacks capitals. Use another model, or "
            f"go on with {flag}=1."
        )
