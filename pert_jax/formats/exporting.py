"""Writes an export aside, reads it back, and only then puts it in place."""

import os

import numpy as np

from pert_jax.errors import InputError, PertError
from pert_jax.formats import (
    onnx_format,
    orbax_format,
    ownership,
    replacing,
    transformers_format,
    transformers_names,
)
from pert_jax.formats.model import SavedModel
from pert_jax.formats.model_card import model_card
from pert_jax.formats.opening import open_model
from pert_jax.formats.privacy import without_paths
from pert_jax.runtime import folders, storage
from pert_jax.runtime.console import say

_WRITERS = {
    "hf": transformers_format.write,
    "onnx": transformers_format.write,
    "orbax": orbax_format.write,
}


def export(
    name: str,
    step: int | None,
    out: storage.Path,
    export_format: str,
    overwrite: bool,
    int8: bool = False,
) -> None:
    if export_format == "onnx":
        onnx_format.check_installed()
    if not storage.is_remote(out):
        out = storage.path(os.path.realpath(out))
    replacing.recover(out)
    _check_target(out, overwrite)
    model = open_model(name, step, with_mlm_head=True)
    if part := model.history.get("unsupported_module") or model.history.get("unsupported_head"):
        raise InputError(
            f"{name} has {part}, which pert_jax lacks, so its export would give other answers. "
            "Use it as it is, or save its encoder alone with transformers' AutoModel."
        )
    model = without_paths(model)
    tensors = _tensors(model)
    if bad := [key for key, tensor in tensors.items() if not np.isfinite(tensor).all()]:
        raise InputError(f"{name} has non-finite weights, in {bad[0]}. Export an earlier --step.")
    # A rename works only within one file system.
    with folders.scratch(None if storage.is_remote(out) else out.parent) as scratch:
        draft = scratch / "new"
        draft.mkdir()
        _WRITERS[export_format](model, draft)
        _check_copy(model, tensors, open_model(str(draft)))
        checks = onnx_format.add(model, draft, int8) if export_format == "onnx" else []
        if export_format != "orbax":
            card = model_card(model, folders.file_names(draft), checks)
            storage.write_text(draft / ownership.CARD_FILE, card)
        ownership.record_files(draft)
        ownership.check_room(draft, out)
        replacing.put_in_place(draft, out)
    which = f"step {model.history['step']:,} of " if "step" in model.history else ""
    say(f"Exported {which}{name} to {out}.")
    if problem := model.history.get("problem"):
        say(f"Warning: this model's run failed. {problem}")


def _tensors(model: SavedModel) -> dict[str, np.ndarray]:
    files = transformers_names.to_files(model.params, model.spec)
    return {name: tensor for file in files.values() for name, tensor in file.items()}


def _check_target(out: storage.Path, overwrite: bool) -> None:
    if not storage.visible_entries(out) and (storage.is_remote(out) or not _holds_anything(out)):
        return
    if not ownership.own_files(out):
        raise InputError(f"{out} holds files that are not an export. Name a new or empty folder.")
    if not overwrite:
        raise InputError(f"{out} already holds an export. Add --overwrite, or name another folder.")


def _holds_anything(folder: storage.Path) -> bool:
    return folder.exists() and any(folder.iterdir())


def _check_copy(model: SavedModel, tensors: dict[str, np.ndarray], copy: SavedModel) -> None:
    copied = _tensors(copy)
    for is_same, what in (
        (copy.spec == model.spec, "config"),
        (copy.tokenizer.fingerprint == model.tokenizer.fingerprint, "tokenizer"),
        (all(np.array_equal(copied.get(key, []), tensors[key]) for key in tensors), "weights"),
    ):
        if not is_same:
            raise PertError(f"The export's {what} did not read back the same, so it was discarded.")
