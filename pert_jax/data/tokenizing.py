"""The two passes that turn documents into a store's tokens.

`Tokenize` writes each work item's tokens, and describes its documents for cleaning.py. `Merge`
drops some, and cuts the rest into blocks at fixed places. So a store's bytes depend neither on its
source's format nor on how the work was shared out.
"""

import dataclasses
import functools
import hashlib
import itertools
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from pert_jax.data import cleaning, store
from pert_jax.data.cleaning import Fate
from pert_jax.data.exclusion import Passages
from pert_jax.data.store import Blocks
from pert_jax.data.workers import Counts, Pass, Workers
from pert_jax.errors import InputError
from pert_jax.reading import spans
from pert_jax.reading.documents import Corpus, Span
from pert_jax.tokenization import boundaries
from pert_jax.tokenization.bulk_encoder import BulkEncoder
from pert_jax.tokenization.spelling import token_kinds
from pert_jax.tokenization.tokenizer import Tokenizer

Item = list[Span] | list[str]  # A work item is parts of files to read, or documents.
CHUNK_BYTES = 2 << 20  # This much text is tokenised at once.
BLOCK_TOKENS = 1 << 19  # A document belongs to the block in which it starts.
BLOCKS_PER_FILE = 64
TOKENS, DESCRIPTIONS = store.SPLITS  # The first pass writes these two kinds of block in turn.
_HELD_OUT = 1 << 30  # This flag marks held-out tokens until `Merge` separates the splits.
_TOKENS_TO_JUDGE_UNKNOWNS = 20_000_000


def work_items(corpus: Corpus, workers: Workers) -> Iterable[Item]:
    """If the corpus has too few parts to share out, this process reads it for the workers."""
    items = spans.work_items(corpus)
    return items if workers.cluster or len(items) >= 2 * workers.processes else chunks(corpus)


def documents_of(corpus: Corpus, item: Item) -> Iterable[str]:
    unread = [each for each in item if isinstance(each, Span)]
    corpus.dropped_lines = 0
    return corpus.read(unread) if unread else map(str, item)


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
    """Returns a checksum that adds up, however the documents are grouped."""
    return sum(map(_digest, documents))


def _digest(document: str) -> int:
    return int.from_bytes(hashlib.sha256(document.encode()).digest()[:8])


def document_rank(document: str) -> float:
    """Hashes into [0, 1). Copies get the same rank, so none can leak across the split."""
    return zlib.crc32(document.encode()) / 2**32


@dataclasses.dataclass(frozen=True)
class HoldOut:
    """Picks the held-out documents. Two ranks are exceptions, so that neither split is empty."""

    fraction: float
    held_rank: float
    trained_rank: float

    def __call__(self, document: str) -> bool:
        rank = document_rank(document)
        return (rank < self.fraction or rank == self.held_rank) and rank != self.trained_rank


@dataclasses.dataclass
class Tokenize(Pass):
    corpus: Corpus
    tokenizer: Tokenizer
    word_separator: str
    max_unk_rate: float
    is_held_out: HoldOut
    excluded: Passages
    deduplicate: str

    def blocks(self, item: Item, counts: Counts) -> store.NewBlocks:
        for documents in chunks(documents_of(self.corpus, item)):
            tokens, owners = self._tokenize(documents)
            digests = list(map(_digest, documents))
            counts.update(
                tokens=len(tokens),
                unknown=_count(tokens & store.ID_MASK == self.tokenizer.unk_id),
                bytes=sum(len(document.encode()) + 2 for document in documents),
                text_sum=sum(digests),
            )
            if numbers := owners[tokens & store.FIRST > 0].tolist():  # Some may give no token.
                texts, digests = [documents[n] for n in numbers], [digests[n] for n in numbers]
                is_held_out = np.array(list(map(self.is_held_out, texts)))
                facts = is_held_out, self.excluded.are_in(texts), digests
                rows = cleaning.describe(tokens, *facts, self.deduplicate)
                yield 0, tokens
                yield 1, rows.astype("<u8").view("<i4")
        counts["dropped_lines"] = self.corpus.dropped_lines

    def cache_key(self, item: Item) -> int:
        # It has the settings too, since a cluster's job from an earlier start may still be writing.
        settings = self.tokenizer.fingerprint, self.word_separator, self.is_held_out
        return text_sum(map(str, (*item, *settings, self.excluded.fingerprint, self.deduplicate)))

    def review(self, counts: Counts) -> str:
        if counts["tokens"] >= _TOKENS_TO_JUDGE_UNKNOWNS:
            self.check_unknowns(counts)
        return f"{counts['tokens']:,} tokens"

    def check_unknowns(self, counts: Counts) -> None:
        rate, limit = counts["unknown"] / counts["tokens"], self.max_unk_rate
        if rate > limit:
            raise InputError(
                f"{rate:.1%} of the tokens are [UNK], over data.max_unk_rate ({limit:.1%}). The "
                "vocabulary is likely for another language, or lacks capitals: try another "
                "data.tokenizer, or --config.data.lowercase=True, or raise the limit."
            )

    @functools.cached_property
    def _encoder(self) -> BulkEncoder:
        return BulkEncoder(self.tokenizer)

    def _tokenize(self, documents: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the [tokens] flagged ids, and the index of each one's document."""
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


@dataclasses.dataclass(frozen=True)
class MergedFile:
    number: int
    parts: Blocks  # These blocks of the first pass overlap the file's tokens.
    fates: list[np.ndarray]  # Each part's [documents] `Fate`
    start: int  # The first part starts at this token of the stream that is kept.


def merged_files(parts: Blocks, fates: list[np.ndarray], sizes: list[int]) -> list[MergedFile]:
    """Each part keeps so many tokens as `sizes` says."""
    ends, file_tokens = np.cumsum(sizes), BLOCK_TOKENS * BLOCKS_PER_FILE
    files = []
    for number, start in enumerate(range(0, int(ends[-1]), file_tokens)):
        first, last = ends.searchsorted([start, start + file_tokens], side="right")
        own, begin = slice(first, last + 1), int(ends[first] - sizes[first])
        files.append(
            MergedFile(number, Blocks(parts.folder, parts.entries[own]), fates[own], begin)
        )
    return files


@dataclasses.dataclass
class Merge(Pass):
    unk_id: int

    def blocks(self, item: MergedFile, counts: Counts) -> store.NewBlocks:
        for block, pieces in itertools.groupby(self._pieces(item), lambda piece: piece[0]):
            if block // BLOCKS_PER_FILE == item.number:
                tokens = np.concatenate([piece for _, piece in pieces])
                is_held_out = tokens & _HELD_OUT > 0
                counts.update(
                    documents=_count(tokens & store.FIRST),
                    eval_documents=_count(tokens[is_held_out] & store.FIRST),
                    tokens=len(tokens),
                    words=_count(tokens & store.WORD),
                    unknown=_count(tokens & store.ID_MASK == self.unk_id),
                )
                yield 0, tokens[~is_held_out]
                yield 1, tokens[is_held_out] & ~_HELD_OUT

    def cache_key(self, item: MergedFile) -> list[int]:
        fates = zlib.crc32(np.concatenate(item.fates).data)
        return [item.start, fates, *item.parts.entries["checksum"].tolist()]

    def _pieces(self, file: MergedFile) -> Iterator[tuple[int, np.ndarray]]:
        """Yields runs of whole documents, each with the number of its block."""
        position = file.start
        for number, fates in enumerate(file.fates):
            tokens = file.parts.read(number)
            lengths = np.diff(np.flatnonzero(tokens & store.FIRST), append=len(tokens))
            flags = np.where(fates == Fate.HELD_OUT, _HELD_OUT, 0).astype(np.int32)
            tokens = (tokens | flags.repeat(lengths))[(fates < Fate.EXCLUDED).repeat(lengths)]
            starts = np.flatnonzero(tokens & store.FIRST)
            numbers, firsts = np.unique((position + starts) // BLOCK_TOKENS, return_index=True)
            yield from zip(numbers.tolist(), np.split(tokens, starts[firsts[1:]]), strict=False)
            position += len(tokens)
