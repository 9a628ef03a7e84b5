"""The files that make a transformers folder a sentence-transformers model."""

import dataclasses
from typing import Any

from pert_jax.formats.model import EMBEDDING_TASK, SavedModel
from pert_jax.runtime import storage
from pert_jax.tokenization.hub import ModelFiles

_MODULES, _ENCODER = "modules.json", "sentence_bert_config.json"
_PROMPTS = "config_sentence_transformers.json"
_MODES = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens"}


def write(model: SavedModel, folder: storage.Path) -> None:
    """With the older keys, which text-embeddings-inference and vLLM read too."""
    options = model.spec.options
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    paths |= {"Normalize": "2_Normalize"} if options["normalize"] else {}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(paths.items())
    ]
    pooling = {key: mode == options["pooling"] for mode, key in _MODES.items()}
    pooling |= {"pooling_mode_max_tokens": False, "pooling_mode_mean_sqrt_len_tokens": False}
    prompts = {role: options[f"{role}_prefix"] for role in ("query", "document")}
    (folder / "1_Pooling").mkdir()
    contents = {
        _MODULES: modules,
        _ENCODER: {"max_seq_length": model.spec.seq_len, "do_lower_case": False},
        _PROMPTS: {"prompts": prompts, "default_prompt_name": None, "similarity_fn_name": "cosine"},
        "1_Pooling/config.json": {"word_embedding_dimension": model.spec.architecture.hidden}
        | pooling,
    }
    for name, content in contents.items():
        storage.write_json(folder / name, content)


def has_modules(files: ModelFiles) -> bool:
    return files.find(_MODULES) is not None


def with_pooling(model: SavedModel, files: ModelFiles) -> SavedModel:
    """As an embedding model, if the files say so. One that we cannot run stays a plain encoder."""

    def stored(name: str) -> Any:
        file = files.find(name)
        return storage.read_json(file) if file else {}

    paths = {each["type"].rpartition(".")[2]: each["path"] for each in stored(_MODULES)}
    if not paths:
        return model
    pooling = stored(f"{paths['Pooling']}/config.json") if "Pooling" in paths else {}
    flagged = [key for key, is_set in pooling.items() if key.startswith("pooling_mode_") and is_set]
    named = {key: mode for mode, key in _MODES.items()}
    modes = pooling.get("pooling_mode") or [named.get(key, key) for key in flagged]
    mode = modes if isinstance(modes, str) else "+".join(modes)
    encoder, general = stored(_ENCODER), stored(_PROMPTS)
    prompts = general.get("prompts") or {}
    others = sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"})
    problems = {
        f"the module {', '.join(others)}": others,
        f"the pooling {mode!r}": mode not in _MODES,
        "include_prompt=False": pooling.get("include_prompt") is False,
        "a default prompt": prompts.get(general.get("default_prompt_name")),
        "do_lower_case=True": encoder.get("do_lower_case") and not model.tokenizer.lowercases,
    }
    if problem := next((name for name, is_met in problems.items() if is_met), ""):
        return dataclasses.replace(model, history=model.history | {"unsupported_module": problem})
    options = model.spec.options | {
        "pooling": mode,
        "normalize": "Normalize" in paths,
        "query_prefix": prompts.get("query", ""),
        "document_prefix": prompts.get("document") or prompts.get("passage", ""),
    }
    length = encoder.get("max_seq_length") or model.spec.seq_len
    length = min(length, model.spec.architecture.max_positions)
    spec = dataclasses.replace(model.spec, task=EMBEDDING_TASK, seq_len=length, options=options)
    return dataclasses.replace(model, spec=spec)
