"""Standard heads, from which objectives and tasks build their models in any family.

Shapes: b batch, n tokens, k predicted slots, d hidden, v vocabulary, c outputs.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.model import vocabulary
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.families import family_of
from pert_jax.model.layers import ACTIVATIONS, declare, layer_norm, linear


def at_slots(values_bn: jax.Array, positions_bk: jax.Array) -> jax.Array:
    """[b, k, ...] the values of a [b, n, ...] array at the given positions."""
    positions_bk = jnp.expand_dims(positions_bk, range(2, values_bn.ndim))
    return jnp.take_along_axis(values_bn, positions_bk, axis=1)


class Head(nnx.Module):
    """What a run that starts from a trained model needs to know about a head."""

    title: ClassVar[str] = "head"
    suits_any_objective: ClassVar[bool] = False  # If so, a trained one is kept under any objective.


class TransformHead(Head):
    """A head that can start with its family's dense layer, activation and norm."""

    def add_transform(
        self, config: Architecture, dtype: DTypeLike, rngs: nnx.Rngs, width: int
    ) -> None:
        layout = family_of(config).head_layout
        self.activation = layout.activation
        self.dense = linear(config.hidden, width, dtype, rngs, use_bias=layout.dense_bias)
        self.norm = layer_norm(config, dtype, rngs, layout.norm_bias, width=width)

    def transform(self, hidden_bnd: jax.Array) -> jax.Array:
        return self.norm(ACTIVATIONS[self.activation](self.dense(hidden_bnd)))


class VocabularyHead(TransformHead):
    """The masked-token head. Its output matrix is the token table, unless a model unties it."""

    title, suits_any_objective = "masked-token head", True

    def __init__(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.add_transform(size, dtype, rngs, size.embedding_width)
        self.is_tied, self.has_bias = size.ties_embeddings, family_of(size).head_layout.decoder_bias
        if not self.is_tied:
            self.decoder = linear(size.embedding_width, size.vocab_size, None, rngs, use_bias=False)
        if self.has_bias:
            self.bias = declare(nnx.Param(jnp.zeros(size.vocab_size)), 0.0)

    def __call__(self, hidden_bkd: jax.Array, embeddings_vd: jax.Array) -> jax.Array:
        """[b, k, v] logits."""
        return vocabulary.logits(self.transform(hidden_bkd), *self._output_layer(embeddings_vd))

    def scores(
        self, hidden_bkd: jax.Array, embeddings_vd: jax.Array, answers_bk: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the [b, k] cross-entropies, and whether each answer has the highest logit."""
        queries_bkd = self.transform(hidden_bkd)
        return vocabulary.scores(queries_bkd, *self._output_layer(embeddings_vd), answers_bk)

    def sampled_losses(
        self,
        hidden_bkd: jax.Array,
        embeddings_vd: jax.Array,
        answers_bk: jax.Array,
        *sample: jax.Array,
    ) -> jax.Array:
        """Estimates the [b, k] cross-entropies from a `vocabulary.sample`."""
        queries_bkd, weights = self.transform(hidden_bkd), self._output_layer(embeddings_vd)
        return vocabulary.sampled_losses(queries_bkd, *weights, answers_bk, *sample)

    def _output_layer(self, embeddings_vd: jax.Array) -> tuple[jax.Array, jax.Array]:
        matrix_vd = embeddings_vd if self.is_tied else self.decoder.kernel[...].T
        return matrix_vd, self.bias[...] if self.has_bias else jnp.zeros(len(matrix_vd))


class LinearHead(TransformHead):
    """The classifier of the family's transformers classes."""

    def __init__(self, size: Architecture, outputs: int, rngs: nnx.Rngs) -> None:
        self.has_transform = family_of(size).head_layout.shares_transform
        if self.has_transform:
            self.add_transform(size, jnp.float32, rngs, size.hidden)
        self.classifier = linear(size.hidden, outputs, jnp.float32, rngs)

    def __call__(self, hidden_bnd: jax.Array, dropout: Dropout = NO_DROPOUT) -> jax.Array:
        """[b, n, c] logits."""
        if self.has_transform:
            hidden_bnd = self.transform(hidden_bnd)
        return self.classifier(dropout(hidden_bnd))
