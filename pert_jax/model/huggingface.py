"""transformers' names for our weights and settings, in both directions."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from pert_jax.errors import InputError
from pert_jax.model.encoder import ACTIVATIONS
from pert_jax.model.heads import Params, abstract_model
from pert_jax.model.spec import Architecture, ModelSpec

POINTER_PREFIX = "pointer."
_CLASSES = {
    "classify": "BertForSequenceClassification",
    "ner": "BertForTokenClassification",
    "word_order": "BertForTokenClassification",
    "qa": "BertForQuestionAnswering",
    "mlm": "BertForMaskedLM",
}
_CONFIG_KEYS = {  # Ours: theirs, and their default
    "vocab_size": ("vocab_size", 30522),
    "hidden": ("hidden_size", 768),
    "layers": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "intermediate": ("intermediate_size", 3072),
    "max_positions": ("max_position_embeddings", 512),
    "type_vocab_size": ("type_vocab_size", 2),
    "layer_norm_eps": ("layer_norm_eps", 1e-12),
    "activation": ("hidden_act", "gelu"),
}
_MODULES = {
    "token_table": "embeddings.word_embeddings",
    "position_table": "embeddings.position_embeddings",
    "type_table": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    "pooler": "pooler.dense",
    "layers": "encoder.layer",
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "output_norm": "output.LayerNorm",
    "norm": "LayerNorm",
    "kernel": "weight",
    "embedding": "weight",
    "scale": "weight",
}


@dataclasses.dataclass(frozen=True)
class Imported:
    params: Params
    loaded: list[str]
    ignored: list[str]
    absent: list[str]  # Of the pooler and the head: training starts these anew


def to_config(spec: ModelSpec, pad_id: int) -> dict[str, Any]:
    config = {
        "architectures": [_CLASSES.get(spec.task, "BertModel")],
        "model_type": "bert",
        **{theirs: getattr(spec.architecture, ours) for ours, (theirs, _) in _CONFIG_KEYS.items()},
        "pad_token_id": pad_id,
    }
    if spec.labels and spec.task != "qa":
        config["id2label"] = dict(enumerate(spec.labels))
        config["label2id"] = {label: index for index, label in enumerate(spec.labels)}
    return config


def from_config(config: Mapping[str, Any], name: str) -> ModelSpec:
    # The oldest BERT configs name no type.
    kind = config.get("model_type", "bert" if "hidden_size" in config else "unknown")
    positions = config.get("position_embedding_type", "absolute")
    activation = config.get("hidden_act", "gelu")
    for is_refused, what in (
        (kind != "bert", f"a model of type {kind!r}"),
        (positions != "absolute", f"a BERT with {positions!r} positions"),
        (activation not in ACTIVATIONS, f"a BERT with the activation {activation!r}"),
        (config.get("is_decoder"), "a decoder"),
    ):
        if is_refused:
            raise InputError(
                f"{name} is {what}. Name a standard BERT encoder, such as BERT, PERT or MacBERT."
            )
    size = Architecture(**{ours: config.get(*theirs) for ours, theirs in _CONFIG_KEYS.items()})
    classes = config.get("architectures") or []
    # A published masked-token head may be untrained, as PERT's is, so it is read only on request.
    task = next((task for task, cls in _CLASSES.items() if cls in classes and task != "mlm"), "")
    names = config.get("id2label") or {
        str(index): f"LABEL_{index}" for index in range(config.get("num_labels", 2))
    }
    labels = tuple(str(names[index]) for index in sorted(names, key=int))
    is_regression_or_multi_label = len(labels) == 1 or config.get("problem_type") in (
        "regression",
        "multi_label_classification",
    )
    if task == "classify" and is_regression_or_multi_label:
        task = ""
    return ModelSpec(size, task, size.max_positions, labels if task not in ("", "qa") else ())


def to_tensors(params: Params, task: str) -> dict[str, np.ndarray]:
    """What the task's transformers class expects, and PerLM's heads under POINTER_PREFIX."""
    tensors = {}
    for path, weight in traverse_util.flatten_dict(params).items():
        if path[1] == "pooler" and task in ("ner", "word_order", "qa"):
            continue  # These classes have none, and would warn of one.
        prefix = "bert." if path[0] == "encoder" and task in _CLASSES else ""
        tensors[prefix + _name(path, task)] = _transposed(path, weight)
    return tensors


def from_tensors(tensors: Mapping[str, np.ndarray], spec: ModelSpec, source: str) -> Imported:
    unused = {_modern(name): name for name in tensors}
    weights, loaded, absent = {}, [], []
    for path, shape in traverse_util.flatten_dict(abstract_model(spec)[1]).items():
        name = _name(path, spec.task)
        if name not in unused:
            if path[0] == "encoder" and path[1] != "pooler":
                raise InputError(f"{source} lacks the encoder tensor {name}. Copy it again.")
            absent.append(name)
            continue
        loaded.append(unused.pop(name))
        weights[path] = _transposed(path, tensors[loaded[-1]])
        if weights[path].shape != shape.shape:
            raise InputError(
                f"In {source}, {name} has the shape {tensors[loaded[-1]].shape}, which does not "
                "fit its config.json. Use the config that came with the weights."
            )
    return Imported(traverse_util.unflatten_dict(weights), loaded, sorted(unused.values()), absent)


def _name(path: tuple[str, ...], task: str) -> str:
    name = ".".join(_MODULES.get(part, part) for part in path[1:])
    if path[0] == "vocabulary_head":
        name = "cls.predictions." + (name if name == "bias" else f"transform.{name}")
    if path[0] != "encoder" and task == "perlm":
        return POINTER_PREFIX + name
    return name.replace("classifier", "qa_outputs") if task == "qa" else name


def _modern(name: str) -> str:
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name.removeprefix("bert.")))


def _transposed(path: tuple[str, ...], weight: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(weight.T if path[-1] == "kernel" else weight, np.float32)
