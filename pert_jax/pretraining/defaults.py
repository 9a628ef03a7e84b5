"""What a pretraining works out where the user gives no value: its learning rate and its length."""

import dataclasses
import math

from pert_jax.model.architecture import Architecture
from pert_jax.model.families.modernbert import ModernBert
from pert_jax.runtime.console import say
from pert_jax.settings.pretraining import PretrainSettings

_ADAPTING_TOKENS = 4096  # `rate_times_hidden` is stated for a step of this size.
_MOST_ADAPTING_GAIN = 4  # From a larger batch. Beyond it the rate would pass pretraining's own.
_SHORTEST_FITTED, _HIGHEST_FITTED = 300, 2.4e-3  # The steps and the rate at the rule's edges
_SHALLOW_GAIN = 2.25
_STABLE_GAIN = 0.8  # The rule was fitted to linear decay, and a peak that is held must be lower.


def learning_rate(settings: PretrainSettings, config: Architecture, steps: int) -> float:
    """One rule is for `adapt`, and one for a model from scratch. docs/pretraining.md has both."""
    if settings.train.learning_rate is not None:
        return settings.train.learning_rate
    tokens = settings.train.batch_size * settings.data.seq_len
    if settings.rate_times_hidden:
        ratio = tokens / _ADAPTING_TOKENS
        gain = min(ratio, ratio**0.5, _MOST_ADAPTING_GAIN)
        rate = gain * settings.rate_times_hidden / config.hidden
    else:
        rate = 1.57e-3 * (config.hidden / 128) ** -0.07 * (config.layers / 2) ** -0.4
        rate *= (tokens / 1024) ** 0.31 * (max(steps, _SHORTEST_FITTED) / 300) ** -0.24
        rate = min(rate, _HIGHEST_FITTED)
        # These two were tuned apart from the BERTs, and only with two layers.
        if config.layers <= 2 and (config.family == ModernBert.name or settings.teacher):
            rate *= _SHALLOW_GAIN
        if settings.train.schedule == "wsd":
            rate *= _STABLE_GAIN
    return float(f"{rate:.3g}")


def within_epochs(settings: PretrainSettings, sequences: float) -> PretrainSettings:
    """Cuts a length that the user did not set, for a corpus of so many full-length `sequences`."""
    train, is_own = settings.train, {"train.steps", "train.epochs"} & settings.origin.own_keys
    most = math.ceil(settings.max_epochs * sequences / train.batch_size)
    if is_own or not 0 < most < train.steps:
        return settings
    return dataclasses.replace(settings, train=dataclasses.replace(train, steps=most))


def cut_to_max_epochs(settings: PretrainSettings, sequences: int) -> PretrainSettings:
    found = within_epochs(settings, sequences)
    if note := cut_note(settings, found):
        say(note)
    return found


def cut_note(asked: PretrainSettings, found: PretrainSettings) -> str:
    if asked.train.steps == found.train.steps:
        return ""
    return (
        f"The recipe's {asked.train.steps:,} steps are cut to {found.train.steps:,}, which is "
        f"{asked.max_epochs:g} epochs of this corpus. Set train.steps for another length."
    )
