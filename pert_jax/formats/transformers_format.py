"""The model folder that transformers reads and writes."""

import dataclasses
import functools
import io
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from pert_jax import legacy
from pert_jax.errors import InputError
from pert_jax.formats import sentence_transformers_format as sentence_transformers
from pert_jax.formats import transformers_names as names
from pert_jax.formats.model import MANIFEST_KEY, ModelSpec, SavedModel
from pert_jax.formats.transformers_names import POINTER_FILE, WEIGHTS_FILE, Tensors
from pert_jax.model.families import family_of
from pert_jax.model.family import ENCODER, MASKED_LM, SEQUENCES
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import CONFIG_FILE, FORMAT_VERSION
from pert_jax.tokenization.hub import ModelFiles
from pert_jax.tokenization.tokenizer_files import load_tokenizer, published_length

_HEAD_FILES = (POINTER_FILE, names.OWN_HEADS_FILE)
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}


def write(model: SavedModel, folder: storage.Path) -> None:
    files = names.to_files(model.params, model.spec)
    for name, tensors in files.items():
        storage.write_bytes(folder / name, safetensors.numpy.save(tensors, {"format": "pt"}))
    model.save_tokenizer(folder)
    if model.has_pooling:
        sentence_transformers.write(model.as_embedder(), folder)
    manifest = model.manifest("hf") | {"head_files": sorted(files.keys() - {WEIGHTS_FILE})}
    tokenizer = model.tokenizer
    ids = {"pad": tokenizer.pad_id} | dict.fromkeys(("bos", "cls"), tokenizer.cls_id)
    ids |= dict.fromkeys(("eos", "sep"), tokenizer.sep_id)
    config = {f"{role}_token_id": each for role, each in ids.items()} | names.to_config(model.spec)
    if model.is_cross_encoder:
        config |= sentence_transformers.activation_config(model)
    storage.write_json(folder / CONFIG_FILE, config | {MANIFEST_KEY: manifest})


def read(files: ModelFiles, config: dict[str, Any], with_mlm_head: bool) -> SavedModel:
    spec = names.from_config(config, files.name)
    tensors = {WEIGHTS_FILE: _read_weights(files)}
    if manifest := _current_manifest(files, config, spec):
        ours, history = ModelSpec.from_json(manifest["spec"]), manifest["history"]
        spec = dataclasses.replace(ours, architecture=spec.architecture)
        tensors |= {name: _read_safetensors(file) for name, file in manifest["head_files"].items()}
    else:
        history = {"source": files.name} | ({"commit": files.commit} if files.commit else {})
        if head := names.unsupported_head(config, spec):
            history["unsupported_head"] = head
        if spec.problem_type == "regression":
            history |= sentence_transformers.cross_encoder_notes(config, files)
        if length := published_length(files):
            spec = dataclasses.replace(spec, seq_len=min(spec.seq_len, length))
    # Where classifiers start from a part of the masked-token head, fine-tuning needs it too.
    is_wanted = with_mlm_head or family_of(spec.architecture).head_layout.shares_transform
    is_bare = (
        not spec.task
        and spec.transformers_class == ENCODER
        and not files.find(sentence_transformers.MODULES_FILE)
    )
    if is_wanted and is_bare and names.has_vocabulary_head(tensors[WEIGHTS_FILE], spec):
        spec = dataclasses.replace(spec, transformers_class=MASKED_LM)

    imported = names.from_files(tensors, spec, files.name)
    needs_pooler = spec.transformers_class == SEQUENCES
    if any(needs_pooler or "pooler" not in name for name in imported.absent):
        # A part of the head is missing, so only the encoder is kept.
        positions = spec.trained_positions
        spec = ModelSpec(spec.architecture, "", spec.seq_len, trained_positions=positions)
        imported = names.from_files({WEIGHTS_FILE: tensors[WEIGHTS_FILE]}, spec, files.name)
    if imported.ignored or not manifest:
        lists = [("ignored", imported.ignored), ("new", imported.absent)]
        notes = "".join(f"; {title}: {', '.join(each)}" for title, each in lists if each)
        say(f"Loaded {len(imported.loaded)} tensors from {files.name}{notes}.")

    tokenizer = load_tokenizer(files.name)
    if tokenizer.size > spec.architecture.vocab_size:
        raise InputError(
            f"{files.name} has a tokenizer of {tokenizer.size:,} pieces and embeddings for "
            f"{spec.architecture.vocab_size:,}. Use the tokenizer that came with the weights."
        )
    model = SavedModel(files.name, spec, tokenizer, imported.params, history)
    may_pool = spec.transformers_class == ENCODER and (model.is_embedder or not spec.task)
    read_module = functools.partial(_read_weights, files)
    return sentence_transformers.with_pooling(model, files, read_module) if may_pool else model


def _current_manifest(files: ModelFiles, config: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """Returns our part of the config, with the path of each head file, if it is up to date.

    transformers copies our key when it fine-tunes and saves an export, whatever the new head is.
    """
    if MANIFEST_KEY not in config:
        return {}
    manifest = storage.check_version(config[MANIFEST_KEY], FORMAT_VERSION, files.name)
    manifest = legacy.export_manifest(manifest)
    listed = manifest["head_files"]
    found = {name: file for name in _HEAD_FILES if name in listed and (file := files.find(name))}
    written = names.from_config(names.to_config(ModelSpec.from_json(manifest["spec"])), files.name)
    is_same_head = dataclasses.replace(written, architecture=spec.architecture) == spec
    return manifest | {"head_files": found} if is_same_head and len(found) == len(listed) else {}


def _read_weights(files: ModelFiles, folder: str = "") -> Tensors:
    for name, read_file in ((WEIGHTS_FILE, _read_safetensors), ("pytorch_model.bin", _read_torch)):
        parts = [folder + name]
        if not files.find(parts[0]):
            index = files.find(f"{parts[0]}.index.json")
            parts = sorted(set(storage.read_json(index)["weight_map"].values())) if index else []
        found = [file for part in parts if (file := files.find(part))]
        if found:
            return {key: tensor for file in found for key, tensor in read_file(file).items()}
    raise InputError(
        f"{files.name} has no {folder}{WEIGHTS_FILE} or pytorch_model.bin. Name a model that has "
        "PyTorch weights."
    )


def _read_safetensors(file: storage.Path) -> Tensors:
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


def _read_torch(file: storage.Path) -> Tensors:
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
