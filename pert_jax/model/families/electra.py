"""ELECTRA: BERT's layers under other heads, with embeddings that may be narrower than they are."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.model.architecture import Architecture
from pert_jax.model.encoder import Encoder
from pert_jax.model.families.bert import Bert, BertEncoder
from pert_jax.model.family import KINDS, SEQUENCES, HeadLayout
from pert_jax.model.layers import gelu, linear


@dataclasses.dataclass(frozen=True)
class ElectraArchitecture(Architecture):
    embedding_size: int = 128

    @property
    def embedding_width(self) -> int:
        return self.embedding_size


class ElectraEncoder(BertEncoder):
    embedding_modules = (*BertEncoder.embedding_modules, "projection")

    def __init__(self, config: Architecture, dtype: DTypeLike, remat: bool, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype, remat, rngs, pooler_activation=gelu)
        if config.embedding_width != config.hidden:
            self.projection = linear(config.embedding_width, config.hidden, dtype, rngs)

    def embed(self, ids_bn: jax.Array, types_bn: jax.Array, positions_bn: jax.Array) -> jax.Array:
        x_bnd = super().embed(ids_bn, types_bn, positions_bn)
        return x_bnd if x_bnd.shape[-1] == self.config.hidden else self.projection(x_bnd)


class Electra(Bert):
    name, title, class_prefix, encoder_prefix = "electra", "ELECTRA", "Electra", "electra."
    architecture = ElectraArchitecture
    config_keys: ClassVar[Mapping[str, tuple[str, Any]]] = {
        **Bert.config_keys,
        "hidden": ("hidden_size", 256),
        "heads": ("num_attention_heads", 4),
        "intermediate": ("intermediate_size", 1024),
        "embedding_size": ("embedding_size", 128),
    }
    encoder_names: ClassVar[Mapping[str, str]] = {
        **Bert.encoder_names,
        "projection": "embeddings_project",
    }
    head_names: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("vocabulary_head", "vocabulary_head/decoder"), "generator_lm_head"),
        "vocabulary_head/dense": "generator_predictions.dense",
        "vocabulary_head/norm": "generator_predictions.LayerNorm",
    }
    # Only its classifier of whole texts has a layer in the pooler's place.
    pooler_names: ClassVar[Mapping[str, str | None]] = {
        **dict.fromkeys(KINDS),
        SEQUENCES: "classifier.dense",
    }
    classifier_names: ClassVar[Mapping[str, str]] = {
        **Bert.classifier_names,
        SEQUENCES: "classifier.out_proj",
    }

    def encoder(self, dtype: DTypeLike, remat: bool, rngs: nnx.Rngs) -> Encoder:
        return ElectraEncoder(self.config, dtype, remat, rngs)

    @property
    def head_layout(self) -> HeadLayout:
        return HeadLayout("gelu")  # Whatever the layers use
