"""Cuts documents into examples at sentence boundaries, and packs them into full sequences."""

import bisect
import collections
import dataclasses
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from pert_jax.data import store
from pert_jax.data.sequences import PackedSequences
from pert_jax.data.store import SPLITS, Blocks, Store
from pert_jax.data.workers import Counts, Pass, Workers
from pert_jax.runtime import storage
from pert_jax.tokenization.spelling import token_kinds
from pert_jax.tokenization.tokenizer import Frame

_MANIFEST = "rows.json"
_FEWEST_BLOCKS_FOR_WORKERS = 64  # Fewer take less time to pack than workers take to start.


def open_sequences(
    corpus: Store,
    seq_len: int,
    spare: storage.Path,
    split: str | None = None,
    workers: Workers = Workers(),  # noqa: B008
) -> PackedSequences:
    """Opens one split, or both together. A length that the store lacks is packed under `spare`."""
    for home in (corpus.folder, spare):
        folder = home / f"rows-{seq_len}"
        if (folder / _MANIFEST).exists():
            manifest = storage.read_versioned(folder / _MANIFEST, store.FORMAT_VERSION)
            if manifest["corpus"] == corpus.fingerprint:
                break
    else:
        manifest = _pack_store(corpus, seq_len, folder, workers)
    blocks = Blocks.open(folder, manifest, seq_len)
    padding = manifest["splits"][split or "train"]["padding"]
    return PackedSequences(blocks.of_split(split) if split else blocks, seq_len, padding)


def _pack_store(corpus: Store, seq_len: int, folder: storage.Path, workers: Workers) -> dict:
    (folder / _MANIFEST).unlink(missing_ok=True)
    tokenizer, tokens = corpus.tokenizer(), corpus.tokens
    if len(tokens) < _FEWEST_BLOCKS_FOR_WORKERS:
        workers = dataclasses.replace(workers, count=1)
    cache, continues = folder / "unfinished", token_kinds(tokenizer).continues_character
    pack = Pack(folder, cache, seq_len, tokenizer.frame, tokenizer.pad_id, continues)
    blocks, counts = pack.run(f"pack at {seq_len}", tokens.by_file(), workers)
    manifest = {
        "format_version": store.FORMAT_VERSION,
        "corpus": corpus.fingerprint,
        "splits": {x: {"padding": counts[f"{x} padding"] / max(counts[x], 1)} for x in SPLITS},
        "blocks": blocks.write_index(),
    }
    storage.write_json(folder / _MANIFEST, manifest)
    storage.remove_folder(cache)
    return manifest


@dataclasses.dataclass
class Pack(Pass):
    seq_len: int
    frame: Frame
    pad_id: int
    continues_character: np.ndarray | None  # [vocabulary] bool, if tokens may split a character

    def blocks(self, item: Blocks, counts: Counts) -> store.NewBlocks:
        for block, split in enumerate(item.entries["split"].tolist()):
            sequences = self._pack(item.read(block))
            counts[SPLITS[split]] += sequences.size
            counts[f"{SPLITS[split]} padding"] += int(np.count_nonzero(sequences == self.pad_id))
            yield split, sequences

    def cache_key(self, item: Blocks) -> list[int]:
        return [self.seq_len, *item.entries["checksum"].tolist()]

    def _pack(self, tokens: np.ndarray) -> np.ndarray:
        """Returns [sequences, seq_len] flagged ids that hold each of a block's tokens once."""
        cuts = self._sentence_cuts(tokens)
        document_starts = np.flatnonzero(tokens[cuts[:-1]] & store.FIRST).tolist()
        text = tokens & ~store.FIRST
        text[cuts[:-1]] |= store.WORD | store.SENTENCE
        frame, second = self.frame, store.SECOND * self.frame.second_type
        cls, sep = frame.cls_id | store.SPECIAL | store.FIRST, frame.sep_id | store.SPECIAL
        choose, examples = random.Random(0), list(_fill(cuts, document_starts, self.seq_len, frame))
        sequences = np.full((len(examples), self.seq_len), self.pad_id, np.int32)
        for sequence, ranges in zip(sequences, examples, strict=True):
            parts: list[Any] = []
            for first, end in ranges:  # An example of two sentences or more becomes a pair.
                middle = choose.randrange(first + 1, end) if end - first > 1 else end
                parts += [[cls], text[cuts[first] : cuts[middle]]]
                if middle < end:
                    parts += [[sep] * frame.separators, text[cuts[middle] : cuts[end]] | second]
                parts.append([sep | second * (middle < end)])
            filled = np.concatenate(parts)
            sequence[: len(filled)] = filled
        return sequences

    def _sentence_cuts(self, tokens: np.ndarray) -> list[int]:
        """Returns the sentences' bounds. One that is too long is cut, between words if possible."""
        longest = self.seq_len - self.frame.added()
        starts = np.append(np.flatnonzero(tokens & store.SENTENCE), len(tokens))
        extra = []
        for index in np.flatnonzero(np.diff(starts) > longest):
            start, end = int(starts[index]), int(starts[index + 1])
            while end - start > longest:
                ahead = tokens[start + 1 : start + longest + 1]
                places = np.flatnonzero(ahead & store.WORD)
                if not len(places) and self.continues_character is not None:
                    places = np.flatnonzero(~self.continues_character[ahead & store.ID_MASK])
                start += int(places[-1]) + 1 if len(places) else longest
                extra.append(start)
        return sorted(starts.tolist() + extra)


def _fill(
    cuts: list[int], document_starts: list[int], seq_len: int, frame: Frame
) -> Iterator[list[tuple[int, int]]]:
    """Yields each sequence's examples, as ranges of sentences.

    The room that an example leaves goes to the document whose next sentence fills it best. So
    sequences are nearly full, and no sentence is cut to fill one.
    """
    waiting: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    lengths = 0  # Bit n is set while a document's next sentence has n tokens.

    def wait(first: int, document_end: int) -> None:
        nonlocal lengths
        length = cuts[first + 1] - cuts[first]
        waiting[length].append((first, document_end))
        lengths |= 1 << length

    for document in zip(document_starts, [*document_starts[1:], len(cuts) - 1], strict=True):
        wait(*document)
    while lengths:
        examples, room = [], seq_len
        while room > frame.added() and (fitting := lengths & ((2 << room - frame.added()) - 1)):
            length = fitting.bit_length() - 1
            first, document_end = waiting[length].pop()
            if not waiting[length]:
                lengths ^= 1 << length
            limit = cuts[first] + room - frame.added(is_pair=True)
            end = max(bisect.bisect_right(cuts, limit, first, document_end + 1) - 1, first + 1)
            examples.append((first, end))
            room -= cuts[end] - cuts[first] + frame.added(is_pair=end - first > 1)
            if end < document_end:
                wait(end, document_end)
        yield examples
