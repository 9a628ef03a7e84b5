"""BERT's corruption: of the selected tokens, 80% become [MASK], 10% a random token, 10% stay."""

import dataclasses

from pert_jax.data import selection
from pert_jax.data.selection import Layout, Noise, Tensor, tf
from pert_jax.settings import MlmSettings


def mask(
    layout: Layout, noise: Noise, settings: MlmSettings, mask_id: int, vocab_size: int
) -> dict[str, Tensor]:
    """`input_ids` and `is_selected` [rows, length]; `positions` and `is_target` [rows, slots]."""
    length = layout.ids.shape[1]
    if settings.selection != "ngram":
        settings = dataclasses.replace(settings, span_weights=(1.0,))
    if settings.selection == "token":
        layout = dataclasses.replace(layout, starts_word=layout.is_text)
    is_selected, _ = selection.select(layout, noise(2, length), settings)
    positions, is_target = selection.compact(is_selected, settings.slots(length))
    fate, choice = tf.unstack(noise(2, length), axis=1)
    replacements = tf.where(fate < 0.8, mask_id, tf.cast(choice * vocab_size, tf.int32))
    return {
        "input_ids": tf.where(is_selected & (fate < 0.9), replacements, layout.ids),
        "is_selected": is_selected,
        "positions": positions,
        "is_target": is_target,
    }
