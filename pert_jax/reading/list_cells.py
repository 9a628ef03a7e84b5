"""Reads a list that a program printed into one cell of a table."""

import ast
import contextlib
import csv
import io
import json
import re
import tokenize
from typing import Any

from pert_jax.errors import InputError

# Python, JSON and NumPy print brackets, PostgreSQL prints braces, and R and Scala print a call.
_PRINTED = re.compile(
    r"(?s)\[(.*)\]|\{(.*)\}|(?:c|[lL]ist|[sS]et|Vector|ArraySeq|WrappedArray|Array)?\((.*)\)"
)
_UNREADABLE = re.compile(r"(?s)(array|tensor|frozenset|character|np\.\w+)\(.*\)|[\[{][^\]}]*")
_FLAG = re.compile(r"(?i)true|false|-?\d+\.?\d*")


def printed_list(cell: str, where: str) -> list[Any] | None:
    """Returns the items, or None if the cell is not written as a list."""
    cell = cell.strip()
    if match := _PRINTED.fullmatch(cell):
        inside = next(part for part in match.groups() if part is not None).strip()
        if (items := _items(inside)) is not None:
            return items
    elif not _UNREADABLE.fullmatch(cell):
        return None
    raise InputError(
        f"{where}: the list {cell[:60]!r} cannot be read for certain. Write it as JSON, such as "
        '["a", "b"], or save the table as JSON Lines or Parquet.'
    )


def _items(inside: str) -> list[Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(f"[{inside}]")
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, tokenize.TokenError):
        return _python_items(inside)
    if re.search(r"['\[\]{}()]|\.\.\.", inside.replace("'s ", "")):
        return None
    if "," in inside:
        return next(csv.reader([" ".join(inside.splitlines())], skipinitialspace=True))
    words = inside.split()
    # "[sports news]" is one item to Java, and two to Go.
    return words if len(words) == 1 or all(map(_FLAG.fullmatch, words)) else None


def _python_items(inside: str) -> list[Any]:
    """Parses a Python literal, after adding the commas that NumPy leaves out between strings."""
    parts, after_string = [], False
    for token in tokenize.generate_tokens(io.StringIO(f"[{inside}]").readline):
        if token.string == "..." or token.type == tokenize.COMMENT:
            raise ValueError(inside)
        if token.string.strip():
            is_string = token.type == tokenize.STRING
            parts += [","] * (is_string and after_string) + [token.string]
            after_string = is_string
    # This turns `array([1], dtype=int32)` into the literal `([1])`.
    for index in reversed([n for n, part in enumerate(parts) if part in ("array", "dtype")]):
        del parts[
            slice(index, index + 1) if parts[index] == "array" else slice(index - 1, index + 3)
        ]
    return ast.literal_eval(" ".join(parts))
