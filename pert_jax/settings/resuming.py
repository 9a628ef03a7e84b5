"""A run keeps the values that it began with, except those that the user changes."""

from typing import Any

from pert_jax import legacy
from pert_jax.runtime import run_layout, storage
from pert_jax.runtime.console import say
from pert_jax.settings import keys, loading
from pert_jax.settings.overrides import Overrides, override

_MOST_TOLD = 12


def settings_for(
    kinds: tuple[type, ...], config: loading.Config, overrides: Overrides, folder: storage.Path
) -> Any:
    """Returns the settings of the run or study in `folder`, whether it is new or has begun.

    A new branch takes its parent's, in the same way.
    """
    asked = loading.load_any(kinds, config, overrides)
    record, stored = _stored(folder, asked.kind)
    is_new_branch = not stored and hasattr(asked, "branch_from") and asked.branch_from
    if is_new_branch:
        record, stored = _stored(run_layout.branch_point(asked.branch_from)[0], asked.kind)
    # Under another config, the run's own check names the difference.
    if not stored or record.get("recipe", asked.origin.recipe) != asked.origin.recipe:
        return asked
    before = keys.values(keys.updated(type(asked)(), stored))
    given = asked.origin.own_keys | legacy.keys_that_name_the_recipe(record)
    now = {name: x for name, declared, x in keys.declared_keys(asked) if declared.is_kept}
    kept = {
        name: before[name]
        for name in now
        if name not in given and before.get(name, now[name]) != now[name]
        if not _is_replaced(name, stored, now, before, given)
    }
    # A run does not store the keys that it does not read.
    if told := [f"{name}={x}" for name, x in kept.items() if keys.holds(stored, name)]:
        more = f", and {len(told) - _MOST_TOLD} more" if told[_MOST_TOLD:] else ""
        whose = "its parent's values" if is_new_branch else "the values that it began with"
        say(f"{folder} keeps {whose}: {', '.join(told[:_MOST_TOLD])}{more}.")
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


def _stored(folder: storage.Path, kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the record and the settings of what has begun in `folder`, if it is of this kind."""
    if kind == run_layout.STUDY:
        if not (folder / run_layout.STUDY_FILE).exists():
            return {}, {}
        study = storage.read_versioned(folder / run_layout.STUDY_FILE, run_layout.FORMAT_VERSION)
        return study, legacy.settings(study["settings"])
    for home in (folder, *run_layout.rate_folders(folder)):
        for run in (home, *run_layout.seed_folders(home)):
            config = run_layout.read_config(run)
            if config.get("kind") == kind and run_layout.has_started(run):
                settings = run_layout.settings_in(config)
                if run != home:  # The first seed's run may be gone.
                    settings["seed"] = min(map(run_layout.seed_of, run_layout.seed_folders(home)))
                return config, settings
    return {}, {}
