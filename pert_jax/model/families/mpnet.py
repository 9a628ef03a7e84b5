"""MPNet: RoBERTa's network, with a learnt bias on attention for each distance.

Shapes: h heads, n queries, m keys.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.model.architecture import Architecture
from pert_jax.model.encoder import Encoder
from pert_jax.model.families.bert import Bert
from pert_jax.model.families.roberta import Roberta, RobertaEncoder
from pert_jax.model.layers import Role, embedding

_BUCKETS, _EXACT, _FARTHEST = 32, 8, 128


def _buckets(length: int) -> np.ndarray:
    """Returns [n, m]. Half are for each direction: one for each near distance, and then wider."""
    offsets_nm = np.arange(length) - np.arange(length)[:, None]
    distances_nm = abs(offsets_nm)
    logs_nm = np.log(np.maximum(distances_nm, _EXACT).astype(np.float32) / _EXACT)
    far_nm = _EXACT + (logs_nm / math.log(_FARTHEST / _EXACT) * _EXACT).astype(int)
    own_nm = np.where(distances_nm < _EXACT, distances_nm, np.minimum(far_nm, _BUCKETS // 2 - 1))
    return (own_nm + (offsets_nm > 0) * _BUCKETS // 2).astype(np.uint8)


class MpnetEncoder(RobertaEncoder):
    embedding_modules = (*RobertaEncoder.embedding_modules, "distance_table")

    def __init__(self, config: Architecture, dtype: DTypeLike, remat: bool, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype, remat, rngs, first_position=2)
        self.distance_table = embedding(_BUCKETS, config.heads, rngs, Role.POSITION_BIAS)

    def attention_bias(self, length: int) -> tuple[jax.Array, ...]:
        return (self.distance_table(jnp.asarray(_buckets(length))).transpose(2, 0, 1),)


class Mpnet(Roberta):
    name, title, class_prefix, encoder_prefix = "mpnet", "MPNet", "MPNet", "mpnet."
    has_attention_bias = True
    config_keys: ClassVar[Mapping[str, tuple[str, Any]]] = {
        **{ours: theirs for ours, theirs in Bert.config_keys.items() if ours != "type_vocab_size"},
        "vocab_size": ("vocab_size", 30527),
    }
    fixed_options: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Bert.fixed_options,
        "relative_attention_num_buckets": (_BUCKETS,),
    }
    encoder_names: ClassVar[Mapping[str, str]] = {
        **Bert.encoder_names,
        "distance_table": "encoder.relative_attention_bias",
        "query": "attention.attn.q",
        "key": "attention.attn.k",
        "value": "attention.attn.v",
        "attention_out": "attention.attn.o",
        "attention_norm": "attention.LayerNorm",
    }

    def encoder(self, dtype: DTypeLike, remat: bool, rngs: nnx.Rngs) -> Encoder:
        return MpnetEncoder(self.config, dtype, remat, rngs)

    def padded_by(self, pad_id: int) -> Architecture:
        return self.config  # transformers takes the id 1 for padding, whatever the tokenizer's is.

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Architecture:
        return dataclasses.replace(super().from_config(config, source), type_vocab_size=0)

    def to_config(self) -> dict[str, Any]:
        return super().to_config() | {"relative_attention_num_buckets": _BUCKETS}
