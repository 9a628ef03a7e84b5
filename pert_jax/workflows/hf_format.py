"""The folder that transformers reads and writes."""

import dataclasses
import io
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from pert_jax import storage
from pert_jax.console import say
from pert_jax.errors import InputError
from pert_jax.model import huggingface
from pert_jax.model.spec import ModelSpec
from pert_jax.text.hub import ModelFiles
from pert_jax.text.tokenizer_files import load_tokenizer
from pert_jax.workflows.model_card import model_card
from pert_jax.workflows.saved_model import CONFIG_FILE, EXPORT_VERSION, SavedModel

_WEIGHTS_FILE = "model.safetensors"
# Apart, because transformers warns of every tensor in its own file that it has no use for.
_POINTER_FILE = "pointer_head.safetensors"
_OUR_KEY = "pert_jax"
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}


def write(model: SavedModel, folder: storage.Path) -> None:
    files: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in huggingface.to_tensors(model.params, model.spec.task).items():
        is_pointer = name.startswith(huggingface.POINTER_PREFIX)
        files.setdefault(_POINTER_FILE if is_pointer else _WEIGHTS_FILE, {})[name] = tensor
    for name, tensors in files.items():
        storage.write_bytes(folder / name, safetensors.numpy.save(tensors, {"format": "pt"}))
    model.tokenizer.save(folder, model.spec.architecture.max_positions)
    storage.write_text(folder / "README.md", model_card(model))
    config = huggingface.to_config(model.spec, model.tokenizer.pad_id)
    storage.write_json(folder / CONFIG_FILE, config | {_OUR_KEY: model.manifest("hf")})


def read(files: ModelFiles, config: dict[str, Any], with_mlm_head: bool) -> SavedModel:
    spec, history = huggingface.from_config(config, files.name), {"source": files.name}
    tensors = _read_weights(files)
    if _OUR_KEY in config:
        manifest = storage.check_version(config[_OUR_KEY], EXPORT_VERSION, files.name)
        ours = ModelSpec.from_json(manifest["spec"])
        pointer = files.find(_POINTER_FILE) if ours.task == "perlm" and not spec.task else None
        tensors |= _read_safetensors(pointer) if pointer else {}
        # transformers keeps our key when it fine-tunes and saves, and then it is out of date.
        is_current = (
            bool(pointer)
            if ours.task == "perlm"
            else huggingface.from_config(huggingface.to_config(ours, 0), files.name) == spec
        )
        if is_current:
            spec = dataclasses.replace(ours, architecture=spec.architecture)
            history = manifest["history"]
    if with_mlm_head and not spec.task:
        spec = dataclasses.replace(spec, task="mlm")

    imported = huggingface.from_tensors(tensors, spec, files.name)
    if any("pooler" not in name or spec.task == "classify" for name in imported.absent):
        spec = dataclasses.replace(spec, task="", labels=())  # The head is not all there.
        imported = huggingface.from_tensors(tensors, spec, files.name)
    if imported.ignored or "source" in history:
        lists = [("ignored", imported.ignored), ("new", imported.absent)]
        notes = "".join(f"; {title}: {', '.join(names)}" for title, names in lists if names)
        say(f"Loaded {len(imported.loaded)} tensors from {files.name}{notes}.")

    tokenizer = load_tokenizer(files.name)
    if tokenizer.size > spec.architecture.vocab_size:
        raise InputError(
            f"{files.name} has a tokenizer of {tokenizer.size:,} pieces and embeddings for "
            f"{spec.architecture.vocab_size:,}. Use the tokenizer that came with the weights."
        )
    return SavedModel(files.name, spec, tokenizer, imported.params, history)


def _read_weights(files: ModelFiles) -> dict[str, np.ndarray]:
    for name, read_file in ((_WEIGHTS_FILE, _read_safetensors), ("pytorch_model.bin", _read_torch)):
        parts = [name]
        if not files.find(name):
            index = files.find(f"{name}.index.json")
            parts = sorted(set(storage.read_json(index)["weight_map"].values())) if index else []
        found = [file for part in parts if (file := files.find(part))]
        if found:
            return {key: tensor for file in found for key, tensor in read_file(file).items()}
    raise InputError(
        f"{files.name} has no {_WEIGHTS_FILE} or pytorch_model.bin. Name a model that has "
        "PyTorch weights."
    )


def _read_safetensors(file: storage.Path) -> dict[str, np.ndarray]:
    try:
        entries = safetensors.deserialize(file.read_bytes())
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{file} is damaged ({error}). Copy it again; after `git clone`, run `git lfs pull`."
        ) from None
    return {
        name: np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in entries
        if entry["dtype"] in _DTYPES  # Integer tensors are buffers, not weights.
    }


def _read_torch(file: storage.Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError:
        raise InputError(f"Reading {file} needs PyTorch. Run `pip install torch`.") from None
    try:
        tensors = torch.load(io.BytesIO(file.read_bytes()), map_location="cpu", weights_only=True)
        return {
            name: tensor.detach().float().numpy()
            for name, tensor in tensors.items()
            if tensor.is_floating_point()
        }
    except Exception as error:  # A pickle fails in many ways.
        raise InputError(
            f"{file} is damaged, or holds more than tensors ({type(error).__name__}); no code in "
            "it was run. Copy it again, or use the model's safetensors."
        ) from None
