"""Swaps of two chunks: as tags, applied to a text, and recovered from a corrected text."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence

import regex

from pert_jax.finetuning.tagging import Sentence

LABELS = ("O", "B", "I", "E")
GAP = "G"  # A further label, for words that stay between the two chunks
# The first chunk's start, the second's start and the second's end. If words stay between them,
# the first chunk's end comes after its start.
Swap = tuple[int, ...]

_LONGEST_SWAP = 64  # Words, in a pair that is to be explained
_SPACED_LETTER = r"[[\p{L}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}]]"
_TOUCHING = regex.compile(rf"(?V1){_SPACED_LETTER}{{2}}")
_CLINGING = regex.compile(r"[,.;:!?%\p{Pe}\p{Pf}]")


@dataclasses.dataclass(frozen=True)
class Shuffled:
    """A sentence that may be out of order. Swaps count words."""

    sentence: Sentence
    swaps: tuple[Swap, ...] | None = None  # None if unknown
    corrected: str | None = None  # Known even where no swaps lead to it

    def __str__(self) -> str:
        corrected = "" if self.corrected is None else f", corrected to {self.corrected[:80]!r}"
        return repr(self.sentence.text[:80]) + corrected


def may_follow(before: str | None, after: str | None) -> bool:
    if before in ("B", "I"):
        return after in ("I", GAP, "E")
    if before == GAP:
        return after in (GAP, "E")
    return after in ("O", "B", None) or before == after == "E"


def edges(swap: Sequence[int]) -> tuple[int, int, int, int]:
    """Returns the start and the end of each chunk."""
    return swap[0], swap[1], swap[-2], swap[-1]


def from_tags(tags: Sequence[str]) -> list[Swap]:
    found = re.finditer("BI*(G*)E+", "".join(tags))
    return [tuple(sorted({*match.span(), *match.span(1)})) for match in found]


def to_tags(swaps: Iterable[Sequence[int]], length: int) -> list[str]:
    tags = ["O"] * length
    for start, gap, middle, end in map(edges, swaps):
        if start < gap and middle < end:  # A chunk may have no visible word.
            first = "B" + "I" * (gap - start - 1)
            tags[start:end] = first + GAP * (middle - gap) + "E" * (end - middle)
    return tags


def apply(sentence: Sentence, swaps: Sequence[Swap]) -> str:
    """Exchanges each pair of chunks. The spaces around them stay where they are."""
    text = sentence.text
    for start, after, middle, end in map(edges, reversed(swaps)):
        (a, b), (c, d) = sentence.characters(start, after), sentence.characters(middle, end)
        head, first, gap, second, tail = text[:a], text[a:b], text[b:c], text[c:d], text[d:]
        lead = head[len(head.rstrip()) :]
        is_clinging = (not gap and _CLINGING.match(second)) or (not lead and _CLINGING.match(first))
        if head and after == middle and is_clinging:
            # A mark such as a comma clings to whichever word comes before it.
            head, gap = head.rstrip() + gap, lead
        text = head
        for part in (second, gap, first, tail):
            text += " " + part if would_fuse(text, part) else part
    return text


def would_fuse(left: str, right: str) -> bool:
    """Returns whether two words would read as one with nothing between them."""
    return bool(_TOUCHING.match(left[-1:] + right[:1]))


def explain(
    wrong: Sentence, corrected: Sentence, with_gaps: bool = False
) -> tuple[Swap, ...] | None:
    """Returns the swaps that correct `wrong` and move fewest words, case aside, if any do."""
    codes: dict[str, str] = {}
    # A character stands for each word, so that a swap is a rotation of a string.
    ours, theirs = (
        "".join(codes.setdefault(word.casefold(), chr(len(codes))) for word in sentence.words)
        for sentence in (wrong, corrected)
    )
    if sorted(ours) != sorted(theirs):
        return None
    # A swap can start or end only where both have used up the same words.
    balance = itertools.accumulate(hash(a) - hash(b) for a, b in zip(ours, theirs, strict=True))
    best: dict[int, tuple[int, tuple[Swap, ...]]] = {0: (0, ())}
    for end in (index for index, total in enumerate(balance, 1) if total == 0):
        options = []
        if end - 1 in best and ours[end - 1] == theirs[end - 1]:
            options.append(best[end - 1])
        for start in range(max(0, end - _LONGEST_SWAP), end - 1):
            if start in best and (cuts := _cuts(ours[start:end], theirs[start:end], with_gaps)):
                moved, swaps = best[start]
                swap = (start, *(start + cut for cut in cuts), end)
                options.append((moved + end - start, (*swaps, swap)))
        if options:
            best[end] = min(options)
    return best[len(ours)][1] if len(ours) in best else None


def _cuts(ours: str, theirs: str, with_gaps: bool) -> tuple[int, ...]:
    """Returns where to cut `ours` so that exchanging its two ends gives `theirs`, if anywhere."""
    if (turn := (ours * 2).find(theirs)) >= 0:
        return (turn,) if turn else ()
    for gap in range(1, len(ours) - 1) if with_gaps else ():
        for first in range(1, len(ours) - gap):
            if ours[first + gap :] + ours[first : first + gap] + ours[:first] == theirs:
                return first, first + gap
    return ()
