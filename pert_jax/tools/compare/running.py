"""A comparison, in order: the data, the models, the fine-tunings, and the table."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Sequence, Set
from typing import Any

import jax
import numpy as np

from pert_jax.errors import InputError
from pert_jax.finetuning.run import Finetuning
from pert_jax.finetuning.splits import Splits
from pert_jax.finetuning.tasks import task_of
from pert_jax.formats.exporting import Export, export
from pert_jax.formats.model import SavedModel
from pert_jax.formats.opening import open_model
from pert_jax.formats.privacy import public_name
from pert_jax.formats.run_folder import RunFolder
from pert_jax.model.model import ENCODER_INPUTS, Model
from pert_jax.runtime import storage
from pert_jax.runtime.run_layout import (
    CONFIG_FILE,
    FORMAT_VERSION,
    LATEST,
    RESULTS_FILE,
    is_run,
    split_step,
)
from pert_jax.runtime.stopwatch import alternate
from pert_jax.settings import keys, loading
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.overrides import Overrides
from pert_jax.tools.compare import tables
from pert_jax.tools.compare.fine_tunings import FineTunings, with_average
from pert_jax.tools.compare.suites import KEYS_FILE, DataSet, read_suite
from pert_jax.tools.probe import with_hint
from pert_jax.training import hosts
from pert_jax.training.criterion import checksum
from pert_jax.training.inference import Runner

_RECORD = "compare.json"
# The search tries `finetune`'s own rate and its double, and goes on while the best is at an edge.
_RATE_FACTORS, _WIDENINGS = (1, 2), 3
_DECIDED_HERE = ("init_from", "task", "repeats", "learning_rates", "data.test", "data.tokenizer")
_TIMED_SEQUENCES, _TIMED_LENGTH, _TIMED_ROUNDS = 32, 128, 3


def compare(
    models: Sequence[str], suite: str, seeds: int, overrides: Overrides, folder: storage.Path
) -> str:
    """Returns the table. It reads all the data and opens every model before any training."""
    for name in overrides.keys() & {*_DECIDED_HERE, "data.train", "data.eval"}:
        raise InputError(f"compare sets {name} itself, from its arguments. Leave it out.")
    data_sets = read_suite(suite)
    plans = {name: _settings(name, each, seeds, overrides) for name, each in data_sets.items()}
    hosts.start(next(iter(plans.values())).train.platform)
    if jax.process_count() > 1:
        raise InputError("A comparison runs on one host. Run it on a single machine.")
    with hosts.claim(folder):
        splits = {name: _read(name, settings) for name, settings in plans.items()}
        _record(folder, {name: _fingerprint(plans[name], splits[name]) for name in plans})
        entrants = [_Entrant.of(name, folder) for name in dict.fromkeys(models)]
        searches = {
            (entrant, name): entrant.search(name, plans[name], splits[name])
            for entrant in entrants
            for name in plans
        }
        results = {}
        for entrant in entrants:
            tasks = {}
            for name in plans:
                runs, rates = searches[entrant, name]
                tasks[name] = runs.scores(runs.search(rates, _WIDENINGS))
            results[entrant.name] = with_average(tasks) | entrant.facts
        return tables.write(results, folder, tables.scores_table(results))


@dataclasses.dataclass(frozen=True, eq=False)
class _Entrant:
    name: str  # As the user typed it
    start: str  # The same model, even if its run is still training
    folder: storage.Path
    home: str  # Its folder has its weights' checksum, so a model that has changed starts anew.
    facts: dict[str, Any]

    @classmethod
    def of(cls, name: str, folder: storage.Path) -> "_Entrant":
        model = open_model(name)
        weights = checksum(model.params["encoder"])
        home = re.sub(r"[^\w.-]+", "-", name)[-60:].strip(".-") + f"-{weights}"
        start, run = name, storage.path(split_step(name)[0])
        if _is_still_training(run):
            start = str(copy := folder / home / "model")  # The run may soon delete this checkpoint.
            if not (copy / CONFIG_FILE).exists():
                export(str(run), model.history["step"], Export(copy, overwrite=True))
        facts = {
            "parameters": sum(each.size for each in jax.tree.leaves(model.params["encoder"])),
            "tokens_per_second": storage.remembered(
                folder / home / "speed.json", functools.partial(_speed, model), hosts.describe()
            ),
            "weights": weights,
        }
        return cls(name, start, folder, home, facts)

    def search(
        self, name: str, plan: FinetuneSettings, splits: Splits
    ) -> tuple[FineTunings, list[float]]:
        """Returns its fine-tunings on a data set, and the learning rates to start from."""
        settings = dataclasses.replace(plan, init_from=self.start)

        def defaults() -> dict[str, Any]:
            with with_hint(f"This is {self.name} on {name}."):
                job = Finetuning(settings, splits=splits)
            if not job.main_score.higher_is_better:
                raise InputError(
                    f"{job.main_score.name} cannot be averaged. Set another best_score."
                )
            return {"rate": job.settings.train.learning_rate, "score": job.main_score.name}

        found = storage.remembered(self.folder / self.home / f"{name}-defaults.json", defaults)
        runs = FineTunings(self.folder, f"{self.home}/{name}", settings, splits, found["score"])
        # A rate that the user gives is not searched from.
        factors = _RATE_FACTORS if plan.train.learning_rate is None else (1,)
        return runs, [found["rate"] * factor for factor in factors]


def _is_still_training(folder: storage.Path) -> bool:
    """A model that transformers saved may have a folder of checkpoints too."""
    if not all((folder / name).exists() for name in (LATEST, CONFIG_FILE)):
        return False
    config = storage.read_json(folder / CONFIG_FILE)
    return is_run(config) and (run := RunFolder(folder)).step < run.planned_steps


def _settings(name: str, data_set: DataSet, seeds: int, overrides: Overrides) -> FinetuneSettings:
    for key in data_set.keys.keys() & {*_DECIDED_HERE, "seed"}:
        raise InputError(f"{KEYS_FILE} sets {key} for {name}, which compare decides. Remove it.")
    # A vocabulary that does not suit the task gives a low score, and does not stop the others.
    own = {"data.max_unk_rate": 1, "repeats": seeds}
    return loading.load(FinetuneSettings, data_set.task, own | data_set.keys | dict(overrides))


def _read(name: str, settings: FinetuneSettings) -> Splits:
    hint = f'In a folder\'s {KEYS_FILE}, give such a key as {{"{name}": {{"data.KEY": VALUE}}}}.'
    with with_hint(hint):
        return Splits.read(task_of(settings.task), settings.data)


def _fingerprint(settings: FinetuneSettings, splits: Splits) -> dict[str, Any]:
    """Returns all that decides a data set's scores, but for the model and the number of seeds."""
    digest = hashlib.sha256()
    for example in (*splits.train, None, *splits.eval):
        digest.update(json.dumps(example, default=_as_json).encode())
    usual = keys.values(FinetuneSettings())
    deciding = {
        name: str(value)
        for name, declared, value in keys.declared_keys(settings)
        if value != usual[name]
        if declared.resume is not keys.Resume.FREE or name == "train.eval_every"
    }
    return {"data": digest.hexdigest()[:16], **deciding}


def _as_json(part: Any) -> Any:
    """`repr` would cut a long array short, and give a set another order in each process."""
    if isinstance(part, np.ndarray | np.generic):
        return part.tolist()
    return sorted(part) if isinstance(part, Set) else vars(part)


def _record(folder: storage.Path, now: dict[str, dict[str, Any]]) -> None:
    """A later command may add models, seeds and data sets, or leave some out."""
    file, before = folder / _RECORD, {}
    if file.exists():
        before = storage.read_versioned(file, FORMAT_VERSION)["data_sets"]
    elif storage.visible_entries(folder):
        raise InputError(f"{folder} holds other files. Name a new or empty --workdir.")
    for name in before.keys() & now.keys():
        for key, _ in sorted(before[name].items() ^ now[name].items()):
            what = "other examples" if key == "data" else f"another {key}"
            raise InputError(
                f"{folder} holds a comparison with {what} for {name}. Repeat its settings to "
                "resume it, or name a new --workdir."
            )
    record = {"format_version": FORMAT_VERSION, "format": "compare", "data_sets": before | now}
    storage.write_json(file, record)


def _speed(model: SavedModel) -> float:
    """Returns the tokens that it encodes in a second."""
    runner = Runner(model.structure(), {"encoder": model.params["encoder"]}, Model.encode)
    shape = _TIMED_SEQUENCES * runner.mesh.size, min(_TIMED_LENGTH, runner.max_positions)
    batch = {name: np.zeros(shape, np.int32) for name in ENCODER_INPUTS}
    (seconds,) = alternate(_TIMED_ROUNDS, lambda: runner(batch))
    return round(shape[0] * shape[1] / seconds)


def table_for_card(folder: storage.Path, model: SavedModel) -> str:
    """Returns a finished comparison's table, with this model first and no local path."""
    file = folder / RESULTS_FILE
    results = storage.read_json(file).get("models", {}) if file.exists() else {}
    weights = checksum(model.params["encoder"])
    own = [each for each in results.values() if each.get("weights") == weights]
    if not own:
        raise InputError(
            f"{folder} holds no finished comparison of these weights. Run `pert-jax compare` on "
            "this model, at this step, and name its --workdir."
        )
    named = {"This model": own[0]}
    for name, each in results.items():
        if each not in own:
            short = public_name(name)
            named[short if short not in named else f"{short} ({len(named)})"] = each
    return tables.scores_table(named)
