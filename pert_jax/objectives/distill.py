"""A student learns a frozen teacher's hidden states, and the relations in its last layer.

Shapes: b batch, n tokens, d hidden, h relation heads, e their width.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.data.layout import Layout, Noise, Tensor
from pert_jax.formats.model import SavedModel
from pert_jax.formats.opening import open_model
from pert_jax.model.architecture import Architecture
from pert_jax.model.attention import MASKED
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.initialisation import initial_params
from pert_jax.model.layers import linear, segment_means, segment_sums
from pert_jax.model.model import ENCODER_INPUTS, Batch, Heads, Model, Teacher
from pert_jax.objectives.objective import Objective
from pert_jax.runtime import tensorflow as tf
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.criterion import Totals, checksum, total

_MOST_HEADS, _NARROWEST_HEAD = 48, 8  # As in the paper's students of base models
_HEADS_AT_ONCE = 3
_STATE_WEIGHT = 7  # Beside the relations' 1
_SUMMARY_SHARE = 1 / 3  # The weight of an example's first token, for each token of the example


@dataclasses.dataclass(frozen=True)
class Distill(Objective):
    """The relations are MiniLMv2's (Wang et al. 2021): among queries, keys and values."""

    name, own_keys = "distill", ("teacher",)
    teacher_name: str

    @functools.cached_property
    def teacher_model(self) -> SavedModel:
        return open_model(self.teacher_name)

    @functools.cached_property
    def teacher_weights(self) -> Teacher:
        model = self.teacher_model
        return Teacher(model.spec.architecture, initial_params(model.structure(), 0, model.params))

    def fingerprints(self, tokenizer: Tokenizer) -> dict[str, str]:
        return {"teacher": checksum(self.teacher_weights)}

    def corrupt(self, layout: Layout, noise: Noise, tokenizer: Tokenizer) -> dict[str, Tensor]:
        return {"input_ids": layout.ids, "is_selected": tf.zeros_like(layout.is_text)}

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        width = self.teacher_model.spec.architecture.hidden
        return {"to_teacher": linear(size.hidden, width, dtype, rngs)}

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        inputs, segments_bn = [batch[name] for name in ENCODER_INPUTS], batch["segment_ids"]
        hidden_bnd, *ours = model.encoder.with_last_projections(*inputs, dropout=dropout.fork(0))
        teacher = model.teacher_encoder
        wanted_bnd, *theirs = teacher.with_last_projections(*inputs, dropout=NO_DROPOUT)
        errors_bn, constant_errors_bn = _state_errors(
            model.to_teacher(hidden_bnd), wanted_bnd, batch
        )
        divergences_bn = _divergences(ours, theirs, segments_bn)
        losses_bn = {"state_loss": errors_bn, "relation_loss": divergences_bn}
        losses_bn["state_chance_loss"] = constant_errors_bn
        losses_bn["loss"] = divergences_bn + _STATE_WEIGHT * errors_bn
        return {name: total(each, segments_bn > 0) for name, each in losses_bn.items()}


def _state_errors(
    own_bnd: jax.Array, wanted_bnd: jax.Array, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """Returns [b, n] mean squared errors: the student's, and a constant prediction's.

    A classifier reads an example's first token, so that one learns the example's mean.
    """
    segments_bn = batch["segment_ids"]
    is_first_bn = jnp.diff(segments_bn, prepend=0) != 0  # In a short stage, its position is not 0.
    wanted_bnd = jax.nn.standardize(wanted_bnd.astype(jnp.float32))  # Teachers differ in scale.
    lengths_bn = segment_sums(jnp.ones_like(segments_bn), segments_bn)
    means_bnd = segment_means(wanted_bnd, segments_bn)
    targets_bnd = jnp.where(is_first_bn[..., None], means_bnd, wanted_bnd)
    weights_bn = jnp.where(is_first_bn, _SUMMARY_SHARE * lengths_bn, 1)
    counted_bn1 = (weights_bn * (segments_bn > 0))[..., None]
    constant_b1d = (targets_bnd * counted_bn1).sum(1, keepdims=True)
    constant_b1d /= jnp.maximum(counted_bn1.sum(1, keepdims=True), 1)
    own_bn, constant_bn = (jnp.square(x - targets_bnd).mean(-1) for x in (own_bnd, constant_b1d))
    return own_bn * weights_bn, constant_bn * weights_bn


def _relation_heads(*widths: int) -> int:
    """Returns the most heads that divide both widths, and are not too narrow."""
    most = max(min(_MOST_HEADS, min(widths) // _NARROWEST_HEAD), 1)
    return max(count for count in range(1, most + 1) if math.gcd(*widths) % count == 0)


def _divergences(
    ours: list[jax.Array], theirs: list[jax.Array], segments_bn: jax.Array
) -> jax.Array:
    """Returns [b, n] the divergence of the relations, summed over Q, K and V. Each is [b, n, d].

    It takes a few heads at a time, and the backward pass recomputes their [b, n, n] relations.
    """
    heads = _relation_heads(ours[0].shape[-1], theirs[0].shape[-1])
    is_same_bnn = segments_bn[:, :, None] == segments_bn[:, None, :]

    def by_head(vectors: list[jax.Array]) -> jax.Array:
        split = [x_bnd.reshape(*x_bnd.shape[:2], heads, -1) for x_bnd in vectors]
        return jnp.concatenate(split, 2).transpose(2, 0, 1, 3)

    def log_relations(x_bne: jax.Array) -> jax.Array:
        logits_bnn = jnp.einsum("bne,bme->bnm", x_bne, x_bne, preferred_element_type=jnp.float32)
        return jax.nn.log_softmax(
            jnp.where(is_same_bnn, logits_bnn * x_bne.shape[-1] ** -0.5, MASKED)
        )

    @jax.checkpoint
    def divergence(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        return optax.losses.kl_divergence_with_log_targets(*map(log_relations, pair))

    pairs = by_head(ours), by_head(theirs)
    return jax.lax.map(divergence, pairs, batch_size=_HEADS_AT_ONCE).sum(0) / heads
