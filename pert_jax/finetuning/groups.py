"""Tasks whose examples have several texts, and whose loss sees the whole batch at once.

Shapes: b sequences, n tokens, e examples, t texts of one, d width.
"""

import abc
import collections
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.errors import InputError
from pert_jax.finetuning.task import Examples, Features, Sampler, Task
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import Dropout
from pert_jax.model.family import ENCODER
from pert_jax.model.model import ENCODER_INPUTS, Batch, Heads, Model
from pert_jax.runtime.spool import chunked
from pert_jax.training.criterion import Totals

_MOST_PASSED = 4  # At most this many batches of examples wait for a batch without their text.


class GroupTask(Task):
    """`features` gives each example's texts in a row.

    A text's vector is `logits` at its first token. `train.batch_size` counts examples.
    """

    transformers_class = ENCODER
    reads_first_token = True
    needs_whole_batch = True
    token_arrays = (*ENCODER_INPUTS, "targets", "slots")

    @abc.abstractmethod
    def batch_loss(self, vectors: jax.Array, targets: jax.Array, is_example: jax.Array) -> Totals:
        """`vectors` is [e, t, d], `targets` is [e, t, ...], and `is_example` is [e]."""

    def may_share_batch(self, examples: Examples) -> bool:
        """Returns whether a text may be in a batch twice, which spoils in-batch negatives."""
        return False

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        return {}

    def logits(self, model: Model, batch: Batch, dropout: Dropout) -> jax.Array:  # type: ignore[override]
        return model.encode(batch, dropout)

    def training_features(self, examples: Examples) -> Features:
        return self.features(examples)

    def sampler(self, examples: Examples, features: Features) -> Sampler:
        return GroupSampler(features, self.may_share_batch(examples))

    def microbatch_embeddings(self, model: Model, batch: Batch, dropout: Dropout) -> Any:
        """Returns [e, t, ...] arrays, with zeros for the texts of other microbatches."""
        shape = self.run_facts.group_shape

        def placed(values_bn: jax.Array) -> jax.Array:
            # Slot 0 takes every token that does not start a text.
            rest, count = values_bn.shape[2:], shape[0] * shape[1]
            flat = values_bn.astype(jnp.float32).reshape(-1, *rest)
            sums = jax.ops.segment_sum(flat, batch["slots"].ravel(), count + 1)
            return sums[1:].reshape(*shape, *rest)

        ones_bn = jnp.ones_like(batch["slots"])
        return tuple(map(placed, (self.logits(model, batch, dropout), batch["targets"], ones_bn)))

    def whole_batch_loss(self, embeddings: Any) -> Totals:
        vectors, targets, counts_et = embeddings
        return self.batch_loss(vectors, jax.lax.stop_gradient(targets), counts_et[:, 0] > 0)

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        return self.whole_batch_loss(self.microbatch_embeddings(model, batch, dropout))


class RaggedSampler(Sampler):
    """Deals whole examples into steps. `sizes` counts each one's features."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.count, self.size, self._sizes = len(sizes), max(sizes), np.array(sizes)
        self.starts = np.cumsum(sizes) - sizes  # Each example's first feature

    def steps(self, order: np.ndarray, batch_size: int) -> list[np.ndarray]:
        places_t = np.arange(self.size)
        return [
            (self.starts[examples, None] + places_t)[places_t < self._sizes[examples, None]]
            for examples in super().steps(order, batch_size)
        ]

    def slots(self, step: np.ndarray) -> np.ndarray:
        places = step - self.starts[np.searchsorted(self.starts, step, side="right") - 1]
        return (np.cumsum(places == 0) - 1) * self.size + places


class GroupSampler(RaggedSampler):
    """Keeps examples that share a text in different batches, while others can take their place."""

    def __init__(self, features: Features, may_repeat: bool) -> None:
        texts = ((each.example, hash(each.input_ids.tobytes())) for each in features)
        owners, hashes = zip(*texts, strict=True)
        sizes = [len(list(run)) for _, run in itertools.groupby(owners)]
        if len(set(sizes)) > 1 or len(set(owners)) < len(sizes):
            raise InputError("Give every example the same number of features, one after another.")
        super().__init__(sizes)
        self._texts = [set() if may_repeat else set(each) for each in chunked(hashes, self.size)]

    def steps(self, order: np.ndarray, batch_size: int) -> list[np.ndarray]:
        waiting, arranged = collections.deque(order.tolist()), list[int]()
        while waiting:
            chosen, passed, taken = list[int](), list[int](), set[int]()
            while waiting and len(chosen) < batch_size and len(passed) < _MOST_PASSED * batch_size:
                if taken.isdisjoint(self._texts[example := waiting.popleft()]):
                    chosen.append(example)
                    taken |= self._texts[example]
                else:
                    passed.append(example)
            # A batch is filled up with repeats, because no example may be left out.
            room = batch_size - len(chosen)
            arranged += chosen + passed[:room]
            waiting.extendleft(reversed(passed[room:]))
        return super().steps(np.array(arranged), batch_size)
