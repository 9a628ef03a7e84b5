"""About 2 MB of English, already installed: the prose of Python's, NumPy's and SciPy's docs."""

import ast
import functools
import importlib.metadata
import importlib.util
import platform
import re
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

_PACKAGES = ("numpy", "scipy")
_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "pydoc_data"}
_DOCSTRING = re.compile(r'^[ \t]*(r?""".*?""")', re.MULTILINE | re.DOTALL)
_MARKUP = re.compile(r":\w+:(?=`)|[`*]| ?\[\w+\]_")
_NOT_PROSE = re.compile(r">>>|---|===|\.\. | : |[{}|\\=<>]")
_WORD = re.compile(r"[A-Za-z][a-z'’-]*[.,;:]?")


def versions() -> list[str]:
    return [platform.python_version(), *map(importlib.metadata.version, _PACKAGES)]


@functools.cache
def documents() -> tuple[str, ...]:
    """Returns a document for each docstring or help topic, without repeated paragraphs."""
    seen: set[str] = set()
    found = []
    for text in (*topics.values(), *_docstrings()):
        paragraphs = [p for p in dict.fromkeys(_prose(text)) if p not in seen]
        seen.update(paragraphs)
        if paragraphs:
            found.append("\n".join(paragraphs))
    return tuple(found)


def _docstrings() -> Iterator[str]:
    specs = (importlib.util.find_spec(package) for package in _PACKAGES)
    roots = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    for root in (Path(sysconfig.get_path("stdlib")), *roots):
        for file in _sources(root):
            for literal in _DOCSTRING.findall(file.read_text("utf-8", "replace")):
                try:
                    with warnings.catch_warnings(action="ignore"):
                        yield ast.literal_eval(literal)
                except (SyntaxError, ValueError):
                    continue  # The pattern began at a closing quote.


def _sources(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() and entry.name not in _SKIPPED_FOLDERS:
            yield from _sources(entry)
        elif entry.suffix == ".py":
            yield entry


def _prose(text: str) -> Iterable[str]:
    for block in re.split(r"\n\s*\n", text):
        words = _MARKUP.sub("", block).split()
        paragraph = " ".join(words)
        if len(words) < 8 or not paragraph.endswith((".", ":")) or _NOT_PROSE.search(paragraph):
            continue
        if sum(bool(_WORD.fullmatch(word)) for word in words) >= 0.75 * len(words):
            yield paragraph
