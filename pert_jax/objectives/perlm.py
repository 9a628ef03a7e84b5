"""PerLM, the objective of the PERT paper (Cui, Yang and Liu, arXiv 2203.06906).

1. Select spans of whole words, up to 15% of an example's tokens (selection.py).
2. Leave each selected token in place with probability 10%. Shuffle the others among their slots.
3. At each selected slot, point at the position where that slot's original token now sits.
4. The loss is the cross-entropy of that position, among the example's own tokens.

    position    0  1  2  3
    original    a  b  c  d       a, b and c are selected.
    shown       c  a  b  d
    target      1  2  0          The original token of slot 0, a, now sits at position 1.

A "slot" is a selected position. `positions` lists a sequence's k slots from left to right.
Several examples are packed into each sequence, and `segment_ids` tells them apart.
A run uses the subclass in perlm_variants.py, which adds the paper's ablations, and which has a
shuffle of its own for vocabularies of bytes. Otherwise it runs exactly this code.
Shapes: b batch, n tokens, k slots, d hidden.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.data.layout import Layout, Noise, Tensor
from pert_jax.model.architecture import Architecture
from pert_jax.model.attention import MASKED
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.families import family_of
from pert_jax.model.heads import Head, at_slots
from pert_jax.model.layers import Role, declare, gelu, layer_norm, linear
from pert_jax.model.model import Batch, Heads, Model
from pert_jax.objectives.objective import Objective, Shapes
from pert_jax.objectives.selection import random_order, select, slot_count, to_slots
from pert_jax.runtime import tensorflow as tf
from pert_jax.settings.objectives import PerlmSettings
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.criterion import Totals, cross_entropy, total


@dataclasses.dataclass(frozen=True)
class Perlm(Objective):
    """data/pipeline.py calls `corrupt` on the host, and training/step.py calls `loss`."""

    name, own_keys = "perlm", ("perlm",)
    settings: PerlmSettings  # rate=0.15, span_weights=(0.4, 0.3, 0.2, 0.1), keep=0.1

    def corrupt(self, layout: Layout, noise: Noise, tokenizer: Tokenizer) -> dict[str, Tensor]:
        rate, slots = self.settings.rate, slot_count(layout.ids.shape[1], self.settings.rate)
        is_selected_bn, _ = select(layout, noise, rate, self.settings.span_weights)
        positions_bk, is_target_bk = to_slots(is_selected_bn, slots)

        keep_draw_bk, order_draw_bk = tf.unstack(noise(2, slots), axis=1)
        moves_bk = is_target_bk & (keep_draw_bk >= self.settings.keep)
        examples_bk = tf.gather(layout.segment_ids, positions_bk, batch_dims=1)
        destinations_bk = random_cycles(examples_bk, moves_bk, order_draw_bk)
        targets_bk = tf.gather(positions_bk, destinations_bk, batch_dims=1)
        return {
            "input_ids": move_tokens(layout.ids, positions_bk, targets_bk, is_target_bk),
            "is_selected": is_selected_bn,
            "positions": positions_bk,
            "targets": targets_bk,
            "is_target": is_target_bk,  # False for the slots that a sequence does not need
        }

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        return {"head": PointerHead(size, dtype, rngs)}

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        logits_bkn = self.point(model, model.encode(batch, dropout), batch, dropout)
        return slot_totals(logits_bkn, batch["targets"], batch)

    def point(
        self, model: Model, hidden_bnd: jax.Array, batch: Batch, dropout: Dropout
    ) -> jax.Array:
        """Returns [b, k, n] logits over positions."""
        inputs = batch["positions"], batch["position_ids"], self.candidates(batch)
        return model.head(hidden_bnd, *inputs, dropout.fork(1))

    def candidates(self, batch: Batch) -> jax.Array:
        """Returns a [b, k, n] mask: a slot may point at any token of its own example."""
        examples_bk = at_slots(batch["segment_ids"], batch["positions"])
        return examples_bk[:, :, None] == batch["segment_ids"][:, None, :]

    def answers(self, model: Model, batch: Batch) -> dict[str, jax.Array]:
        return {"position": self.point(model, model.encode(batch), batch, NO_DROPOUT).argmax(-1)}

    def batch_shapes(self, seq_len: int) -> Shapes:
        k = (slot_count(seq_len, self.settings.rate),)
        return {"positions": (k, np.int32), "targets": (k, np.int32), "is_target": (k, bool)}

    @property
    def selection_rate(self) -> float:
        return self.settings.rate


def random_cycles(groups_bk: Tensor, moves_bk: Tensor, draw_bk: Tensor) -> Tensor:
    """The shuffle. Returns [b, k] the slot that each slot's token goes to, as an index below k.

    The moving slots of a group are put in a random order. Each token goes to the next slot in that
    order, and the last to the first. So every one really moves, unless it is alone in its group.
    The paper does not say how it shuffles, so this cycle is our choice.
    """
    order_bk = random_order(groups_bk, moves_bk, draw_bk)
    rank_k = tf.range(groups_bk.shape[1])
    # Each slot that stays becomes a group of its own, after all the others.
    groups_bk = tf.where(moves_bk, groups_bk, tf.int32.max - groups_bk.shape[1] + rank_k)
    groups_bk = tf.gather(groups_bk, order_bk, batch_dims=1)
    first_bk = tf.searchsorted(groups_bk, groups_bk)
    end_bk = tf.searchsorted(groups_bk, groups_bk, side="right")
    next_rank_bk = tf.where(rank_k + 1 < end_bk, rank_k + 1, first_bk)
    next_slot_bk = tf.gather(order_bk, next_rank_bk, batch_dims=1)
    return tf.gather(next_slot_bk, tf.argsort(order_bk), batch_dims=1)  # Back in the slots' order


def move_tokens(
    ids_bn: Tensor, sources_bk: Tensor, targets_bk: Tensor, is_used_bk: Tensor
) -> Tensor:
    """Returns [b, n] the ids, with the token from each source position put at its target."""
    slots = tf.cast(tf.where(is_used_bk), tf.int32)  # [used, 2]: the sequence and the slot
    sources = tf.stack([slots[:, 0], tf.gather_nd(sources_bk, slots)], 1)
    targets = tf.stack([slots[:, 0], tf.gather_nd(targets_bk, slots)], 1)
    return tf.tensor_scatter_nd_update(ids_bn, targets, tf.gather_nd(ids_bn, sources))


class PointerHead(Head):
    """logits = LayerNorm(Dropout(GELU(Dense(H[slots])))) . H + bias, for hidden states H."""

    title, suits_any_objective = "pointer head", True

    def __init__(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.dense = linear(size.hidden, size.hidden, dtype, rngs)
        # This gain is our choice. At 1, the first logits are so sharp that training can stall.
        self.norm = layer_norm(size, dtype, rngs, gain=size.hidden**-0.5)
        self.has_position_bias = family_of(size).head_layout.has_absolute_positions
        if self.has_position_bias:
            bias = nnx.Param(jnp.zeros(size.max_positions))
            self.position_bias = declare(bias, 0.0, Role.POSITION_BIAS)
        else:
            self.offsets = linear(size.hidden, len(_NEAR_OFFSETS), jnp.float32, rngs)

    def __call__(
        self,
        hidden_bnd: jax.Array,
        positions_bk: jax.Array,
        position_ids_bn: jax.Array,
        is_candidate_bkn: jax.Array,
        dropout: Dropout,
    ) -> jax.Array:
        """Returns [b, k, n] logits."""
        features_bkd = dropout(gelu(self.dense(at_slots(hidden_bnd, positions_bk))))
        logits_bkn = jnp.einsum(
            "bkd,bnd->bkn", self.norm(features_bkd), hidden_bnd, preferred_element_type=jnp.float32
        )
        if self.has_position_bias:
            logits_bkn += self.position_bias[...][position_ids_bn][:, None, :]
        else:
            logits_bkn = _with_offset_bias(logits_bkn, self.offsets(features_bkd), positions_bk)
        return jnp.where(is_candidate_bkn, logits_bkn, MASKED)


def slot_totals(logits_bkn: jax.Array, answers_bk: jax.Array, batch: Batch) -> Totals:
    """The loss and the accuracies, each as a sum and a count. The step minimises "loss".

    Kept tokens are scored apart, because pointing every slot at itself gets them all right.
    """
    positions_bk, is_target_bk = batch["positions"], batch["is_target"]
    is_selected_bk = is_target_bk & at_slots(batch["is_selected"], positions_bk)
    is_moved_bk = is_selected_bk & (batch["targets"] != positions_bk)
    is_right_bk = logits_bkn.argmax(-1) == answers_bk
    choices_bk = jnp.maximum(jnp.sum(logits_bkn > MASKED, -1), 1)
    return {
        "loss": total(cross_entropy(logits_bkn, answers_bk), is_target_bk),
        "moved_accuracy": total(is_right_bk, is_moved_bk),
        "kept_accuracy": total(is_right_bk, is_selected_bk & ~is_moved_bk),
        "chance_accuracy": total(1 / choices_bk, is_moved_bk),
        "chance_loss": total(jnp.log(choices_bk), is_target_bk),
    }


# What follows is not in the paper. It is for encoders with no absolute positions, as ModernBERT.

_NEAR_OFFSETS = range(-2, 3)


def _with_offset_bias(
    logits_bkn: jax.Array, biases_bko: jax.Array, positions_bk: jax.Array
) -> jax.Array:
    """Adds a slot's own bias for each near offset, which holds at any length.

    Without it, a slot could not tell itself or its neighbours from other tokens like them.
    """
    offsets_bkn = jnp.arange(logits_bkn.shape[-1]) - positions_bk[:, :, None]
    for number, offset in enumerate(_NEAR_OFFSETS):  # A loop, because a TPU is slow to gather.
        logits_bkn += jnp.where(offsets_bkn == offset, biases_bko[..., number, None], 0)
    return logits_bkn


def is_pointer(weights: Mapping[str, Any]) -> bool:
    """Whether stored weights are a `PointerHead`'s, of either kind."""
    return "position_bias" in weights or "offsets" in weights
