"""BERT, weight for weight. Shapes: b batch, n tokens, d hidden, h heads, e head size."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.model.architecture import Architecture
from pert_jax.model.attention import attend
from pert_jax.model.dropout import Dropout
from pert_jax.model.encoder import Encoder, Layer
from pert_jax.model.family import Family, lower_layers_passing_on, neighbour_offset
from pert_jax.model.layers import (
    ACTIVATIONS,
    INITIAL_SCALE,
    Role,
    embedding,
    from_heads,
    layer_norm,
    linear,
    to_heads,
    to_last_head,
)
from pert_jax.settings.common import ModelSettings

_FEWEST_POSITIONS = 512
_AMPLITUDE = 1.8 * INITIAL_SCALE
_HIGHEST_FREQUENCY = 0.9 * np.pi
_ATTENTION_GAIN = 1.5


class BertLayer(Layer):
    def __init__(self, config: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        matrix = functools.partial(linear, dtype=dtype, rngs=rngs, role=Role.LAYER_MATRIX)
        self.config = config
        self.query = matrix(config.hidden, config.hidden)
        self.key = matrix(config.hidden, config.hidden)
        self.value = matrix(config.hidden, config.hidden)
        self.attention_out = matrix(config.hidden, config.hidden)
        self.attention_norm = layer_norm(config, dtype, rngs)
        self.mlp_in = matrix(config.hidden, config.intermediate)
        self.mlp_out = matrix(config.intermediate, config.hidden)
        self.output_norm = layer_norm(config, dtype, rngs)

    def attention_input(self, x_bnd: jax.Array) -> jax.Array:
        return x_bnd

    def last_head(self, x_bnd: jax.Array, position_ids: jax.Array) -> list[jax.Array]:
        """Returns its [b, n, e] queries and keys."""
        return [to_last_head(each, x_bnd, self.config.heads) for each in (self.query, self.key)]

    def __call__(
        self,
        x_bnd: jax.Array,
        segment_ids: jax.Array,
        position_ids: jax.Array,
        dropout: Dropout,
        bias_hnm: jax.Array | None = None,
    ) -> jax.Array:
        query_bhne = to_heads(self.query, x_bnd, self.config.heads)
        # The keys' bias would add one number to all of a query's logits, which the softmax undoes.
        key_bhne = to_heads(self.key, x_bnd, self.config.heads, use_bias=False)
        value_bhne = to_heads(self.value, x_bnd, self.config.heads)
        output_bhne = attend(
            query_bhne,
            key_bhne,
            value_bhne,
            segment_ids,
            None,
            dropout.fork(0),
            self.is_fused,
            bias_hnm,
        )
        attended_bnd = from_heads(self.attention_out, output_bhne)
        x_bnd = self.attention_norm(x_bnd.astype(jnp.float32) + dropout.fork(1)(attended_bnd))
        mlp_bnd = self.mlp_out(ACTIVATIONS[self.config.activation](self.mlp_in(x_bnd)))
        return self.output_norm(x_bnd.astype(jnp.float32) + dropout.fork(2)(mlp_bnd))


class BertEncoder(Encoder):
    """`first_position` is the row of the position table that a text starts at."""

    embedding_modules: ClassVar[tuple[str, ...]] = (
        "token_table",
        "position_table",
        "type_table",
        "embedding_norm",
    )

    def __init__(
        self,
        config: Architecture,
        dtype: DTypeLike,
        remat: bool,
        rngs: nnx.Rngs,
        first_position: int = 0,
        pooler_activation: Callable[[jax.Array], jax.Array] = jnp.tanh,
    ) -> None:
        self.config, self.remat = config, remat
        self.first_position, self.pooler_activation = first_position, pooler_activation
        width = config.embedding_width
        self.token_table = embedding(config.vocab_size, width, rngs)
        positions = first_position + config.max_positions
        self.position_table = embedding(positions, width, rngs, Role.POSITION_TABLE)
        if config.type_vocab_size:
            self.type_table = embedding(config.type_vocab_size, width, rngs)
        self.embedding_norm = layer_norm(config, dtype, rngs, width=width)
        self.layers = nnx.Dict(
            {str(i): BertLayer(config, dtype, rngs) for i in range(config.layers)}
        )
        # Pretraining gives the pooler no gradient, so weight decay alone would wear it away.
        self.pooler = linear(config.hidden, config.hidden, dtype, rngs, Role.NO_DECAY)

    def embed(self, ids_bn: jax.Array, types_bn: jax.Array, positions_bn: jax.Array) -> jax.Array:
        x_bnd = self.token_table(ids_bn)
        if self.config.type_vocab_size:
            x_bnd += self.type_table(types_bn)
        return self.embedding_norm(x_bnd + self.position_table(self.first_position + positions_bn))

    def pool(self, hidden_bnd: jax.Array, segment_ids: jax.Array) -> jax.Array:
        return self.pooler_activation(self.pooler(hidden_bnd))


class Bert(Family):
    name, title, class_prefix, encoder_prefix = "bert", "BERT", "Bert", "bert."
    config_keys: ClassVar[Mapping[str, tuple[str, Any]]] = {
        "vocab_size": ("vocab_size", 30522),
        "hidden": ("hidden_size", 768),
        "layers": ("num_hidden_layers", 12),
        "heads": ("num_attention_heads", 12),
        "intermediate": ("intermediate_size", 3072),
        "max_positions": ("max_position_embeddings", 512),
        "type_vocab_size": ("type_vocab_size", 2),
        "layer_norm_eps": ("layer_norm_eps", 1e-12),
        "activation": ("hidden_act", "gelu"),
        "ties_embeddings": ("tie_word_embeddings", True),
    }
    encoder_names: ClassVar[Mapping[str, str]] = {
        "token_table": "embeddings.word_embeddings",
        "position_table": "embeddings.position_embeddings",
        "type_table": "embeddings.token_type_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "pooler": "pooler.dense",
        "layers": "encoder.layer",
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "attention_out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "expand": "intermediate.dense",
        "contract": "output.dense",
        "output_norm": "output.LayerNorm",
    }
    head_names: ClassVar[Mapping[str, str]] = {
        "vocabulary_head": "cls.predictions",
        "vocabulary_head/dense": "cls.predictions.transform.dense",
        "vocabulary_head/norm": "cls.predictions.transform.LayerNorm",
        "vocabulary_head/decoder": "cls.predictions.decoder",
    }

    @classmethod
    def from_settings(cls, model: ModelSettings, vocab_size: int, seq_len: int) -> Architecture:
        intermediate = model.intermediate or 4 * model.hidden
        positions = max(seq_len, _FEWEST_POSITIONS)
        return Architecture(
            vocab_size, model.hidden, model.layers, model.heads, intermediate, positions
        )

    def encoder(self, dtype: DTypeLike, remat: bool, rngs: nnx.Rngs) -> Encoder:
        return BertEncoder(self.config, dtype, remat, rngs)

    def to_config(self) -> dict[str, Any]:
        # transformers' defaults, which other loaders need to see written.
        dropout = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
        return super().to_config() | dropout

    def attend_to_neighbours(self, encoder: dict[str, Any], seq_len: int) -> None:
        """One head's width of the embedding holds the position alone, as sinusoids.

        Rotating them shifts the position, so a query that is a rotation matches the key of one
        neighbour.
        """
        config = self.config
        width = config.hidden // config.heads
        # The lowest frequency scales with the length, so that it tells an example's ends apart.
        lowest = _HIGHEST_FREQUENCY / 40 * min(1, 64 / seq_len)
        frequencies = np.geomspace(_HIGHEST_FREQUENCY, lowest, width // 2)
        sinusoids = 2 * len(frequencies)
        angles = np.arange(config.max_positions)[:, None] * frequencies
        positions = encoder["position_table"]["embedding"]
        positions[:] = 0
        positions[:, :sinusoids] = _AMPLITUDE * np.hstack([np.sin(angles), np.cos(angles)])
        for table in ("token_table", "type_table"):
            encoder[table]["embedding"][:, :sinusoids] = 0

        lower = lower_layers_passing_on(encoder, config)
        for head in range(config.heads):
            turns = neighbour_offset(head) * frequencies
            cos, sin = np.diag(np.cos(turns)), np.diag(np.sin(turns))
            rotation = np.block([[cos, -sin], [sin, cos]])
            block = np.s_[:sinusoids, head * width : head * width + sinusoids]
            for layer in lower:
                layer["key"]["kernel"][block] += _ATTENTION_GAIN * np.eye(sinusoids)
                layer["query"]["kernel"][block] += _ATTENTION_GAIN * rotation
