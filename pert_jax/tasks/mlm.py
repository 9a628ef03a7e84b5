"""The masked language model's loss and score. Shapes: b rows, k selected slots."""

from pert_jax.model.heads import Batch, Logits, at_slots
from pert_jax.tasks.losses import cross_entropy, total
from pert_jax.training.step import Totals


def loss(logits: Logits, batch: Batch) -> Totals:
    answers_bk, is_target_bk = at_slots(batch["original_ids"], batch), batch["is_target"]
    return {
        "loss": total(cross_entropy(logits["token"], answers_bk), is_target_bk),
        "accuracy": total(logits["token"].argmax(-1) == answers_bk, is_target_bk),
    }
