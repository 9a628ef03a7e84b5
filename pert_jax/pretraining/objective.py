"""What a pretraining objective supplies."""

import abc
from typing import Any, Self

import jax
import numpy as np

from pert_jax.data.selection import Layout, Noise, Tensor
from pert_jax.model.model import ENCODER_INPUTS, Batch, Model
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.criterion import Criterion

Shapes = dict[str, tuple[tuple[int, ...], Any]]  # Each array's shape for one sequence, and its type


class Objective(Criterion):
    """Subclass it, and set `config.objective` to an instance. Dataclass fields are config keys."""

    @abc.abstractmethod
    def corrupt(self, layout: Layout, noise: Noise, tokenizer: Tokenizer) -> dict[str, Tensor]:
        """`input_ids`, `is_selected` and the arrays of `batch_shapes`, by TensorFlow operations.

        All randomness must come from `noise`, or a resumed run would see other batches.
        """

    def batch_shapes(self, seq_len: int) -> Shapes:
        """The arrays that `corrupt` adds to the usual ones for the loss to read."""
        return {}

    def answers(self, model: Model, batch: Batch) -> dict[str, jax.Array]:
        """For `show` and `report`: the [batch, slots] "position" or "token" that it picks."""
        return {}

    def with_token_entropy(self, entropy: float) -> Self:
        """The loss of guessing tokens by their frequencies, which is chance for a masked token."""
        return self

    @property
    def selection_rate(self) -> float:
        """With `stages=auto`, the first length is the shortest that has two selected tokens."""
        return 0.15


class ReadsFiles(abc.ABC):
    """An objective that depends on more than its keys. A resume refuses a change to that."""

    @abc.abstractmethod
    def fingerprints(self, tokenizer: Tokenizer) -> dict[str, str]:
        """By a name for the message."""


def step_shapes(objective: Objective, seq_len: int) -> Shapes:
    """Every array that the loss gets."""
    integers = dict.fromkeys((*ENCODER_INPUTS, "original_ids"), ((seq_len,), np.int32))
    flags = dict.fromkeys(("is_text", "is_selected"), ((seq_len,), bool))
    return {**integers, **flags, **objective.batch_shapes(seq_len)}
