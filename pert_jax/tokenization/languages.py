"""Tells whether texts are English or Chinese, for a model's card. It names no other language."""

import collections
from collections.abc import Iterable

import regex

_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\p{L}--\p{Han}]+", regex.V1)
_HAN, _KANA = regex.compile(r"\p{Han}"), regex.compile(r"[\p{Hiragana}\p{Katakana}]")
# They are about a sixth of English text, and rare in the languages that look like it.
_ENGLISH = ("the", "and", "of", "that", "with", "this", "you", "it", "are", "what")


def languages_of(texts: Iterable[str]) -> list[str]:
    words = collections.Counter(_WORD.findall(" ".join(texts).lower()))
    han, kana = (sum(n for word, n in words.items() if x.match(word)) for x in (_HAN, _KANA))
    found = {
        "en": sum(words[each] for each in _ENGLISH) > 0.03 * words.total(),
        "zh": han > 0.2 * words.total() and kana < 0.1 * han,  # Japanese has Han characters too.
    }
    return [language for language, is_found in found.items() if is_found]
