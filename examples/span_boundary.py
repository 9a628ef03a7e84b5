"""SpanBERT's objective (Joshi et al. 2020): mask spans, and also predict each from its two ends.

pert-jax train --config=examples/span_boundary.py --config.objective.longest_span=5

Shapes: b batch, n tokens, k masked slots, d hidden.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from pert_jax import api
from pert_jax.api import tf
from pert_jax.config import pretraining_config

_PLACES = 32  # In a span. Later tokens share the last one's embedding.


class BoundaryHead(nnx.Module):
    def __init__(self, config: api.Architecture, dtype: Any, rngs: nnx.Rngs) -> None:
        small, width = nnx.initializers.truncated_normal(0.02), config.hidden  # As in BERT
        self.places = nnx.Embed(_PLACES, width, embedding_init=small, rngs=rngs)
        self.dense = nnx.Linear(3 * width, width, kernel_init=small, dtype=dtype, rngs=rngs)
        self.norm = nnx.LayerNorm(config.hidden, dtype=dtype, rngs=rngs)
        self.vocabulary = api.VocabularyHead(config, dtype, rngs)  # The paper's second layer

    def __call__(self, ends: list[jax.Array], places_bk: jax.Array, table: jax.Array) -> jax.Array:
        joined = jnp.concatenate([*ends, self.places(jnp.minimum(places_bk, _PLACES - 1))], -1)
        return self.vocabulary(self.norm(jax.nn.gelu(self.dense(joined), approximate=False)), table)


@dataclasses.dataclass(frozen=True)
class SpanBoundary(api.Objective):
    name = "span_boundary"
    transformers_class = "BertForMaskedLM"
    rate: float = 0.15
    longest_span: int = 10  # In words

    def corrupt(self, layout: api.Layout, noise: api.Noise, tokenizer: api.Tokenizer) -> dict:
        """Of the spans, 80% are masked, 10% become random tokens, and 10% stay."""
        weights = [0.8**words for words in range(self.longest_span)]
        is_selected, _ = api.select(layout, noise, self.rate, weights)
        length = layout.ids.shape[1]
        # Spans that touch count as one. Each lies between two tokens of its own example.
        others_before = tf.cumsum(tf.cast(~is_selected, tf.int32), 1)
        lefts = tf.searchsorted(others_before, others_before)
        rights = tf.minimum(tf.searchsorted(others_before, others_before, "right"), length - 1)
        mask_draws, token_draws = tf.unstack(noise(2, length), axis=1)
        mask_draws = tf.gather(mask_draws, lefts, batch_dims=1)
        others = tf.where(
            mask_draws < 0.8, tokenizer.mask_id, tf.cast(token_draws * tokenizer.size, "int32")
        )
        is_target, positions = tf.math.top_k(tf.cast(is_selected, tf.int32), self._slots(length))
        return {
            "input_ids": tf.where(is_selected & (mask_draws < 0.9), others, layout.ids),
            "is_selected": is_selected,
            "positions": positions,
            "is_target": is_target > 0,
            "lefts": tf.gather(lefts, positions, batch_dims=1),
            "rights": tf.gather(rights, positions, batch_dims=1),
        }

    def batch_shapes(self, seq_len: int) -> dict:
        slots = (self._slots(seq_len),)
        places = dict.fromkeys(("positions", "lefts", "rights"), (slots, jnp.int32))
        return {**places, "is_target": (slots, bool)}

    def heads(self, size: api.Architecture, dtype: Any, rngs: nnx.Rngs) -> dict:
        return {
            "vocabulary_head": api.VocabularyHead(size, dtype, rngs),
            "boundary_head": BoundaryHead(size, dtype, rngs),
        }

    def loss(self, model: api.Model, batch: Any, dropout: api.Dropout) -> api.Totals:
        hidden_bnd, table = model.encode(batch, dropout), model.encoder.token_table.embedding[...]
        own_bkd, *ends = (
            jnp.take_along_axis(hidden_bnd, batch[name][..., None], 1)
            for name in ("positions", "lefts", "rights")
        )
        answers_bk = jnp.take_along_axis(batch["original_ids"], batch["positions"], 1)
        places_bk = jnp.maximum(batch["positions"] - batch["lefts"] - 1, 0)
        masked_bk = api.cross_entropy(model.vocabulary_head(own_bkd, table), answers_bk)
        boundary_bk = api.cross_entropy(model.boundary_head(ends, places_bk, table), answers_bk)
        return {
            "loss": api.total(masked_bk + boundary_bk, batch["is_target"]),
            "boundary_loss": api.total(boundary_bk, batch["is_target"]),
        }

    def _slots(self, seq_len: int) -> int:
        return min(int(self.rate * seq_len) + 1, seq_len)


def get_config() -> ConfigDict:
    config = pretraining_config(like="tiny:fast")
    config.objective = SpanBoundary()
    return config
