"""The config keys of a study, and the settings of each run in it."""

import dataclasses
from typing import Any

from pert_jax.errors import InputError
from pert_jax.runtime.run_layout import STUDY
from pert_jax.settings.common import FREE, TrainSettings
from pert_jax.settings.finetuning import FinetuneSettings, TaskData, TaskFiles, TaskPlan
from pert_jax.settings.keys import check, key
from pert_jax.settings.objectives import PerlmSettings
from pert_jax.settings.pretraining import CorpusSettings, PretrainRecipe, PretrainSettings

TASK_NAMES = ("classify", "ner", "qa", "word_order")
SCRATCH, START, REFERENCE, PERLM = "scratch", "init_from", "reference", "perlm"
_ABLATED_KEYS = ("scope", "predict", "predict_at", "candidates")
_FEW = "-few"  # Ends the name of a task's variant with few labels


@dataclasses.dataclass(frozen=True)
class StudyTask(TaskPlan):
    data: TaskFiles = TaskFiles(seq_len=128, stratify=False)
    train: TrainSettings = TrainSettings(steps=1000, learning_rate=1e-4)
    few_labels: int = key(0, "Also fine-tunes on only this many examples. 0 means that it does not")
    few_steps: int = key(100, "The length of that fine-tuning", low=1, high=2**31 - 2)


@dataclasses.dataclass(frozen=True)
class StudySettings(PretrainRecipe):
    kind = STUDY
    objectives: str = key(
        "perlm,mlm",
        "The objectives to pretrain. The tables compare the first with the others",
        resume=FREE,
    )
    own_objective: Any = key(
        "", "An `Objective` of your own, which `objectives` can then name", takes_plugin=True
    )
    reference: str = key("", "A published model to fine-tune beside them", resume=FREE)
    equal_time: bool = key(
        False,
        "Gives the first objective `train.steps`, and the others as many as take the same time",
    )
    repeats: int = key(
        3, "Seeds of each fine-tuning, and folds of the boundary probe", low=2, high=1000
    )
    rate_factors: tuple[float, ...] = key(
        (1.0, 2.0), "The multiples of each `train.learning_rate` that are tried", low=1e-3, high=1e3
    )
    rate_widenings: int = key(
        0,
        "How often a best learning rate at the edge of those tried may be doubled or halved",
        high=20,
    )
    tuning_steps: int = key(
        200, "The length of each trial of a pretraining learning rate", low=1, high=2**31 - 2
    )
    length_exponent: float = key(
        0.0,
        "The best trial's learning rate is multiplied by (steps / `tuning_steps`) to this power",
        low=-1,
        high=0,
    )
    ablations: str = key(
        "scope=sentence,scope=span,scope=word,predict=token,predict=both",
        "Further models, each with another `perlm.scope`, `predict`, `predict_at` or `candidates`",
        resume=FREE,
    )
    ablation_tasks: str = key(
        "ner,word_order",
        "The tasks that ablations are fine-tuned on. Without one of them, none is trained",
        resume=FREE,
    )
    classify: StudyTask = StudyTask()
    ner: StudyTask = StudyTask()
    qa: StudyTask = StudyTask()
    word_order: StudyTask = StudyTask()

    @property
    def tasks(self) -> list[str]:
        return [task for task in TASK_NAMES if getattr(self, task).data.train]

    @property
    def compared(self) -> list[str]:
        """The names of the objectives."""
        return _listed(self.objectives)

    @property
    def ablated(self) -> list[str]:
        """An ablation of PerLM is named by its change, as in "scope=word"."""
        changes = [name for name in _listed(self.ablations) if self._ablated(name) != self.perlm]
        is_wanted = PERLM in self.compared and set(self.tasks) & set(_listed(self.ablation_tasks))
        return changes if is_wanted else []

    @property
    def baseline(self) -> str:
        """The name of the model that gets no pretraining here."""
        return START if self.init_from else SCRATCH

    @property
    def models(self) -> list[str]:
        return [self.baseline, *self.compared, *[REFERENCE] * bool(self.reference), *self.ablated]

    def tasks_of(self, model: str) -> list[str]:
        """With few labels, a task is named as in "ner-few"."""
        if model in self.ablated:
            return [task for task in self.tasks if task in _listed(self.ablation_tasks)]
        return [
            *self.tasks,
            *(each + _FEW for each in self.tasks if getattr(self, each).few_labels),
        ]

    def pretraining(self, model: str, data: CorpusSettings, **train: Any) -> PretrainSettings:
        recipe = {
            each.name: getattr(self, each.name) for each in dataclasses.fields(PretrainRecipe)
        }
        recipe["data"] = data
        recipe["train"] = dataclasses.replace(self.train, **train)
        if model in self.ablated:
            recipe["perlm"], model = self._ablated(model), PERLM
        is_own = model == getattr(self.own_objective, "name", None)
        objective = self.own_objective if is_own else model
        # A model that stays at chance is a finding of the study, and must not end it.
        return PretrainSettings(**recipe, objective=objective, stop_at_chance=False)

    def finetuning(self, name: str, tokenizer: str, init_from: str = "") -> FinetuneSettings:
        task = name.removesuffix(_FEW)
        plan: StudyTask = getattr(self, task)
        data = TaskData(**vars(plan.data), tokenizer=tokenizer)
        model = dataclasses.replace(self.model, dropout=plan.dropout, transfer_vocabulary=False)
        train = dataclasses.replace(plan.train, platform=self.train.platform)
        if name != task:
            data = dataclasses.replace(data, max_train_examples=plan.few_labels)
            period = -(-plan.few_steps // 2)  # Its epochs are too short to evaluate after each.
            train = dataclasses.replace(train, steps=plan.few_steps, epochs=0, eval_every=period)
        settings = FinetuneSettings(self.seed, init_from, task, self.repeats, data, model, train)
        # The tables compare accuracies, however unbalanced the classes are.
        return dataclasses.replace(settings, best_score="accuracy" * (task == "classify"))

    @property
    def problem(self) -> str | None:
        if not self.compared or {SCRATCH, START, REFERENCE} & set(self.compared):
            return "List the objectives to compare with scratch, as in objectives=perlm+mlm,mlm."
        if "distill" in self.compared:
            return "A study has no teacher. Train the student first, and name it as the reference."
        if not self.rate_factors:
            return "rate_factors is empty. Give '(1,)' to try only the config's learning rates."
        if not (self.train.steps or self.train.epochs):
            return "Set the length of the pretraining runs, as train.steps or train.epochs."
        if None in (x.train.learning_rate for x in (self, *(vars(self)[x] for x in TASK_NAMES))):
            return "A study searches from each train.learning_rate, so none may be unset."
        for task in TASK_NAMES:
            if getattr(self, task).train.platform:
                return f"A study has one platform. Set train.platform, not {task}.train.platform."
        if unknown := set(_listed(self.ablation_tasks)) - set(TASK_NAMES):
            return f"ablation_tasks has {min(unknown)!r}. Use some of: {', '.join(TASK_NAMES)}."
        return None

    def _ablated(self, name: str) -> PerlmSettings:
        changed, _, value = name.partition("=")
        if changed not in _ABLATED_KEYS:
            raise InputError(
                f"ablations has {name!r}. Write each as KEY=VALUE, such as scope=word, where KEY "
                f"is one of: {', '.join(_ABLATED_KEYS)}."
            )
        change: dict[str, Any] = {changed: value}
        perlm = dataclasses.replace(self.perlm, **change)
        check(perlm, "In ablations, ")
        return perlm


def _listed(names: str) -> list[str]:
    return list(dict.fromkeys(filter(None, names.replace(" ", "").split(","))))
