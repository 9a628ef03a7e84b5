"""Teaches an encoder to compare the two texts of an example. It is not in the paper.

Masking and shuffling alone leave a small encoder near chance on tasks with two texts, because it
never learns to attend from a token to the same token in the other text. So that is supervised:

1. One attention head must attend to the token's copies in the other text, or to a special token if
   it has none. A masked token must find the copies of the token that it hides.
2. The last hidden dimension must say whether there was a copy, so that the finding is passed on.

Neither adds a weight, so the model stays a standard one.
Shapes: b batch, n tokens, q the tokens that are asked, d hidden, e head size.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from pert_jax.model.architecture import Architecture
from pert_jax.model.attention import MASKED
from pert_jax.model.dropout import Dropout
from pert_jax.model.families import family_of
from pert_jax.model.model import ENCODER_INPUTS, Batch, Model
from pert_jax.settings.objectives import MatchingSettings
from pert_jax.training.criterion import Totals, total

_MOST_ASKED = 128  # In a longer sequence only every few tokens are, so no [n, n] array is made.
_OUTPUT_GAIN = 2.0  # A normalised dimension is too small to be a confident logit.


@dataclasses.dataclass(frozen=True)
class Matching:
    settings: MatchingSettings = MatchingSettings()

    def encode(
        self, model: Model, batch: Batch, dropout: Dropout, is_skipped_bn: jax.Array | bool = False
    ) -> tuple[jax.Array, Totals]:
        """Returns the [b, n, d] hidden states, and `matching_loss` if it has any weight."""
        config, inputs = model.encoder.config, (batch[name] for name in ENCODER_INPUTS)
        if (layer := self.layer(config)) is None:
            return model.encode(batch, dropout), {}
        hidden_bnd, query_bne, key_bne = model.encoder.with_last_head(
            layer, *inputs, dropout=dropout.fork(0)
        )
        asked = slice(None, None, -(-hidden_bnd.shape[1] // _MOST_ASKED))
        is_visible_bqn, is_other_bqn = _visible(batch, asked, family_of(config).windows[layer])
        is_copy_bqn = is_other_bqn & (
            batch["original_ids"][:, asked, None] == batch["input_ids"][:, None, :]
        )
        has_copy_bq = is_copy_bqn.any(-1)
        is_special_bqn = is_visible_bqn & ~batch["is_text"][:, None, :]
        is_right_bqn = jnp.where(has_copy_bq[..., None], is_copy_bqn, is_special_bqn)

        logits_bqn = query_bne.shape[-1] ** -0.5 * jnp.einsum(
            "bqe,bne->bqn", query_bne[:, asked], key_bne, preferred_element_type=jnp.float32
        )
        attending_bq = _log_sum(logits_bqn, is_visible_bqn) - _log_sum(logits_bqn, is_right_bqn)
        output_bq = _OUTPUT_GAIN * hidden_bnd[:, asked, -1].astype(jnp.float32)
        telling_bq = optax.sigmoid_binary_cross_entropy(output_bq, has_copy_bq)
        is_counted_bq = (batch["is_text"] & ~jnp.asarray(is_skipped_bn))[:, asked]
        is_counted_bq &= is_other_bqn.any(-1)
        return hidden_bnd, {"matching_loss": total(attending_bq + telling_bq, is_counted_bq)}

    def minimised(self, totals: Totals) -> jax.Array:
        """`loss` itself stays the heads' own, so that it compares between runs."""
        if "matching_loss" not in totals:
            return totals["loss"][0]
        return totals["loss"][0] + self.settings.weight * totals["matching_loss"][0]

    def layer(self, config: Architecture) -> int | None:
        """Without token types, the head needs a layer below it to tell the two texts apart.

        Its own is then a global one, if there is one with a layer above to use what it finds.
        """
        if not self.settings.weight:
            return None
        if config.type_vocab_size > 1 or config.layers == 1:
            return 0
        windows = family_of(config).windows
        return next((number for number in range(1, config.layers - 1) if not windows[number]), 1)


def _visible(batch: Batch, asked: slice, window: int | None) -> tuple[jax.Array, jax.Array]:
    """Returns two [b, q, n] masks: what the head can see, and the other text's part of that."""
    segments_bn, places_n = batch["segment_ids"], jnp.arange(batch["segment_ids"].shape[1])
    is_visible_bqn = segments_bn[:, asked, None] == segments_bn[:, None, :]
    if window:
        is_visible_bqn &= abs(places_n[asked, None] - places_n) <= window
    texts_bn = jnp.cumsum(~batch["is_text"], 1)  # Each special token starts another text.
    is_other_bqn = batch["is_text"][:, None, :] & (texts_bn[:, asked, None] != texts_bn[:, None, :])
    return is_visible_bqn, is_visible_bqn & is_other_bqn


def _log_sum(logits_bqn: jax.Array, is_counted_bqn: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(jnp.where(is_counted_bqn, logits_bqn, MASKED), -1)
