"""PerLM's loss and scores. Shapes: b rows, k selected slots, n tokens."""

import jax
import jax.numpy as jnp
import optax

from pert_jax.model.heads import Batch
from pert_jax.training.step import Totals


def loss(logits_bkn: jax.Array, batch: Batch) -> Totals:
    """Moved and kept accuracy stand apart, because pointing every slot at itself earns the kept."""
    targets_bk, is_target_bk = batch["targets"], batch["is_target"]
    is_moved_bk = is_target_bk & (targets_bk != batch["positions"])
    is_right_bk = logits_bkn.argmax(-1) == targets_bk
    owners_bk = jnp.take_along_axis(batch["segment_ids"], batch["positions"], axis=1)
    choices_bk = (owners_bk[:, :, None] == batch["segment_ids"][:, None, :]).sum(-1)

    def total(values_bk: jax.Array, counts_bk: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.sum(values_bk, where=counts_bk, dtype=jnp.float32), counts_bk.sum()

    losses_bk = optax.softmax_cross_entropy(
        logits_bkn, jax.nn.one_hot(targets_bk, logits_bkn.shape[-1])
    )
    return {
        "loss": total(losses_bk, is_target_bk),
        "moved_accuracy": total(is_right_bk, is_moved_bk),
        "kept_accuracy": total(is_right_bk, is_target_bk & ~is_moved_bk),
        "chance_accuracy": total(1 / choices_bk, is_moved_bk),
    }
