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
from pert_jax.model.model import Batch, Heads, Model, Params

# Each score is a sum and its weight, so that microbatches and hosts add up exactly.
Totals = dict[str, tuple[Any, Any]]
FROZEN = "frozen/weights"


class Criterion(abc.ABC):
    name: ClassVar[str]  # Run folders and exports record it.
    transformers_class: ClassVar[str] = (
        ENCODER  # An export loads as its family's class of this kind
    )
    labels: tuple[str, ...] = ()  # The names of a classifier's outputs

    @abc.abstractmethod
    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        """The modules on top of the encoder. Each becomes an attribute of the model."""

    @abc.abstractmethod
    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        """The mean of "loss" is minimised, and the mean of every entry is logged."""


class WholeBatchLoss(abc.ABC):
    """A loss that is not a sum over sequences, such as one that takes other rows as negatives."""

    @abc.abstractmethod
    def share(self, model: Model, batch: Batch, dropout: Dropout) -> Any:
        """A microbatch's part of what the loss reads: float arrays, which the step adds up."""

    @abc.abstractmethod
    def whole_loss(self, shares: Any) -> Totals: ...


class FrozenWeights(abc.ABC):
    """A loss that reads weights which are not trained, such as a teacher's, as `batch[FROZEN]`.

    They are an argument of the step, and are in neither the optimiser nor the checkpoints.
    """

    @property
    @abc.abstractmethod
    def frozen_weights(self) -> Params: ...

    @abc.abstractmethod
    def frozen_flops(self, batch_size: int, length: int) -> float: ...


def frozen_weights_of(criterion: Criterion) -> Params:
    return criterion.frozen_weights if isinstance(criterion, FrozenWeights) else {}


def checksum(arrays: Any) -> str:
    """The fingerprint of a tree of weights."""
    value = 0
    for array in jax.tree.leaves(arrays):
        value = zlib.crc32(np.ascontiguousarray(array).data, value)
    return f"{value:08x}"


def with_frozen(batch: Batch, frozen: Params) -> Batch:
    return {**batch, FROZEN: frozen} if frozen else batch


def check_choice(
    chosen: Any, built_in: Collection[str], base: type, shared: Collection[str]
) -> None:
    """A config gives a built-in name, or an instance of `base` under a name of its own.

    It may have one of the `shared` names, which were free in an earlier release.
    """
    key, names = base.__name__.lower(), ", ".join(built_in)
    if not (chosen in built_in if isinstance(chosen, str) else isinstance(chosen, base)):
        raise InputError(
            f"{key} is {chosen!r:.80}. Use one of: {names}. Or, in a config file, set it to an "
            f"instance of your own pert_jax.api.{base.__name__}."
        )
    if not isinstance(chosen, str) and chosen.name in set(built_in) - set(shared):
        raise InputError(f"The {key} name {chosen.name!r} is built in. Give yours another `name`.")


def total(values: jax.Array, is_counted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An entry of `Totals`: the sum of the counted values, and their number."""
    return jnp.sum(values, where=is_counted, dtype=jnp.float32), is_counted.sum()


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    # One-hot, because a TPU is slow to gather and to scatter.
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(targets, logits.shape[-1]))
