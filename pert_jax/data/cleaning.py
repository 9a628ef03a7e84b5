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

# MinHash of 5-grams of tokens, which suits Chinese too. Two documents are near copies if any band
# is equal: that happens to 98% of the pairs that share 75% of their 5-grams, and 1% at 30%.
_GRAM, _BANDS, _BAND_SIZE = 5, 20, 6
_LENGTH, _IS_HELD_OUT, _IS_EXCLUDED, _DIGEST, _FIRST_BAND = range(5)  # A description's columns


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
    tokens: np.ndarray, is_held_out: np.ndarray, is_excluded: np.ndarray, digests: Sequence[int]
) -> np.ndarray:
    """Returns [documents, columns] uint64, for the flagged `tokens` of whole documents."""
    bounds = np.append(np.flatnonzero(tokens & store.FIRST), len(tokens))
    lengths = np.diff(bounds)
    # Zeros fill a document that is too short for one 5-gram.
    filled = np.maximum(lengths, _GRAM)
    ids = (tokens & store.ID_MASK).astype(np.uint64) + np.uint64(1)
    padded = np.insert(ids, np.repeat(bounds[1:], filled - lengths), 0)
    spanning = (np.cumsum(filled)[:-1, None] - np.arange(1, _GRAM)).ravel()  # Over two documents
    grams = np.delete(window_hashes(padded, _GRAM), spanning)
    starts = np.append(0, np.cumsum(filled - _GRAM + 1)).astype(np.uint64)
    signatures = rensa.RMinHash.digest_matrix_from_flat_token_hashes(
        grams, starts, _BANDS * _BAND_SIZE, 0
    )
    flat = np.array(signatures.to_rows(), np.uint64).ravel()
    bands = window_hashes(flat, _BAND_SIZE)[::_BAND_SIZE].reshape(-1, _BANDS)
    facts = [lengths, is_held_out, is_excluded, digests]
    return np.column_stack([*(np.array(each, np.uint64) for each in facts), bands])


def decide(descriptions: Blocks, deduplicate: str) -> tuple[list[np.ndarray], list[int]]:
    """Returns each block's [documents] `Fate`, and the number of tokens that it keeps."""
    with _columns(descriptions) as (column, counts):
        fates = column(_IS_HELD_OUT).astype(np.uint8)
        fates[column(_IS_EXCLUDED) > 0] = Fate.EXCLUDED
        if deduplicate != "none":
            fates[_repeats(column(_DIGEST)) & (fates < Fate.EXCLUDED)] = Fate.EXACT_COPY
            kept = np.flatnonzero(fates < Fate.EXCLUDED)
            for number in with_progress(range(_BANDS), "compare", "bands", _BANDS):
                band = column(_FIRST_BAND + number)[kept]
                if deduplicate == "near":
                    fates[kept[_repeats(band)]] = Fate.NEAR_COPY
                else:
                    held = np.flatnonzero(fates[kept] == Fate.HELD_OUT)
                    fates[kept[held[_are_repeated(band[held], band)]]] = Fate.MOVED_TO_TRAINING
        lengths = column(_LENGTH) * (fates < Fate.EXCLUDED)
    ends = np.cumsum(counts)[:-1]
    return np.split(fates, ends), [int(each.sum()) for each in np.split(lengths, ends)]


@contextlib.contextmanager
def _columns(descriptions: Blocks) -> Iterator[tuple[Callable[[int], np.ndarray], list[int]]]:
    """Yields a reader of one column, and each block's number of documents.

    The columns wait on the local disk, so that only one of them is in memory at a time.
    """
    width, counts = _FIRST_BAND + _BANDS, []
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
