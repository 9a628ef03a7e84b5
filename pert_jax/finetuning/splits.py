"""The one place that keeps training, dev and test data apart, for every task and for the probe."""

import dataclasses
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from pert_jax.errors import InputError
from pert_jax.finetuning.columns import DevSource, TestSource
from pert_jax.finetuning.origins import origin_of
from pert_jax.finetuning.task import Example, Task, read_examples
from pert_jax.runtime.console import say
from pert_jax.settings.finetuning import TaskFiles

Identity = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Splits:
    train: Sequence[Example]
    eval: Sequence[Example]
    test: Sequence[Example] = ()
    eval_rows: Sequence[int] = ()  # Each dev example's place in its file, from 1
    test_rows: Sequence[int] = ()
    # For results.json: what was left out, and whether the scores are of held-out rows
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(
        cls, task: Task, files: TaskFiles, test_file: str = "", first_test_file: str | None = None
    ) -> "Splits":
        """It also shows the labels, and refuses those that cannot be trained on.

        If training began with another `first_test_file`, that one has decided the training rows,
        and `test_file` gives way to them.
        """
        # Lists, because a reader may keep them on disk, and training reads them in any order.
        train: Sequence[Example] = list(read_examples(task, files.train, files, "train"))
        dev_source = _dev_source(task, files)
        dev: Sequence[Example] = _read(task, dev_source, files)
        test: Sequence[Example] = _read(task, TestSource(test_file), files)
        rows = {id(x): row for each in (train, dev, test) for row, x in enumerate(each, 1)}

        apart = _Separation(task, files.drop_shared_rows)
        is_test_late = first_test_file not in (None, test_file)
        first_test = _read(task, TestSource(first_test_file), files) if is_test_late else test
        tested = apart.scored(first_test)
        if dev and tested:
            dev = apart.dev_without(dev, tested)
        train = apart.train_without(train, tested, "data.test")
        is_held_out = not dev
        if is_held_out:
            train, dev = task.hold_out(train, files.stratify)
        if apart.are_same(train, dev):
            apart.notes["score_kind"] = "training"
            say("data.eval is the training data, so every dev score is a training score.")
        else:
            train = apart.train_without(train, apart.scored(dev), "data.eval")
        train, dev = sample(train, files.max_train_examples), sample(dev, files.max_eval_examples)
        if is_test_late:
            test = apart.test_without(test, apart.scored([*train, *dev]))

        source = ", held out from data.train" if is_held_out else ""
        say(f"{len(train):,} examples to train on, {len(dev):,} to score{source}.")
        task.describe_splits({"train": train, "dev": dev} | ({"test": test} if test else {}))
        if files.class_weights and not any(map(task.labels_of, train)):
            raise InputError(f"{task.name} has no classes to weigh. Leave data.class_weights out.")
        places = ([rows.get(id(x), n) for n, x in enumerate(each, 1)] for each in (dev, test))
        return cls(train, dev, test, next(places), next(places), apart.notes)


def sample(examples: Sequence[Example], most: int) -> Sequence[Example]:
    """The same examples in every run, in their order. Files are often sorted by label."""
    if not 0 < most < len(examples):
        return examples
    chosen = np.random.RandomState(0).permutation(len(examples))[:most]
    return [examples[index] for index in sorted(chosen)]


def _read(task: Task, source: str, files: TaskFiles) -> list[Example]:
    return list(read_examples(task, source, files, "eval")) if source else []


def _dev_source(task: Task, files: TaskFiles) -> str:
    """Empty if dev must be held out of the training data."""
    name = files.eval or files.train
    origin = origin_of(name, files, "validation")
    if files.eval and origin is None:
        if not files.drop_shared_rows:
            return TestSource(name)
        say(f"{name} has no dev split, and its test split must not choose the checkpoint.")
    is_wanted = origin and (files.eval or (origin.is_own and files.drop_shared_rows))
    return DevSource(name) if is_wanted else ""


def _plain(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


class _Separation:
    """Finds the rows that two splits share. Without `drops` it only counts them."""

    def __init__(self, task: Task, drops: bool) -> None:
        self._task, self._drops, self.notes = task, drops, dict[str, Any]()

    def scored(self, examples: Sequence[Example]) -> set[Identity]:
        """An unlabelled row gives no score, so training on its text does no harm."""
        return {key for x in examples if self._task.is_labelled(x) for key in self._identities(x)}

    def are_same(self, train: Sequence[Example], dev: Sequence[Example]) -> bool:
        held = self.scored(dev)
        is_within = all(self._identities(x) <= held for x in train if self._task.is_labelled(x))
        return is_within and bool(held) and held == self.scored(train)

    def train_without(
        self, train: Sequence[Example], held: set[Identity], key: str
    ) -> Sequence[Example]:
        kept = self._without(train, held)
        if not (shared := len(train) - len(kept)):
            return train
        if not self._drops:
            self._count("shared_with_training", shared)
            say(f"{shared:,} training rows are in {key} too, so its scores are too high.")
            return train
        if not self.scored(kept):
            raise InputError(
                f"Every training row is in {key} too, so none would be left to train on. Name "
                f"other rows as {key}, or leave it out."
            )
        self._count("left_out_of_training", shared)
        say(f"{shared:,} training rows are in {key} too, so they are left out of training.")
        return kept

    def dev_without(self, dev: Sequence[Example], tested: set[Identity]) -> Sequence[Example]:
        """Empty if the test data has every dev row."""
        kept = self._without(dev, tested)
        if not self._drops or len(kept) == len(dev):
            return dev
        self._count("left_out_of_dev", len(dev) - len(kept))
        say(f"{len(dev) - len(kept):,} dev rows are in data.test too, so they are left out of dev.")
        return kept if self.scored(kept) else []

    def test_without(self, test: Sequence[Example], used: set[Identity]) -> Sequence[Example]:
        kept = [
            x for x in test if not self._task.is_labelled(x) or self._identities(x).isdisjoint(used)
        ]
        if len(kept) == len(test):
            return test
        if not self._drops:
            self._count("shared_with_training", len(test) - len(kept))
            return test
        if not self.scored(kept):
            raise InputError(
                "This run has trained on every row of data.test, or chosen its checkpoint by it. "
                "Name other rows as data.test."
            )
        self._count("left_out_of_test", len(test) - len(kept))
        say(f"The run has used {len(test) - len(kept):,} rows of data.test: they are left out.")
        return kept

    def _without(self, examples: Sequence[Example], held: set[Identity]) -> Sequence[Example]:
        return [x for x in examples if self._identities(x).isdisjoint(held)] if held else examples

    def _identities(self, example: Example) -> set[Identity]:
        """Case, spacing and the order of a pair make no other example."""
        return {tuple(sorted(map(_plain, texts))) for texts in self._task.identities_of(example)}

    def _count(self, name: str, rows: int) -> None:
        self.notes[name] = self.notes.get(name, 0) + rows
