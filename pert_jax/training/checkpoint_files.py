"""One checkpoint: Orbax's files, with a checksum of each. It needs no devices and no other host.

Orbax works only on local folders, so that `runtime.storage` alone deals with a bucket's failures.
"""

import contextlib
import dataclasses
import json
import os
import re
import uuid
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from pert_jax import legacy
from pert_jax.errors import InputError
from pert_jax.runtime import folders, storage
from pert_jax.runtime.run_layout import COMMIT_FILE, saved_steps

CHECKSUMS_FILE = "checksums.json"
_NOTES, _HAS_CHECKSUMS = "notes", "has_checksums"
_DATA_FILE_BYTES = 256 << 20  # Several files upload at once.


class Damaged(InputError):
    def __init__(self, folder: storage.Path, cause: str) -> None:
        self.finding = f"{folder} is damaged: {cause}."
        super().__init__(f"{self.finding} Copy it again, or use an earlier step.")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    step: int
    notes: dict[str, Any]  # Any JSON
    trees: dict[str, Any]  # "params" and maybe "optimizer", as trees of NumPy arrays


def write(folder: storage.Path, checkpoint: Checkpoint) -> None:
    """The step appears only once it has been read back whole."""
    target, is_remote = folder / str(checkpoint.step), storage.is_remote(folder)
    with folders.scratch(None if is_remote else folder) as home:
        with folders.plainly_named(home) as plain:
            _write_items(plain / "step", checkpoint)
            _check_items(plain / "step", checkpoint)
        draft = home / "step"
        (draft / COMMIT_FILE).unlink(missing_ok=True)
        checksums = {name: _checksum(draft / name) for name in folders.file_names(draft)}
        storage.write_json(draft / CHECKSUMS_FILE, checksums)
        if is_remote:
            storage.write_text(draft / COMMIT_FILE, "")
            folders.copy_to_bucket(draft, target, last=COMMIT_FILE)
        else:
            folders.move_durably(draft, target)


def read(folder: storage.Path, step: int, layouts: Mapping[str, Any]) -> Checkpoint:
    """`layouts` has the trees to read. Where one is None, the tree comes as nested dicts."""
    source, parts = folder / str(step), (*layouts, _NOTES)
    with folders.on_disk(source, (*parts, CHECKSUMS_FILE)) as local:
        if is_checked := (local / CHECKSUMS_FILE).exists():
            _verify(local, parts, source)
        with reading(source):
            notes = json.loads((local / _NOTES / "metadata").read_bytes())
            if notes.pop(_HAS_CHECKSUMS, False) and not is_checked:
                raise ValueError(f"{CHECKSUMS_FILE} is missing")
            # An optimiser's stored state may also cover weights that are frozen.
            trees = {
                name: read_tree(local / name, layout, may_hold_more=name == "optimizer")
                for name, layout in layouts.items()
            }
    return Checkpoint(step, notes, trees)


def remove(folder: storage.Path, step: int) -> None:
    """A removal that is cut short leaves nothing that passes for a checkpoint."""
    source = folder / str(step)
    if storage.is_remote(folder):
        (source / COMMIT_FILE).unlink()
        source.rmtree()
    else:
        with folders.scratch(folder) as home:
            os.rename(source, home / "removed")


def remove_unfinished(folder: storage.Path) -> None:
    """Removes the unfinished saves that killed jobs have left."""
    finished = set(map(str, saved_steps(folder)))
    for entry in storage.visible_entries(folder):
        if (
            re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", entry.name)
            and entry.name not in finished
        ):
            entry.rmtree()


def set_aside(folder: storage.Path, step: int) -> storage.Path:
    source, target = folder / str(step), folder / f"damaged-{step}-{uuid.uuid4().hex[:6]}"
    if storage.is_remote(folder):
        folders.copy_to_bucket(source, target)
        remove(folder, step)
    else:
        os.rename(source, target)
    return target


def read_tree(folder: storage.Path, layout: Any = None, may_hold_more: bool = False) -> Any:
    """Returns NumPy arrays. `folder` is local, and its path has no glob characters."""
    with legacy.merged_checkpoint(folder, _tree_handler().finalize) as whole:
        return _restore(whole, layout, may_hold_more)


@contextlib.contextmanager
def reading(folder: storage.Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # Orbax re-raises TensorStore's failures as plain Exception.
        raise Damaged(folder, cause_of(error)) from None


def cause_of(error: Exception) -> str:
    if number := re.search(r"(?:OS error |os_error_code=')(\d+)", str(error)):
        return os.strerror(int(number[1]))  # TensorStore buries it behind long paths.
    return str(error).partition("\n")[0].partition(" [")[0][:300].rstrip(".")


def _alone() -> ocp.options.MultiprocessingOptions:
    host = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})


def _tree_handler() -> ocp.PyTreeCheckpointHandler:
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone())


def _restore(folder: storage.Path, layout: Any, may_hold_more: bool = False) -> Any:
    handler, as_numpy = _tree_handler(), ocp.RestoreArgs(restore_type=np.ndarray)
    leaves = handler.metadata(folder).tree if layout is None else layout
    arguments = jax.tree.map(lambda _: as_numpy, leaves)
    wanted = ocp.args.PyTreeRestore(layout, arguments, partial_restore=may_hold_more)
    return handler.restore(folder, args=wanted)


def _write_items(folder: storage.Path, checkpoint: Checkpoint) -> None:
    storage.write_json(folder / _NOTES / "metadata", checkpoint.notes | {_HAS_CHECKSUMS: True})
    for name, tree in checkpoint.trees.items():
        handler = _tree_handler()
        (folder / name).mkdir()
        content = ocp.args.PyTreeSave(tree, ocdbt_target_data_file_size=_DATA_FILE_BYTES)
        handler.save(folder / name, args=content)
        handler.finalize(folder / name)


def _check_items(folder: storage.Path, checkpoint: Checkpoint) -> None:
    for name, tree in checkpoint.trees.items():
        copy = _restore(folder / name, tree)
        if not jax.tree.all(jax.tree.map(np.array_equal, tree, copy)):
            raise ValueError(f"its {name} did not read back the same")


def _verify(local: storage.Path, parts: tuple[str, ...], source: storage.Path) -> None:
    try:
        checksums = dict(json.loads((local / CHECKSUMS_FILE).read_bytes()))
    except (ValueError, TypeError):
        raise Damaged(source, f"{CHECKSUMS_FILE} cannot be parsed") from None
    for name, expected in checksums.items():
        if name.split("/")[0] in parts:
            if not os.path.isfile(local / name):
                raise Damaged(source, f"{name} is missing")
            if _checksum(local / name) != expected:
                raise Damaged(source, f"{name} does not match its checksum")


def _checksum(file: storage.Path) -> int:
    checksum = 0
    with open(file, "rb") as content:
        while piece := content.read(1 << 24):
            checksum = zlib.crc32(piece, checksum)
    return checksum
