"""The names of a run folder's parts. They are needed before JAX is imported."""

import re
from typing import Any

from pert_jax.runtime import storage

CONFIG_FILE = "config.json"  # Of an export too
RESULTS_FILE, STUDY_FILE = "results.json", "study.json"
LATEST, BEST = "checkpoints", "best"


def is_run(config: Any) -> bool:
    return isinstance(config, dict) and config.get("format") == "run"


def seed_name(seed: int) -> str:
    """The folder of one seed, in a fine-tuning with several."""
    return f"seed-{seed}"


def seed_of(folder: storage.Path) -> int:
    return int(folder.name.removeprefix("seed-"))


def rate_name(learning_rate: float) -> str:
    """The folder of one learning rate, in a fine-tuning with several."""
    return f"rate-{learning_rate:g}"


def rate_folders(folder: storage.Path) -> list[storage.Path]:
    return [entry for entry in storage.visible_entries(folder) if entry.name.startswith("rate-")]


def seed_folders(folder: storage.Path) -> list[storage.Path]:
    return [x for x in storage.visible_entries(folder) if re.fullmatch(r"seed-\d+", x.name)]
