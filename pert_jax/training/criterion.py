"""What objectives and tasks have in common: heads on the encoder, and a loss."""

import abc
import zlib
from collections.abc import Collection
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.errors import InputError
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import Dropout
from pert_jax.model.family import ENCODER
from pert_jax.model.model import Batch, Heads, Model, Teacher

# Each score is a sum and a count, so that microbatches and hosts add up exactly.
Totals = dict[str, tuple[Any, Any]]


class Criterion(abc.ABC):
    name: ClassVar[str]  # Run folders and exports record it.
    transformers_class: ClassVar[str] = ENCODER  # An export loads as this kind of model.
    own_keys: ClassVar[tuple[str, ...]] = ()  # Config keys that only some criteria read
    needs_whole_batch: ClassVar[bool] = False  # As when the other rows are a row's negatives
    # With `needs_whole_batch`: all its [batch, tokens, ...] arrays, if their padding may be cut off
    token_arrays: ClassVar[tuple[str, ...]] = ()
    labels: tuple[str, ...] = ()  # The names of a classifier's outputs

    @abc.abstractmethod
    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        """Returns the modules on top of the encoder. Each becomes an attribute of the model."""

    @abc.abstractmethod
    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        """The mean of "loss" is minimised, and the mean of every entry is logged."""

    def minimised(self, totals: Totals) -> jax.Array:
        """Returns the sum whose gradient is taken. The step divides it by the count of "loss"."""
        return totals["loss"][0]

    def microbatch_embeddings(self, model: Model, batch: Batch, dropout: Dropout) -> Any:
        """With `needs_whole_batch`: float arrays, which the step sums over all microbatches."""
        raise NotImplementedError

    def whole_batch_loss(self, embeddings: Any) -> Totals:
        """With `needs_whole_batch`: the loss of those sums, in place of `loss`."""
        raise NotImplementedError

    @property
    def teacher_weights(self) -> Teacher | None:
        """They are an argument of the step, and are in neither the optimiser nor a checkpoint."""
        return None


def checksum(arrays: Any) -> str:
    """Returns the fingerprint of a tree of weights."""
    value = 0
    for array in jax.tree.leaves(arrays):
        value = zlib.crc32(np.ascontiguousarray(array).data, value)
    return f"{value:08x}"


def check_choice(chosen: Any, built_in: Collection[str], base: type) -> None:
    """A config gives a built-in name, or an instance of `base`."""
    if not (chosen in built_in if isinstance(chosen, str) else isinstance(chosen, base)):
        raise InputError(
            f"{base.__name__.lower()} is {chosen!r:.80}. Use one of: {', '.join(built_in)}. Or, in "
            f"a config file, set it to an instance of your own pert_jax.api.{base.__name__}."
        )


def check_own_name(chosen: Any, built_in: Collection[str]) -> None:
    """A new run must not record a user's class under the name of a built-in one."""
    if not isinstance(chosen, str) and chosen.name in built_in:
        raise InputError(f"The name {chosen.name!r} is built in. Give your class another `name`.")


def total(values: jax.Array, is_counted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns an entry of `Totals`: the sum of the counted values, and their number."""
    return jnp.sum(values, where=is_counted, dtype=jnp.float32), is_counted.sum()


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    # One-hot, because a TPU is slow to gather and to scatter.
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(targets, logits.shape[-1]))
