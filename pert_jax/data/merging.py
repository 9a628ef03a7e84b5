"""The second pass of a preparation: cuts the stream of tokens into blocks at fixed places.

So a store's bytes do not depend on its source's format, nor on how the first pass was shared out.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from pert_jax.data import blocks, store
from pert_jax.data.blocks import Blocks, Entries
from pert_jax.data.tokenizing import HELD_OUT
from pert_jax.runtime import storage

BLOCK_TOKENS = 1 << 19  # A document belongs to the block in which it starts.
BLOCKS_PER_FILE = 64


@dataclasses.dataclass(frozen=True)
class MergedFile:
    number: int
    parts: Blocks  # Of the first pass, overlapping this file's tokens
    start: int  # The first part's place in the stream


def merged_files(parts: Blocks) -> list[MergedFile]:
    sizes = parts.entries["size"].astype(np.int64)
    ends, file_tokens = np.cumsum(sizes), BLOCK_TOKENS * BLOCKS_PER_FILE
    files = []
    for number, start in enumerate(range(0, int(ends[-1]), file_tokens)):
        first, last = ends.searchsorted([start, start + file_tokens], side="right")
        own = Blocks(parts.folder, parts.entries[first : last + 1])
        files.append(MergedFile(number, own, int(ends[first] - sizes[first])))
    return files


def merge(folder: storage.Path, file: MergedFile) -> Entries:
    """Writes the file unless it is there already."""
    record = file.parts.folder / f"merged-{file.number:05}.json"
    made_from = [file.start, file.parts.entries["checksum"].tolist()]
    return storage.remembered(
        record, lambda: blocks.write_file(folder, file.number, _blocks(file)), made_from
    )


def _blocks(file: MergedFile) -> Iterator[tuple[int, np.ndarray]]:
    for block, pieces in itertools.groupby(_pieces(file), lambda piece: piece[0]):
        if block // BLOCKS_PER_FILE == file.number:
            tokens = np.concatenate([piece for _, piece in pieces])
            is_held_out = tokens & HELD_OUT > 0
            yield 0, tokens[~is_held_out]
            yield 1, tokens[is_held_out] & ~HELD_OUT


def _pieces(file: MergedFile) -> Iterator[tuple[int, np.ndarray]]:
    """Runs of whole documents, each with the number of its block."""
    position = file.start
    for tokens in map(file.parts.read, range(len(file.parts))):
        starts = np.flatnonzero(tokens & store.FIRST)
        numbers, firsts = np.unique((position + starts) // BLOCK_TOKENS, return_index=True)
        yield from zip(numbers.tolist(), np.split(tokens, starts[firsts[1:]]), strict=True)
        position += len(tokens)
