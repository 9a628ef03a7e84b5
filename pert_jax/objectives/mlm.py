"""BERT's masked language model. Shapes: b batch, k selected slots, n tokens, v vocabulary."""

import dataclasses
from typing import ClassVar, Self

import jax
import numpy as np
import scipy
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.data.layout import Layout, Noise, Tensor
from pert_jax.errors import InputError
from pert_jax.model import vocabulary
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import Dropout
from pert_jax.model.family import MASKED_LM
from pert_jax.model.heads import VocabularyHead, at_slots
from pert_jax.model.model import Batch, Heads, Model
from pert_jax.objectives.matching import Matching
from pert_jax.objectives.objective import Objective, Shapes
from pert_jax.objectives.selection import select, slot_count, to_slots
from pert_jax.runtime import tensorflow as tf
from pert_jax.settings.objectives import MlmSettings
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.criterion import Totals, total


@dataclasses.dataclass(frozen=True)
class Mlm(Objective):
    name = "mlm"
    own_keys: ClassVar[tuple[str, ...]] = ("mlm", "matching")
    transformers_class = MASKED_LM
    settings: MlmSettings
    matching: Matching = dataclasses.field(default=Matching(), kw_only=True)
    # Of a sample of the corpus. Without them, every token counts as equally common.
    counts_v: np.ndarray | None = dataclasses.field(
        default=None, kw_only=True, compare=False, repr=False
    )

    def with_token_counts(self, counts_v: np.ndarray) -> Self:
        return dataclasses.replace(self, counts_v=counts_v)

    @property
    def selection_rate(self) -> float:
        return self.settings.rate

    def corrupt(self, layout: Layout, noise: Noise, tokenizer: Tokenizer) -> dict[str, Tensor]:
        """Of the selected tokens, 80% become [MASK], 10% a random token, and 10% stay."""
        if tokenizer.mask_id is None:
            raise InputError("The vocabulary has no [MASK]. Add that line, or use objective=perlm.")
        is_selected, positions, is_target = self.select_slots(layout, noise)
        mask_draw, token_draw = tf.unstack(noise(2, layout.ids.shape[1]), axis=1)
        random_ids = tf.cast(token_draw * tokenizer.size, tf.int32)
        replacements = tf.where(mask_draw < 0.8, tokenizer.mask_id, random_ids)
        return {
            "input_ids": tf.where(is_selected & (mask_draw < 0.9), replacements, layout.ids),
            "is_selected": is_selected,
            "positions": positions,
            "is_target": is_target,
        }

    def select_slots(self, layout: Layout, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
        """Returns [b, n] `is_selected`, and [b, k] `positions` and `is_target`."""
        length, rate, unit = layout.ids.shape[1], self.settings.rate, self.settings.selection
        if unit == "token":
            layout = dataclasses.replace(layout, starts_word=layout.is_text)
        span_weights = self.settings.span_weights if unit == "ngram" else (1.0,)
        is_selected, _ = select(layout, noise, rate, span_weights)
        return is_selected, *to_slots(is_selected, slot_count(length, rate))

    def batch_shapes(self, seq_len: int) -> Shapes:
        slots = (slot_count(seq_len, self.settings.rate),)
        return {"positions": (slots, np.int32), "is_target": (slots, bool)}

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        return {"vocabulary_head": VocabularyHead(size, dtype, rngs)}

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        hidden_bnd, matching = self.matching.encode(model, batch, dropout)
        slots = batch["positions"], batch["is_target"]
        return self.totals(model, hidden_bnd, batch, *slots, dropout) | matching

    def supervised_layer(self, config: Architecture) -> int | None:
        return self.matching.layer(config)

    def minimised(self, totals: Totals) -> jax.Array:
        return self.matching.minimised(totals)

    def totals(
        self,
        model: Model,
        hidden_bnd: jax.Array,
        batch: Batch,
        positions_bk: jax.Array,
        is_target_bk: jax.Array,
        dropout: Dropout,
    ) -> Totals:
        """Only a training step has `dropout.seeds`, so held-out scores are never sampled."""
        embeddings_vd = model.encoder.token_table.embedding[...]
        hidden_bkd, answers_bk = (
            at_slots(x, positions_bk) for x in (hidden_bnd, batch["original_ids"])
        )
        counts_v = np.ones(len(embeddings_vd)) if self.counts_v is None else self.counts_v
        chance, count = round(float(scipy.stats.entropy(counts_v)), 3), is_target_bk.sum()
        head, inputs = model.vocabulary_head, (hidden_bkd, embeddings_vd, answers_bk)
        totals: Totals = {"chance_loss": (chance * count, count)}
        if dropout.seeds is not None and 0 < self.settings.sampled_tokens < len(counts_v):
            sample = vocabulary.sample(counts_v, self.settings.sampled_tokens, dropout.seeds)
            return totals | {"loss": total(head.sampled_losses(*inputs, *sample), is_target_bk)}
        losses_bk, is_right_bk = head.scores(*inputs)
        return totals | {
            "loss": total(losses_bk, is_target_bk),
            "accuracy": total(is_right_bk, is_target_bk),
        }

    def answers(self, model: Model, batch: Batch) -> dict[str, jax.Array]:
        return {"token": token_logits(model, model.encode(batch), batch["positions"]).argmax(-1)}


def token_logits(model: Model, hidden_bnd: jax.Array, positions_bk: jax.Array) -> jax.Array:
    embeddings_vd = model.encoder.token_table.embedding[...]
    return model.vocabulary_head(at_slots(hidden_bnd, positions_bk), embeddings_vd)
