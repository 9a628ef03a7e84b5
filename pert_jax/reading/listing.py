"""The files that a file, folder or glob names, on a disk or in a bucket."""

import collections
import functools
import glob
import re
from collections.abc import Collection

import fsspec.utils
from etils.epath.stat_utils import StatResult

from pert_jax.errors import InputError
from pert_jax.runtime import storage


def find_files(source: str) -> dict[storage.Path, StatResult]:
    """Returns the files in name order, without hidden files and pert_jax's own output."""
    root = storage.path(source)
    is_pattern = not root.exists()
    # The depth counts the parts of the path that come before its first wildcard.
    depth = next((n for n, part in enumerate(root.parts) if glob.has_magic(part)), 0)
    if is_pattern and not depth:
        files = {}
    elif storage.is_remote(root):
        files = _in_bucket(root, depth if is_pattern else 0)
    else:
        files = {file: file.stat() for file in _on_disk(root, depth if is_pattern else 0)}
    if not files:
        problem = "matches no file" if is_pattern else "holds no files"
        raise InputError(f"{source} {problem}. Check the path.")
    return {file: files[file] for file in sorted(files, key=str)}


def _on_disk(root: storage.Path, depth: int) -> set[storage.Path]:
    @functools.cache
    def is_output(entry: storage.Path) -> bool:
        return entry.is_dir() and _is_output([each.name for each in entry.iterdir()])

    def files_under(entry: storage.Path) -> list[storage.Path]:
        if not entry.is_dir():
            return [entry]
        children = (child for child in storage.visible_entries(entry) if not is_output(child))
        return [file for child in children for file in files_under(child)]

    if not depth:
        return set(files_under(root))
    matches = map(storage.path, glob.glob(str(root), recursive=True))
    return {
        file
        for match in matches
        if not any(is_output(x) for x in (match, *match.parents) if len(x.parts) > depth)
        for file in files_under(match)
    }


def _in_bucket(root: storage.Path, depth: int) -> dict[storage.Path, StatResult]:
    """Lists the folder above the first wildcard once, because each request is slow."""
    if not depth and not root.is_dir():
        return {root: root.stat()}
    top = root.parents[len(root.parts) - depth - 1] if depth else root
    pattern = "/".join(root.parts[depth:]) if depth else "*"
    wanted = re.compile(fsspec.utils.glob_translate(pattern))
    listing = storage.in_bucket(top).files()
    children = collections.defaultdict[tuple[str, ...], set[str]](set)
    for parts in (file.relative_to(top).parts for file in listing):
        for number in range(1, len(parts)):
            children[parts[:number]].add(parts[number])

    def is_taken(parts: tuple[str, ...]) -> bool:
        paths = [parts[:number] for number in range(1, len(parts) + 1)]
        is_skipped = any(x[-1].startswith(".") or _is_output(children.get(x, ())) for x in paths)
        return not is_skipped and any(wanted.match("/".join(x)) for x in paths)

    return {file: x for file, x in listing.items() if is_taken(file.relative_to(top).parts)}


def _is_output(names: Collection[str]) -> bool:
    """Recognises a run, a study or a prepared corpus, any of which may lie inside its source."""
    is_locked = ".lock" in names or ".lease" in names
    return is_locked or ("corpus.json" in names and "tokenizer" in names)
