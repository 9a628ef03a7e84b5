"""A run keeps the values that it began with, except those that the user changes."""

from typing import Any

from pert_jax.runtime import run_layout, storage
from pert_jax.runtime.console import say
from pert_jax.settings import keys, loading
from pert_jax.settings.overrides import Overrides, override
from pert_jax.settings.stored import FORMAT_VERSION, read_config, settings_in, upgraded
from pert_jax.settings.study import StudySettings

# Formats 1 to 3 do not name their config. These keys tell the shipped ones apart.
_TELLING = ("task", "model.family", "model.layers", "model.hidden", "train.optimizer")
_MOST_TOLD = 12


def settings_for(
    kinds: tuple[type, ...], config: loading.Config, overrides: Overrides, folder: storage.Path
) -> Any:
    """The settings of a run or a study in `folder`, new or not. It needs no JAX."""
    asked = loading.load_any(kinds, config, overrides)
    record, stored = _stored(folder, is_study=isinstance(asked, StudySettings))
    # Under another config, the run's own check names the difference.
    if not stored or ("task" in stored) != hasattr(asked, "task"):
        return asked
    if record.get("recipe", asked.origin.recipe) != asked.origin.recipe:
        return asked
    before = {name: x for name, _, x in keys.declared_keys(keys.updated(type(asked)(), stored))}
    given = asked.origin.own_keys | set(() if "recipe" in record else _TELLING)
    now = {name: x for name, declared, x in keys.declared_keys(asked) if declared.is_kept}
    kept = {
        name: before[name]
        for name in now
        if name not in given and before.get(name, now[name]) != now[name]
        if not _is_replaced(name, stored, now, before, given)
    }
    if kept:
        told = [f"{name}={value}" for name, value in kept.items()]
        more = f", and {len(told) - _MOST_TOLD} more" if told[_MOST_TOLD:] else ""
        say(f"{folder} keeps the values that it began with: {', '.join(told[:_MOST_TOLD])}{more}.")
    return override(keys.with_values(asked, kept), {})


def _is_replaced(
    name: str, stored: dict[str, Any], now: dict[str, Any], before: dict[str, Any], given: Any
) -> bool:
    """A folder holds no code for a user's own class, and another probe needs its own values."""
    section = name.partition(".")[0]
    if section in ("task", "objective", "own_objective"):
        return not isinstance(stored.get(section, ""), str)
    probed = {"probe.task", "probe.data.train"} & given
    return section == "probe" and any(now[each] != before[each] for each in probed)


def _stored(folder: storage.Path, is_study: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The record and the settings of what has begun in `folder`. Both are empty if nothing has."""
    if is_study:
        if not (folder / run_layout.STUDY_FILE).exists():
            return {}, {}
        study = storage.read_versioned(folder / run_layout.STUDY_FILE, FORMAT_VERSION)
        return study, upgraded(study["settings"])
    for home in (folder, *run_layout.rate_folders(folder)):
        for run in (home, *run_layout.seed_folders(home)):
            if (config := read_config(run)) and _has_checkpoint(run):
                settings = settings_in(config)
                if run != home:  # The first seed's run may be gone.
                    settings["seed"] = min(map(run_layout.seed_of, run_layout.seed_folders(home)))
                return config, settings
    return {}, {}


def _has_checkpoint(run: storage.Path) -> bool:
    homes = [run_layout.LATEST, *[run_layout.BEST] * (run / run_layout.RESULTS_FILE).exists()]
    return any(x.name.isdecimal() for home in homes for x in storage.visible_entries(run / home))
