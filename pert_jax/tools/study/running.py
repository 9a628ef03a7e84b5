"""A study's runs, in order. Each is an ordinary run folder, and a finished one is only read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from pert_jax.data.corpus import CORPUS_FOLDER, as_prepared, open_corpus
from pert_jax.data.stages import Stage
from pert_jax.errors import Diverged, InputError
from pert_jax.finetuning import predicting
from pert_jax.finetuning.run import finetune
from pert_jax.finetuning.splits import Splits, sample
from pert_jax.finetuning.tasks import TASKS
from pert_jax.finetuning.tuning import Featurised
from pert_jax.formats.opening import open_model
from pert_jax.formats.run_folder import RunFolder
from pert_jax.model.initialisation import fresh_params
from pert_jax.model.model import Model, ModelDef
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretrain import curriculum, pretrain, stages_of, starting_point
from pert_jax.pretraining.batches import check_corruption
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import RESULTS_FILE, seed_name
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.settings.study import PERLM, REFERENCE, SCRATCH, START, StudySettings
from pert_jax.tokenization.tokenizer import FOLDER
from pert_jax.tools.report.page import write_report
from pert_jax.tools.study import picture, probes, tables
from pert_jax.tools.study.folder import StudyFolder
from pert_jax.tools.study.timing import step_seconds
from pert_jax.training import hosts
from pert_jax.training.inference import Runner
from pert_jax.training.rate_search import best_rate

TABLES_FILE, PICTURE_FILE, REPORT_FILE = "tables.md", "scores.svg", "report.html"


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
        study.home.record(results)
        text = tables.markdown(results)
        storage.write_text(folder / TABLES_FILE, text)
        storage.write_text(folder / PICTURE_FILE, picture.draw(results))
        runs = [each["run"] for model in results.values() for each in model["tasks"].values()]
        runs += [model["run"] for model in results.values() if "run" in model]
        write_report([folder / run for run in runs], folder / REPORT_FILE, [settings.own_objective])
    return text


class Study:
    """Making one reads all the data, so that a bad file stops it before any training."""

    def __init__(self, settings: StudySettings, folder: storage.Path) -> None:
        self.home, self.folder = StudyFolder(folder, settings), folder
        settings = self.settings = self.home.settings
        recipes = [settings.pretraining(name, settings.data) for name in settings.compared]
        objectives = list(map(objective_of, recipes))
        lengths = {n for each in map(curriculum, recipes, objectives) for n in each.lengths}
        start = starting_point(recipes[0], objectives[0], corpus_folder=folder / CORPUS_FOLDER)
        self.corpus = open_corpus(
            settings.data, sorted(lengths), start.tokenizer, folder / CORPUS_FOLDER
        )
        self.prepared = as_prepared(settings.data, folder / CORPUS_FOLDER)
        self.tokenizer = self.corpus.tokenizer()
        for objective in objectives:
            check_corruption(objective, self.corpus)
        self.config = start.architecture(self.tokenizer)
        if settings.reference:
            open_model(settings.reference)
        # The probes read this tokenizer's ids.
        self._probed = settings.compared + [settings.baseline] * (
            not settings.model.transfer_vocabulary
        )
        self.splits: dict[str, Splits] = {}
        self.data = {task: self._read(task) for task in settings.tasks}
        fingerprints = {task: data.fingerprint(settings.seed) for task, data in self.data.items()}
        for objective in objectives:
            fingerprints |= objective.fingerprints(self.tokenizer)
        self.home.start({"corpus": self.corpus.fingerprint} | fingerprints)

    def results_of(self, model: str) -> dict[str, Any]:
        settings, found = self.settings, dict[str, Any]()
        if model == REFERENCE:
            found["name"] = settings.reference
        elif model == START:
            found["name"] = settings.init_from
        elif model != SCRATCH:
            found = {"run": self.pretrained(model), "learning_rate": self._pretraining_rate(model)}
            found["tokens"] = sum(each.tokens for each in self._stages(self._recipe(model)))
        if model in self._probed:
            found["word_starts"] = self._kept(f"{model}/word-starts", self._probe_words, model)
        return found | {
            "tasks": {task: self.finetuned(model, task) for task in settings.tasks_of(model)}
        }

    def pretrained(self, model: str) -> str:
        """Its folder in the study."""
        name = f"{_folder_name(model)}/pretraining"
        self._pretrain(name, self._recipe(model, learning_rate=self._pretraining_rate(model)))
        return name

    def finetuned(self, model: str, task: str) -> dict[str, Any]:
        rate, score = self._finetuning_rate(model, task), self._main_score(task)
        name = _finetuning_name(model, task, rate)
        runs = self._finetune(model, task, name, rate, self.settings.repeats)["runs"]
        found = {"run": name, "learning_rate": rate, "score": score}
        found["values"] = [run[score] for run in runs]
        is_probed = model in self._probed and task in self.data
        if is_probed and task != "word_order":  # There, a shuffle would change the answer.
            found["shuffled"] = self._kept(f"{name}/shuffled", self._probe_shuffling, task, name)
        return found

    def _read(self, task: str) -> Featurised:
        hint = f"In a study, the keys of this task are --config.{task}.data.KEY."
        say(f"\nReading the data of {task}. {hint}")
        files = getattr(self.settings, task).data
        try:
            self.config.check_length(files.seq_len)
            self.splits[task] = Splits.read(TASKS[task], files)
            return Featurised(
                TASKS[task],
                self.splits[task],
                files,
                self.tokenizer,
                self.config,
                prefix=f"{task}.",
            )
        except InputError as error:
            raise InputError(f"{error} {hint}") from None

    def _main_score(self, task: str) -> str:
        return TASKS[self.settings.finetuning(task, "").task].main_score.name

    def _tuned_as(self, model: str) -> str:
        """An ablation takes PerLM's steps and learning rates."""
        return PERLM if model in self.settings.ablated else model

    def _stages(self, recipe: PretrainSettings) -> list[Stage]:
        return stages_of(recipe, objective_of(recipe), self.corpus)

    def _recipe(self, model: str, **train: Any) -> PretrainSettings:
        settings, first, timed = self.settings, self.settings.compared[0], self._tuned_as(model)
        if settings.equal_time and timed != first:
            steps = self._kept(f"{timed}/equal-steps", self._equal_steps, first, timed)
            train |= {"steps": steps, "epochs": 0}
        return settings.pretraining(model, self.prepared, **train)

    def _equal_steps(self, *models: str) -> int:
        """As many steps of the second objective as take the time of the first's whole run."""
        say(f"\nTiming the steps of {' and '.join(models)}.")
        recipes = [self.settings.pretraining(model, self.prepared) for model in models]
        schedules = list(map(self._stages, recipes))
        first, second = (
            sum(stage.steps * seconds[stage.seq_len] for stage in schedule)
            for schedule, seconds in zip(schedules, step_seconds(recipes, self.corpus), strict=True)
        )
        return max(round(schedules[0][-1].last_step * first / second), 1)

    def _pretraining_rate(self, model: str) -> float:
        """The best in short trials, lowered for the whole run's length."""
        model = self._tuned_as(model)

        def loss(rate: float) -> float:
            short = {"steps": self.settings.tuning_steps, "epochs": 0, "learning_rate": rate}
            settings = self.settings.pretraining(model, self.prepared, **short)
            return self._pretrain(f"{model}/trial-{rate:g}", settings)

        rate = self._best_rate(f"{model}/pretraining", self.settings.train.learning_rate, loss)
        if len(self.settings.rate_factors) == 1:
            return rate
        longer = self._stages(self._recipe(model))[-1].last_step / self.settings.tuning_steps
        return rate * longer**self.settings.length_exponent

    def _finetuning_rate(self, model: str, task: str) -> float:
        """The best with the first seed."""
        model = self._tuned_as(model)

        def error(rate: float) -> float:
            name = f"{_finetuning_name(model, task, rate)}/{seed_name(self.settings.seed)}"
            return -self._finetune(model, task, name, rate, 1)[self._main_score(task)]

        rate = self.settings.finetuning(task, "").train.learning_rate
        return self._best_rate(f"{model}/{task}", rate, error)

    def _best_rate(self, name: str, rate: float | None, loss_at: Callable[[float], float]) -> float:
        assert rate is not None, "A study's settings refuse an unset rate."
        rates = [rate * factor for factor in self.settings.rate_factors]
        if len(rates) == 1:
            return rates[0]
        return self._kept(f"{name}-rate", best_rate, rates, self.settings.rate_widenings, loss_at)

    def _pretrain(self, name: str, settings: PretrainSettings) -> float:
        """Returns the last held-out loss."""

        def work() -> float:
            say(f"\n== {name}")
            if (loss := pretrain(settings, self.folder / name).get("eval/loss")) is None:
                raise Diverged  # The log leaves out a loss that is not finite.
            return loss

        return self._kept(f"{name}/final-loss", work)

    def _finetune(self, model: str, task: str, name: str, rate: float, repeats: int) -> Any:
        if not (self.folder / name / RESULTS_FILE).exists():
            tokenizer, start = str(self.corpus.sources[0].store.folder / FOLDER), ""
            if model == REFERENCE:
                tokenizer, start = "", self.settings.reference
            elif model == START:  # With its own tokenizer, even if the others move to a new one
                tokenizer, start = "", self.settings.init_from
            elif model != SCRATCH:
                start = str(self.folder / self.pretrained(model))
            say(f"\n== {name}")
            settings = self.settings.finetuning(task, tokenizer, start)
            train = dataclasses.replace(settings.train, learning_rate=rate)
            settings = dataclasses.replace(settings, repeats=repeats, train=train)
            whole = self.splits[settings.task]
            some = sample(whole.train, settings.data.max_train_examples)
            splits = dataclasses.replace(whole, train=some)
            finetune(settings, self.folder / name, splits=splits)
        return storage.read_json(self.folder / name / RESULTS_FILE)

    def _probe_words(self, model: str) -> dict[str, list[float]]:
        settings, encoder = self.settings, ModelDef(self.config)
        if model == SCRATCH:
            params = fresh_params(
                encoder, settings.seed, settings.model.init, settings.data.seq_len
            )
        elif model == START:
            params = open_model(settings.init_from).params
        else:
            params = RunFolder(self.folder / self.pretrained(model)).model().params
        encode = functools.partial(predicting.outputs, Runner(encoder, params, Model.encode))
        examples = probes.word_start_examples(self.corpus.held_out)
        return probes.word_start_accuracy(examples, encode, settings.repeats)

    def _probe_shuffling(self, task: str, name: str) -> dict[str, list[float]]:
        seeds = range(self.settings.seed, self.settings.seed + self.settings.repeats)
        runs = {seed: self.folder / name / seed_name(seed) for seed in seeds}
        return probes.shuffling_costs(self.data[task], runs)

    def _kept(self, name: str, work: Callable[..., Any], *arguments: Any) -> Any:
        return storage.remembered(self.folder / f"{name}.json", lambda: work(*arguments))


def _folder_name(model: str) -> str:
    return model.replace("=", "-")


def _finetuning_name(model: str, task: str, rate: float) -> str:
    return f"{_folder_name(model)}/{task}-{rate:g}"
