"""Shuffles some words and masks others in one example. Shapes: b batch, k slots, v vocabulary."""

import dataclasses
from typing import Self

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.data.layout import Layout, Noise, Tensor
from pert_jax.errors import InputError
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.model import Batch, Heads, Model
from pert_jax.objectives.mlm import Mlm, token_logits
from pert_jax.objectives.objective import Objective, Shapes
from pert_jax.objectives.perlm import Perlm, slot_totals
from pert_jax.objectives.selection import excluding
from pert_jax.runtime import tensorflow as tf
from pert_jax.settings.objectives import PerlmMlmSettings
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.criterion import Totals


@dataclasses.dataclass(frozen=True)
class PerlmMlm(Objective):
    """The pointer's arrays and scores keep their names. The masking's start with `masked_`."""

    name, own_keys = "perlm+mlm", ("perlm", "mlm", "perlm_mlm", "matching")
    transformers_class = Mlm.transformers_class
    perlm: Perlm
    mlm: Mlm
    settings: PerlmMlmSettings

    def __post_init__(self) -> None:
        shuffling, masking = self.perlm.settings, self.mlm.settings
        if shuffling.rate + masking.rate > 1:
            raise InputError("perlm.rate and mlm.rate add up to more than 1. Lower one of them.")
        if (shuffling.predict, shuffling.predict_at) != ("position", "selected"):
            raise InputError(
                "perlm+mlm points at the selected slots and predicts the masked tokens. Leave "
                "perlm.predict and perlm.predict_at out, or use objective=perlm."
            )

    def with_token_counts(self, counts_v: np.ndarray) -> Self:
        return dataclasses.replace(self, mlm=self.mlm.with_token_counts(counts_v))

    @property
    def selection_rate(self) -> float:
        return self.perlm.selection_rate

    def corrupt(self, layout: Layout, noise: Noise, tokenizer: Tokenizer) -> dict[str, Tensor]:
        shuffled = self.perlm.corrupt(layout, noise, tokenizer)
        is_taken = shuffled["is_selected"]
        masked = self.mlm.corrupt(excluding(layout, is_taken), noise, tokenizer)
        return shuffled | {
            "input_ids": tf.where(is_taken, shuffled["input_ids"], masked["input_ids"]),
            "masked_positions": masked["positions"],
            "masked_is_target": masked["is_target"],
        }

    def batch_shapes(self, seq_len: int) -> Shapes:
        masked = {f"masked_{name}": each for name, each in self.mlm.batch_shapes(seq_len).items()}
        return self.perlm.batch_shapes(seq_len) | masked

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        return self.perlm.heads(size, dtype, rngs) | self.mlm.heads(size, dtype, rngs)

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        """The loss is the mean over the slots of both kinds, each times its kind's weight."""
        # A shuffled slot shows another token than its own, so it is not asked to find its copies.
        hidden_bnd, matching = self.mlm.matching.encode(model, batch, dropout, batch["is_selected"])
        logits_bkn = self.perlm.point(model, hidden_bnd, batch, dropout)
        pointer = slot_totals(logits_bkn, batch["targets"], batch)
        slots = batch["masked_positions"], batch["masked_is_target"]
        masked = self.mlm.totals(model, hidden_bnd, batch, *slots, dropout)

        def weighted(name: str) -> tuple[jax.Array, jax.Array]:
            (pointer_sum, pointed), (masked_sum, filled) = pointer[name], masked[name]
            weights = self.settings
            summed = weights.pointer_weight * pointer_sum + weights.mask_weight * masked_sum
            return summed, pointed + filled

        losses = "loss", "chance_loss"
        return {
            **pointer,
            **{name: weighted(name) for name in losses},
            **{f"pointer_{name}": pointer[name] for name in losses},
            **{f"masked_{name}": each for name, each in masked.items()},
            **matching,
        }

    def supervised_layer(self, config: Architecture) -> int | None:
        return self.mlm.supervised_layer(config)

    def minimised(self, totals: Totals) -> jax.Array:
        return self.mlm.minimised(totals)

    def answers(self, model: Model, batch: Batch) -> dict[str, jax.Array]:
        hidden_bnd = model.encode(batch)
        pointer_bkn = self.perlm.point(model, hidden_bnd, batch, NO_DROPOUT)
        tokens_bkv = token_logits(model, hidden_bnd, batch["masked_positions"])
        return {"position": pointer_bkn.argmax(-1), "masked_token": tokens_bkv.argmax(-1)}
