"""Pretraining examples taken back out of their packed sequences, for people to read."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

import numpy as np

from pert_jax.tokenization.spelling import spell
from pert_jax.tokenization.tokenizer import Tokenizer

# Each kind of token: its colour, its marks where there is no colour, and its name.
_STYLES = {
    "moved": ("1;33", "[]", "moved"),
    "masked": ("1;35", "()", "masked or replaced"),
    "kept": ("1;36", "{}", "selected but kept"),
    "right": ("1;32", "[]", "right"),
    "wrong": ("1;31", "<>", "wrong"),
}


@dataclasses.dataclass(frozen=True)
class Example:
    """Positions count from the example's own first token."""

    original_ids: np.ndarray
    input_ids: np.ndarray
    word_ids: np.ndarray  # -1 for special tokens
    positions: np.ndarray
    targets: np.ndarray | None  # Without them, a slot's answer is its original id.
    predictions: np.ndarray | None  # The position that the model points at, for each slot
    predicted_ids: np.ndarray | None  # The token that it puts in each slot
    # Where an objective masks other tokens as well: their positions, and the model's guesses
    masked_positions: np.ndarray | None = None
    masked_predictions: np.ndarray | None = None

    @property
    def is_kept(self) -> np.ndarray:
        if self.targets is None:
            return (self.input_ids == self.original_ids)[self.positions]
        return self.positions == self.targets

    @property
    def is_right(self) -> np.ndarray:
        if self.predictions is None:
            return self.predicted_ids == self.original_ids[self.positions]
        return self.predictions == self.targets

    def as_json(self) -> dict[str, Any]:
        return {name: value.tolist() for name, value in vars(self).items() if value is not None}


def unpack(batch: Mapping[str, np.ndarray], answers: Mapping[str, np.ndarray]) -> Iterator[Example]:
    """Yields a batch's examples. In a batch without `positions`, every token is a slot.

    `answers` may hold a model's [batch, slots] choices: "position", "token" and "masked_token".
    """
    pointers, tokens, filled = map(answers.get, ("position", "token", "masked_token"))
    if pointers is not None:
        tokens = np.take_along_axis(batch["input_ids"], pointers, axis=1)
    positions = batch.get("positions", np.indices(batch["input_ids"].shape)[1])
    is_target = batch.get("is_target", np.ones_like(positions, bool))
    for at, segments in enumerate(batch["segment_ids"]):
        for segment in range(1, segments.max() + 1):
            columns = np.flatnonzero(segments == segment)
            is_ours = (segments == segment) & batch["is_selected"][at]
            slots = is_target[at] & is_ours[positions[at]]
            words = np.cumsum(batch["starts_word"][at, columns]) - 1
            masked = guesses = None
            if "masked_positions" in batch:
                places = batch["masked_positions"][at]
                is_masked = batch["masked_is_target"][at] & np.isin(places, columns)
                masked = places[is_masked] - columns[0]
                guesses = None if filled is None else filled[at, is_masked]
            yield Example(
                batch["original_ids"][at, columns],
                batch["input_ids"][at, columns],
                np.where(batch["is_text"][at, columns], words, -1),
                positions[at, slots] - columns[0],
                batch["targets"][at, slots] - columns[0] if "targets" in batch else None,
                None if pointers is None else pointers[at, slots] - columns[0],
                None if tokens is None else tokens[at, slots],
                masked,
                guesses,
            )


def render(examples: Sequence[Example], tokenizer: Tokenizer, stream: TextIO) -> str:
    """Shows each example as corrupted, as restored if a model answered, and as it was."""
    in_colour = stream.isatty() and not os.environ.get("NO_COLOR")

    def paint(text: str, kind: str | None, space: str = " ") -> str:
        if kind is None or not space + text:  # An empty piece continues a character.
            return text
        colour, marks, _ = _STYLES[kind]
        text = text or "▁"  # A piece that is a space alone would be invisible.
        return f"\x1b[{colour}m{text}\x1b[0m" if in_colour else marks[0] + text + marks[1]

    def line(title: str, ids: np.ndarray, kinds: Mapping[int, str]) -> str:
        words = spell(ids, tokenizer)
        return f"{title:>9}: " + "".join(
            space + paint(word, kinds.get(position), space)
            for position, (space, word) in enumerate(words)
        )

    title, changed = ("masked", "masked") if examples[0].targets is None else ("shuffled", "moved")
    kinds = [changed, "kept"] + ["masked"] * (examples[0].masked_positions is not None)
    kinds += ["right", "wrong"] * (examples[0].predicted_ids is not None)
    blocks = ["Key: " + ", ".join(paint(_STYLES[kind][2], kind) for kind in kinds)]
    for example in examples:
        slots = example.positions.tolist()
        selected = dict(zip(slots, np.where(example.is_kept, "kept", changed), strict=True))
        if example.masked_positions is not None:
            selected |= dict.fromkeys(example.masked_positions.tolist(), "masked")
        lines = [line(title, example.input_ids, selected)]
        if example.predicted_ids is not None:
            restored = example.input_ids.copy()
            restored[slots] = example.predicted_ids
            if example.masked_predictions is not None:
                restored[example.masked_positions] = example.masked_predictions
            verdicts = np.where(restored == example.original_ids, "right", "wrong")
            lines.append(line("restored", restored, {at: str(verdicts[at]) for at in selected}))
        blocks.append("\n".join([*lines, line("original", example.original_ids, selected)]))
    return "\n\n".join(blocks)
