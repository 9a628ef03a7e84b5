"""Opens a task file, and names the columns that may hold each part of an example."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from pert_jax.errors import InputError
from pert_jax.reading import splits, tables
from pert_jax.runtime.console import say, with_progress
from pert_jax.runtime.spool import Spool
from pert_jax.settings.finetuning import TaskOptions

Split = Literal["train", "eval", "predict"]
IDS = ("id", "idx", "guid", "uid", "pair_id", "comment_id", "textid")


class DevSource(str):
    """The name in `data.eval`. If it names a whole data set, its dev split is read, never its test.

    A plain name that is read to be scored gives the test split where there is no dev split.
    """


class TestSource(str):
    """The name in `data.test`. If it names a whole data set, its test split is read."""


def part_of(name: str, split: Split) -> splits.Wanted:
    """The split of a data set that is wanted."""
    if isinstance(name, TestSource):
        return "test"
    if isinstance(name, DevSource):
        return "validation"
    return "scored" if split == "eval" else split


def column_names(named: str, usual: tuple[str, ...], split: Split) -> tuple[str, ...]:
    """The names that a column may have, best first.

    A name stored with a model describes its training file, so new input may use a usual one.
    """
    if not named:
        return usual
    return (named, *usual) if split == "predict" else (named,)


def open_source(name: str, options: TaskOptions, split: Split) -> tables.Source:
    part = part_of(name, split)
    return tables.Source(str(name), options.encoding, options.format, part, options.header)


def read_source(
    read: Callable[[tables.Source, TaskOptions, Split], Sequence[Any]],
    name: str,
    options: TaskOptions,
    split: Split,
) -> Sequence[Any]:
    """Reads a file, a data set's folder, "-" or "tfds:NAME", and says what it understood."""
    source = open_source(name, options, split)
    examples = read(source, options, split)
    if not examples and split != "predict":
        raise InputError(f"{source.name} holds no examples. Name a file that does.")
    announce(source, examples)
    return examples


def collect(examples: Iterable[Any], split: Split) -> Sequence[Any]:
    """Training reads them in any order. `predict` reads them in order, and may have very many."""
    counted = with_progress(examples, "read", "examples")
    return Spool(counted) if split == "predict" else list(counted)


def id_of(row: tables.Row) -> str | None:
    key = row.find(IDS)
    is_plain = key is not None and isinstance(row.fields[key], str | int)
    return row.text(key) if key and is_plain else None


def announce(source: tables.Source, examples: Sequence[Any]) -> None:
    if examples:
        say(f"{source.understood()} The first example is {str(examples[0])[:300]}.")
