"""Pretraining examples taken back out of their rows, for people to read."""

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
    "masked": ("1;33", "()", "masked or replaced"),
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
    targets: np.ndarray | None  # With MLM, a slot's answer is its original id.
    predictions: np.ndarray | None  # The position that the model points at, for each slot
    predicted_ids: np.ndarray | None  # The token that it puts in each slot

    @property
    def is_kept(self) -> np.ndarray:
        if self.targets is None:
            return (self.input_ids == self.original_ids)[self.positions]
        return self.positions == self.targets

    def as_json(self) -> dict[str, Any]:
        return {name: value.tolist() for name, value in vars(self).items() if value is not None}


def unpack(batch: Mapping[str, np.ndarray], choices: Mapping[str, np.ndarray]) -> Iterator[Example]:
    """`choices` may hold a model's [rows, slots] answers, under "position" or "token"."""
    pointers, tokens = choices.get("position"), choices.get("token")
    if pointers is not None:
        tokens = np.take_along_axis(batch["input_ids"], pointers, axis=1)
    for row, segments in enumerate(batch["segment_ids"]):
        for segment in range(1, segments.max() + 1):
            columns = np.flatnonzero(segments == segment)
            is_ours = (segments == segment) & batch["is_selected"][row]
            slots = batch["is_target"][row] & is_ours[batch["positions"][row]]
            words = np.cumsum(batch["starts_word"][row, columns]) - 1
            yield Example(
                batch["original_ids"][row, columns],
                batch["input_ids"][row, columns],
                np.where(batch["is_text"][row, columns], words, -1),
                batch["positions"][row, slots] - columns[0],
                batch["targets"][row, slots] - columns[0] if "targets" in batch else None,
                None if pointers is None else pointers[row, slots] - columns[0],
                None if tokens is None else tokens[row, slots],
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

    title, changed = ("masked", "masked") if examples[0].targets is None else ("shuffled", "moved")
    kinds = [changed, "kept"] + ["right", "wrong"] * (examples[0].predicted_ids is not None)
    blocks = ["Key: " + ", ".join(paint(_STYLES[kind][2], kind) for kind in kinds)]
    for example in examples:
        slots = example.positions.tolist()
        selected = dict(zip(slots, np.where(example.is_kept, "kept", changed), strict=True))
        lines = [line(title, example.input_ids, selected)]
        if example.predicted_ids is not None:
            restored = example.input_ids.copy()
            restored[slots] = example.predicted_ids
            verdicts = np.where(restored[slots] == example.original_ids[slots], "right", "wrong")
            lines.append(line("restored", restored, dict(zip(slots, verdicts, strict=True))))
        blocks.append("\n".join([*lines, line("written", example.original_ids, selected)]))
    return "\n\n".join(blocks)


def spell(ids: np.ndarray, tokenizer: Tokenizer) -> list[tuple[str, str]]:
    """Each token as (the space before it, its text)."""
    spelt: list[tuple[str, str]] = []
    follows_special = False
    for token, piece in zip(ids, tokenizer.pieces(ids), strict=True):
        is_special = token in (tokenizer.cls_id, tokenizer.sep_id, tokenizer.mask_id)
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
