"""Finds the documents that share a passage with some task files, so that no score is leaked."""

import dataclasses
import functools
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pert_jax.errors import InputError
from pert_jax.reading import formats, nested_text, tables
from pert_jax.reading.listing import find_files

# A passage is this many bytes of letters and digits: about ten words, or 16 Chinese characters.
_PASSAGE_BYTES = 48
_MOST_BYTES = 50 << 20  # Every worker holds eight bytes for each.
_NOT_LETTERS = re.compile(r"[\W_]+")


def window_hashes(values: np.ndarray, count: int, stride: int = 1) -> np.ndarray:
    """Returns a uint64 for each place: the hash of `count` values from there, `stride` apart."""
    places = max(len(values) - (count - 1) * stride, 0)
    hashes = np.zeros(places, np.uint64)
    for start in range(0, count * stride, stride):
        hashes += values[start : start + places]
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes


@dataclasses.dataclass(frozen=True, eq=False)
class Passages:
    hashes: np.ndarray  # Sorted and distinct

    @classmethod
    def read(cls, sources: Sequence[str], encoding: str) -> "Passages":
        """It needs no task, because it takes every column and every field as text."""
        letters = bytearray()
        for source in sources:
            for file in formats.readable(list(find_files(source)), ""):
                for text in _texts(str(file), encoding):
                    letters += _letters(text)
                    if len(letters) > _MOST_BYTES:
                        raise InputError(
                            f"data.exclude holds over {_MOST_BYTES >> 20} MB of text. Name only "
                            "the dev and test files."
                        )
        return cls(np.unique(_passage_hashes(bytes(letters))))

    @functools.cached_property
    def fingerprint(self) -> str:
        return f"{zlib.crc32(self.hashes.data):08x}" if len(self.hashes) else ""

    def are_in(self, documents: Iterable[str]) -> np.ndarray:
        """Returns whether each document has one of the passages."""

        def has_one(document: str) -> bool:
            own = _passage_hashes(_letters(document))
            return bool((self.hashes.take(self.hashes.searchsorted(own), mode="clip") == own).any())

        return np.array([len(self.hashes) > 0 and has_one(each) for each in documents], bool)


def _texts(file: str, encoding: str) -> Iterator[str]:
    source = tables.Source(file, encoding)
    if source.has_records:
        for row in tables.stream_rows(source, ()) or ():
            yield from (text for _, text in nested_text.strings_in(row.fields))
        return
    yield from source.stream()
    # In CoNLL, a sentence runs down a column, which may come after one of word numbers.
    for column in (0, 1):
        yield from ("".join(line.split(None, 2)[column : column + 1]) for line in source.stream())


def _letters(text: str) -> bytes:
    """Task files are often tokenised or lower-cased, so spacing, case and punctuation go."""
    return _NOT_LETTERS.sub("", unicodedata.normalize("NFKC", text).casefold()).encode()


def _passage_hashes(letters: bytes) -> np.ndarray:
    # The eight bytes from each place on are read as one number.
    words = np.ndarray(max(len(letters) - 7, 0), "<u8", letters, strides=1)
    return window_hashes(words, _PASSAGE_BYTES // 8, stride=8)
