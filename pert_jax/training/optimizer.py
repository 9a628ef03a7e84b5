"""AdamW with BERT's warm-up, linear decay, decay mask and clipping."""

from typing import Any

import jax
import optax

from pert_jax.settings import TrainSettings


def learning_rate_schedule(settings: TrainSettings, steps: int) -> optax.Schedule:
    """Neither the first step nor the last has a rate of zero."""
    peak, warmup = settings.learning_rate, max(round(settings.warmup * steps), 1)
    rise = optax.linear_schedule(peak / warmup, peak, warmup - 1)
    fall = optax.linear_schedule(peak, 0, max(steps - warmup, 1))
    return optax.join_schedules([rise, fall], [warmup])


def make_optimizer(settings: TrainSettings, steps: int) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        optax.adamw(
            learning_rate_schedule(settings, steps),
            b1=0.9,
            b2=0.999,
            eps=1e-6,
            weight_decay=settings.weight_decay,
            mask=_is_decayed,
        ),
    )


def _is_decayed(params: Any) -> Any:
    # Pretraining gives the pooler no gradient, so decay alone would wear it away.
    return jax.tree.map_with_path(
        lambda path, x: x.ndim > 1 and "pooler" not in jax.tree_util.keystr(path), params
    )
