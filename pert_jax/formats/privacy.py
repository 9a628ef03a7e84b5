"""Takes the user's paths out of a model's history, since an export is made to be handed on."""

import dataclasses
import os
import re
from typing import Any

from flax import traverse_util

from pert_jax.formats.model import SavedModel
from pert_jax.reading.tfds import PREFIX as TFDS
from pert_jax.tokenization.hub import is_from_hub

WITHHELD = "withheld"  # An export's history lists here the keys whose paths were removed.
_MODELS = {"init_from", "teacher", "branch_from", "data.tokenizer", "mac.embeddings"}
_FILES = re.compile(r"(probe\.)?data\.(source|eval|train|test)|mac\.synonyms")
_PLUGIN_KEYS = ("objective.", "task.", "probe.task.")
_PATH = re.compile(r"(?:^|[\s=:,])(?:~|\.{0,2})/+[\w.~*-]|^[\w.-]+/\S*\.\w+$")
_TFDS_NAME = re.compile(rf"{TFDS}\w+(/[\w.-]+)?(:[\d.*]+)?(@.*)?")


def without_paths(model: SavedModel) -> SavedModel:
    """A file or a local model keeps its own name, and loses the folders that it lay in."""
    history = dict(model.history)
    if WITHHELD in history:  # Doing it again on another machine would shorten the hub's names.
        return model
    values = traverse_util.flatten_dict(history.get("settings", {}), sep=".")
    public, withheld = dict[str, Any](), []
    for key, value in values.items():
        if key == "data.mixture":
            public[key] = _mixture(value)
        elif key == "phases":
            public[key] = [
                {name: _mixture(x) if name == "data.mixture" else x for name, x in phase.items()}
                for phase in value
            ]
        elif key == "data.exclude":
            public[key] = list(map(_file_name, value))
        elif key in _MODELS or _FILES.fullmatch(key):
            public[key] = public_name(value) if key in _MODELS else _file_name(value)
            # A bare name is relative to a folder that the export's next user does not have.
            withheld += [key] if value and not (key in _MODELS and is_from_hub(value)) else []
        elif key.startswith(_PLUGIN_KEYS) and _holds_path(value):
            withheld.append(key)  # It is left out, so that the plugin's own config supplies it.
        else:
            public[key] = value
    if values:
        history["settings"] = traverse_util.unflatten_dict(public, sep=".")
    base = history.get("source") or values.get("init_from") or values.get("teacher")
    if base and is_from_hub(base):
        history["base_model"] = base.partition("@")[0]
    if "source" in history:
        history["source"] = public_name(history["source"])
    return dataclasses.replace(model, history=history | {WITHHELD: withheld})


def _mixture(pairs: Any) -> list[list[Any]]:
    return [[_file_name(name), share] for name, share in pairs]


def public_name(name: str) -> str:
    """A hub model keeps its whole name, and a local one only its last part."""
    return name if name and is_from_hub(name) else _file_name(name)


def _file_name(name: str) -> str:
    prefix = TFDS if name.startswith(TFDS) else ""
    if _TFDS_NAME.fullmatch(name) and not os.path.exists(name[len(TFDS) :].partition("@")[0]):
        return name
    return prefix + os.path.basename(name.removeprefix(prefix).rstrip("/"))


def _holds_path(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_path, value))
    if not isinstance(value, str):
        return False
    return bool(_PATH.search(value)) or ("/" in value.lstrip("/") and os.path.exists(value))
