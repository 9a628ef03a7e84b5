"""The config keys of a study, and the settings of each run in it."""

import dataclasses
from typing import Any

from pert_jax.errors import InputError
from pert_jax.settings import (
    PerlmSettings,
    PretrainRecipe,
    PretrainSettings,
    TrainSettings,
    check,
    key,
)
from pert_jax.tasks.finetune_settings import FinetuneSettings, TaskData, TaskFiles
from pert_jax.tasks.options import TASK_NAMES

SCRATCH, MLM, PERLM = MODELS = ("scratch", "mlm", "perlm")
_ABLATED_KEYS = ("scope", "predict", "predict_at", "candidates")


@dataclasses.dataclass(frozen=True)
class TaskPlan:
    data: TaskFiles = TaskFiles()
    train: TrainSettings = TrainSettings(steps=1000)
    dropout: float = key(0.1, high=0.9)


@dataclasses.dataclass(frozen=True)
class StudySettings(PretrainRecipe):
    repeats: int = key(3, low=2, high=1000)  # Seeds of each fine-tuning
    rate_factors: tuple[float, ...] = key((1.0, 2.0), low=1e-3, high=1e3)
    tuning_steps: int = key(200, low=1, high=2**31 - 2)  # Of each trial of a pretraining rate
    ablations: str = "scope=sentence,scope=span,scope=word,predict=token,predict=both"
    ablation_tasks: str = "ner,word_order"
    classify: TaskPlan = TaskPlan()
    ner: TaskPlan = TaskPlan()
    qa: TaskPlan = TaskPlan()
    word_order: TaskPlan = TaskPlan()

    @property
    def tasks(self) -> list[str]:
        return [task for task in TASK_NAMES if getattr(self, task).data.train]

    @property
    def models(self) -> list[str]:
        """An ablation is named by its change, as in "scope=word"."""
        has_ablations = set(self.tasks) & set(_listed(self.ablation_tasks))
        changes = [name for name in _listed(self.ablations) if self._ablated(name) != self.perlm]
        return [*MODELS, *(changes if has_ablations else ())]

    def tasks_of(self, model: str) -> list[str]:
        wanted = TASK_NAMES if model in MODELS else _listed(self.ablation_tasks)
        return [task for task in self.tasks if task in wanted]

    def pretraining(self, model: str, source: str, **train: Any) -> PretrainSettings:
        recipe = {
            each.name: getattr(self, each.name) for each in dataclasses.fields(PretrainRecipe)
        }
        recipe["data"] = dataclasses.replace(self.data, source=source)
        recipe["train"] = dataclasses.replace(self.train, **train)
        if model not in MODELS:
            recipe["perlm"] = self._ablated(model)
        return PretrainSettings(**recipe, objective="mlm" if model == MLM else "perlm")

    def finetuning(self, task: str, tokenizer: str, init_from: str = "") -> FinetuneSettings:
        plan: TaskPlan = getattr(self, task)
        data = TaskData(**vars(plan.data), tokenizer=tokenizer)
        model = dataclasses.replace(self.model, dropout=plan.dropout)
        train = dataclasses.replace(plan.train, platform=self.train.platform)
        return FinetuneSettings(task, self.seed, self.repeats, init_from, data, model, train)

    @property
    def problem(self) -> str | None:
        if not self.rate_factors:
            return "rate_factors is empty. Give '(1,)' to try only the config's learning rates."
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
