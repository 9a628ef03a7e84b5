"""PerLM with the paper's ablations, and with two rules for vocabularies of bytes.

With the default keys and any other vocabulary, each method falls through to perlm.py's.
Shapes: b batch, n tokens, k slots, v vocabulary.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.data.layout import Layout, Noise, Tensor, as_int, runs
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import Dropout
from pert_jax.model.heads import VocabularyHead, at_slots
from pert_jax.model.model import Batch, Heads, Model
from pert_jax.objectives.mlm import token_logits
from pert_jax.objectives.objective import Shapes
from pert_jax.objectives.perlm import Perlm, move_tokens, random_cycles, slot_totals
from pert_jax.objectives.selection import excluding, select, slot_count, to_slots
from pert_jax.runtime import tensorflow as tf
from pert_jax.tokenization.spelling import TokenKinds, token_kinds
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.criterion import Totals


class PerlmVariants(Perlm):
    """Reads `perlm.scope`, `perlm.predict`, `perlm.predict_at` and `perlm.candidates`."""

    def corrupt(self, layout: Layout, noise: Noise, tokenizer: Tokenizer) -> dict[str, Tensor]:
        kinds = token_kinds(tokenizer)
        has_rules = kinds.lacks_space is not None or kinds.continues_character is not None
        if has_rules or self.settings.scope != "example":
            found = self._restricted_shuffle(layout, noise, kinds)
        else:
            found = super().corrupt(layout, noise, tokenizer)
        if self.settings.predict_at == "all":  # A token that is not selected points at itself.
            every_bn = tf.broadcast_to(tf.range(layout.ids.shape[1]), tf.shape(layout.ids))
            targets = move_tokens(
                every_bn, found["targets"], found["positions"], found["is_target"]
            )
            found |= {"positions": every_bn, "targets": targets, "is_target": layout.is_text}
        return found

    def batch_shapes(self, seq_len: int) -> Shapes:
        shapes = super().batch_shapes(seq_len)
        if self.settings.predict_at == "all":
            return {name: ((seq_len,), dtype) for name, (_, dtype) in shapes.items()}
        return shapes

    def candidates(self, batch: Batch) -> jax.Array:
        if self.settings.candidates == "selected":
            return super().candidates(batch) & batch["is_selected"][:, None, :]
        return super().candidates(batch)

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        heads = {} if self.settings.predict == "token" else super().heads(size, dtype, rngs)
        if self.settings.predict != "position":
            heads["vocabulary_head"] = VocabularyHead(size, dtype, rngs)
        return heads

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        """With both heads, the losses are summed and the accuracies are the pointer's."""
        if self.settings.predict == "position":
            return super().loss(model, batch, dropout)
        hidden_bnd, positions_bk = model.encode(batch, dropout), batch["positions"]
        logits_bkv = token_logits(model, hidden_bnd, positions_bk)
        tokens = slot_totals(logits_bkv, at_slots(batch["original_ids"], positions_bk), batch)
        if self.settings.predict == "token":
            return tokens
        totals = slot_totals(self.point(model, hidden_bnd, batch, dropout), batch["targets"], batch)
        for name in ("loss", "chance_loss"):
            totals[name] = jnp.add(totals[name][0], tokens[name][0]), totals[name][1]
        return totals

    def answers(self, model: Model, batch: Batch) -> dict[str, jax.Array]:
        if self.settings.predict != "token":
            return super().answers(model, batch)
        return {"token": token_logits(model, model.encode(batch), batch["positions"]).argmax(-1)}

    def _restricted_shuffle(
        self, layout: Layout, noise: Noise, kinds: TokenKinds
    ) -> dict[str, Tensor]:
        """Tokens move only within `perlm.scope`, and the bytes of a character move together."""
        settings, movable = self.settings, layout
        if kinds.lacks_space is not None:
            # A line's first word has no space before it, which would tell where it came from.
            opens_line_bn = layout.starts_sentence & tf.gather(kinds.lacks_space, layout.ids)
            movable = excluding(layout, _whole_words(layout, opens_line_bn))
        slots = slot_count(layout.ids.shape[1], settings.rate)
        is_selected_bn, starts_span_bn = select(
            movable, noise, settings.rate, settings.span_weights
        )
        positions_bk, is_target_bk = to_slots(is_selected_bn, slots)

        scopes_bn = layout.segment_ids
        if settings.scope != "example":
            starts = {"sentence": layout.starts_sentence, "word": layout.starts_word}
            scopes_bn = tf.cumsum(as_int(starts.get(settings.scope, starts_span_bn)), 1)
        scopes_bk = tf.gather(scopes_bn, positions_bk, batch_dims=1)
        keep_draw_bk, order_draw_bk = tf.unstack(noise(2, slots), axis=1)
        moves_bk = is_target_bk & (keep_draw_bk >= settings.keep)
        if kinds.continues_character is None:
            destinations_bk = random_cycles(scopes_bk, moves_bk, order_draw_bk)
        else:
            continues_bn = tf.gather(kinds.continues_character, layout.ids) & ~layout.starts_word
            continues_bk = tf.gather(continues_bn, positions_bk, batch_dims=1) & is_target_bk
            destinations_bk = _character_cycles(scopes_bk, moves_bk, order_draw_bk, continues_bk)
        targets_bk = tf.gather(positions_bk, destinations_bk, batch_dims=1)
        return {
            "input_ids": move_tokens(layout.ids, positions_bk, targets_bk, is_target_bk),
            "is_selected": is_selected_bn,
            "positions": positions_bk,
            "targets": targets_bk,
            "is_target": is_target_bk,
        }


def _whole_words(layout: Layout, first_tokens_bn: Tensor) -> Tensor:
    """Returns [b, n] every token of the words that start at these tokens."""
    word, starts = runs(layout.starts_word)
    is_marked = tf.concat([[False], tf.gather(tf.reshape(first_tokens_bn, [-1]), starts[1:-1])], 0)
    return tf.gather(is_marked, word)


def _character_cycles(scopes: Tensor, moves: Tensor, draw: Tensor, continues: Tensor) -> Tensor:
    """As `random_cycles`, but a slot that `continues` a character goes with the slot before it.

    Such a run of slots can only take the place of another that is as long. Every array is [b, k].
    """
    slots = scopes.shape[1]
    characters = tf.cumsum(as_int(~continues), 1)
    first = tf.searchsorted(characters, characters)
    end = tf.searchsorted(characters, characters, side="right")
    scope_and_length = scopes * (slots + 1) + end - first
    # Their ranks serve as the groups, because ranks are small enough for a sort key.
    groups = tf.searchsorted(tf.sort(scope_and_length), scope_and_length)
    leaders = random_cycles(groups, moves & ~continues, draw)
    return tf.gather(leaders, first, batch_dims=1) + tf.range(slots) - first
