"""What a pretraining objective supplies, beside a criterion's `heads` and `loss`."""

import abc
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from pert_jax.data.layout import Layout, Noise, Tensor
from pert_jax.model.architecture import Architecture
from pert_jax.model.model import Batch, Model
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.criterion import Criterion

if TYPE_CHECKING:
    from pert_jax.formats.model import SavedModel

Shapes = dict[str, tuple[tuple[int, ...], Any]]  # Each array's shape for one sequence, and its type


class Objective(Criterion):
    """Subclass it, and set `config.objective` to an instance. Dataclass fields are config keys."""

    @abc.abstractmethod
    def corrupt(self, layout: Layout, noise: Noise, tokenizer: Tokenizer) -> dict[str, Tensor]:
        """Returns `input_ids`, `is_selected` and the arrays of `batch_shapes`, by TensorFlow.

        All randomness must come from `noise`, or a resumed run would see other batches.
        """

    def batch_shapes(self, seq_len: int) -> Shapes:
        """Describes the arrays that `corrupt` adds to the usual ones, for the loss to read."""
        return {}

    def answers(self, model: Model, batch: Batch) -> dict[str, jax.Array]:
        """For `show` and `report`: the [batch, slots] "position" or "token" that it picks."""
        return {}

    @property
    def selection_rate(self) -> float:
        """With `stages=auto`, the first length is the shortest that has two selected tokens."""
        return 0.15

    def with_token_counts(self, counts_v: np.ndarray) -> Self:
        """Takes how often each token of the vocabulary occurs in a sample of the corpus."""
        return self

    def supervised_layer(self, config: Architecture) -> int | None:
        """Returns the layer whose last attention head it teaches where to attend, if any."""
        return None

    def fingerprints(self, tokenizer: Tokenizer) -> dict[str, str]:
        """Checksums of the files that it reads, by name. A resume refuses a change to any."""
        return {}

    @property
    def teacher_model(self) -> "SavedModel | None":
        """The model whose tokenizer and first weights a new student takes."""
        return None
