"""ModernBERT (arXiv 2412.13663): pre-norm, rotary positions, a gated MLP, and mostly local layers.

Shapes: b batch, n tokens, d hidden, h heads, e head size.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.errors import InputError
from pert_jax.model import devices
from pert_jax.model.architecture import Architecture
from pert_jax.model.attention import attend
from pert_jax.model.dropout import Dropout
from pert_jax.model.encoder import Encoder, Layer
from pert_jax.model.family import Family, HeadLayout, lower_layers_passing_on, neighbour_offset
from pert_jax.model.layers import (
    ACTIVATIONS,
    Role,
    embedding,
    from_heads,
    layer_norm,
    linear,
    segment_means,
    to_heads,
    to_last_head,
)
from pert_jax.settings.common import LONGEST_SEQUENCE, ModelSettings

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"  # As transformers names the layers
_GLOBAL_EVERY = 3
# The neighbour initialisation
_CONSTANT_DIMENSIONS, _CONSTANT = 8, 0.04
_TURNED_PAIRS, _LOGIT_PER_PAIR = 6, 1.5


@dataclasses.dataclass(frozen=True)
class ModernBertArchitecture(Architecture):
    local_layers: tuple[int, ...] = ()
    local_attention: int = 128  # A local layer sees half of this on each side.
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0
    attention_bias: bool = False
    mlp_bias: bool = False
    norm_bias: bool = False
    decoder_bias: bool = True
    classifier_bias: bool = False
    classifier_activation: str = "gelu"
    classifier_pooling: str = "mean"

    def window(self, layer: int) -> int | None:
        return self.local_attention // 2 if layer in self.local_layers else None

    def frequencies(self, is_local: bool) -> np.ndarray:
        """[e / 2] radians per position, fastest first. Rounded where transformers rounds."""
        theta = self.local_rope_theta if is_local else self.global_rope_theta
        width = self.hidden // self.heads
        exponents = np.arange(0, width, 2, dtype=np.float32) / width
        return 1 / (theta ** exponents.astype(float)).astype(np.float32)


def _rotate(x_bhne: jax.Array, angles_bnf: jax.Array) -> jax.Array:
    """Turns each pair of dimensions, one from each half, by its angle."""
    first, second = jnp.split(x_bhne.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles_bnf)[:, None], jnp.sin(angles_bnf)[:, None]
    if devices.platform() == "cpu":  # XLA would compute them again for every head.
        cos, sin = jax.lax.optimization_barrier((cos, sin))
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, axis=-1).astype(x_bhne.dtype)


class ModernBertLayer(Layer):
    """Its input and output are float32, because the residual stream grows to tens of thousands."""

    def __init__(
        self, config: ModernBertArchitecture, number: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        matrix = functools.partial(linear, dtype=dtype, rngs=rngs, role=Role.LAYER_MATRIX)
        self.config, self.dtype = config, dtype
        self.window, self.is_first = config.window(number), number == 0
        if not self.is_first:  # The first layer's input comes straight from the embeddings' norm.
            self.attention_norm = layer_norm(config, dtype, rngs, config.norm_bias)
        self.query = matrix(config.hidden, config.hidden, use_bias=config.attention_bias)
        self.key = matrix(config.hidden, config.hidden, use_bias=config.attention_bias)
        self.value = matrix(config.hidden, config.hidden, use_bias=config.attention_bias)
        self.attention_out = matrix(config.hidden, config.hidden, use_bias=config.attention_bias)
        self.mlp_norm = layer_norm(config, dtype, rngs, config.norm_bias)
        self.mlp_in = matrix(config.hidden, config.intermediate, use_bias=config.mlp_bias)
        self.gate = matrix(config.hidden, config.intermediate, use_bias=config.mlp_bias)
        self.mlp_out = matrix(config.intermediate, config.hidden, use_bias=config.mlp_bias)

    def attention_input(self, x_bnd: jax.Array) -> jax.Array:
        return x_bnd.astype(self.dtype) if self.is_first else self.attention_norm(x_bnd)

    def last_head(self, x_bnd: jax.Array, position_ids: jax.Array) -> list[jax.Array]:
        """Returns its [b, n, e] queries and keys, rotated."""
        normed_bnd, heads = self.attention_input(x_bnd), self.config.heads
        angles_bnf = position_ids[..., None] * self.config.frequencies(self.window is not None)
        both = (to_last_head(each, normed_bnd, heads) for each in (self.query, self.key))
        return [_rotate(each[:, None], angles_bnf)[:, 0] for each in both]

    def __call__(
        self, x_bnd: jax.Array, segment_ids: jax.Array, position_ids: jax.Array, dropout: Dropout
    ) -> jax.Array:
        config = self.config
        normed_bnd = self.attention_input(x_bnd)
        angles_bnf = position_ids[..., None] * config.frequencies(self.window is not None)
        query_bhne = _rotate(to_heads(self.query, normed_bnd, config.heads), angles_bnf)
        key_bhne = _rotate(to_heads(self.key, normed_bnd, config.heads), angles_bnf)
        value_bhne = to_heads(self.value, normed_bnd, config.heads)
        # As in its own recipe, no attention weight is dropped.
        output_bhne = attend(
            query_bhne, key_bhne, value_bhne, segment_ids, self.window, is_fused=self.is_fused
        )
        x_bnd += dropout.fork(1)(from_heads(self.attention_out, output_bhne))

        normed_bnd = self.mlp_norm(x_bnd)
        gated_bni = ACTIVATIONS[config.activation](self.mlp_in(normed_bnd)) * self.gate(normed_bnd)
        return x_bnd + self.mlp_out(dropout.fork(2)(gated_bni))


class ModernBertEncoder(Encoder):
    config: ModernBertArchitecture
    embedding_modules = ("token_table", "embedding_norm")

    def __init__(
        self, config: ModernBertArchitecture, dtype: DTypeLike, remat: bool, rngs: nnx.Rngs
    ) -> None:
        self.config, self.remat = config, remat
        self.token_table = embedding(config.vocab_size, config.hidden, rngs)
        self.embedding_norm = layer_norm(config, jnp.float32, rngs, config.norm_bias)
        self.layers = nnx.Dict(
            {str(i): ModernBertLayer(config, i, dtype, rngs) for i in range(config.layers)}
        )
        self.final_norm = layer_norm(config, dtype, rngs, config.norm_bias)

    def embed(self, ids_bn: jax.Array, types_bn: jax.Array, positions_bn: jax.Array) -> jax.Array:
        return self.embedding_norm(self.token_table(ids_bn))

    def finish(self, x_bnd: jax.Array) -> jax.Array:
        return self.final_norm(x_bnd)

    def pool(self, hidden_bnd: jax.Array, segment_ids: jax.Array) -> jax.Array:
        if self.config.classifier_pooling == "cls":
            return hidden_bnd
        return segment_means(hidden_bnd, segment_ids)


class ModernBert(Family):
    name, title, class_prefix, encoder_prefix = "modernbert", "ModernBERT", "ModernBert", "model."
    architecture, mlp_matrices, drops_attention = ModernBertArchitecture, 3, False
    config: ModernBertArchitecture
    config_keys: ClassVar[Mapping[str, tuple[str, Any]]] = {
        "vocab_size": ("vocab_size", 50368),
        "hidden": ("hidden_size", 768),
        "layers": ("num_hidden_layers", 22),
        "heads": ("num_attention_heads", 12),
        "intermediate": ("intermediate_size", 1152),
        "max_positions": ("max_position_embeddings", 8192),
        "layer_norm_eps": ("norm_eps", 1e-5),
        "activation": ("hidden_activation", "gelu"),
        "ties_embeddings": ("tie_word_embeddings", True),
        "local_attention": ("local_attention", 128),
        "global_rope_theta": ("global_rope_theta", 160_000.0),
        "local_rope_theta": ("local_rope_theta", 10_000.0),
        "attention_bias": ("attention_bias", False),
        "mlp_bias": ("mlp_bias", False),
        "norm_bias": ("norm_bias", False),
        "decoder_bias": ("decoder_bias", True),
        "classifier_bias": ("classifier_bias", False),
        "classifier_activation": ("classifier_activation", "gelu"),
        "classifier_pooling": ("classifier_pooling", "cls"),
    }
    fixed_options: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Family.fixed_options,
        # Published ModernBERTs carry these values, which transformers does not read.
        "position_embedding_type": ("absolute", "sans_pos"),
        "classifier_pooling": ("cls", "mean"),
        "rope_scaling": (),
        "partial_rotary_factor": (1,),
    }
    encoder_names: ClassVar[Mapping[str, str]] = {
        "token_table": "embeddings.tok_embeddings",
        "embedding_norm": "embeddings.norm",
        "attention_norm": "attn_norm",
        **dict.fromkeys(("query", "key", "value"), "attn.Wqkv"),
        "attention_out": "attn.Wo",
        **dict.fromkeys(("expand", "gate"), "mlp.Wi"),
        "contract": "mlp.Wo",
    }
    fused = ("query", "key", "value", "expand", "gate")
    head_names: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("vocabulary_head", "vocabulary_head/decoder"), "decoder"),
        **dict.fromkeys(("vocabulary_head/dense", "head/dense"), "head.dense"),
        **dict.fromkeys(("vocabulary_head/norm", "head/norm"), "head.norm"),
    }
    classifier_names: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def from_settings(cls, model: ModelSettings, vocab_size: int, seq_len: int) -> Architecture:
        if model.hidden // model.heads % 2:
            raise InputError(
                f"Rotary positions need heads of an even width, and model.hidden / model.heads is "
                f"{model.hidden // model.heads}. Change one of the two."
            )
        return ModernBertArchitecture(
            vocab_size,
            model.hidden,
            model.layers,
            model.heads,
            model.intermediate or 3 * model.hidden // 2,
            LONGEST_SEQUENCE,
            type_vocab_size=0,
            layer_norm_eps=1e-5,
            family=cls.name,
            local_layers=_all_but_every(model.global_every, model.layers),
        )

    def encoder(self, dtype: DTypeLike, remat: bool, rngs: nnx.Rngs) -> Encoder:
        return ModernBertEncoder(self.config, dtype, remat, rngs)

    def lowest_layers(self, count: int) -> Architecture:
        local = tuple(number for number in self.config.local_layers if number < count)
        return dataclasses.replace(self.config, layers=count, local_layers=local)

    @property
    def head_layout(self) -> HeadLayout:
        config = self.config
        return HeadLayout(
            config.classifier_activation,
            config.classifier_bias,
            config.norm_bias,
            config.decoder_bias,
            shares_transform=True,
            has_absolute_positions=False,
        )

    @property
    def windows(self) -> list[int | None]:
        return list(map(self.config.window, range(self.config.layers)))

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Architecture:
        """transformers 5 spells the layers and the rotary bases its own way, and that way wins."""
        bases = {}
        for kind, rope in (config.get("rope_parameters") or {}).items():
            key = {_GLOBAL: "global_rope_theta", _LOCAL: "local_rope_theta"}.get(kind)
            others = {k: v for k, v in ((key and rope) or {}).items() if k != "rope_theta"}
            if not key or others not in ({}, {"rope_type": "default"}):
                raise cls.refusal(source, "rope_parameters", {kind: rope})
            if rope and "rope_theta" in rope:
                bases[key] = rope["rope_theta"]
        size: Any = super().from_config({**config, **bases}, source)
        if config.get("head_dim") not in (None, size.hidden // size.heads):
            raise cls.refusal(source, "head_dim", config["head_dim"])
        local = _all_but_every(config.get("global_attn_every_n_layers", _GLOBAL_EVERY), size.layers)
        if kinds := config.get("layer_types"):
            if len(kinds) != size.layers or set(kinds) - {_GLOBAL, _LOCAL}:
                raise cls.refusal(source, "layer_types", kinds)
            local = tuple(number for number, kind in enumerate(kinds) if kind == _LOCAL)
        return dataclasses.replace(size, type_vocab_size=0, local_layers=local)

    def to_config(self) -> dict[str, Any]:
        """In both spellings, for transformers 4 and for the servers that follow it."""
        size = self.config
        bases = {_GLOBAL: size.global_rope_theta, _LOCAL: size.local_rope_theta}
        config = super().to_config() | {
            "layer_types": [_GLOBAL if window is None else _LOCAL for window in self.windows],
            "rope_parameters": {k: {"rope_type": "default", "rope_theta": bases[k]} for k in bases},
            # transformers' defaults and an older name, which servers need to see written
            "initializer_cutoff_factor": 2.0,
            "attention_dropout": 0.0,
            "layer_norm_eps": size.layer_norm_eps,
        }
        for every in (_GLOBAL_EVERY, *range(1, size.layers + 1)):
            if size.local_layers == _all_but_every(every, size.layers):
                return config | {"global_attn_every_n_layers": every}
        return config

    def attend_to_neighbours(self, encoder: dict[str, Any], seq_len: int) -> None:
        """Every token's embedding has one constant in a few dimensions.

        Queries and keys read it into their fastest rotary pairs, and each head's query is turned
        by its offset. The logit then peaks at that neighbour, whatever the tokens are.
        """
        config, table = self.config, encoder["token_table"]["embedding"]
        width = config.hidden // config.heads
        signs = np.resize([1, -1], min(_CONSTANT_DIMENSIONS, config.hidden // 4))
        table[:, : len(signs)] = _CONSTANT * signs
        # After the norm, a column of this reads as the square root of a pair's part of the logit.
        read = signs * np.sqrt(_LOGIT_PER_PAIR * width**0.5) * table.std() / _CONSTANT / len(signs)
        for number, layer in enumerate(lower_layers_passing_on(encoder, config)):
            frequencies = config.frequencies(number in config.local_layers)[:_TURNED_PAIRS]
            query, key = (layer[name]["kernel"][: len(signs)] for name in ("query", "key"))
            for head in range(config.heads):
                turns = neighbour_offset(head) * frequencies
                pairs = head * width + np.arange(len(frequencies))
                key[:, pairs] += read[:, None]
                query[:, pairs] += np.outer(read, np.cos(turns))
                query[:, pairs + width // 2] += np.outer(read, np.sin(turns))


def _all_but_every(period: int, layers: int) -> tuple[int, ...]:
    return tuple(number for number in range(layers) if number % period)
