"""PerLM examples taken back out of their rows, for people to read."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

import numpy as np

from pert_jax.text import boundaries
from pert_jax.text.tokenizer import Tokenizer

# Each kind of token: its colour, its marks where there is no colour, and its name.
_STYLES = {
    "moved": ("1;33", "[]", "moved"),
    "kept": ("1;36", "{}", "selected but kept"),
    "right": ("1;32", "[]", "right"),
    "wrong": ("1;31", "<>", "wrong"),
}


@dataclasses.dataclass(frozen=True)
class Example:
    """Positions count from the example's own [CLS]."""

    original_ids: np.ndarray
    input_ids: np.ndarray
    word_ids: np.ndarray  # -1 for special tokens
    positions: np.ndarray
    targets: np.ndarray
    predictions: np.ndarray | None

    def as_json(self) -> dict[str, Any]:
        return {name: value.tolist() for name, value in vars(self).items() if value is not None}


def unpack(batch: Mapping[str, np.ndarray], pointers: np.ndarray | None) -> Iterator[Example]:
    """`pointers` is [rows, slots]: the column that the model chose for each slot."""
    for row, segments in enumerate(batch["segment_ids"]):
        for segment in range(1, segments.max() + 1):
            columns = np.flatnonzero(segments == segment)
            slots = batch["is_target"][row] & (segments[batch["positions"][row]] == segment)
            words = np.cumsum(batch["starts_word"][row, columns]) - 1
            yield Example(
                batch["original_ids"][row, columns],
                batch["input_ids"][row, columns],
                np.where(batch["is_text"][row, columns], words, -1),
                batch["positions"][row, slots] - columns[0],
                batch["targets"][row, slots] - columns[0],
                None if pointers is None else pointers[row, slots] - columns[0],
            )


def render(examples: Sequence[Example], tokenizer: Tokenizer, stream: TextIO) -> str:
    """Each example as shuffled, as restored if a model answered, and as written."""
    in_colour = stream.isatty() and not os.environ.get("NO_COLOR")

    def paint(text: str, kind: str | None) -> str:
        if kind is None:
            return text
        colour, marks, _ = _STYLES[kind]
        text = text or "▁"  # A piece that is a space alone would be invisible.
        return f"\x1b[{colour}m{text}\x1b[0m" if in_colour else marks[0] + text + marks[1]

    def line(title: str, ids: np.ndarray, kinds: Mapping[int, str]) -> str:
        words = spell(ids, tokenizer)
        return f"{title:>9}: " + "".join(
            space + paint(word, kinds.get(position)) for position, (space, word) in enumerate(words)
        )

    has_answers = any(example.predictions is not None for example in examples)
    kinds = list(_STYLES) if has_answers else ["moved", "kept"]
    blocks = ["Key: " + ", ".join(paint(_STYLES[kind][2], kind) for kind in kinds)]
    for example in examples:
        slots = example.positions.tolist()
        is_kept = example.positions == example.targets
        selected = dict(zip(slots, np.where(is_kept, "kept", "moved"), strict=True))
        lines = [line("shuffled", example.input_ids, selected)]
        if example.predictions is not None:
            restored = example.input_ids.copy()
            restored[slots] = example.input_ids[example.predictions]
            verdicts = np.where(restored[slots] == example.original_ids[slots], "right", "wrong")
            lines.append(line("restored", restored, dict(zip(slots, verdicts, strict=True))))
        blocks.append("\n".join([*lines, line("written", example.original_ids, selected)]))
    return "\n\n".join(blocks)


def spell(ids: np.ndarray, tokenizer: Tokenizer) -> list[tuple[str, str]]:
    """Each token as (the space before it, its text)."""
    spelt: list[tuple[str, str]] = []
    follows_special = False
    for token, piece in zip(ids, tokenizer.pieces(ids), strict=True):
        is_special = token in (tokenizer.cls_id, tokenizer.sep_id)
        if tokenizer.is_wordpiece:
            text = piece.removeprefix("##") or piece
            before = spelt[-1][1] if spelt else ""
            is_spaced = text == piece and " " in boundaries.join_words([before, text])[0]
        else:
            text, is_spaced = piece.removeprefix("▁"), piece.startswith("▁")
        has_space = spelt and (is_spaced or is_special or follows_special)
        # A corpus must not be able to send the terminal commands.
        spelt.append((" " if has_space else "", "".join(filter(str.isprintable, text))))
        follows_special = is_special
    return spelt
