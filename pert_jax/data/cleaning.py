"""Decides which documents a preparation drops, and which it may hold out.

Workers describe each document by a few numbers. One process then compares those, a column at a
time, and always keeps the earliest copy. So the result does not depend on how the work was shared.
"""

import contextlib
import enum
import pathlib
import tempfile
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import rensa

from pert_jax.data import store
from pert_jax.data.exclusion import window_hashes
from pert_jax.data.store import Blocks
from pert_jax.runtime.console import with_progress

# MinHash of 5-grams of tokens, which suits Chinese too. Two documents are candidates if any band is
# equal: that happens to 98% of the pairs that share 75% of their 5-grams, and 1% at 30%.
_GRAM, _BANDS, _BAND_SIZE = 5, 20, 6
_NEAR = 0.65  # Candidates are near copies if their signatures agree in this share of the places.
_LENGTH, _IS_HELD_OUT, _IS_EXCLUDED, _DIGEST, _FIRST_BAND = range(5)  # A description's columns
# The last columns hold a byte of each place in the signature, eight to a column.
_SKETCH = range(_FIRST_BAND + _BANDS, _FIRST_BAND + _BANDS + _BANDS * _BAND_SIZE // 8)
Column = Callable[[int], np.ndarray]


class Fate(enum.IntEnum):
    """What becomes of a document. From `EXCLUDED` on, it is dropped."""

    TRAINED = 0
    HELD_OUT = 1
    MOVED_TO_TRAINING = 2
    EXCLUDED = 3
    EXACT_COPY = 4
    NEAR_COPY = 5


REASONS = {
    Fate.EXCLUDED: "dropped, because they share a passage with data.exclude",
    Fate.EXACT_COPY: "dropped, because they are exact copies of earlier ones",
    Fate.NEAR_COPY: "dropped, because they are near copies of earlier ones",
    Fate.MOVED_TO_TRAINING: "trained on and not held out, because they have near copies",
}


def describe(
    tokens: np.ndarray,
    is_held_out: np.ndarray,
    is_excluded: np.ndarray,
    digests: Sequence[int],
    deduplicate: str,
) -> np.ndarray:
    """Returns [documents, columns] uint64, for the flagged `tokens` of whole documents."""
    bounds = np.append(np.flatnonzero(tokens & store.FIRST), len(tokens))
    facts = [np.array(x, np.uint64) for x in (np.diff(bounds), is_held_out, is_excluded, digests)]
    if deduplicate == "none":
        return np.column_stack(facts)
    flat = _signatures(tokens & store.ID_MASK, bounds).ravel()
    bands = window_hashes(flat, _BAND_SIZE)[::_BAND_SIZE].reshape(-1, _BANDS)
    sketches = flat.astype(np.uint8).view("<u8").reshape(-1, len(_SKETCH))
    return np.column_stack([*facts, bands, sketches])


def _signatures(ids: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Returns the [documents, places] MinHash of the ids between each two bounds."""
    # Zeros fill a document that is too short for one 5-gram.
    filled = np.maximum(lengths := np.diff(bounds), _GRAM)
    padded = np.insert((ids + 1).astype(np.uint64), np.repeat(bounds[1:], filled - lengths), 0)
    spanning = (np.cumsum(filled)[:-1, None] - np.arange(1, _GRAM)).ravel()  # Over two documents
    grams = np.delete(window_hashes(padded, _GRAM), spanning)
    starts = np.append(0, np.cumsum(filled - _GRAM + 1)).astype(np.uint64)
    found = rensa.RMinHash.digest_matrix_from_flat_token_hashes(
        grams, starts, _BANDS * _BAND_SIZE, 0
    )
    return np.array(found.to_rows(), np.uint64)


def decide(descriptions: Blocks, deduplicate: str) -> tuple[list[np.ndarray], list[int]]:
    """Returns each block's [documents] `Fate`, and the number of tokens that it keeps."""
    width = _FIRST_BAND if deduplicate == "none" else _SKETCH.stop
    with _columns(descriptions, width) as (column, counts):
        fates = column(_IS_HELD_OUT).astype(np.uint8)
        fates[column(_IS_EXCLUDED) > 0] = Fate.EXCLUDED
        if deduplicate != "none":
            fates[_repeats(column(_DIGEST)) & (fates < Fate.EXCLUDED)] = Fate.EXACT_COPY
            if deduplicate == "near":
                fates[_near_copies(column, np.flatnonzero(fates < Fate.EXCLUDED))] = Fate.NEAR_COPY
            # Any candidate is enough here, since holding out fewer documents does no harm.
            kept = np.flatnonzero(fates < Fate.EXCLUDED)
            held = np.flatnonzero(fates[kept] == Fate.HELD_OUT)
            for band in _bands(column, kept):
                fates[kept[held[_are_repeated(band[held], band)]]] = Fate.MOVED_TO_TRAINING
        lengths = column(_LENGTH) * (fates < Fate.EXCLUDED)
    ends = np.cumsum(counts)[:-1]
    return np.split(fates, ends), [int(each.sum()) for each in np.split(lengths, ends)]


def _near_copies(column: Column, kept: np.ndarray) -> np.ndarray:
    """Returns those of the `kept` documents that are near an earlier one."""
    pairs = np.zeros((0, 2), np.int64)  # Each candidate, with the first document that has its band
    for band in _bands(column, kept):
        _, firsts, groups = np.unique(band, return_index=True, return_inverse=True)
        found = np.column_stack([kept, kept[firsts[groups]]])
        pairs = np.unique(np.vstack([pairs, found[found[:, 0] != found[:, 1]]]), axis=0)
    agreeing = np.zeros(len(pairs), np.int64)
    for number in _SKETCH:
        places = column(number).view(np.uint8).reshape(-1, 8)
        agreeing += (places[pairs[:, 0]] == places[pairs[:, 1]]).sum(1)
    return pairs[agreeing >= _NEAR * _BANDS * _BAND_SIZE, 0]


def _bands(column: Column, documents: np.ndarray) -> Iterator[np.ndarray]:
    for number in with_progress(range(_BANDS), "compare", "bands", _BANDS):
        yield column(_FIRST_BAND + number)[documents]


@contextlib.contextmanager
def _columns(descriptions: Blocks, width: int) -> Iterator[tuple[Column, list[int]]]:
    """Yields a reader of one column, and each block's number of documents.

    The columns wait on the local disk, so that only one of them is in memory at a time.
    """
    counts = []
    with tempfile.TemporaryDirectory() as scratch:
        names = [pathlib.Path(scratch, str(number)) for number in range(width)]
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(name.open("wb")) for name in names]
            for number in with_progress(range(len(descriptions)), "collect", "blocks"):
                rows = descriptions.read(number).view("<u8").reshape(-1, width)
                counts.append(len(rows))
                for file, values in zip(files, rows.T, strict=True):
                    file.write(values.tobytes())
        yield lambda number: np.fromfile(names[number], "<u8"), counts


def _repeats(values: np.ndarray) -> np.ndarray:
    """Returns whether each value has occurred before."""
    found = np.ones(len(values), bool)
    found[np.unique(values, return_index=True)[1]] = False
    return found


def _are_repeated(some: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns whether each of `some` occurs more than once in `values`."""
    ordered = np.sort(values)
    return ordered.searchsorted(some, "right") - ordered.searchsorted(some) > 1
