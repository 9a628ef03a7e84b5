"""transformers' names for our weights and settings, in both directions."""

import collections
import dataclasses
import functools
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from pert_jax.errors import InputError
from pert_jax.formats.model import ModelSpec
from pert_jax.model.architecture import Architecture
from pert_jax.model.families import family_of, published_architecture
from pert_jax.model.family import ENCODER, KINDS, MASKED_LM, SEQUENCES, SPANS, TOKENS, Family, Path
from pert_jax.model.heads import VocabularyHead
from pert_jax.model.model import MakeHeads, ModelDef, Params, shapes_of
from pert_jax.objectives.perlm import PointerHead

Tensors = dict[str, np.ndarray]
WEIGHTS_FILE = "model.safetensors"
# Other heads have files of their own, because transformers warns of every tensor that it ignores.
POINTER_FILE, OWN_HEADS_FILE = "pointer_head.safetensors", "heads.safetensors"
_POINTER_PREFIX = "pointer."
_POINTER_NAMES = {"norm": "LayerNorm", "kernel": "weight", "scale": "weight"}
_DECODER_BIAS = ("vocabulary_head", "bias")


@dataclasses.dataclass(frozen=True)
class Imported:
    params: Params
    loaded: list[str]
    ignored: list[str]
    absent: list[str]  # These are of the pooler or the head. Training starts them anew.


def to_config(spec: ModelSpec) -> dict[str, Any]:
    family = family_of(spec.architecture)
    config = family.to_config()
    config["architectures"] = [family.transformers_class(spec.transformers_class)]
    if spec.problem_type:
        config["problem_type"] = spec.problem_type
    if spec.labels and spec.transformers_class != SPANS:
        config["num_labels"] = len(spec.labels)  # text-embeddings-inference would assume 1.
        config["id2label"] = dict(enumerate(spec.labels))
        config["label2id"] = {label: index for index, label in enumerate(spec.labels)}
    return config


def from_config(config: Mapping[str, Any], name: str) -> ModelSpec:
    size = published_architecture(config, name)
    classes, class_of = config.get("architectures") or [], family_of(size).transformers_class
    # A published masked-token head may be untrained, as PERT's is, so it is read only on request.
    kind = next((each for each in (SEQUENCES, TOKENS, SPANS) if class_of(each) in classes), ENCODER)
    names = config.get("id2label") or {}
    if (count := config.get("num_labels", len(names) or 2)) != len(names):  # As in transformers
        names = {str(index): f"LABEL_{index}" for index in range(count)}
    labels = tuple(str(names[index]) for index in sorted(names, key=int))
    labels = labels if kind in (SEQUENCES, TOKENS) else ()
    problem = "regression" if len(labels) == 1 else config.get("problem_type")
    if kind != SEQUENCES or problem not in ("regression", "multi_label_classification"):
        problem = ""
    if problem == "regression" and len(labels) > 1:  # No task here predicts several numbers.
        return ModelSpec(size, "", size.max_positions)
    return ModelSpec(size, "", size.max_positions, labels, {}, kind, problem)


def unsupported_head(config: Mapping[str, Any], spec: ModelSpec) -> str:
    """Names the head that the config has, if `from_config` had to leave it out."""
    family = family_of(spec.architecture)
    plain = {family.transformers_class(x) for x in (ENCODER, MASKED_LM, "BertForPreTraining")}
    classes = [each for each in config.get("architectures") or () if each not in plain]
    if spec.transformers_class != ENCODER or not classes:
        return ""
    if family.transformers_class(SEQUENCES) in classes:
        return "a regression with several outputs"
    return f"the class {classes[0]!s:.80}"


def check_heads(shapes: Params, spec: ModelSpec) -> None:
    """Refuses, before training, a model that could not be exported as its class."""
    kind = spec.transformers_class
    if kind not in KINDS:
        raise InputError(f"transformers_class is {kind!r}. Use one of: {', '.join(KINDS)}.")
    for name, needed in _class_heads(spec).items():
        if shapes_of(shapes.get(name, {})) != shapes_of(needed):
            head = "VocabularyHead" if kind == MASKED_LM else "LinearHead, one output a label,"
            raise InputError(
                f"To export as {kind}, {spec.task} needs a {head} named {name!r}. Add it, or "
                f"set transformers_class to {ENCODER}."
            )


def has_vocabulary_head(tensors: Tensors, spec: ModelSpec) -> bool:
    path = "vocabulary_head", "dense", "kernel"
    name = family_of(spec.architecture).tensor_name(path, MASKED_LM)
    return any(each.removeprefix("module.") == name for each in tensors)


def to_files(params: Params, spec: ModelSpec) -> dict[str, Tensors]:
    """Returns three files at most: the transformers class, pretraining heads, a user's heads."""
    family, in_class = family_of(spec.architecture), {"encoder", *_class_heads(spec)}
    standard = _pretraining_heads(spec.architecture)
    weights, files = traverse_util.flatten_dict(params), collections.defaultdict[str, Tensors](dict)
    for name, paths in _by_name(weights, family, spec.transformers_class, in_class).items():
        parts = [_transposed(path, weights[path]) for path in paths]
        files[WEIGHTS_FILE][name] = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if paths == [_DECODER_BIAS] and not spec.architecture.ties_embeddings:
            files[WEIGHTS_FILE][_untied_bias_name(family)] = parts[0]
    for path in (path for path in weights if path[0] not in in_class):
        if shapes_of(params[path[0]]) == shapes_of(standard.get(path[0], {})):
            files[POINTER_FILE][_pointer_file_name(path, family)] = _transposed(path, weights[path])
        else:
            files[OWN_HEADS_FILE]["/".join(path)] = np.array(weights[path])
    return dict(files)


def from_files(files: Mapping[str, Tensors], spec: ModelSpec, source: str) -> Imported:
    family = family_of(spec.architecture)
    tensors = files[WEIGHTS_FILE] | files.get(POINTER_FILE, {})
    unused = {_plain(name, family): name for name in tensors}
    in_class = ModelDef(spec.architecture).shapes | _class_heads(spec)
    shapes = traverse_util.flatten_dict(in_class)
    wanted = _by_name(shapes, family, spec.transformers_class, in_class)
    wanted = {_plain(name, family): paths for name, paths in wanted.items()}
    for path, shape in traverse_util.flatten_dict(_pretraining_heads(spec.architecture)).items():
        if (name := _pointer_file_name(path, family)) in unused:
            wanted[name], shapes[path] = [path], shape
    if not spec.architecture.ties_embeddings and (name := _untied_bias_name(family)) in unused:
        wanted = {name if paths == [_DECODER_BIAS] else k: paths for k, paths in wanted.items()}
    weights = {tuple(k.split("/")): v for k, v in files.get(OWN_HEADS_FILE, {}).items()}
    loaded, absent = [], []
    for name, paths in wanted.items():
        if name not in unused:
            if paths[0][0] == "encoder" and paths[0][1] != "pooler":
                raise InputError(f"{source} lacks the encoder tensor {name}. Copy it again.")
            absent.append(name)
            continue
        loaded.append(unused.pop(name))
        tensor = tensors[loaded[-1]]
        for path, part in zip(paths, np.array_split(tensor, len(paths)), strict=True):
            weights[path] = _transposed(path, part)
            if weights[path].shape != shapes[path].shape:
                raise InputError(
                    f"In {source}, {name} has the shape {tensor.shape}, which does not fit its "
                    "config.json. Use the config that came with the weights."
                )
    return Imported(traverse_util.unflatten_dict(weights), loaded, sorted(unused.values()), absent)


def _class_heads(spec: ModelSpec) -> Params:
    """Returns the shapes of the head that the transformers class has."""
    if spec.transformers_class == MASKED_LM:
        return {"vocabulary_head": _pretraining_heads(spec.architecture)["vocabulary_head"]}
    if spec.transformers_class == ENCODER:
        return {}
    return _head_shapes(spec.architecture, spec.linear_head)


@functools.cache
def _pretraining_heads(config: Architecture) -> Params:
    return _head_shapes(
        config, lambda *args: {"head": PointerHead(*args), "vocabulary_head": VocabularyHead(*args)}
    )


def _head_shapes(config: Architecture, make_heads: MakeHeads) -> Params:
    shapes = ModelDef(dataclasses.replace(config, layers=0), make_heads).shapes
    return {name: each for name, each in shapes.items() if name != "encoder"}


def _by_name(
    paths: Iterable[Path], family: Family, kind: str, in_class: Container[str]
) -> dict[str, list[Path]]:
    """Returns the weights that make up each tensor of the transformers class, in order."""
    order = {module: number for number, module in enumerate(family.fused)}
    found = collections.defaultdict(list)
    for path in sorted(paths, key=lambda path: order.get(path[-2], 0)):
        if path[0] in in_class and (name := family.tensor_name(path, kind)):
            found[name].append(path)
    return found


def _pointer_file_name(path: Path, family: Family) -> str:
    if path[0] == "vocabulary_head":
        return f"{_POINTER_PREFIX}{family.tensor_name(path, MASKED_LM)}"
    return _POINTER_PREFIX + ".".join(_POINTER_NAMES.get(part, part) for part in path[1:])


def _untied_bias_name(family: Family) -> str:
    """With an untied decoder, transformers keeps two copies of the bias, and reads this one."""
    return str(family.tensor_name(("vocabulary_head", "decoder", "bias"), MASKED_LM))


def _plain(name: str, family: Family) -> str:
    """PyTorch's DataParallel leaves "module.", and TensorFlow leaves gamma and beta."""
    name = name.removeprefix("module.").removeprefix(family.encoder_prefix)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


def _transposed(path: Path, weight: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(weight.T if path[-1] == "kernel" else weight, np.float32)
