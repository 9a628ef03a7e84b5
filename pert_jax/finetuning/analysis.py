"""What a user needs to see where a model errs: traceable predictions, and a table of scores."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pert_jax.errors import InputError
from pert_jax.finetuning import labels
from pert_jax.finetuning.task import Example, Prediction, Task
from pert_jax.runtime.console import say, table

_MOST_CLASSES = 30
_FEWEST_STEPS, _FEWEST_CASES = 100, 5  # Of a run that can be judged
_BY_CLASS = ("precision", "recall", "f1")


def traced(
    task: Task,
    examples: Sequence[Example],
    predictions: Iterable[Prediction],
    rows: Sequence[int] = (),
) -> Iterator[Prediction]:
    """Each prediction with its row, its text and its gold label. `rows` count from 1."""
    try:
        names = task.matched_label_names(examples)
    except InputError:  # Scoring says why.
        names = {}
    for row, example, prediction in zip(
        rows or itertools.count(1), examples, predictions, strict=False
    ):
        yield {"row": row} | task.shown_input(example, names) | prediction


def say_scores(
    task: Task, by_split: Mapping[str, tuple[Sequence[Example], Mapping[str, float]]]
) -> None:
    """One column a split, and then each class of the last split."""
    every = [scores for _, scores in by_split.values()]
    overall = dict.fromkeys(name for scores in every for name in scores if "/" not in name)
    rows = [[name, *(_cell(scores.get(name)) for scores in every)] for name in overall]
    say("\n" + table([["score", *by_split], *rows]) + "\n")
    split, (examples, scores) = list(by_split.items())[-1]
    names = task.matched_label_names(examples)
    counts = labels.counted([names[x] for x in task.labels_of(e) or ()] for e in examples)
    kinds = [kind for kind in _BY_CLASS if any(f"{kind}/{label}" in scores for label in counts)]
    rows = [
        [label, f"{count:,}", *(_cell(scores.get(f"{kind}/{label}")) for kind in kinds)]
        for label, count in counts.most_common(_MOST_CLASSES)
    ]
    if kinds:
        say(table([[f"{split} class", "count", *kinds], *rows]) + "\n")


def problem(
    task: Task,
    examples: Sequence[Example],
    predictions: Sequence[Prediction],
    scores: dict[str, float],
    steps: int,
) -> str:
    """A sentence if a run of `steps` learnt nothing. A shorter run than can tell only says so."""
    if len(examples) < 2 or not (failure := task.failure(examples, predictions, scores)):
        return ""
    if steps < _FEWEST_STEPS:
        say(f"After only {steps:,} steps, the model has learnt nothing yet: {failure}.")
    elif _telling_cases(task, examples) < _FEWEST_CASES:
        say(f"The dev set is too small to tell whether the model has learnt: {failure}.")
    else:
        return f"The model learnt nothing: {failure}."
    return ""


def _telling_cases(task: Task, examples: Sequence[Example]) -> int:
    """The dev answers that always giving the commonest one, or none, would miss."""
    every = [each for each in map(task.labels_of, examples) if each is not None]
    counts = labels.counted(every)
    is_one_each = len(counts) > 1 and all(len(each) == 1 for each in every)
    return counts.total() - is_one_each * max(counts.values()) if counts else len(examples)


def _cell(score: float | None) -> str:
    return "" if score is None else f"{score:.4f}"
