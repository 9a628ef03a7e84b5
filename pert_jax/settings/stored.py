"""The settings that a run, a study or an export has stored, in today's keys."""

import copy
from typing import Any

from pert_jax.errors import InputError
from pert_jax.runtime import storage
from pert_jax.runtime.run_layout import CONFIG_FILE, is_run

FORMAT_VERSION = 4  # Of run folders and studies
_NOT_SETTINGS = ("format_version", "format", "recipe", "spec", "fingerprints", "schedule", "lanes")
_TASK_SECTIONS = ("probe", "classify", "ner", "qa", "word_order")


def read_config(folder: storage.Path) -> dict[str, Any]:
    """A run folder's config.json, or nothing if it has none yet."""
    if not (folder / CONFIG_FILE).exists():
        return {}
    if not is_run(storage.read_json(folder / CONFIG_FILE)):
        raise InputError(f"{folder} is not a run folder. Name another --workdir.")
    return storage.read_versioned(folder / CONFIG_FILE, FORMAT_VERSION)


def settings_in(config: dict[str, Any]) -> dict[str, Any]:
    """Of a run folder's config.json."""
    settings = {name: value for name, value in config.items() if name not in _NOT_SETTINGS}
    return upgraded(settings, config["spec"]["architecture"]["hidden"])


def upgraded(stored: dict[str, Any], hidden: int = 0) -> dict[str, Any]:
    """Formats 1 to 3 get the values that they trained with. `hidden` is the model's width."""
    settings = copy.deepcopy(stored)
    plans = [settings] if "task" in settings else [settings.get(x) for x in _TASK_SECTIONS]
    files = [plan["data"] for plan in plans if plan]
    if any("drop_shared_rows" in each for each in files):  # Format 4 always has it.
        return settings
    for each in files:
        each.update(
            stratify=each.get("stratify", False), drop_shared_rows=False, max_unusable_rate=1.0
        )
    settings.pop("recipe_version", None)
    if settings.get("task") == "classify":
        settings["best_score"] = settings.get("best_score") or "accuracy"
    if settings.get("rate_times_hidden") and not settings["train"]["learning_rate"] and hidden:
        settings["train"]["learning_rate"] = settings["rate_times_hidden"] / hidden
    return settings
