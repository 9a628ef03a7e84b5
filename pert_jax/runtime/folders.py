"""Whole folders, on a disk or in a bucket: made aside, copied, moved and swapped."""

import contextlib
import ctypes
import fcntl
import glob
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures

from pert_jax.runtime import storage

_SCRATCH_PREFIX, _SCRATCH_LOCK = ".pert_jax-scratch-", ".in-use"
_TRANSFERS, _PIECE_BYTES = 8, 32 << 20


@contextlib.contextmanager
def scratch(parent: storage.PathLike | None = None) -> Iterator[storage.Path]:
    """Makes a hidden temporary folder, and removes those that killed processes left in `parent`."""
    home = pathlib.Path(parent or tempfile.gettempdir())
    home.mkdir(parents=True, exist_ok=True)
    for left in home.glob(f"{_SCRATCH_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is in use, or another user's.
            with open(left / _SCRATCH_LOCK, "r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(left)
    with (
        tempfile.TemporaryDirectory(None, _SCRATCH_PREFIX, home, True) as folder,
        open(f"{folder}/.new", "w") as lock,
    ):
        with contextlib.suppress(OSError):  # Where there are no locks, nothing is swept.
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(lock.name, f"{folder}/{_SCRATCH_LOCK}")
        yield storage.path(folder)


@contextlib.contextmanager
def plainly_named(folder: storage.Path) -> Iterator[storage.Path]:
    """Yields the same local folder, by a name that Orbax cannot mistake for a glob pattern."""
    if not glob.has_magic(str(folder)):
        yield folder
        return
    with scratch() as home:
        os.symlink(folder, home / "link")
        yield home / "link"


@contextlib.contextmanager
def on_disk(folder: storage.Path, parts: Iterable[str]) -> Iterator[storage.Path]:
    """Yields a local folder to read. From a bucket, only the entries in `parts` are fetched."""
    if not storage.is_remote(folder):
        with plainly_named(folder) as link:
            yield link
        return
    with scratch() as home:

        def download(name: str) -> None:
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("rb") as source, open(home / name, "wb") as target:
                shutil.copyfileobj(source, target, _PIECE_BYTES)

        wanted = set(parts)
        _in_parallel(
            download, [name for name in file_names(folder) if name.split("/")[0] in wanted]
        )
        yield home


def file_names(folder: storage.Path) -> list[str]:
    """Lists the files at any depth, relative to `folder`."""
    if storage.is_remote(folder):
        return [str(file.relative_to(folder)) for file in storage.in_bucket(folder).files()]
    files = (file for file in pathlib.Path(folder).rglob("*") if file.is_file())
    return sorted(str(file.relative_to(folder)) for file in files)


def copy_to_bucket(source: storage.Path, target: storage.Path, last: str = "") -> None:
    """The file `last` arrives once all the others have, so it shows that the copy is whole."""

    def copy(name: str) -> None:
        if storage.is_remote(source):
            storage.in_bucket(source / name).copy_to(target / name)
        else:
            storage.write_bytes(target / name, (source / name).read_bytes())

    names = file_names(source)
    _in_parallel(copy, [name for name in names if name != last])
    if last in names:
        copy(last)


def move_durably(source: storage.Path, target: storage.Path) -> None:
    """Renames a local folder. After a power cut, `target` is whole or absent."""
    for entry in [*pathlib.Path(source).rglob("*"), source]:
        _sync(entry)
    target.parent.mkdir(parents=True, exist_ok=True)
    os.rename(source, target)
    _sync(target.parent)


def exchange(first: storage.Path, second: storage.Path) -> bool:
    """Swaps two local folders in one step, if the system and its file system can."""
    library, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    here, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS
    if hasattr(library, "renameat2"):
        return library.renameat2(here, one, here, other, swap) == 0
    return hasattr(library, "renamex_np") and library.renamex_np(one, other, swap) == 0


def _sync(entry: storage.PathLike) -> None:
    descriptor = os.open(entry, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _in_parallel(work: Callable[[str], None], names: list[str]) -> None:
    with futures.ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(work, names))
