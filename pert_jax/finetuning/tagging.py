"""Tasks with one tag a word. The tag sits on the word's first token, and is read in windows."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import regex

from pert_jax.finetuning.features import by_example, windows
from pert_jax.finetuning.scores import log_softmax
from pert_jax.finetuning.task import IGNORED, Examples, Feature, Features, Logits, Predictions, Task
from pert_jax.runtime.console import with_progress
from pert_jax.runtime.spool import chunked
from pert_jax.tokenization import boundaries
from pert_jax.tokenization.tokenizer import Tokenizer, Tokens

_SENTENCES_AT_ONCE = 4096  # This bounds the memory that the tokenizer's own results take.
# As BERT splits text: a Han character or a punctuation mark stands alone.
_ALONE = r"\p{Han}\p{P}!-/:-@\[-`{-~"
_WORD = regex.compile(rf"[{_ALONE}]\p{{M}}*|[^\s{_ALONE}]+")


@dataclasses.dataclass(frozen=True, eq=False)
class Sentence:
    """A text and its words."""

    text: str
    bounds: np.ndarray  # [words, 2] int32: each word's start and end in the text
    came_as_words: bool = False

    @classmethod
    def from_text(cls, text: str, cuts: Iterable[int] = ()) -> "Sentence":
        """No word runs across one of the offsets in `cuts`."""
        edges = itertools.pairwise([0, *sorted(cuts), len(text)])
        spans = [match.span() for a, b in edges for match in _WORD.finditer(text, a, b)]
        flat = np.fromiter(itertools.chain.from_iterable(spans), np.int32, 2 * len(spans))
        return cls(text, flat.reshape(-1, 2))

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "Sentence":
        text, starts = boundaries.join_words(words)
        bounds = np.array([starts, list(map(len, words))], np.int32).T.cumsum(1, dtype=np.int32)
        return cls(text, bounds, came_as_words=True)

    @classmethod
    def from_input(cls, value: Any) -> "Sentence | None":
        """Returns None unless the value is a string or a list of words."""
        if isinstance(value, str):
            return cls.from_text(value)
        is_words = isinstance(value, list | tuple) and all(isinstance(x, str) for x in value)
        return cls.from_words(value) if is_words else None

    def __len__(self) -> int:
        return len(self.bounds)

    @property
    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in self.bounds.tolist()]

    def characters(self, start: int, end: int) -> tuple[int, int]:
        """Returns the offsets in the text of the words `start` to `end - 1`."""
        return int(self.bounds[start, 0]), int(self.bounds[end - 1, 1])

    def word_at(self, offset: int) -> int:
        """Returns the index of the first word that starts at or after a character."""
        return int(self.bounds[:, 0].searchsorted(offset))


@dataclasses.dataclass(frozen=True)
class Alignment:
    """A sentence's tokens. The model sees only the words that have one: the visible words."""

    ids: np.ndarray  # [tokens]
    words: np.ndarray  # [visible] Each one's index in the sentence
    firsts: np.ndarray  # [visible] Its first token
    ends: np.ndarray  # [visible] The index after the last word that its tokens touch

    def visible(self, *edges: int) -> list[int]:
        """Turns boundaries between the sentence's words into boundaries between visible ones."""
        return self.words.searchsorted(edges).tolist()

    def word_span(self, start: int, end: int) -> tuple[int, int]:
        """Turns a span of visible words into a span of the sentence's words."""
        return int(self.words[start]), int(self.ends[end - 1])


@dataclasses.dataclass(frozen=True)
class Window(Feature):
    alignment: Alignment
    start: int  # The sentence's token that follows the first special one


class TaggingTask(Task):
    """Each example has a `sentence`."""

    input_forms = "a string or a list of words"
    longest_window = 512

    @abc.abstractmethod
    def may_follow(self, before: str | None, after: str | None) -> bool:
        """Returns whether two tags may be neighbours. None stands before and after the sentence."""

    @abc.abstractmethod
    def gold_tags(self, example: Any, alignment: Alignment) -> list[str] | None:
        """Returns the tags of the visible words, or None if the example is unlabelled."""

    @abc.abstractmethod
    def prediction_from(
        self, sentence: Sentence, alignment: Alignment, tags: list[str], probabilities: np.ndarray
    ) -> dict[str, Any]:
        """Each visible word has one of the `tags`, and that tag's probability."""

    def window_breaks(self, sentence: Sentence) -> list[int]:
        """Returns the words before which a window must end."""
        return []

    def features(self, examples: Examples) -> Features:
        features, frame = [], self.tokenizer.frame
        aligned = _align([example.sentence for example in examples], self.tokenizer)
        counted = with_progress(aligned, "tokenise", "sentences", len(examples))
        for number, (example, alignment) in enumerate(zip(examples, counted, strict=True)):
            length = len(alignment.ids)
            targets = np.full(length, IGNORED, np.int32)
            if tags := self.gold_tags(example, alignment):
                targets[alignment.firsts] = [self.label_index.get(tag, IGNORED) for tag in tags]
            cuts = []
            if breaks := self.window_breaks(example.sentence):
                edges = np.append(alignment.firsts, length)[alignment.visible(*breaks)]
                cuts = sorted(set(edges.tolist()) - {0, length})
            size = self.seq_len - frame.added()
            for left, right in itertools.pairwise([0, *cuts, length]):
                for start, end in windows(right - left, size, self.options.stride):
                    part = slice(left + start, left + end)
                    ids, types = frame(alignment.ids[part])
                    framed = np.full(len(ids), IGNORED, np.int32)
                    framed[1:-1] = targets[part]
                    features.append(Window(number, ids, types, framed, alignment, part.start))
        return features

    def decode(self, examples: Examples, features: Features, logits: Logits) -> Predictions:
        predictions = []
        groups = by_example(len(examples), features, logits)
        for example, group in zip(examples, groups, strict=True):
            alignment = group[0][0].alignment
            merged = np.zeros((len(alignment.ids), len(self.labels)))
            margins = np.full(len(alignment.ids), -1)
            for window, values in group:
                # A token is read from the window that gives it most context on its poorer side.
                inside = np.arange(len(window.input_ids) - 2)
                margin = np.minimum(inside, inside[::-1])
                better = inside[margin > margins[window.start + inside]]
                merged[window.start + better] = values[better + 1]
                margins[window.start + better] = margin[better]
            log_probabilities = log_softmax(merged[alignment.firsts])
            path = _viterbi(log_probabilities, self._transitions)
            tags = [self.labels[index] for index in path]
            chances = np.exp(log_probabilities[range(len(path)), path])
            predictions.append(self.prediction_from(example.sentence, alignment, tags, chances))
        return predictions

    @functools.cached_property
    def _transitions(self) -> np.ndarray:
        """Returns [before, after]: 0 if allowed, or -inf. The last state is a sentence's edge."""
        states = [*self.labels, None]
        allowed = [[self.may_follow(before, after) for after in states] for before in states]
        return np.where(allowed, 0.0, -np.inf)


def _viterbi(log_probabilities: np.ndarray, transitions: np.ndarray) -> list[int]:
    """Returns the likeliest valid label of each word, given [words, labels]."""
    path = log_probabilities.argmax(-1).tolist()
    if not path or not transitions[[-1, *path], [*path, -1]].any():
        return path
    best, pointers = transitions[-1, :-1] + log_probabilities[0], []
    for row in log_probabilities[1:]:
        options = best[:, None] + transitions[:-1, :-1]
        pointers.append(options.argmax(0))
        best = options.max(0) + row
    path = [int((best + transitions[:-1, -1]).argmax())]
    for pointer in reversed(pointers):
        path.append(int(pointer[path[-1]]))
    return path[::-1]


def _align(sentences: list[Sentence], tokenizer: Tokenizer) -> Iterator[Alignment]:
    for batch in chunked(sentences, _SENTENCES_AT_ONCE):
        if tokenizer.is_wordpiece:  # It ignores spaces, so they cost nothing.
            batch = [_spaced(s, np.arange(1, len(s))) if s.came_as_words else s for s in batch]
        every = tokenizer.tokenize([sentence.text for sentence in batch])
        yield from map(_align_one, batch, every, itertools.repeat(tokenizer))


def _align_one(sentence: Sentence, tokens: Tokens, tokenizer: Tokenizer) -> Alignment:
    # These are, for each token, the first word that it touches and the word after the last.
    first = sentence.bounds[:, 1].searchsorted(tokens.offsets[:, 0], "right")
    after = sentence.bounds[:, 0].searchsorted(tokens.offsets[:, 1])
    if sentence.came_as_words and (after - first > 1).any():
        # Given words each need a token. Raw text keeps the ids that it has everywhere else.
        joined = [np.arange(a + 1, b) for a, b in zip(first, after, strict=True)]
        spaced = _spaced(sentence, np.unique(np.concatenate(joined)))
        if spaced.text != sentence.text:
            return _align_one(spaced, tokenizer.tokenize([spaced.text])[0], tokenizer)
    touching = np.flatnonzero(after > first)
    owners = first[touching]
    is_edge = np.ones(len(owners) + 1, bool)
    is_edge[1:-1] = owners[1:] != owners[:-1]
    firsts = touching[is_edge[:-1]]
    words, ends = first[firsts], after[touching[is_edge[1:]]]
    # A token of bytes may hold the end of one character and the start of the next.
    ends[:-1] = np.minimum(ends[:-1], words[1:])
    return Alignment(tokens.ids, words, firsts, ends)


def _spaced(sentence: Sentence, words: np.ndarray) -> Sentence:
    """Puts a space before each of `words` that has none."""
    bounds = sentence.bounds
    words = words[bounds[words, 0] == bounds[words - 1, 1]]
    edges = itertools.pairwise([0, *bounds[words, 0].tolist(), len(sentence.text)])
    shifts = words.searchsorted(np.arange(len(bounds)), "right")
    return Sentence(" ".join(sentence.text[a:b] for a, b in edges), bounds + shifts[:, None], True)
