"""What a config file starts from. These names are public: see docs/python.md."""

from typing import Any

from ml_collections import ConfigDict

from pert_jax.errors import InputError
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.keys import REQUIRED
from pert_jax.settings.loading import as_config, mark_shipped, read_config
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.settings.study import StudySettings

__all__ = ["REQUIRED", "apply_variant", "finetuning_config", "pretraining_config", "study_config"]

MAX_EPOCHS = 40  # As many as BERT had
MATCHING_WEIGHT = 0.3
_FAST = {
    "model.init": "neighbour",
    "model.dropout": 0.0,
    "train.optimizer": "muon",
    "train.fsdp": True,
}
_FAST_PRETRAINING = {
    "stages": "auto",
    "max_epochs": MAX_EPOCHS,
    "matching.weight": MATCHING_WEIGHT,
    "train.schedule": "wsd",
    "train.weight_decay": 0.1,
    "train.position_rate_factor": 0.1,
}


def pretraining_config(like: str = "") -> ConfigDict:
    """Every pretraining key at its default, or as in the config `like`, such as "base:fast"."""
    return read_config(like) if like else as_config(PretrainSettings())


def finetuning_config(task: Any) -> ConfigDict:
    """Every fine-tuning key at its default. `task` is a built-in name, or your own `Task`."""
    config = as_config(FinetuneSettings())
    config.task = task
    return config


def study_config() -> ConfigDict:
    """Every study key at its default."""
    return as_config(StudySettings())


def apply_variant(
    config: ConfigDict, variant: str, fast_learning_rate: float | None = None
) -> ConfigDict:
    """`:fast` is the recipe of docs/pretraining.md, and `:modern` is that on a ModernBERT."""
    if not variant:
        return config
    if variant not in ("fast", "modern"):
        raise InputError(f"There is no variant :{variant}. Use :fast, :modern or none.")
    values = dict(_FAST)
    if variant == "modern":
        values["model.family"] = "modernbert"
    if "objective" in config:
        values |= _FAST_PRETRAINING | {"train.learning_rate": None}
        if "objective" in vars(config).get("shipped_keys", ()):  # The user's own choice stays.
            values["objective"] = "perlm+mlm"
    config.update_from_flattened_dict(values)
    mark_shipped(config, values, f"{vars(config).get('shipped_as', '')}:{variant}")
    if fast_learning_rate is not None:
        config.train.learning_rate = fast_learning_rate
    return config
