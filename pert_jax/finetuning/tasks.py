"""The built-in tasks, by name."""

from typing import Any

from pert_jax.finetuning.classify import Classify
from pert_jax.finetuning.multilabel import Multilabel
from pert_jax.finetuning.ner.task import Entities
from pert_jax.finetuning.qa.task import Answering
from pert_jax.finetuning.regress import Regress
from pert_jax.finetuning.search.embed import Embed
from pert_jax.finetuning.search.rerank import Rerank
from pert_jax.finetuning.task import Task
from pert_jax.finetuning.word_order.task import WordOrder
from pert_jax.training.criterion import check_choice

# A published model names no task: it gets the first one here that has its class and problem type.
TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        Classify(),
        Entities(),
        Answering(),
        WordOrder(),
        Regress(),
        Multilabel(),
        Embed(),
        Rerank(),
    )
}


def task_of(chosen: Any) -> Task:
    """`chosen` is the value of the config's `task`."""
    check_choice(chosen, TASKS, Task)
    return TASKS[chosen] if isinstance(chosen, str) else chosen


def unused_keys(task: Task) -> set[str]:
    """Returns the config keys of other tasks. A user's own task may read any of them."""
    if type(task) not in map(type, TASKS.values()):
        return set()
    return {key for each in TASKS.values() for key in each.own_keys} - set(task.own_keys)
