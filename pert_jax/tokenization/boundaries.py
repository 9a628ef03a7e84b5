"""Where words and sentences start, as one flag per character. Token ids never depend on these."""

import functools
import re
from collections.abc import Sequence

import numpy as np
import regex

_SPACE, _LETTER, _HAN, _SYMBOL, _MARK = range(5)
_CLASS_PATTERNS = {
    _SYMBOL: r"[\p{P}\p{S}]+",
    _HAN: r"\p{Han}+",
    _MARK: r"[\p{M}\u00ad\u200c\u200d]+",
    _SPACE: r"[\s\p{Cc}\u200b\ufeff]+",
}
_PLANES_IN_USE = ((0, 0x40000), (0xE0000, 0xF0000))  # The rest are empty or private.
_HAN_CHARACTER = regex.compile(r"\p{Han}")
# These scripts and marks are written without spaces.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffef]")
_SENTENCE_END = re.compile(
    r"""[\n。！？.!?]
    (?: (?<=\n)
      | (?<=[。！？]) [。！？”’」』）》]*
      | (?<=[!?]) (?=[\u4e00-\u9fff])
      | (?<!\b[A-Z]\.) (?<!\b(?:Mr|Ms|Dr|St|Jr|Mt|No|vs)\.) (?<!\bMrs\.) (?<!\.[a-z]\.)
        ["”’')\]]* [^\S\n]+ (?=["“‘'(\[]?[A-ZÀ-ÞА-Я\u4e00-\u9fff])
    )""",
    re.VERBOSE,
)


class CodedText:
    """Holds a text's code points, with a final newline, so that it is converted only once."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.codes = np.frombuffer(f"{text}\n".encode("utf-32-le"), np.uint32)

    @functools.cached_property
    def classes(self) -> np.ndarray:
        return _character_classes()[self.codes]


def word_starts(coded: CodedText, given: np.ndarray | None = None) -> np.ndarray:
    """Returns [characters] bool. Spaces, punctuation and a change of script separate words.

    Runs of Han characters are segmented by jieba, or at the offsets in `given`.
    """
    text, classes = coded.text, coded.classes[:-1]
    before = np.concatenate([[_SPACE], classes])[:-1]
    starts = (classes != before) | (classes == _SYMBOL)
    starts &= (classes != _MARK) & ~((before == _MARK) & (classes == _LETTER))
    within_han = (classes == _HAN) & (before == _HAN)
    if given is not None:
        starts[given[given < len(text)]] = True
    elif within_han.any():
        cuts = _jieba_cuts(text)
        starts[cuts] |= within_han[cuts]
    return starts & (classes != _SPACE)


def past_spaces(coded: CodedText, offsets: np.ndarray) -> np.ndarray:
    """Moves each offset that is on a space to the next word, or to its line's end."""
    if not (coded.classes[offsets] == _SPACE).any():
        return offsets
    stops = np.flatnonzero((coded.classes != _SPACE) | (coded.codes == ord("\n")))
    return stops[np.searchsorted(stops, offsets)]


def sentence_starts(text: str) -> np.ndarray:
    """Returns the offsets at which sentences start, ascending. Every line starts one."""
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    return np.array([0, *(end for end in ends if end < len(text))], np.int64)


def join_words(words: Sequence[str]) -> tuple[str, list[int]]:
    """Writes words as running text, with no space beside Chinese. Also gives each one's offset."""
    parts: list[str] = []
    offsets, length = [], 0
    for word in words:
        if parts and word and not (_UNSPACED.match(parts[-1][-1]) or _UNSPACED.match(word)):
            parts.append(" ")
            length += 1
        offsets.append(length)
        if word:
            parts.append(word)
            length += len(word)
    return "".join(parts), offsets


def remove_separators(text: str, separator: str) -> tuple[str, np.ndarray]:
    """Turns text that the user segmented back into running text and its words' offsets."""
    lines, offsets, length = [], [], 0
    for line in text.split("\n"):
        words = line.split(separator)
        if separator.isspace():
            line, starts = join_words(words)
        else:
            line, starts = "".join(words), np.cumsum([0, *map(len, words[:-1])]).tolist()
        lines.append(line)
        offsets += [length + start for start in starts]
        length += len(line) + 1
    return "\n".join(lines), np.array(offsets, np.int64)


def _jieba_cuts(text: str) -> np.ndarray:
    import rjieba  # It loads its dictionary, which English has no need to wait for.

    # Each line is cut alone, so that the English lines of a mixed corpus cost nothing.
    lengths: list[int] = []
    for line in text.split("\n"):
        has_han = not line.isascii() and _HAN_CHARACTER.search(line)
        lengths += map(len, rjieba.cut(line)) if has_han else [len(line)]
        lengths.append(1)
    cuts = np.cumsum(lengths)
    return cuts[cuts < len(text)]


@functools.cache
def _character_classes() -> np.ndarray:
    """Returns [code points] uint8."""
    every = np.arange(0x110000, dtype=np.uint32).tobytes().decode("utf-32-le", "surrogatepass")
    classes = np.full(len(every), _LETTER, np.uint8)
    for kind, pattern in _CLASS_PATTERNS.items():
        for start, end in _PLANES_IN_USE:
            for match in regex.finditer(pattern, every, pos=start, endpos=end):
                classes[match.start() : match.end()] = kind
    return classes
