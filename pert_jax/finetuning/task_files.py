"""What every task's reader shares: opening a file, finding its columns, and counting bad rows."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from pert_jax.errors import InputError
from pert_jax.reading import splits, tables
from pert_jax.runtime.console import say, with_progress
from pert_jax.runtime.spool import Spool
from pert_jax.settings.finetuning import TaskOptions

Split = Literal["train", "eval", "predict"]
_IDS = ("id", "idx", "guid", "uid", "pair_id", "comment_id", "textid")
_FAULTS_ALWAYS_ALLOWED = 2  # In a small file, one slip is already a large share.


class DevSource(str):
    """The name in `data.eval`. Of a data set, it means the dev split, and never the test split."""


class TestSource(str):
    """The name in `data.test`. Of a data set, it means the test split."""


def wanted_split(name: str, split: Split) -> splits.Wanted:
    if isinstance(name, TestSource):
        return "test"
    if isinstance(name, DevSource):
        return "validation"
    return "scored" if split == "eval" else split


@dataclasses.dataclass(frozen=True)
class Fault:
    """Something that is wrong with a row. A few such rows are reported, and many are refused."""

    description: str  # For example, "rows have no label"
    outcome: str = "read as they are"
    fix: str = ""  # If there is none, any number of such rows is accepted.

    def report(self, count: int, total: int, first: str, max_rate: float, prefix: str = "") -> None:
        """`first` locates the first such row. `prefix` precedes the config keys in the advice."""
        found = f"{count:,} of {total:,} {self.description} (first: {first})."
        if self.fix and count > max(_FAULTS_ALWAYS_ALLOWED, max_rate * total):
            raise InputError(
                f"{found} {self.fix}, or set --config.{prefix}data.max_unusable_rate=1 to have "
                f"them {self.outcome}."
            )
        say(f"{found} They are {self.outcome}.")


NOT_USED = "neither trained on nor scored"
EMPTY_TEXT = Fault("rows have an empty text", fix="Correct them, or set data.text_column")


class TaskFile(tables.Source):
    """A file, a data set's folder, "-" or "tfds:NAME", with the options to read it by."""

    def __init__(self, name: str, options: TaskOptions, split: Split) -> None:
        wanted = wanted_split(name, split)
        super().__init__(str(name), options.encoding, options.format, wanted, options.header)
        self.options = options
        self.is_training, self.is_predicting = split == "train", split == "predict"
        self.faults = collections.Counter[Fault]()
        self._first_place: dict[Fault, str] = {}

    def names(self, given: str, usual: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the names that a column may have, best first. `given` is the user's option."""
        if not given:
            return usual
        # A name stored with a model describes its training file, so new input may use a usual one.
        return (given, *usual) if self.is_predicting else (given,)

    def header_names(self, usual: Iterable[str]) -> tuple[str, ...]:
        given = self.options.text_column, self.options.pair_column, self.options.label_column
        return (*filter(None, given), *usual)

    def rows(self, usual: Iterable[str]) -> Iterator[tables.Row] | None:
        """Returns None for plain text. A header is a line with some of the `usual` names."""
        return tables.stream_rows(self, self.header_names(usual))

    def plain_lines(self, header: str) -> Sequence[str]:
        """Returns the lines of a file with no header. Only `predict` reads those as examples."""
        if not self.is_predicting or (self.is_named_as_table and self.head):
            raise tables.no_header(self, header)
        return self.lines

    def collect(self, examples: Iterable[Any]) -> Sequence[Any]:
        """Training needs random access. `predict` reads in order, and may have very many."""
        counted = with_progress(examples, "read", "examples")
        return Spool(counted) if self.is_predicting else list(counted)

    def count(self, fault: Fault, where: str) -> None:
        self.faults[fault] += 1
        self._first_place.setdefault(fault, where)

    def report(self, fault: Fault, total: int, max_rate: float = 0) -> None:
        """Says how many rows have the fault, and refuses the file if too many do."""
        # `predict` answers every row, so it loses none.
        max_rate = 1 if self.is_predicting else max(max_rate, self.options.max_unusable_rate)
        if self.faults[fault]:
            fault.report(self.faults[fault], total, self._first_place[fault], max_rate)

    def announce(self, examples: Sequence[Any]) -> Sequence[Any]:
        """Says how the file was understood, and returns the examples."""
        if examples:
            say(f"{self.understood()} The first example is {str(examples[0])[:300]}.")
        elif not self.is_predicting:
            raise InputError(f"{self.name} holds no examples. Name a file that does.")
        return examples


def read_file(
    read: Callable[[TaskFile], Sequence[Any]], name: str, options: TaskOptions, split: Split
) -> Sequence[Any]:
    file = TaskFile(name, options, split)
    return file.announce(read(file))


def id_of(row: tables.Row) -> str | None:
    key = row.find(_IDS)
    return row.text(key) if key and isinstance(row.fields[key], str | int) else None
