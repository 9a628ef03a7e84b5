"""Cuts documents into examples at sentence boundaries, and packs them into full rows."""

import bisect
import collections
import dataclasses
import random
from collections.abc import Iterator

import numpy as np

from pert_jax.data import store


@dataclasses.dataclass(frozen=True)
class Packer:
    seq_len: int
    cls_id: int
    sep_id: int
    pad_id: int

    def pack(self, tokens: np.ndarray) -> np.ndarray:
        """[rows, seq_len] flagged ids that hold each of a shard's tokens once."""
        cuts = _sentence_cuts(tokens, self.seq_len - 2)
        document_starts = np.flatnonzero(tokens[cuts[:-1]] & store.FIRST).tolist()
        text = tokens & ~store.FIRST
        text[cuts[:-1]] |= store.WORD | store.SENTENCE
        cls, sep = self.cls_id | store.SPECIAL | store.FIRST, self.sep_id | store.SPECIAL
        choose = random.Random(0)
        rows = []
        for examples in _fill_rows(cuts, document_starts, self.seq_len):
            row, column = np.full(self.seq_len, self.pad_id, np.int32), 0
            for first, end in examples:
                middle = choose.randrange(first + 1, end) if end - first > 1 else end
                row[column] = cls
                column += 1
                for a, b, kind in ((first, middle, 0), (middle, end, store.SECOND)):
                    if length := cuts[b] - cuts[a]:
                        row[column : column + length] = text[cuts[a] : cuts[b]] | kind
                        row[column + length] = sep | kind
                        column += length + 1
            rows.append(row)
        return np.stack(rows)


def _sentence_cuts(tokens: np.ndarray, longest: int) -> list[int]:
    """Where sentences start, and the end. One over `longest` is cut, between words if possible."""
    starts = np.append(np.flatnonzero(tokens & store.SENTENCE), len(tokens))
    extra = []
    for index in np.flatnonzero(np.diff(starts) > longest):
        start, end = int(starts[index]), int(starts[index + 1])
        while end - start > longest:
            words = np.flatnonzero(tokens[start + 1 : start + longest + 1] & store.WORD)
            start += int(words[-1]) + 1 if len(words) else longest
            extra.append(start)
    return sorted(starts.tolist() + extra)


def _fill_rows(
    cuts: list[int], document_starts: list[int], seq_len: int
) -> Iterator[list[tuple[int, int]]]:
    """Yields each row's examples, as ranges of sentences.

    The room that an example leaves goes to the document whose next sentence fills it best. So
    rows are nearly full, and no sentence is cut to fill one.
    """
    waiting: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    lengths = 0  # Bit n is set while a document's next sentence has n tokens

    def wait(first: int, document_end: int) -> None:
        nonlocal lengths
        length = cuts[first + 1] - cuts[first]
        waiting[length].append((first, document_end))
        lengths |= 1 << length

    for document in zip(document_starts, [*document_starts[1:], len(cuts) - 1], strict=True):
        wait(*document)
    while lengths:
        examples, room = [], seq_len
        while room > 2 and (fitting := lengths & ((1 << (room - 1)) - 1)):
            length = fitting.bit_length() - 1
            first, document_end = waiting[length].pop()
            if not waiting[length]:
                lengths ^= 1 << length
            # Two sentences or more take a second [SEP].
            end = bisect.bisect_right(cuts, cuts[first] + room - 3, first, document_end + 1) - 1
            end = max(end, first + 1)
            examples.append((first, end))
            room -= cuts[end] - cuts[first] + 2 + (end - first > 1)
            if end < document_end:
                wait(end, document_end)
        yield examples
