"""A run folder's parts, and its config.json. They are needed before JAX is imported."""

import re
from typing import Any

from pert_jax import legacy
from pert_jax.errors import InputError
from pert_jax.runtime import storage
from pert_jax.runtime.console import say

FORMAT_VERSION = 4  # Run folders, studies and exports share it.
CONFIG_FILE = "config.json"  # An export has one too.
RESULTS_FILE, STUDY_FILE = "results.json", "study.json"
LATEST, BEST = "checkpoints", "best"
ENDING = "ending-"  # A run that was lengthened keeps its first 1,000 steps' decay as ending-1000/.
COMMIT_FILE = "commit_success.txt"  # It marks a finished checkpoint where there is no rename.
PRETRAINING, FINETUNING, STUDY = "pretraining", "finetuning", "study"  # The kinds of settings
_NOT_SETTINGS = (
    *("format_version", "format", "kind", "recipe"),
    *("spec", "fingerprints", "schedule", "lanes"),
    *("rate_schedule", "kept_steps", "languages", "base_model", "tracked_as", "kernels"),
)


def is_run(config: Any) -> bool:
    return isinstance(config, dict) and config.get("format") == "run"


def read_config(folder: storage.Path) -> dict[str, Any]:
    """Returns a run folder's config.json, or nothing if it has none yet."""
    if not (folder / CONFIG_FILE).exists():
        return {}
    if not is_run(config := storage.read_json(folder / CONFIG_FILE)):
        raise InputError(f"{folder} is not a run folder. Name another --workdir.")
    storage.check_version(config, FORMAT_VERSION, str(folder / CONFIG_FILE))
    return legacy.run_config(config)


def settings_in(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in _NOT_SETTINGS}


def saved_steps(folder: storage.Path) -> list[int]:
    """Lists the checkpoints in LATEST or BEST. It is safe beside a running job."""
    steps = [each for each in storage.visible_entries(folder) if each.name.isdecimal()]
    if storage.is_remote(folder):
        steps = [each for each in steps if (each / COMMIT_FILE).exists()]
    return sorted(int(each.name) for each in steps)


def has_started(folder: storage.Path) -> bool:
    """Best weights alone cannot be resumed, unless they are all that is kept of a finished run."""
    homes = [LATEST, *[BEST] * (folder / RESULTS_FILE).exists()]
    return any(saved_steps(folder / home) for home in homes)


def split_step(name: str) -> tuple[str, int | None]:
    """Splits `RUN@STEP`. A folder's own name may hold an @, and so may a hub model's."""
    folder, _, step = name.rpartition("@")
    is_step = folder and step.isdecimal() and not storage.path(name).exists()
    return (folder, int(step)) if is_step and storage.path(folder).exists() else (name, None)


def holder_of(folder: storage.Path, step: int | None) -> storage.Path:
    """Returns the run, or else the ending that took this step when the run was lengthened."""
    entries = storage.visible_entries(folder) if step is not None and folder.is_dir() else []
    for ending in entries:
        if ending.name.startswith(ENDING) and step in saved_steps(ending / LATEST):
            if step not in saved_steps(folder / LATEST):
                say(f"Step {step:,} is that of an earlier ending, {ending}.")
                return ending
            say(f"This is step {step:,} of the longer run. For the earlier ending, name {ending}.")
    return folder


def branch_point(name: str) -> tuple[storage.Path, int]:
    """Returns the parent's folder and the step that `branch_from` names."""
    parent, step = split_step(name)
    folder = holder_of(storage.path(parent), step)
    steps = saved_steps(folder / LATEST) if folder.is_dir() else []
    if not steps or read_config(folder).get("kind") != PRETRAINING:
        raise InputError(
            f"branch_from is {name}, which is no pretraining run with a checkpoint. Give RUN@STEP. "
            "To start from an export or a published model, use init_from."
        )
    if step is None or step not in steps:
        raise InputError(
            f"branch_from must name one of the run's kept steps, as in {parent}@{steps[0]}. They "
            f"are: {', '.join(map(str, steps))}."
        )
    return folder, step


def seed_name(seed: int) -> str:
    """Names the folder of one seed, in a fine-tuning with several."""
    return f"seed-{seed}"


def seed_of(folder: storage.Path) -> int:
    return int(folder.name.removeprefix("seed-"))


def rate_name(learning_rate: float) -> str:
    """Names the folder of one learning rate, in a fine-tuning with several."""
    return f"rate-{learning_rate:g}"


def rate_folders(folder: storage.Path) -> list[storage.Path]:
    return [entry for entry in storage.visible_entries(folder) if entry.name.startswith("rate-")]


def seed_folders(folder: storage.Path) -> list[storage.Path]:
    return [x for x in storage.visible_entries(folder) if re.fullmatch(r"seed-\d+", x.name)]
