"""The config keys of fine-tuning."""

import dataclasses

from pert_jax.settings import (
    LONGEST_SEQUENCE,
    ModelSettings,
    TokenizerSettings,
    TrainSettings,
    key,
)
from pert_jax.tasks.options import TASK_NAMES, TaskOptions


@dataclasses.dataclass(frozen=True)
class TaskFiles(TaskOptions):
    train: str = ""
    eval: str = ""  # Empty: hold some of the training data out
    seq_len: int = key(128, low=16, high=LONGEST_SEQUENCE)
    max_train_examples: int = 0  # 0: all
    max_eval_examples: int = 0


@dataclasses.dataclass(frozen=True)
class TaskData(TaskFiles, TokenizerSettings):
    pass


@dataclasses.dataclass(frozen=True)
class FinetuneSettings:
    task: str = key("classify", one_of=TASK_NAMES)
    seed: int = key(0, high=2**31 - 1000)
    repeats: int = key(1, low=1, high=1000)  # Runs, with consecutive seeds
    init_from: str = ""
    data: TaskData = TaskData()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
