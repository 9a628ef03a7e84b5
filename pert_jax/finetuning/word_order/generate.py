"""Makes word order examples from correct text."""

import dataclasses
import functools
import itertools
import random
import re
from collections.abc import Iterable, Iterator

import numpy as np
import regex
import rjieba

from pert_jax.finetuning.tagging import Sentence
from pert_jax.finetuning.word_order import swaps
from pert_jax.runtime.console import say
from pert_jax.tokenization import boundaries

_LEFT_CORRECT = 0.2
# This counts UTF-8 bytes, which weigh scripts about as tokens do: 53 Han characters, or 30 words.
_LONGEST_PIECE = 160
_ATTEMPTS = 20
_CLAUSE_END = re.compile(r"[，；：]|[,;:](?: +|(?=[\u4e00-\u9fff]))")
_LETTER = r"[[\p{L}\p{N}\p{M}]--\p{Han}]"
# "don't", "well-known" and "3.5" move whole. Punctuation between words never moves.
_WORD = regex.compile(rf"(?V1)\p{{Han}}+|{_LETTER}+(?:[-'’.,:/_]{_LETTER}+)*")
_HAN_RUN = regex.compile(r"\p{Han}{2}")
_LONGEST_CHUNK = 3  # Words
_DISTANCES = (1, 1, 1, 2, 2, 2, 3, 3, 4, 5)  # Words that a moved one passes
# Writers most often misplace a connective, an adverb, or a word of time or quantity.
_OFTEN_MOVED = ("c", "d", "ad", "m", "t", "b")  # jieba's parts of speech
_CONNECTIVE = re.compile("不仅|不但|不只|虽然|尽管|如果|只要|只有|不管|无论|即使|由于|因为")
_JOINER = re.compile("[、和并与]")
_RISING = re.compile(
    r"(?:不仅|不但|不只)([^，。；]{2,24})，(?:而且|并且|甚至|更|还|也)+([^，。；！？]{2,24})(?=[，。；])"
)
_USES_PATTERN = 0.6  # How often a sentence that allows one of the rarer errors gets it

Chunks = tuple[int, int, int, int]  # Two chunks, each as its start and end in the text
Words = list[list[int]]  # Each word's start and end


@dataclasses.dataclass(frozen=True)
class Correct:
    """A sentence in the right order, which training disorders anew in each epoch."""

    text: str
    document: int
    is_natural: bool = False

    def __str__(self) -> str:
        return repr(self.text[:80])

    @functools.cached_property
    def _words(self) -> np.ndarray:
        return word_spans(self.text).astype(np.int16)

    def shuffled(self, rng: random.Random) -> swaps.Shuffled:
        text, words = self.text, self._words.tolist()
        attempts = _ATTEMPTS if len(words) > 1 and rng.random() >= _LEFT_CORRECT else 0
        choose = _natural_error if self.is_natural else _adjacent_error
        for _ in range(attempts):
            if (chunks := choose(text, words, rng)) and (wrong := exchanged(text, *chunks)):
                a, b, c, d = chunks
                gap = [a + d - c, a + d - b] if text[b:c].strip() else [a + d - c]
                sentence = Sentence.from_text(wrong, edges := (a, *gap, d))
                swap = tuple(sentence.bounds[:, 0].searchsorted(edges).tolist())
                return swaps.Shuffled(sentence, (swap,), text)
        return swaps.Shuffled(Sentence.from_text(text), (), text)


def _adjacent_error(text: str, words: Words, rng: random.Random) -> Chunks | None:
    """Draws two short chunks, anywhere. Returns None if this draw does not fit."""
    left, right = rng.randint(1, _LONGEST_CHUNK), rng.randint(1, _LONGEST_CHUNK)
    if left + right > len(words):
        return None
    return _side_by_side(text, words, rng.randint(0, len(words) - left - right), left, right)


def _natural_error(text: str, words: Words, rng: random.Random) -> Chunks | None:
    """Draws two clauses or two listed verbs to exchange, or else one word to misplace."""
    if (rising := _RISING.search(text)) and rng.random() < _USES_PATTERN:
        return (*rising.span(1), *rising.span(2))
    spelt, part_of_speech = [text[a:b] for a, b in words], dict(rjieba.tag(text))
    parts = [part_of_speech.get(word, "") for word in spelt]
    verbs = [words[n] for n, part in enumerate(parts) if part in ("v", "vn") and spelt[n][1:]]
    listed = [
        (*x, *y) for x, y in itertools.pairwise(verbs) if _JOINER.fullmatch(text[x[1] : y[0]])
    ]
    if listed and rng.random() < _USES_PATTERN:
        a, b, c, d = rng.choice(listed)
        return a, b, c, d
    likely = [n for n, word in enumerate(spelt) if _CONNECTIVE.fullmatch(word)]
    likely = likely or [n for n, part in enumerate(parts) if part in _OFTEN_MOVED and spelt[n][1:]]
    word = rng.choice(likely if likely and rng.random() < _USES_PATTERN else range(len(words)))
    distance = rng.choice(_DISTANCES)
    if rng.random() < 0.5:
        return _side_by_side(text, words, word, 1, distance)
    return _side_by_side(text, words, word - distance, distance, 1)


def _side_by_side(text: str, words: Words, first: int, left: int, right: int) -> Chunks | None:
    """Returns `left` words and the next `right`, if they exist with no punctuation among them."""
    run = words[first : first + left + right]
    if first < 0 or len(run) < left + right:
        return None
    if any(text[a[1] : b[0]].strip() for a, b in itertools.pairwise(run)):
        return None
    return run[0][0], run[left - 1][1], run[left][0], run[-1][1]


def word_spans(text: str) -> np.ndarray:
    """Returns [words, 2] offsets. Chinese words are the segmenter's."""
    spans = [match.span() for match in _WORD.finditer(text)]
    if _HAN_RUN.search(text):
        starts, runs, spans = boundaries.word_starts(boundaries.CodedText(text)).tolist(), spans, []
        for start, end in runs:
            cuts = [i for i in range(start + 1, end) if starts[i] and _HAN_RUN.match(text, i - 1)]
            spans += itertools.pairwise([start, *cuts, end])
    return np.array(spans, np.int32).reshape(-1, 2)


def exchanged(text: str, a: int, b: int, c: int, d: int) -> str | None:
    """Exchanges text[a:b] and text[c:d]. Returns None if that changes nothing or fuses words."""
    parts = [text[:a], text[c:d], text[b:c], text[a:b], text[d:]]
    changed, seams = "".join(parts), itertools.pairwise(filter(None, parts))
    is_void = changed.casefold() == text.casefold() or any(swaps.would_fuse(*x) for x in seams)
    return None if is_void else changed


Example = Correct | swaps.Shuffled


def with_fixed_swap(example: Example) -> swaps.Shuffled:
    """The same sentence gets the same swap in every run, so scores can be compared."""
    if isinstance(example, Correct):
        return example.shuffled(random.Random(example.text))
    return example


def with_fixed_swaps(examples: Iterable[Example]) -> list[swaps.Shuffled]:
    return list(map(with_fixed_swap, examples))


def sample_sentences(
    documents: Iterable[str], limit: int, name: str, is_natural: bool = False
) -> list[Correct]:
    """Returns up to `limit` distinct sentences, by reservoir sampling, in the corpus's order."""
    rng = random.Random(0)
    kept: list[tuple[int, int, str]] = []
    count = 0
    for number, document in enumerate(documents):
        for start, end in itertools.pairwise([*piece_starts(document), len(document)]):
            if not (text := document[start:end].strip()):
                continue
            if count < limit:
                kept.append((count, number, text))
            elif (slot := rng.randint(0, count)) < limit:
                kept[slot] = (count, number, text)
            count += 1
    if count > limit:
        say(f"{name} has {count:,} sentences: an even sample of {limit:,} is used.")
    distinct = {text: number for _, number, text in sorted(kept)}
    usable = [Correct(text, n, is_natural) for text, n in distinct.items() if _has_two_words(text)]
    if left_out := len(kept) - len(usable):
        say(f"{name}: {left_out:,} sentences are repeats or have one word, and are left out.")
    return usable


def piece_starts(text: str) -> Iterator[int]:
    """Yields where sentences start. A long one is cut further, after a comma if it has one."""
    for start, end in itertools.pairwise([*boundaries.sentence_starts(text).tolist(), len(text)]):
        yield start
        while (stop := start + _fitting(text[start : min(end, start + _LONGEST_PIECE)])) < end:
            if text[stop:end].isspace():
                break
            clauses = [match.end() for match in _CLAUSE_END.finditer(text, start, stop)]
            start = clauses[-1] if clauses else text.rfind(" ", start, stop) + 1 or stop
            yield start


def breaks(sentence: Sentence) -> list[int]:
    """Returns the words at which a long input is cut into pieces like those of training."""
    if _fitting(sentence.text) == len(sentence.text):
        return []
    return sentence.bounds[:, 0].searchsorted(list(piece_starts(sentence.text))).tolist()


def _fitting(text: str) -> int:
    """Returns how many of the text's characters fit in a piece."""
    return len(text.encode(errors="replace")[:_LONGEST_PIECE].decode(errors="ignore"))


def _has_two_words(text: str) -> bool:
    first = _WORD.search(text)
    return bool(first and (_WORD.search(text, first.end()) or _HAN_RUN.search(text)))
