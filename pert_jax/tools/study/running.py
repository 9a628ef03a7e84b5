"""A study: it pretrains each model, and then compares them as `compare` does, with two probes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from pert_jax import legacy
from pert_jax.data.corpus import CORPUS_FOLDER, as_prepared, open_corpus
from pert_jax.data.phases import Phase
from pert_jax.errors import Diverged, InputError
from pert_jax.finetuning import predicting
from pert_jax.finetuning.splits import Splits, sample
from pert_jax.finetuning.tasks import TASKS
from pert_jax.finetuning.tuning import Featurised
from pert_jax.formats.opening import open_model
from pert_jax.model.initialisation import fresh_params
from pert_jax.model.model import Model, ModelDef
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretrain import curriculum, phases_of, pretrain, starting_point
from pert_jax.pretraining.batches import check_corruption
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import FORMAT_VERSION, RESULTS_FILE, STUDY_FILE, seed_name
from pert_jax.settings import keys
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.settings.study import PERLM, REFERENCE, SCRATCH, START, TASK_NAMES, StudySettings
from pert_jax.tokenization.tokenizer import FOLDER
from pert_jax.tools.compare.fine_tunings import FineTunings, remembered_rate, with_average
from pert_jax.tools.compare.tables import write
from pert_jax.tools.probe import with_hint
from pert_jax.tools.report import write_report
from pert_jax.tools.study import probes, tables
from pert_jax.tools.study.timing import step_seconds
from pert_jax.training import hosts
from pert_jax.training.inference import Runner
from pert_jax.training.rate_search import best_rate

# A single run may change these. In a study they decide which checkpoint and learning rate win.
_DECIDING_KEYS = ("eval_every", "eval_rows")


def run_study(settings: StudySettings, folder: storage.Path) -> str:
    """Returns the tables."""
    if not settings.data.sources or not settings.tasks:
        raise InputError(
            "Name a corpus with --config.data.source=PATH, and at least one task's training data, "
            "as in --config.ner.data.train=FILE. The tasks are classify, ner, qa and word_order."
        )
    hosts.start(settings.train.platform)
    if jax.process_count() > 1:
        raise InputError("A study runs on one host. Run it on a single machine.")
    with hosts.claim(folder):
        study = Study(settings, folder)
        say(f"\nModels: {', '.join(settings.models)}. Tasks: {', '.join(settings.tasks)}.")
        try:
            results = {model: study.results_of(model) for model in settings.models}
        except Diverged:
            raise Diverged(
                "The last run above diverged. Lower its train.learning_rate, and name a new "
                "--workdir: the runs of one study must share their settings."
            ) from None
        study.record(results)
        text = write(tables.without_ablations(results), folder, tables.markdown(results))
        runs = [each["run"] for model in results.values() for each in model["tasks"].values()]
        runs = [run for run in runs if (folder / run / RESULTS_FILE).exists()]
        runs += [model["run"] for model in results.values() if "run" in model]
        write_report([folder / x for x in runs], folder / "report.html", [settings.own_objective])
    return text


class Study:
    """The constructor reads all the data, so that a bad file stops a study before any training."""

    def __init__(self, settings: StudySettings, folder: storage.Path) -> None:
        if stored := _stored_study(folder, settings):
            # Its sizes were accepted when it began, so its runs must not question them again.
            settings = dataclasses.replace(settings, origin=keys.Origin(settings.origin.recipe))
        self.settings, self.folder, where = settings, folder, folder / CORPUS_FOLDER
        recipes = [settings.pretraining(name, settings.data) for name in settings.compared]
        objectives = list(map(objective_of, recipes))
        lengths = {n for each in map(curriculum, recipes, objectives) for n in each.lengths}
        start = starting_point(recipes[0], objectives[0], corpus_folder=where)
        self.corpus = open_corpus(
            settings.data, sorted(lengths), start.tokenizer, where, others=settings.phase_sources
        )
        self.prepared = as_prepared(settings.data, where)
        self.tokenizer = self.corpus.tokenizer()
        for objective in objectives:
            check_corruption(objective, self.corpus)
        self.config = start.architecture(self.tokenizer)
        if settings.reference:
            open_model(settings.reference)
        self.splits: dict[str, Splits] = {}
        self.data = {task: self._read(task) for task in settings.tasks}

        self._fingerprints = {"corpus": self.corpus.fingerprint}
        self._fingerprints |= {task: x.fingerprint(settings.seed) for task, x in self.data.items()}
        for objective in objectives:
            self._fingerprints |= objective.fingerprints(self.tokenizer)
        for name, before in stored.get("fingerprints", {}).items():
            if self._fingerprints.get(name) != before:
                _refuse(folder, "another corpus" if name == "corpus" else f"other data for {name}")
        self.record(stored.get("results", {}))

    def record(self, results: dict[str, Any]) -> None:
        study = {
            "format_version": FORMAT_VERSION,
            "format": "study",
            "recipe": self.settings.origin.recipe,
            "settings": keys.to_json(self.settings),
            "fingerprints": self._fingerprints,
            "results": results,
        }
        storage.write_json(self.folder / STUDY_FILE, study)

    def results_of(self, model: str) -> dict[str, Any]:
        settings, found = self.settings, dict[str, Any]()
        if model in (REFERENCE, START):
            found["name"] = self._init_from(model)
        elif model != SCRATCH:
            found = {"run": self.pretrained(model), "learning_rate": self._pretraining_rate(model)}
            found["tokens"] = sum(each.tokens for each in self._phases(self._recipe(model)))
        if self._is_probed(model):
            found["word_starts"] = self._cached(f"{model}/word-starts", self._probe_words, model)
        return found | with_average({x: self.finetuned(model, x) for x in settings.tasks_of(model)})

    def pretrained(self, model: str) -> str:
        """Pretrains the model if that is not done yet, and returns its folder in the study."""
        name = f"{_folder_name(model)}/pretraining"
        self._pretrain(name, self._recipe(model, learning_rate=self._pretraining_rate(model)))
        return name

    def finetuned(self, model: str, task: str) -> dict[str, Any]:
        searched = self._fine_tunings(self._tuned_as(model), task)
        rate = searched.search(self._rates(searched.settings), self.settings.rate_widenings)
        found = self._fine_tunings(model, task).scores(rate)
        # In the word order task, a shuffle would change the answer.
        if self._is_probed(model) and task in self.data and task != "word_order":
            name = found["run"]
            if not any((self.folder / name).glob("diverged-*")):
                found["shuffled"] = self._cached(
                    f"{name}/shuffled", self._probe_shuffling, task, name
                )
        return found

    def _read(self, task: str) -> Featurised:
        hint = f"In a study, the keys of this task are --config.{task}.data.KEY."
        say(f"\nReading the data of {task}. {hint}")
        files, config = getattr(self.settings, task).data, self.config
        with with_hint(hint):
            config.check_length(files.seq_len)
            splits = self.splits[task] = Splits.read(TASKS[task], files)
            return Featurised(TASKS[task], splits, files, self.tokenizer, config, prefix=f"{task}.")

    def _init_from(self, model: str) -> str:
        """Returns what the model's fine-tunings start from."""
        given = {SCRATCH: "", START: self.settings.init_from, REFERENCE: self.settings.reference}
        return given[model] if model in given else str(self.folder / self.pretrained(model))

    def _is_probed(self, model: str) -> bool:
        """The probes need a model that reads the ids of this study's tokenizer."""
        if model == self.settings.baseline:
            return not self.settings.model.transfer_vocabulary
        return model in self.settings.compared

    def _tuned_as(self, model: str) -> str:
        """An ablation takes PerLM's steps and learning rates."""
        return PERLM if model in self.settings.ablated else model

    def _phases(self, recipe: PretrainSettings) -> list[Phase]:
        return phases_of(recipe, objective_of(recipe), self.corpus)

    def _recipe(self, model: str, **train: Any) -> PretrainSettings:
        settings, first, timed = self.settings, self.settings.compared[0], self._tuned_as(model)
        if settings.equal_time and timed != first:
            steps = self._cached(f"{timed}/equal-steps", self._equal_steps, first, timed)
            train |= {"steps": steps, "epochs": 0}
        return settings.pretraining(model, self.prepared, **train)

    def _equal_steps(self, *models: str) -> int:
        """Returns how many steps of the second objective take as long as the first's whole run."""
        say(f"\nTiming the steps of {' and '.join(models)}.")
        recipes = [self.settings.pretraining(model, self.prepared) for model in models]
        schedules = list(map(self._phases, recipes))
        first, second = (
            sum(phase.steps * each for phase, each in zip(schedule, seconds, strict=True))
            for schedule, seconds in zip(schedules, step_seconds(recipes, self.corpus), strict=True)
        )
        return max(round(schedules[0][-1].last_step * first / second), 1)

    def _pretraining_rate(self, model: str) -> float:
        """Returns the best rate of short trials, lowered for the whole run's length."""
        model = self._tuned_as(model)

        def loss(rate: float) -> float:
            short = {"steps": self.settings.tuning_steps, "epochs": 0, "learning_rate": rate}
            settings = self.settings.pretraining(model, self.prepared, **short)
            return self._pretrain(f"{model}/trial-{rate:g}", settings)

        rates, widenings = self._rates(self.settings), self.settings.rate_widenings
        search = functools.partial(best_rate, rates, widenings, loss)
        rate = remembered_rate(self.folder / f"{model}/pretraining-rate.json", rates, search)
        if len(rates) == 1:
            return rate
        longer = self._phases(self._recipe(model))[-1].last_step / self.settings.tuning_steps
        return rate * longer**self.settings.length_exponent

    def _rates(self, settings: Any) -> list[float]:
        return sorted(settings.train.learning_rate * x for x in self.settings.rate_factors)

    def _pretrain(self, name: str, settings: PretrainSettings) -> float:
        """Returns the last held-out loss."""

        def work() -> float:
            say(f"\n== {name}")
            if (loss := pretrain(settings, self.folder / name).get("eval/loss")) is None:
                raise Diverged  # The log leaves out a loss that is not finite.
            return loss

        return self._cached(f"{name}/final-loss", work)

    def _fine_tunings(self, model: str, task: str) -> FineTunings:
        # A given model keeps its own tokenizer, even if the others move to a new one.
        tokenizer = str(self.corpus.sources[0].store.folder / FOLDER)
        tokenizer = "" if model in (START, REFERENCE) else tokenizer
        settings = self.settings.finetuning(task, tokenizer, self._init_from(model))
        whole, score = self.splits[settings.task], TASKS[settings.task].main_score.name
        some = sample(whole.train, settings.data.max_train_examples)
        splits = dataclasses.replace(whole, train=some)
        return FineTunings(self.folder, f"{_folder_name(model)}/{task}", settings, splits, score)

    def _probe_words(self, model: str) -> dict[str, list[float]]:
        settings, encoder = self.settings, ModelDef(self.config)
        if start := self._init_from(model):
            params = open_model(start).params
        else:
            init, seq_len = settings.model.init, settings.data.seq_len
            params = fresh_params(encoder, settings.seed, init, seq_len)
        encode = functools.partial(predicting.outputs, Runner(encoder, params, Model.encode))
        examples = probes.word_start_examples(self.corpus.held_out)
        return probes.word_start_accuracy(examples, encode, settings.repeats)

    def _probe_shuffling(self, task: str, name: str) -> dict[str, list[float]]:
        seeds = range(self.settings.seed, self.settings.seed + self.settings.repeats)
        runs = {seed: self.folder / name / seed_name(seed) for seed in seeds}
        return probes.shuffling_costs(self.data[task], runs)

    def _cached(self, name: str, work: Callable[..., Any], *arguments: Any) -> Any:
        return storage.remembered(self.folder / f"{name}.json", lambda: work(*arguments))


def _stored_study(folder: storage.Path, now: StudySettings) -> dict[str, Any]:
    """Returns study.json, if there is one. A resume may add tasks and models, and nothing else."""
    names = {entry.name for entry in storage.visible_entries(folder)}
    if STUDY_FILE not in names:
        if any(name.partition("-")[0] != CORPUS_FOLDER or "." in name for name in names):
            raise InputError(f"{folder} holds other files. Name a new or empty --workdir.")
        return {}
    stored = storage.read_versioned(folder / STUDY_FILE, FORMAT_VERSION)
    before = keys.updated(StudySettings(), legacy.settings(stored["settings"]))
    for task in set(before.tasks) - set(now.tasks):
        _refuse(folder, f"the task {task}, which this command leaves out")
    if now.compared[: len(before.compared)] != before.compared:
        _refuse(folder, f"the objectives {before.objectives}, to which you can only append")
    if before.reference not in ("", now.reference):
        _refuse(folder, f"the reference {before.reference}")
    for name, resume, change in keys.changed_keys(before, now):
        owner = name.partition(".")[0]
        is_new = owner in TASK_NAMES and owner not in before.tasks
        is_new |= owner == "own_objective" and not before.own_objective
        if not is_new and (resume is not keys.Resume.FREE or name.endswith(_DECIDING_KEYS)):
            _refuse(folder, f"another {change}")
    return stored


def _refuse(folder: storage.Path, difference: str) -> None:
    raise InputError(
        f"{folder} holds a study with {difference}. Repeat its settings to resume it, or name a "
        "new --workdir."
    )


def _folder_name(model: str) -> str:
    return model.replace("=", "-")
