"""Text that lies deeper in a record, named by a path as jq writes one: `paragraphs[].text`."""

import collections
from collections.abc import Iterator
from typing import Any


def strings_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yields every string, in order, with its path."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from strings_in(item, f"{path}.{key}" if path else str(key))


def likeliest_path(record: dict[str, Any]) -> str:
    """Returns the path with the most text, or "". An id or a hash counts as one character."""
    lengths = collections.Counter[str]()
    for path, text in strings_in(record):
        lengths[path] += 1 if text.isascii() and " " not in text else len(text)
    return max(lengths, key=lengths.__getitem__, default="")
