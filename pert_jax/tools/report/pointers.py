"""A model's answers on held-out text: where to draw them, and where they go wrong."""

import dataclasses
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from pert_jax.pretraining.examples import Example
from pert_jax.tokenization.spelling import spell
from pert_jax.tokenization.tokenizer import Tokenizer

_COLUMN, _GAP = 8.4, 7  # Pixels: a monospaced letter, and the room around a token
_DRAWN = 4
_WIDEST = 1150


@dataclasses.dataclass(frozen=True)
class Cell:
    left: float
    width: float
    shown: str
    original: str
    kind: str  # "moved", "kept", or "" if it was not selected
    answer: str  # The token that the model puts here
    is_right: bool
    pointer: int | None  # The cell that it points at

    @property
    def middle(self) -> float:
        return self.left + self.width / 2


def drawings(examples: Sequence[Example], tokenizer: Tokenizer) -> list[list[Cell]]:
    """The first examples that have a move and fit the page, whether the model is right or not."""
    fitting: list[list[Cell]] = []
    too_wide: list[list[Cell]] = []
    answered = (each for each in examples if each.predicted_ids is not None)
    for cells in (_cells(each, tokenizer) for each in answered if not each.is_kept.all()):
        (fitting if cells[-1].left + cells[-1].width <= _WIDEST else too_wide).append(cells)
        if len(fitting) == _DRAWN:
            break
    return (fitting + sorted(too_wide, key=len))[:_DRAWN]


def accuracy_by_distance(examples: Sequence[Example]) -> dict[int, float]:
    return _accuracy(examples, lambda each: np.abs(each.positions - each.targets))


def accuracy_by_length(examples: Sequence[Example]) -> dict[int, float]:
    return _accuracy(examples, lambda each: np.full(len(each.positions), len(each.input_ids)))


def bin_name(power: int) -> str:
    """Bin n holds the numbers above 2**(n - 1), up to 2**n."""
    return str(2**power) if power < 2 else f"{2 ** (power - 1) + 1}–{2**power}"


def _accuracy(
    examples: Sequence[Example], measure: Callable[[Example], np.ndarray]
) -> dict[int, float]:
    """On moved tokens, by bin."""
    values = np.concatenate([measure(each)[~each.is_kept] for each in examples])
    is_right = np.concatenate([_is_right(each)[~each.is_kept] for each in examples])
    bins = np.ceil(np.log2(values)).astype(int)
    return {int(power): float(is_right[bins == power].mean()) for power in np.unique(bins)}


def _is_right(example: Example) -> np.ndarray:
    if example.predictions is None:
        return example.predicted_ids == example.original_ids[example.positions]
    return example.predictions == example.targets


def _cells(example: Example, tokenizer: Tokenizer) -> list[Cell]:
    def texts(ids: np.ndarray) -> list[str]:
        return [text or ("▁" if space else "·") for space, text in spell(ids, tokenizer)]

    assert example.predicted_ids is not None
    answers, is_right, is_kept = texts(example.predicted_ids), _is_right(example), example.is_kept
    slot_at = {position: slot for slot, position in enumerate(example.positions.tolist())}
    cells, left = [], 0.0
    pairs = zip(texts(example.input_ids), texts(example.original_ids), strict=True)
    for position, (shown, original) in enumerate(pairs):
        cell = Cell(left, 0, shown, original, "", "", False, None)
        if (slot := slot_at.get(position)) is not None:
            cell = dataclasses.replace(
                cell,
                kind="kept" if is_kept[slot] else "moved",
                answer=answers[slot],
                is_right=bool(is_right[slot]),
                pointer=None if example.predictions is None else int(example.predictions[slot]),
            )
        width = _COLUMN * max(map(_columns, (shown, original, cell.answer))) + _GAP
        cells.append(dataclasses.replace(cell, width=width))
        left += width
    return cells


def _columns(text: str) -> float:
    return sum(1.7 if unicodedata.east_asian_width(each) in "WF" else 1 for each in text)
