"""RoBERTa and XLM-R: BERT's layers, with other names and heads, and positions that start later."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.model.architecture import Architecture
from pert_jax.model.encoder import Encoder
from pert_jax.model.families.bert import Bert, BertEncoder
from pert_jax.model.family import SEQUENCES, HeadLayout


@dataclasses.dataclass(frozen=True)
class RobertaArchitecture(Architecture):
    pad_id: int = 1  # Positions count from the next number, so 514 rows serve 512 tokens.


class RobertaEncoder(BertEncoder):
    config: RobertaArchitecture

    def embed(self, ids_bn: jax.Array, types_bn: jax.Array, positions_bn: jax.Array) -> jax.Array:
        """As in transformers, the padding id has a row of its own and takes up no position."""
        is_pad_bn = ids_bn == self.config.pad_id
        earlier_bn = jnp.cumsum(is_pad_bn, 1) - is_pad_bn
        # In a packed sequence, each text counts only its own.
        starts_text_bn = jnp.diff(positions_bn, prepend=positions_bn[:, :1]) != 1
        earlier_bn -= jax.lax.cummax(jnp.where(starts_text_bn, earlier_bn, 0), 1)
        return super().embed(ids_bn, types_bn, jnp.where(is_pad_bn, -1, positions_bn - earlier_bn))


class Roberta(Bert):
    name, title, class_prefix, encoder_prefix = "roberta", "RoBERTa", "Roberta", "roberta."
    architecture = RobertaArchitecture
    config: RobertaArchitecture
    config_keys: ClassVar[Mapping[str, tuple[str, Any]]] = {
        **Bert.config_keys,
        "vocab_size": ("vocab_size", 50265),
        "pad_id": ("pad_token_id", 1),
    }
    head_names: ClassVar[Mapping[str, str]] = {
        "vocabulary_head": "lm_head",
        "vocabulary_head/dense": "lm_head.dense",
        "vocabulary_head/norm": "lm_head.layer_norm",
        "vocabulary_head/decoder": "lm_head.decoder",
    }
    # Its classifier of whole texts is BERT's pooler and classifier under other names.
    pooler_names: ClassVar[Mapping[str, str | None]] = {
        **Bert.pooler_names,
        SEQUENCES: "classifier.dense",
    }
    classifier_names: ClassVar[Mapping[str, str]] = {
        **Bert.classifier_names,
        SEQUENCES: "classifier.out_proj",
    }

    def encoder(self, dtype: DTypeLike, remat: bool, rngs: nnx.Rngs) -> Encoder:
        first_position = self.config.pad_id + 1
        return RobertaEncoder(self.config, dtype, remat, rngs, first_position)

    def padded_by(self, pad_id: int) -> Architecture:
        return dataclasses.replace(self.config, pad_id=pad_id)

    @property
    def head_layout(self) -> HeadLayout:
        return HeadLayout("gelu")  # Whatever the layers use

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Architecture:
        size: Any = super().from_config(config, source)
        return dataclasses.replace(size, max_positions=size.max_positions - size.pad_id - 1)

    def to_config(self) -> dict[str, Any]:
        rows = self.config.max_positions + self.config.pad_id + 1
        return super().to_config() | {"max_position_embeddings": rows}


class XlmRoberta(Roberta):
    name, title, class_prefix = "xlm-roberta", "XLM-R", "XLMRoberta"
    config_keys: ClassVar[Mapping[str, tuple[str, Any]]] = {
        **Roberta.config_keys,
        "vocab_size": Bert.config_keys["vocab_size"],
    }
