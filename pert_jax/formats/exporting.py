"""Writes an export aside, reads it back, and only then puts it in place.

Wherever that is cut short, the old or the new export is whole, and the user's own files stay.
"""

import dataclasses
import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pert_jax import legacy
from pert_jax.errors import InputError, PertError
from pert_jax.formats import onnx_format, orbax_format, transformers_format, transformers_names
from pert_jax.formats.model import MANIFEST_KEY, SavedModel
from pert_jax.formats.model_card import model_card
from pert_jax.formats.opening import INCOMING, open_model
from pert_jax.formats.privacy import without_paths
from pert_jax.formats.publishing import Destination
from pert_jax.runtime import folders, storage
from pert_jax.runtime.console import say, waiting
from pert_jax.runtime.run_layout import CONFIG_FILE

_CARD_FILE = "README.md"


@dataclasses.dataclass(frozen=True)
class Export:
    """What the user asks for. It goes to a folder, to the hub, or to both."""

    out: storage.Path | None
    format: str = "hf"
    overwrite: bool = False
    int8: bool = False
    destination: Destination | None = None
    languages: Sequence[str] = ()  # For the card, in place of those that the run recorded
    comparison: Callable[[SavedModel], str] | None = None  # It gives a table for the card.


def export(name: str, step: int | None, asked: Export) -> None:
    out, export_format = asked.out, asked.format
    if export_format == "onnx":
        onnx_format.check_installed()
    if out:
        out = out if storage.is_remote(out) else storage.path(os.path.realpath(out))
        _recover(out)
        _check_target(out, asked.overwrite)
    if asked.destination:
        asked.destination.check()
    model = open_model(name, step, with_mlm_head=True)
    if part := model.history.get("unsupported_module") or model.history.get("unsupported_head"):
        raise InputError(
            f"{name} has {part}, which pert_jax lacks, so its export would give other answers. "
            "Use it as it is, or save its encoder alone with transformers' AutoModel."
        )
    told: dict[str, Any] = {"languages": list(asked.languages)} if asked.languages else {}
    told |= {"comparison": asked.comparison(model)} if asked.comparison else {}
    model = without_paths(dataclasses.replace(model, history=model.history | told))
    tensors = _tensors(model)
    if bad := [key for key, tensor in tensors.items() if not np.isfinite(tensor).all()]:
        raise InputError(f"{name} has non-finite weights, in {bad[0]}. Export an earlier --step.")
    # A rename works only within one file system.
    with folders.scratch(out.parent if out and not storage.is_remote(out) else None) as scratch:
        draft = scratch / "new"
        draft.mkdir()
        file_format = orbax_format if export_format == "orbax" else transformers_format
        with waiting("Writing and checking the export"):
            file_format.write(model, draft)
            _check_copy(model, tensors, open_model(str(draft)))
            checks = onnx_format.add(model, draft, asked.int8) if export_format == "onnx" else []
        if export_format != "orbax":
            card = model_card(model, folders.file_names(draft), checks)
            storage.write_text(draft / _CARD_FILE, card)
        _record_files(draft)
        if asked.destination:  # It comes first, so that the same command works after a failure.
            asked.destination.push(draft)
        if out:
            _put_in_place(draft, out)
    which = f"step {model.history['step']:,} of " if "step" in model.history else ""
    say(f"Exported {which}{name}{f' to {out}' if out else ''}.")
    if problem := model.history.get("problem"):
        say(f"Warning: this model's run failed. {problem}")


def _tensors(model: SavedModel) -> dict[str, np.ndarray]:
    files = transformers_names.to_files(model.params, model.spec)
    return {name: tensor for file in files.values() for name, tensor in file.items()}


def _check_copy(model: SavedModel, tensors: dict[str, np.ndarray], copy: SavedModel) -> None:
    copied = _tensors(copy)
    for is_same, what in (
        (copy.spec == model.spec, "config"),
        (copy.tokenizer.fingerprint == model.tokenizer.fingerprint, "tokenizer"),
        (all(np.array_equal(copied.get(key, []), tensors[key]) for key in tensors), "weights"),
    ):
        if not is_same:
            raise PertError(f"The export's {what} did not read back the same, so it was discarded.")


def _check_target(out: storage.Path, overwrite: bool) -> None:
    is_empty = not storage.visible_entries(out)
    if is_empty and (storage.is_remote(out) or not out.exists() or not any(out.iterdir())):
        return
    if not _own_files(out):
        raise InputError(f"{out} holds files that are not an export. Name a new or empty folder.")
    if not overwrite:
        raise InputError(f"{out} already holds an export. Add --overwrite, or name another folder.")


def _record_files(folder: storage.Path) -> None:
    """Lists an export's files in its manifest. People edit the card, so that gets a checksum."""
    config = storage.read_json(folder / CONFIG_FILE)
    _manifest_in(config).update(files=folders.file_names(folder), card=_card_checksum(folder))
    storage.write_json(folder / CONFIG_FILE, config)


def _own_files(folder: storage.Path) -> set[str]:
    """Returns the files that an export wrote in `folder`, and that the user has not edited."""
    file = folder / CONFIG_FILE
    manifest = _manifest_in(storage.read_json(file)) if file.exists() else {}
    if not manifest:
        return set()
    present, card = set(folders.file_names(folder)), folder / _CARD_FILE
    if "files" in manifest:
        own, is_our_card = set(manifest["files"]), _card_checksum(folder) == manifest["card"]
    else:
        own = {name for name in present if legacy.is_exported_file(name, manifest["format"])}
        is_our_card = card.exists() and b"exported by pert_jax" in card.read_bytes()
    return present & (own | {_CARD_FILE} if is_our_card else own - {_CARD_FILE})


def _manifest_in(config: Any) -> dict[str, Any]:
    # transformers copies our key into the config of a model that it has trained further.
    if not isinstance(config, dict) or "transformers_version" in config:
        return {}
    return config if config.get("format") == "orbax" else config.get(MANIFEST_KEY, {})


def _card_checksum(folder: storage.Path) -> str:
    card = folder / _CARD_FILE
    return hashlib.sha256(card.read_bytes()).hexdigest()[:16] if card.exists() else ""


def _put_in_place(draft: storage.Path, out: storage.Path) -> None:
    users_files = set(folders.file_names(out)) - _own_files(out) if out.exists() else set()
    if taken := sorted(users_files.intersection(folders.file_names(draft))):
        raise InputError(
            f"{out / taken[0]} is your own file, or you have edited it, and the new export has one "
            "of that name. Rename it, or name another folder."
        )
    if storage.is_remote(out):
        folders.copy_to_bucket(draft, out / INCOMING, last=CONFIG_FILE)
        _recover(out)
    elif out.exists():
        _swap(draft, out)
    else:
        folders.move_durably(draft, out)


def _swap(draft: storage.Path, out: storage.Path) -> None:
    """Copies the user's files into the draft, and then exchanges the two folders."""
    own = {str(out / name) for name in _own_files(out)}

    def is_own(path: str) -> bool:
        """A folder is the export's if it holds something, and nothing of the user's."""
        inside = [] if os.path.islink(path) or not os.path.isdir(path) else os.listdir(path)
        return all(is_own(f"{path}/{name}") for name in inside) if inside else path in own

    def own_entries(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if is_own(f"{folder}/{name}")]

    shutil.copytree(str(out), draft, symlinks=True, ignore=own_entries, dirs_exist_ok=True)
    if folders.exchange(draft, out):
        return
    try:  # A network file system needs two renames.
        os.rename(out, _backup(out))
        os.rename(draft, out)
    finally:
        _recover(out)


def _recover(out: storage.Path) -> None:
    """Finishes or undoes a replacement that was cut short."""
    if storage.is_remote(out):
        if (out / INCOMING / CONFIG_FILE).exists():
            # The weights go first, so that nothing loads the rest. The config lists it all.
            order = {transformers_names.WEIGHTS_FILE: -1, CONFIG_FILE: 1}
            for name in sorted(_own_files(out), key=lambda each: order.get(each, 0)):
                (out / name).unlink()
            folders.copy_to_bucket(out / INCOMING, out, last=CONFIG_FILE)
            (out / INCOMING / CONFIG_FILE).unlink()
        storage.remove_folder(out / INCOMING)
    elif out.exists():
        storage.remove_folder(_backup(out))
    elif _backup(out).exists():
        os.rename(_backup(out), out)


def _backup(out: storage.Path) -> storage.Path:
    return out.parent / f".{out.name}.replaced"
