"""What a study records about itself, and what may not change when it resumes."""

import dataclasses
from typing import Any

from pert_jax import legacy
from pert_jax.data.corpus import CORPUS_FOLDER
from pert_jax.errors import InputError
from pert_jax.runtime import storage
from pert_jax.runtime.run_layout import FORMAT_VERSION, STUDY_FILE
from pert_jax.settings import keys
from pert_jax.settings.study import TASK_NAMES, StudySettings

# A single run may change these. Here they decide which checkpoint and which learning rate win.
_DECIDING = ("eval_every", "eval_rows")


class StudyFolder:
    """Tasks and models may be added. Any other change would mix unlike runs in one table."""

    def __init__(self, folder: storage.Path, settings: StudySettings) -> None:
        self._folder, self.settings = folder, settings
        self._fingerprints: dict[str, str] = {}
        self._results: dict[str, Any] = {}
        names = {entry.name for entry in storage.visible_entries(folder)}
        if STUDY_FILE not in names:
            if any(name.partition("-")[0] != CORPUS_FOLDER or "." in name for name in names):
                raise InputError(f"{folder} holds other files. Name a new or empty --workdir.")
            return
        stored = storage.read_versioned(folder / STUDY_FILE, FORMAT_VERSION)
        self._fingerprints, self._results = stored["fingerprints"], stored["results"]
        self._check(keys.updated(StudySettings(), legacy.settings(stored["settings"])), settings)
        # Its sizes were accepted when it began, so its runs must not question them again.
        self.settings = dataclasses.replace(settings, origin=keys.Origin(settings.origin.recipe))

    def _check(self, before: StudySettings, now: StudySettings) -> None:
        for task in set(before.tasks) - set(now.tasks):
            self._refuse(f"the task {task}, which this command leaves out")
        if now.compared[: len(before.compared)] != before.compared:
            self._refuse(f"the objectives {before.objectives}, to which you can only append")
        if before.reference not in ("", now.reference):
            self._refuse(f"the reference {before.reference}")
        for name, resume, change in keys.changed_keys(before, now):
            owner = name.partition(".")[0]
            is_new = owner in TASK_NAMES and owner not in before.tasks
            is_new |= owner == "own_objective" and not before.own_objective
            if not is_new and (resume is not keys.Resume.FREE or name.endswith(_DECIDING)):
                self._refuse(f"another {change}")

    def start(self, fingerprints: dict[str, str]) -> None:
        for name, before in self._fingerprints.items():
            if fingerprints.get(name) != before:
                self._refuse("another corpus" if name == "corpus" else f"other data for {name}")
        self._fingerprints = fingerprints
        self.record(self._results)

    def record(self, results: dict[str, Any]) -> None:
        study = {
            "format_version": FORMAT_VERSION,
            "format": "study",
            "recipe": self.settings.origin.recipe,
            "settings": keys.to_json(self.settings),
            "fingerprints": self._fingerprints,
            "results": results,
        }
        storage.write_json(self._folder / STUDY_FILE, study)

    def _refuse(self, difference: str) -> None:
        raise InputError(
            f"{self._folder} holds a study with {difference}. Repeat its settings to resume it, or "
            "name a new --workdir."
        )
