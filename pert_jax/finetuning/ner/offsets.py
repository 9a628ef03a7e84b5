"""Offsets that count characters, and those of JavaScript's tools, which count UTF-16 units."""

import itertools
import re

import regex

from pert_jax.errors import InputError
from pert_jax.reading import tables
from pert_jax.tokenization import boundaries

_TWO_UNITS = re.compile("[\U00010000-\U0010ffff]")
_INSIDE_WORD = regex.compile(r"[\p{Latin}\p{Cyrillic}\p{Greek}]{2}")
Span = tuple[int, int]


def from_utf16(text: str, span: Span) -> Span:
    """In characters. An offset inside a character, or outside the text, becomes -1."""
    units = itertools.accumulate((1 + (ord(each) > 0xFFFF) for each in text), initial=0)
    places = {unit: place for place, unit in enumerate(units)}
    return places.get(span[0], -1), places.get(span[1], -1)


def cuts_a_word(text: str, span: Span) -> bool:
    return any(edge and _INSIDE_WORD.match(text, edge - 1) for edge in span)


class Doubts:
    """Weighs, over a whole file, the entities that the two ways of counting put apart."""

    def __init__(self) -> None:
        self._misfits, self._question = [0, 0], ""

    def add(self, text: str, span: Span, where: str) -> None:
        if not _TWO_UNITS.search(text, 0, span[1]):
            return
        readings = span, from_utf16(text, span)
        fits = [_is_whole_words(text, each) for each in readings]
        self._misfits = [count + (not fit) for count, fit in zip(self._misfits, fits, strict=True)]
        if not self._question or (fits == [False, True] and self._misfits[0] == 1):
            a, b = (text[start:end] if 0 <= start < end else "" for start, end in readings)
            self._question = (
                f"{where}: an entity is {a[:40]!r} if offsets count characters, and {b[:40]!r} if "
                f"they count UTF-16 units, two for an emoji. Set {tables.flag('offsets')} to "
                "characters or to utf16."
            )

    def check(self) -> None:
        """Refuses the file unless characters fit its words far better."""
        if self._question and 2 * self._misfits[0] >= self._misfits[1]:
            raise InputError(self._question)


def _is_whole_words(text: str, span: Span) -> bool:
    start, end = span
    if not 0 <= start < end <= len(text) or text[start].isspace() or text[end - 1].isspace():
        return False
    starts = boundaries.word_starts(boundaries.CodedText(text))
    return bool(starts[start] and (end == len(text) or starts[end] or text[end].isspace()))
