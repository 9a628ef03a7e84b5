"""What every family's encoder does alike. Shapes: b batch, n tokens, d hidden."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from pert_jax.errors import InputError
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import NO_DROPOUT, Dropout

# An exported model: from [b, n] ids, segment ids and token types to its [b, n, ...] outputs
Graph = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class Layer(nnx.Module):
    """It is called with x_bnd, segment_ids, position_ids and a dropout."""

    is_fused: bool = False  # Whether its attention uses the accelerator's own kernel


class Encoder(nnx.Module):
    """Weights are float32, whichever type it computes in."""

    embedding_modules: ClassVar[tuple[str, ...]]  # The attributes that come before the first layer
    config: Architecture
    remat: bool
    token_table: nnx.Embed
    layers: nnx.Dict  # Each `Layer`, by its number
    graph: Graph | None = None  # If it is set, it answers in place of the weights.

    def __call__(
        self,
        input_ids: ArrayLike,
        segment_ids: ArrayLike | None = None,
        type_ids: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        dropout: Dropout = NO_DROPOUT,
    ) -> jax.Array:
        """[batch, tokens] integers in, [batch, tokens, hidden] out.

        Tokens attend only to tokens with the same segment id, so transformers' `attention_mask`
        serves as `segment_ids`. Positions count from 0 in every family.
        """
        ids = jnp.asarray(input_ids)
        self.config.check_length(ids.shape[1])
        segments = jnp.ones_like(ids) if segment_ids is None else jnp.asarray(segment_ids, int)
        types = jnp.zeros_like(ids) if type_ids is None else jnp.asarray(type_ids)
        if self.graph:
            return self.graph(ids, segments, types)
        positions = jnp.arange(ids.shape[1]) if position_ids is None else jnp.asarray(position_ids)
        positions = jnp.broadcast_to(positions, ids.shape)

        inputs = ids, segments, types, positions
        return self.finish(self._states(*inputs, dropout=dropout)[-1])

    def with_last_head(
        self, layer: int, *inputs: jax.Array, dropout: Dropout
    ) -> tuple[jax.Array, ...]:
        """Returns [b, n, d] hidden states, and the [b, n, e] queries and keys of one head.

        That is the last head of `layer`. `inputs` are the four arrays of a call.
        """
        states = self._states(*inputs, dropout=dropout)
        return self.finish(states[-1]), *self.layers[str(layer)].last_head(states[layer], inputs[3])

    def with_last_projections(self, *inputs: jax.Array, dropout: Dropout) -> tuple[jax.Array, ...]:
        """Returns [b, n, d] hidden states, and the last layer's unrotated queries, keys and values.

        `inputs` are the four arrays of a call.
        """
        if self.graph:
            raise InputError(
                "An ONNX file does not show its inner layers. Name its export's folder."
            )
        *_, below_bnd, top_bnd = self._states(*inputs, dropout=dropout)
        layer = self.layers[str(self.config.layers - 1)]
        x_bnd = layer.attention_input(below_bnd)
        return self.finish(top_bnd), layer.query(x_bnd), layer.key(x_bnd), layer.value(x_bnd)

    def _states(self, *inputs: jax.Array, dropout: Dropout) -> list[jax.Array]:
        """Returns the embeddings, and then the [b, n, d] output of each layer."""
        ids, segments, types, positions = inputs
        states = [dropout.fork(0)(self.embed(ids, types, positions))]
        run = _remat_layer if self.remat else _layer
        bias = self.attention_bias(ids.shape[1])
        for i in range(self.config.layers):
            layer = self.layers[str(i)]
            states.append(run(layer, states[-1], segments, positions, dropout.fork(i + 1), *bias))
        return states

    def embed(self, ids_bn: jax.Array, types_bn: jax.Array, positions_bn: jax.Array) -> jax.Array:
        """Returns the first layer's [b, n, d] input."""
        raise NotImplementedError

    def attention_bias(self, length: int) -> tuple[jax.Array, ...]:
        """Returns the [heads, n, n] array that every layer adds to its logits, if there is one."""
        return ()

    def finish(self, x_bnd: jax.Array) -> jax.Array:
        """Turns the last layer's output into the hidden states."""
        return x_bnd

    def pool(self, hidden_bnd: jax.Array, segment_ids: jax.Array) -> jax.Array:
        """Returns [b, n, d]. A classifier of whole texts reads it at each text's first token."""
        raise NotImplementedError


def encoder_layer(layer: Any, *inputs: Any) -> jax.Array:
    return layer(*inputs)


# Jitted, so that layers that are alike are traced and differentiated once.
_layer = jax.jit(encoder_layer)
# It keeps the products with weights, which are most of the work, and recomputes all the rest.
_remat_layer = jax.jit(
    jax.checkpoint(encoder_layer, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable)
)
