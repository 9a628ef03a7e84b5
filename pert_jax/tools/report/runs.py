"""What a report knows about each run. Nothing is written in a run's folder."""

import dataclasses
import heapq
import itertools
import json
from collections.abc import Sequence
from typing import Any

from flax import traverse_util

from pert_jax import legacy
from pert_jax.data.stages import Stage
from pert_jax.errors import InputError
from pert_jax.formats.run_folder import CONFUSION_FILE, PREDICTIONS_FILE, RunFolder
from pert_jax.runtime import storage
from pert_jax.runtime.run_layout import RESULTS_FILE, rate_folders, seed_folders, seed_name
from pert_jax.training import chance
from pert_jax.training.metrics import read_metrics
from pert_jax.training.rollbacks import read_rollbacks, summary

_MOST_MISTAKES = 20


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    folder: storage.Path
    task: str
    settings: dict[str, Any]  # By dotted key
    metrics: list[dict[str, Any]]
    results: dict[str, Any]  # Of a finished fine-tuning
    schedule: list[Stage]  # Of a pretraining
    confusion: dict[str, dict[str, int]]  # Of a finished classifier
    mistakes: list[dict[str, Any]]  # Its surest wrong predictions on dev
    warning: str
    is_pretraining: bool

    def curve(self, key: str) -> tuple[list[int], list[float]]:
        rows = [row for row in self.metrics if key in row]
        return [row["step"] for row in rows], [row[key] for row in rows]


def read_runs(folders: Sequence[storage.Path]) -> list[Run]:
    folders = list(dict.fromkeys(folders))
    levels = zip(*(folder.parent.parts for folder in folders), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return [_read("/".join(folder.parts[shared:]), folder) for folder in folders]


def differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """Each key whose value is not the same in all the runs."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [run.settings.get(key, "") for run in runs] for key in keys}
    return {key: each for key, each in values.items() if each.count(each[0]) < len(each)}


def _read(name: str, folder: storage.Path) -> Run:
    results = _stored(folder / RESULTS_FILE)
    if rates := rate_folders(folder):
        folder = folder / results["best_run"] if results else rates[0]
    seeds = seed_folders(folder)
    run = RunFolder(seeds[0] if seeds else folder)
    if not run.config:
        raise InputError(f"{folder} is not a run folder. Name a --workdir of train or finetune.")
    size = run.spec.architecture  # With init_from, the config's own size says nothing.
    settings = traverse_util.flatten_dict(run.stored_settings, sep=".")
    settings = {
        k: v
        for k, v in settings.items()
        if not k.startswith("probe.") or settings["probe.data.train"]
    }
    settings |= {f"model.{key}": getattr(size, key) for key in ("layers", "hidden", "heads")}
    best = folder / seed_name(results["seed"]) if seeds and results else folder
    confusion = _stored(best / CONFUSION_FILE)
    metrics = list(map(legacy.metrics_row, read_metrics(run.folder)))
    mistakes = _mistakes(best / PREDICTIONS_FILE) if confusion else []
    task, warning = run.spec.task, _warning(run, metrics, results)
    parts = settings, metrics, results, run.schedule, confusion, mistakes, warning
    return Run(name, run.folder, task, *parts, run.is_pretraining)


def _warning(run: RunFolder, metrics: list[dict[str, Any]], results: dict[str, Any]) -> str:
    if run.is_pretraining:
        found = chance.finding(read_metrics(run.folder), run.config, run.planned_steps)
        notes = [found or chance.heads_at_chance(metrics), summary(read_rollbacks(run.folder))]
    else:
        notes = [
            results.get("problem", ""),
            "These are scores on the training data." * ("score_kind" in results),
            "Training did not help: the starting model is kept." * (results.get("step") == 0),
        ]
    return " ".join(filter(None, notes))


def _mistakes(file: storage.Path) -> list[dict[str, Any]]:
    """Returns the surest wrong predictions, among the lines that have a gold label."""
    lines = map(json.loads, file.read_bytes().splitlines() if file.exists() else ())
    wrong = (x for x in lines if {"gold", "label", "score"} <= x.keys() and x["gold"] != x["label"])
    return heapq.nlargest(_MOST_MISTAKES, wrong, key=lambda line: line["score"])


def _stored(file: storage.Path) -> dict[str, Any]:
    return storage.read_json(file) if file.exists() else {}
