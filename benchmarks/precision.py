"""The error of bfloat16 hidden states on published models, beside PyTorch's.

Each side's error is the root mean square of its difference from float32, over that of the states.
PyTorch's model is cast to bfloat16, and uses its default, fused attention.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from benchmarks.measuring import Folders, Row
from pert_jax.model.initialisation import initial_params
from pert_jax.model.model import ModelDef
from pert_jax.reading.documents import Corpus
from pert_jax.formats.opening import open_model

_MODELS = (
    *("google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"),
    *("distilbert/distilbert-base-uncased", "answerdotai/ModernBERT-base"),
)
_TEXTS, _LENGTH = 8, 128


def rows(folders: Folders) -> Iterator[Row]:
    documents = (each for each in Corpus(str(folders.corpus("en"))) if len(each) > 10 * _LENGTH)
    texts = list(itertools.islice(documents, _TEXTS))
    for name in _MODELS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = tokenizer(texts, truncation=True, max_length=_LENGTH, return_tensors="pt").input_ids
        exact, theirs = (_pytorch(name, ids, dtype) for dtype in (torch.float32, torch.bfloat16))
        ours = _ours(name, ids.numpy())
        errors = (np.linalg.norm(x - exact) / np.linalg.norm(exact) for x in (ours, theirs))
        yield Row(f"bfloat16 error of {name}", "share", float(next(errors)), float(next(errors)))


def _pytorch(name: str, ids: Any, dtype: Any) -> np.ndarray:
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(name, dtype=dtype)
        return model(ids).last_hidden_state.float().numpy()


def _ours(name: str, ids: np.ndarray) -> np.ndarray:
    saved = open_model(name)
    model = ModelDef(saved.spec.architecture, dtype=jnp.bfloat16)
    # A CPU would otherwise skip some of the roundings that an accelerator makes.
    options = {"xla_allow_excess_precision": False}
    encode = jax.jit(lambda params, ids: model.bind(params).encoder(ids), compiler_options=options)
    return np.asarray(encode(initial_params(model, 0, saved.params), ids), np.float32)
