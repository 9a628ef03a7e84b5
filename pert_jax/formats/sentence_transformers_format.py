"""The files that make a transformers folder a sentence-transformers model.

Every key in them is honoured, or else names the model as one that we cannot run.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from pert_jax.formats.model import DENSE_HEAD, EMBEDDING_TASK, SavedModel
from pert_jax.formats.transformers_names import WEIGHTS_FILE, Tensors
from pert_jax.model.architecture import Architecture
from pert_jax.model.heads import Head
from pert_jax.model.layers import gelu, linear
from pert_jax.runtime import storage
from pert_jax.tokenization.hub import ModelFiles

MODULES_FILE = "modules.json"
_ENCODER_FILE, _GENERAL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
_POOLING_KEYS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens"}
_IDENTITY = "torch.nn.modules.linear.Identity"
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    _IDENTITY: lambda x: x,
    "torch.nn.modules.activation.Tanh": jnp.tanh,
    "torch.nn.modules.activation.ReLU": jax.nn.relu,
    "torch.nn.modules.activation.GELU": gelu,
}
# These keys are read below, or change no vector.
_KNOWN = {
    *("__version__", "prompts", "default_prompt_name", "truncate_dim", "max_seq_length"),
    *("do_lower_case", "unpad_inputs", "embedding_dimension", "word_embedding_dimension"),
    *("pooling_mode", *_POOLING_KEYS.values(), "in_features", "out_features", "bias"),
}
# Any other key must be unset, or have one of these values.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "model_type": ("SentenceTransformer",),
    "similarity_fn_name": ("cosine", "dot"),
    "transformer_task": ("feature-extraction",),
    "modality_config": (
        {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    ),
    "include_prompt": (True,),
    "activation_function": tuple(_ACTIVATIONS),
    "module_input_name": ("sentence_embedding",),
}


class Unsupported(Exception):
    """It names a part of the model."""


class DenseModules(Head):
    """The layers that follow the pooling. `modules` are their configs."""

    title = "Dense modules"

    def __init__(
        self, size: Architecture, modules: Sequence[Mapping[str, Any]], rngs: nnx.Rngs
    ) -> None:
        self.activations = tuple(each["activation_function"] for each in modules)
        shapes = ((x["in_features"], x["out_features"], x["bias"]) for x in modules)
        layers = (linear(a, b, jnp.float32, rngs, use_bias=bias) for a, b, bias in shapes)
        self.layers = nnx.Dict({str(number): each for number, each in enumerate(layers)})

    def __call__(self, x: jax.Array) -> jax.Array:
        for number, name in enumerate(self.activations):
            x = _ACTIVATIONS[name](self.layers[str(number)](x))
        return x


def write(model: SavedModel, folder: storage.Path) -> None:
    """It uses sentence-transformers' older keys, which text-embeddings-inference and vLLM read."""
    options, others = model.spec.options, model.spec.sentence_model
    weights = model.params.get(DENSE_HEAD, {}).get("layers", {})
    dense = [(config, weights[str(n)]) for n, config in enumerate(others.get("dense", ()))]
    if (width := options.get("width")) and options["normalize"]:
        # `truncate_dim` alone would cut after normalising, and so give shorter vectors than ours.
        shape = {"in_features": model.spec.full_width, "out_features": width, "bias": False}
        kernel = np.eye(model.spec.full_width, width, dtype=np.float32)
        dense.append((shape | {"activation_function": _IDENTITY}, {"kernel": kernel}))
    kinds = [
        "Transformer",
        "Pooling",
        *["Dense"] * len(dense),
        *["Normalize"] * options["normalize"],
    ]
    modules = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{kind}" * bool(n),
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(kinds)
    ]
    pooling = {"word_embedding_dimension": model.spec.architecture.hidden}
    pooling |= {key: mode == options["pooling"] for mode, key in _POOLING_KEYS.items()}
    pooling |= {"pooling_mode_max_tokens": False, "pooling_mode_mean_sqrt_len_tokens": False}
    prompts = {role: options[f"{role}_prefix"] for role in ("query", "document")}
    general = {
        "prompts": others.get("prompts", {}) | prompts,
        "default_prompt_name": others.get("default_prompt_name"),
        "similarity_fn_name": options.get("similarity") or "cosine",
    }
    if width := width or others.get("truncate_dim"):
        general["truncate_dim"] = width
    storage.write_json(folder / MODULES_FILE, modules)
    storage.write_json(
        folder / _ENCODER_FILE, {"max_seq_length": model.spec.seq_len, "do_lower_case": False}
    )
    storage.write_json(folder / _GENERAL_FILE, general)
    storage.write_json(folder / "1_Pooling/config.json", pooling)
    for number, (config, layer) in enumerate(dense, 2):
        tensors = {"linear.weight": np.ascontiguousarray(layer["kernel"].T)}
        tensors |= {"linear.bias": layer["bias"]} if config["bias"] else {}
        storage.write_json(folder / f"{number}_Dense/config.json", config)
        storage.write_bytes(
            folder / f"{number}_Dense" / WEIGHTS_FILE, safetensors.numpy.save(tensors)
        )


def with_pooling(
    model: SavedModel, files: ModelFiles, read_weights: Callable[[str], Tensors]
) -> SavedModel:
    """Makes it an embedder, if the files say so. One that we cannot run stays a plain encoder."""
    try:
        return _embedder(model, files, read_weights) if files.find(MODULES_FILE) else model
    except Unsupported as part:
        spec = dataclasses.replace(model.spec, task="", options={})
        history = model.history | {"unsupported_module": str(part)}
        return dataclasses.replace(model, spec=spec, history=history)


def _embedder(
    model: SavedModel, files: ModelFiles, read_weights: Callable[[str], Tensors]
) -> SavedModel:
    modules = _stored(files, MODULES_FILE)
    kinds = [re.sub(r"^sentence_transformers\.(\w+\.)*", "", each["type"]) for each in modules]
    if not re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", " ".join(kinds)):
        unknown = sorted(set(kinds) - {"Transformer", "Pooling", "Dense", "Normalize"})
        raise Unsupported(
            f"the module {unknown[0]}" if unknown else f"the modules {', '.join(kinds)}"
        )
    general, encoder = (
        _checked(files, _GENERAL_FILE),
        _checked(files, _ENCODER_FILE, "token_embeddings"),
    )
    _, pooling, *later = (
        x["path"] and _checked(files, f"{x['path']}/config.json") for x in modules
    )
    flagged = [mode for mode, key in _POOLING_KEYS.items() if pooling.get(key)]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    if (mode := modes if isinstance(modes, str) else "+".join(modes)) not in _POOLING_KEYS:
        raise Unsupported(f"the pooling {mode!r}")
    if encoder.get("do_lower_case") and not model.tokenizer.lowercases:
        raise Unsupported("do_lower_case=True")

    dense, layers, width = list[dict[str, Any]](), dict[str, Any](), 0
    for kind, module, config in zip(kinds[2:], modules[2:], later, strict=True):
        if kind == "Dense":
            tensors = read_weights(f"{module['path']}/")
            layer = {"kernel": np.ascontiguousarray(tensors["linear.weight"].T, np.float32)}
            layer |= (
                {"bias": tensors["linear.bias"].astype("f4")} if "linear.bias" in tensors else {}
            )
            inputs, outputs = layer["kernel"].shape
            activation = config.get("activation_function", "torch.nn.modules.activation.Tanh")
            is_cut = np.array_equal(layer["kernel"], np.eye(inputs, outputs)) and len(layer) == 1
            if (
                is_cut
                and activation == _IDENTITY
                and module is modules[-2]
                and "Normalize" in kinds
            ):
                width = outputs  # `write` makes this one.
                continue
            layers[str(len(dense))] = layer
            shape = {"in_features": inputs, "out_features": outputs, "bias": "bias" in layer}
            dense.append(shape | {"activation_function": activation})

    prompts, cut = dict(general.get("prompts") or {}), general.get("truncate_dim")
    if cut and "Normalize" not in kinds:
        width = cut
    document = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), "")
    found = {
        "pooling": mode,
        "normalize": "Normalize" in kinds,
        "similarity": general.get("similarity_fn_name") or "cosine",
        "width": width,
        "query_prefix": prompts.pop("query", None) or "",
        "document_prefix": document,
    }
    prompts.pop("document", None)
    others: dict[str, Any] = {
        "prompts": prompts,
        "default_prompt_name": general.get("default_prompt_name"),
    }
    others |= {"dense": dense, "truncate_dim": cut != width and cut}
    length = encoder.get("max_seq_length") or model.spec.seq_len
    spec = dataclasses.replace(
        model.spec,
        task=EMBEDDING_TASK,
        seq_len=min(length, model.spec.architecture.max_positions),
        options=model.spec.options | found,
        sentence_model={name: value for name, value in others.items() if value},
    )
    params = model.params | ({DENSE_HEAD: {"layers": layers}} if layers else {})
    return dataclasses.replace(model, spec=spec, params=params)


def cross_encoder_notes(config: Mapping[str, Any], files: ModelFiles) -> dict[str, str]:
    """For a model's history: the activation that `CrossEncoder` applies to its one logit."""
    general = _stored(files, _GENERAL_FILE)
    if (general.get("prompts") or {}).get(general.get("default_prompt_name")):
        return {"unsupported_module": "a default prompt"}
    own = (config.get("sentence_transformers") or {}).get("activation_fn")
    named = (
        general.get("activation_fn") or own or config.get("sbert_ce_default_activation_function")
    )
    return {"activation": str(named or "Sigmoid").rpartition(".")[2]}


def activation_config(model: SavedModel) -> dict[str, Any]:
    """Without these keys, `CrossEncoder` would apply a sigmoid."""
    name = model.history.get("activation", "Identity")
    path = _IDENTITY if name == "Identity" else f"torch.nn.modules.activation.{name}"
    return {"sentence_transformers": {"activation_fn": path}}


def _stored(files: ModelFiles, name: str) -> Any:
    file = files.find(name)
    return storage.read_json(file) if file else {}


def _checked(files: ModelFiles, name: str, output: str = "sentence_embedding") -> dict[str, Any]:
    config, allowed = _stored(files, name), _ALLOWED | {"module_output_name": (output,)}
    for key, value in config.items():
        is_unset = value is None or (not value and key not in allowed)
        if key not in _KNOWN and not is_unset and value not in allowed.get(key, ()):
            raise Unsupported(f"{key}={value!r:.80} in its {name}")
    return config
