"""The one place that keeps training, dev and test data apart, for every task and for the probe."""

import contextlib
import dataclasses
import itertools
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from pert_jax.errors import InputError
from pert_jax.finetuning.search.collection import Collection, is_collection
from pert_jax.finetuning.tag_files import TAGS, WORDS
from pert_jax.finetuning.task import Example, Examples, Task, read_examples
from pert_jax.finetuning.task_files import DevSource, TaskFile, TestSource
from pert_jax.finetuning.text_files import NUMBER, PAIRS, QUERY_PAIRS, TEXTS
from pert_jax.reading import formats, lines, tables, tfds
from pert_jax.reading.splits import NoSplit
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.settings.finetuning import TaskFiles, TaskOptions

Identity = tuple[str, ...]
# These are enough of every task's columns to find a table's header.
_USUAL_COLUMNS = (
    *(*TEXTS, *itertools.chain(*PAIRS, *QUERY_PAIRS), *NUMBER.usual_columns, *WORDS, *TAGS),
    *("anchor", "positive", "pos", "answers", "问题", "答案", "wrong", "corrected", "source"),
)


@dataclasses.dataclass(frozen=True)
class Splits:
    train: Examples
    eval: Examples
    test: Examples = ()
    eval_rows: Sequence[int] = ()  # Each dev example's place in its file, from 1
    test_rows: Sequence[int] = ()
    # These tell results.json what was left out, and whether the scores are of held-out rows.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(
        cls, task: Task, files: TaskFiles, test_file: str = "", first_test_file: str | None = None
    ) -> "Splits":
        """It also shows the labels, and refuses those that cannot be trained on.

        If training began with another `first_test_file`, that one has decided the training rows,
        and the rows of `test_file` that the run has used are left out.
        """
        # A reader may keep examples on disk, and training reads them in any order.
        train: Examples = list(read_examples(task, files.train, files, "train"))
        dev = _read(task, _dev_source(files), files)
        test = _read(task, TestSource(test_file), files)
        read = train, dev, test  # While these lists live, no other object can take one's id.
        rows = {id(x): row for each in read for row, x in enumerate(each, 1)}

        apart = _Separation(task, files.drop_shared_rows)
        is_test_late = first_test_file not in (None, test_file)
        first_test = _read(task, TestSource(first_test_file), files) if is_test_late else test
        tested = apart.scored(first_test)
        if files.drop_shared_rows:
            dev = apart.without(dev, "dev", tested, "data.test")
        train = apart.without(train, "training", tested, "data.test")
        is_held_out = not dev
        if is_held_out:
            train, dev = task.hold_out(train, files.stratify)
        if apart.are_same(train, dev):
            apart.notes["score_kind"] = "training"
            say("data.eval is the training data, so every dev score is a training score.")
        else:
            train = apart.without(train, "training", apart.scored(dev), "data.eval")
        train, dev = sample(train, files.max_train_examples), sample(dev, files.max_eval_examples)
        if is_test_late:
            test = apart.without(test, "test", apart.scored([*train, *dev]), "training or dev")

        source = ", held out from data.train" if is_held_out else ""
        say(f"{len(train):,} examples to train on, {len(dev):,} to score{source}.")
        task.describe_splits({"train": train, "dev": dev} | ({"test": test} if test else {}))
        if files.class_weights and not any(map(task.labels_of, train)):
            raise InputError(f"{task.name} has no classes to weigh. Leave data.class_weights out.")

        def completed(examples: Examples) -> tuple[Examples, list[int]]:
            """An example that the task has made of several rows has the place of the first."""
            whole = examples and list(task.with_context(examples, files, False))
            firsts = {task.text_of(x): rows[id(x)] for x in reversed(examples) if id(x) in rows}
            return whole, [
                rows.get(id(x)) or firsts.get(task.text_of(x), n) for n, x in enumerate(whole, 1)
            ]

        train = task.with_context(train, files, True)
        (dev, dev_rows), (test, test_rows) = map(completed, (dev, test))
        return cls(train, dev, test, dev_rows, test_rows, apart.notes)


def sample(examples: Examples, most: int) -> Examples:
    """Returns the same random sample in every run. A file's first rows may share one label."""
    if not 0 < most < len(examples):
        return examples
    chosen = np.random.RandomState(0).permutation(len(examples))[:most]
    return [examples[index] for index in sorted(chosen)]


def _read(task: Task, source: str, files: TaskFiles) -> Examples:
    return list(read_examples(task, source, files, "eval")) if source else []


def _dev_source(files: TaskFiles) -> str:
    """Returns "" if dev must be held out of the training data."""
    found = find_dev_split(files.eval or files.train, files)
    if not files.eval:
        return DevSource(files.train) if found == "present" and files.drop_shared_rows else ""
    if found != "missing":
        return DevSource(files.eval)
    if not files.drop_shared_rows:
        return TestSource(files.eval)
    say(f"{files.eval} has no dev split, and its test split must not choose the checkpoint.")
    return ""


def find_dev_split(name: str, options: TaskOptions) -> Literal["present", "missing", "undivided"]:
    """It looks at the names of the files and at a split column, and reads no examples."""
    try:
        if name.startswith(tfds.PREFIX):
            tfds.with_split(name, "validation")
            return "undivided" if "@" in name else "present"
        if is_collection(name):
            return "present" if Collection(name).has_split("validation") else "missing"
        if name == lines.STDIN or not storage.path(name).exists():
            return "undivided"  # stdin can be read only once, and a glob has no splits.
        taken, skipped = formats.data_files(name, options.format, "validation")
    except NoSplit:
        return "missing"
    # Only a table has a split column, and the task's reader reports what is wrong with one.
    with contextlib.suppress(InputError):
        file = TaskFile(DevSource(name), options, "eval")
        if held := tables.row_splits(file, file.header_names(_USUAL_COLUMNS)):
            return "present" if "validation" in held else "missing"
    every = formats.readable(taken + skipped, options.format) if storage.path(name).is_dir() else []
    return "present" if formats.is_divided(every) else "undivided"


class _Separation:
    """Finds the rows that two splits share. Without `drops` it only counts them."""

    def __init__(self, task: Task, drops: bool) -> None:
        self._task, self._drops, self.notes = task, drops, dict[str, Any]()

    def scored(self, examples: Examples) -> set[Identity]:
        """An unlabelled row gives no score, so training on its text does no harm."""
        return {key for x in examples if self._task.is_labelled(x) for key in self._identities(x)}

    def are_same(self, train: Examples, dev: Examples) -> bool:
        held = self.scored(dev)
        is_within = all(self._identities(x) <= held for x in train if self._task.is_labelled(x))
        return is_within and bool(held) and held == self.scored(train)

    def without(self, examples: Examples, split: str, held: set[Identity], other: str) -> Examples:
        """Returns the `examples` of a `split` that are not `held` by the `other` data."""

        def is_shared(example: Example) -> bool:
            is_only_predicted = split == "test" and not self._task.is_labelled(example)
            return not is_only_predicted and not self._identities(example).isdisjoint(held)

        kept = list(itertools.filterfalse(is_shared, examples)) if held else examples
        if not (shared := len(examples) - len(kept)):
            return examples
        note = f"left_out_of_{split}" if self._drops else "shared_with_training"
        self.notes[note] = self.notes.get(note, 0) + shared
        if not self._drops:
            say(f"{shared:,} {split} rows are in {other} too, so the scores are too high.")
            return examples
        if not (is_any_left := bool(self.scored(kept))) and split != "dev":
            raise InputError(
                f"Every {split} row is in {other} too, so none would be left. Name other rows as "
                f"{'data.test' if split == 'test' else other}, or leave it out."
            )
        say(f"{shared:,} {split} rows are in {other} too, so they are left out of {split}.")
        return kept if is_any_left else []  # A new dev set is then held out of the training rows.

    def _identities(self, example: Example) -> set[Identity]:
        """Case, spacing and the order of a pair make no other example."""
        return {tuple(sorted(map(_plain, texts))) for texts in self._task.identities_of(example)}


def _plain(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())
