"""Turns a work item's documents into flagged tokens: the first pass of a preparation."""

import collections
import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pert_jax.data import blocks, store
from pert_jax.reading.documents import Corpus, Span
from pert_jax.runtime import storage
from pert_jax.tokenization import boundaries
from pert_jax.tokenization.bulk_encoder import BulkEncoder
from pert_jax.tokenization.spelling import token_kinds
from pert_jax.tokenization.tokenizer import Tokenizer

Item = list[Span] | list[str]  # What to read, or documents that have been read
HELD_OUT = 1 << 30  # A flag, until the second pass separates the splits
CHUNK_BYTES = 2 << 20  # Of text that is tokenised at once


def documents_of(corpus: Corpus, item: Item) -> Iterable[str]:
    spans = [each for each in item if isinstance(each, Span)]
    corpus.dropped_lines = 0
    return corpus.read(spans) if spans else map(str, item)


def chunks(documents: Iterable[str]) -> Iterator[list[str]]:
    chunk, size = [], 0
    for document in documents:
        chunk.append(document)
        size += len(document.encode())
        if size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def text_sum(documents: Iterable[str]) -> int:
    """A checksum that adds up, however the documents are grouped."""
    return sum(int.from_bytes(hashlib.sha256(each.encode()).digest()[:8]) for each in documents)


def document_rank(document: str) -> float:
    """Uniform in [0, 1), and equal for equal documents: a copy cannot leak across the split."""
    return zlib.crc32(document.encode()) / 2**32


def without_separators(text: str, word_separator: str) -> str:
    return boundaries.remove_separators(text, word_separator)[0] if word_separator else text


@dataclasses.dataclass(frozen=True)
class HoldOut:
    """Which documents are held out. Two ranks are exceptions, so that each side has a document."""

    fraction: float
    held_rank: float
    trained_rank: float

    @classmethod
    def of(cls, fraction: float, first_documents: list[str]) -> "HoldOut":
        ranks = list(map(document_rank, first_documents))
        return cls(fraction, min(ranks), max(ranks))

    def __call__(self, document: str) -> bool:
        rank = document_rank(document)
        return (rank < self.fraction or rank == self.held_rank) and rank != self.trained_rank


@dataclasses.dataclass
class TokenizeItem:
    folder: storage.Path
    corpus: Corpus
    tokenizer: Tokenizer
    word_separator: str
    is_held_out: HoldOut

    def __call__(self, numbered: tuple[int, Item]) -> dict[str, Any]:
        """Writes the item's tokens unless they are there already, and returns its record."""
        number, item = numbered
        # With the settings, since a cluster's job from an earlier start may still be writing here.
        settings = self.tokenizer.fingerprint, self.word_separator, self.is_held_out
        made_from = text_sum(map(str, (*item, *settings)))
        work = functools.partial(self._write, number, item)
        return storage.remembered(self.folder / f"{number:05}.json", work, made_from)

    def _write(self, number: int, item: Item) -> dict[str, Any]:
        counts: collections.Counter[str] = collections.Counter()

        def tokenized() -> Iterator[tuple[int, np.ndarray]]:
            for documents in chunks(documents_of(self.corpus, item)):
                tokens, owners = self._tokenize(documents)
                is_held_out = np.array(list(map(self.is_held_out, documents)))[owners]
                counts.update(
                    documents=_count(tokens & store.FIRST),
                    eval_documents=_count(tokens[is_held_out] & store.FIRST),
                    tokens=len(tokens),
                    words=_count(tokens & store.WORD),
                    unknown=_count(tokens & store.ID_MASK == self.tokenizer.unk_id),
                    bytes=sum(len(document.encode()) + 2 for document in documents),
                    text_sum=text_sum(documents),
                )
                yield 0, tokens | HELD_OUT * is_held_out

        entries = blocks.write_file(self.folder, number, tokenized())
        return {
            "entries": entries,
            "counts": {**counts, "dropped_lines": self.corpus.dropped_lines},
        }

    @functools.cached_property
    def _encoder(self) -> BulkEncoder:
        return BulkEncoder(self.tokenizer)

    def _tokenize(self, documents: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """[tokens] flagged ids, and the index of each one's document."""
        text, given = "\n".join(documents), None
        if self.word_separator:
            text, given = boundaries.remove_separators(text, self.word_separator)
        coded = boundaries.CodedText(text)
        ids, offsets = self._encoder.encode(coded)
        # In some tokenizers, a word's first token starts at the space before it.
        offsets = boundaries.past_spaces(coded, offsets)

        line_ends = np.flatnonzero(coded.codes == ord("\n"))
        last_lines = np.cumsum([document.count("\n") + 1 for document in documents[:-1]], dtype=int)
        first_tokens = np.searchsorted(offsets, line_ends[last_lines - 1], side="right")
        owners = np.repeat(range(len(documents)), np.diff(first_tokens, prepend=0, append=len(ids)))
        starts_document = np.diff(owners, prepend=-1) > 0
        # A token that starts inside a character starts nothing else.
        continues = token_kinds(self.tokenizer).continues_character
        may_start = np.ones(len(ids), bool) if continues is None else ~continues[ids]
        first_tokens = np.append(np.flatnonzero(may_start), len(ids))[
            np.searchsorted(offsets[may_start], boundaries.sentence_starts(text))
        ]
        starts_sentence = np.bincount(first_tokens, minlength=len(ids) + 1)[:-1] > 0
        # A word whose first character is inside a token starts no word: no token is ever split.
        starts_word = np.append(boundaries.word_starts(coded, given), False)[offsets]
        starts_word &= may_start & (np.diff(offsets, prepend=-1) > 0)
        flags = (
            store.TEXT
            | store.FIRST * starts_document
            | store.SENTENCE * starts_sentence
            | store.WORD * (starts_word | starts_sentence)
        )
        return (ids | flags).astype(np.int32), owners


def _count(flags: np.ndarray) -> int:
    return int(np.count_nonzero(flags))
