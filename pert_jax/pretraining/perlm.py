"""PerLM, the objective of the PERT paper. Shapes: b batch, k selected slots, n tokens."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.data.selection import Layout, Noise, Tensor, most_selected
from pert_jax.model.architecture import Architecture
from pert_jax.model.attention import MASKED
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.heads import PointerHead, VocabularyHead, at_slots
from pert_jax.model.model import Batch, Heads, Model
from pert_jax.pretraining.mlm import token_logits
from pert_jax.pretraining.objective import Objective, Shapes
from pert_jax.pretraining.shuffling import shuffle
from pert_jax.settings.pretraining import PerlmSettings
from pert_jax.tokenization.spelling import token_kinds
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.criterion import Totals, cross_entropy, total


@dataclasses.dataclass(frozen=True)
class Perlm(Objective):
    name = "perlm"
    settings: PerlmSettings

    @property
    def selection_rate(self) -> float:
        return self.settings.rate

    def corrupt(self, layout: Layout, noise: Noise, tokenizer: Tokenizer) -> dict[str, Tensor]:
        return shuffle(layout, noise, self.settings, token_kinds(tokenizer))

    def batch_shapes(self, seq_len: int) -> Shapes:
        is_everywhere = self.settings.predict_at == "all"
        slots = (seq_len if is_everywhere else most_selected(seq_len, self.settings.rate),)
        return {
            "positions": (slots, np.int32),
            "targets": (slots, np.int32),
            "is_target": (slots, bool),
        }

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        heads: Heads = {}
        if self.settings.predict != "token":
            heads["head"] = PointerHead(size, dtype, rngs)
        if self.settings.predict != "position":
            heads["vocabulary_head"] = VocabularyHead(size, dtype, rngs)
        return heads

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        return self.totals(self.logits(model, model.encode(batch, dropout), batch, dropout), batch)

    def answers(self, model: Model, batch: Batch) -> dict[str, jax.Array]:
        logits = self.logits(model, model.encode(batch), batch, NO_DROPOUT)
        return {name: each.argmax(-1) for name, each in logits.items()}

    def logits(
        self, model: Model, hidden_bnd: jax.Array, batch: Batch, dropout: Dropout
    ) -> dict[str, jax.Array]:
        """Over positions [b, k, n], over the vocabulary, or both."""
        logits, positions_bk, segments_bn = {}, batch["positions"], batch["segment_ids"]
        if self.settings.predict != "token":
            owners_bk = at_slots(segments_bn, positions_bk)  # A slot points into its own example.
            if self.settings.candidates == "selected":
                segments_bn = jnp.where(batch["is_selected"], segments_bn, 0)
            is_candidate_bkn = owners_bk[:, :, None] == segments_bn[:, None, :]
            logits["position"] = model.head(
                hidden_bnd, positions_bk, batch["position_ids"], is_candidate_bkn, dropout.fork(1)
            )
        if self.settings.predict != "position":
            logits["token"] = token_logits(model, hidden_bnd, positions_bk)
        return logits

    def totals(self, logits: dict[str, jax.Array], batch: Batch) -> Totals:
        """Kept tokens are scored apart, because pointing every slot at itself gets them all right.

        The accuracies are the pointer's if there is one. With two heads, the losses are summed.
        """
        positions_bk, targets_bk = batch["positions"], batch["targets"]
        answers = {"position": targets_bk, "token": at_slots(batch["original_ids"], positions_bk)}
        losses_bk = jnp.sum(jnp.stack([cross_entropy(x, answers[k]) for k, x in logits.items()]), 0)
        scored = "position" if "position" in logits else "token"
        is_right_bk = logits[scored].argmax(-1) == answers[scored]
        is_selected_bk = batch["is_target"] & at_slots(batch["is_selected"], positions_bk)
        is_moved_bk = is_selected_bk & (targets_bk != positions_bk)
        choices = {k: jnp.maximum(jnp.sum(x > MASKED, -1), 1) for k, x in logits.items()}
        chance_losses_bk = jnp.log(jnp.stack(list(choices.values()))).sum(0)
        return {
            "loss": total(losses_bk, batch["is_target"]),
            "moved_accuracy": total(is_right_bk, is_moved_bk),
            "kept_accuracy": total(is_right_bk, is_selected_bk & ~is_moved_bk),
            "chance_accuracy": total(1 / choices[scored], is_moved_bk),
            "chance_loss": total(chance_losses_bk, batch["is_target"]),
        }
