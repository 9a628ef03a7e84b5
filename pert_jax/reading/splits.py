"""Which files of a data set, or which rows of a table, belong to train, dev and test."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal

from pert_jax.errors import InputError
from pert_jax.runtime import storage

Name = Literal["train", "validation", "test"]
# "scored" means dev, or else test. "predict" picks the same files, but every row of a table.
Wanted = Name | Literal["scored", "predict"]
COLUMNS = (
    *("split", "splits", "data_split", "dataset_split", "split_name", "set", "subset", "dataset"),
    *("partition", "fold", "semeval_set", "划分"),
)
_SPELLINGS: dict[Name, tuple[str, ...]] = {  # Earlier spellings are preferred.
    "train": ("train", "training", "训练集"),
    "validation": ("validation", "valid", "val", "dev", "eval", "development", "验证集"),
    "test": ("test", "testing", "测试集"),
}


class NoSplit(InputError):
    """A source is divided into splits, and the wanted one is not among them."""


def missing(source: object, wanted: Wanted, holds: str, advice: str) -> NoSplit:
    name = {"validation": "dev", "scored": "dev or test"}.get(wanted, wanted)
    return NoSplit(f"{source} has no {name} split: it holds {holds}. {advice}")


def spellings(wanted: Wanted) -> tuple[str, ...]:
    """Returns the names that the split may have, best first."""
    if wanted == "scored" or wanted == "predict":
        return _SPELLINGS["validation"] + _SPELLINGS["test"]
    return _SPELLINGS[wanted]


def files_of(files: Sequence[storage.Path], wanted: Wanted) -> list[storage.Path]:
    """Returns the files that are named after the split, or lie in a folder that is."""
    if not files:
        return []
    shared = len(os.path.commonpath([str(file.parent) for file in files]).split("/"))
    words = {x: _words("/".join(os.path.normpath(str(x)).split("/")[shared:])) for x in files}
    for name in spellings(wanted):
        if found := [file for file in files if name in words[file]]:
            return found
    return []


def named_files(files: Sequence[storage.Path]) -> set[storage.Path]:
    """Returns the files that belong to any split."""
    return {file for name in _SPELLINGS for file in files_of(files, name)}


def named_by(cell: Any) -> Name | None:
    """Returns the split that a cell names. SICK calls its dev rows "TRIAL"."""
    words = ["dev"] if str(cell).strip().lower() == "trial" else _words(str(cell))
    return next((x for x in reversed(_SPELLINGS) if set(words) & set(_SPELLINGS[x])), None)


def is_bare_name(cell: Any) -> bool:
    """Returns whether a cell is a split's name, and nothing more."""
    return isinstance(cell, str) and any(cell.strip().lower() in x for x in _SPELLINGS.values())


def in_column(column: str, cells: Iterable[tuple[str, Any]]) -> set[Name]:
    """Returns the splits that a column divides a table into. Each cell follows its location."""
    first = dict[str, str]()
    for where, cell in cells:
        first.setdefault(str(cell), where)
    found = set(filter(None, map(named_by, first)))
    for cell, where in first.items() if found else ():
        if not named_by(cell):
            raise InputError(
                f"{where}: the column {column!r} names splits, and {cell[:40]!r} is not one. Write "
                "train, dev or test there, or rename the column to have every row read."
            )
    # A file that holds only one split is read whole, because the user chose it.
    return found if len(found) > 1 else set()


def row_filter(source: str, held: Collection[Name], wanted: Wanted) -> Callable[[Any], bool]:
    """Returns a predicate on the cells of a split column. `held` comes from `in_column`."""
    if wanted == "scored":
        wanted = "validation" if "validation" in held else "test"
    if wanted not in held:
        holds = f"{' and '.join(sorted(held))} rows"
        raise missing(source, wanted, holds, "Name another file, or mark some rows so.")
    return lambda cell: named_by(cell) == wanted


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]", name.lower())
