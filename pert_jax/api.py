"""The public Python names: a loaded model, and what objectives and tasks are built from.

docs/python.md describes them. Other modules may change between releases.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from pert_jax.data.layout import Layout, Noise
from pert_jax.errors import InputError
from pert_jax.evaluators import Evaluator
from pert_jax.finetuning import predicting
from pert_jax.finetuning.classify import Classify
from pert_jax.finetuning.groups import GroupTask
from pert_jax.finetuning.multilabel import Multilabel
from pert_jax.finetuning.ner.task import Entities
from pert_jax.finetuning.qa.task import Answering
from pert_jax.finetuning.regress import Regress
from pert_jax.finetuning.results import require_learning
from pert_jax.finetuning.run import finetune
from pert_jax.finetuning.search.embed import Embed
from pert_jax.finetuning.search.rerank import Rerank
from pert_jax.finetuning.task import IGNORED, Feature, Task, examples_from_inputs, strings_in
from pert_jax.finetuning.text_files import Text
from pert_jax.finetuning.word_order.task import WordOrder
from pert_jax.formats.model import SavedModel
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import Dropout
from pert_jax.model.encoder import Encoder
from pert_jax.model.heads import LinearHead, VocabularyHead
from pert_jax.model.initialisation import initial_params
from pert_jax.model.layers import Role
from pert_jax.model.model import Model
from pert_jax.objectives.objective import Objective
from pert_jax.objectives.perlm import PointerHead
from pert_jax.objectives.selection import select
from pert_jax.runtime import storage
from pert_jax.runtime import tensorflow as tf
from pert_jax.runtime.console import say
from pert_jax.settings import loading
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.settings.resuming import settings_for
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.tools.order_repair import predictor_of
from pert_jax.train import train
from pert_jax.training.best_weights import MainScore
from pert_jax.training.criterion import Totals, cross_entropy, total
from pert_jax.training.inference import Runner

__all__ = [
    "IGNORED",
    "Answering",
    "Architecture",
    "Classify",
    "Dropout",
    "Embed",
    "Entities",
    "Evaluator",
    "Feature",
    "GroupTask",
    "Layout",
    "LinearHead",
    "LoadedModel",
    "MainScore",
    "Model",
    "Multilabel",
    "Noise",
    "Objective",
    "PointerHead",
    "Regress",
    "Rerank",
    "Role",
    "Task",
    "Text",
    "Tokenizer",
    "Totals",
    "VocabularyHead",
    "WordOrder",
    "cross_entropy",
    "select",
    "tf",
    "total",
]
_SCORE_ACTIVATIONS = {"Identity": np.asarray, "Sigmoid": scipy.special.expit, "Tanh": np.tanh}


def run_config(
    config: loading.Config,
    workdir: storage.PathLike,
    overrides: Mapping[str, Any],
    hooks: list[Any],
) -> dict[str, Any]:
    """Does the work of `pert_jax.run`."""
    callbacks = [hook for hook in hooks if not isinstance(hook, Evaluator)]
    if not isinstance(overrides, Mapping) or not all(map(callable, callbacks)):
        raise InputError(
            'Give overrides as a dict, such as {"train.steps": 100}, and hooks as a list of '
            "functions of (step, values)."
        )
    folder = storage.path(workdir)
    settings = settings_for((PretrainSettings, FinetuneSettings), config, overrides, folder)
    is_finetuning = isinstance(settings, FinetuneSettings)
    plugins = [settings.task if is_finetuning else settings.objective]
    evaluators = [_of_loaded_model(hook, plugins) for hook in hooks if isinstance(hook, Evaluator)]
    if is_finetuning:
        require_learning(results := finetune(settings, folder, callbacks, evaluators))
        return results
    return train(settings, folder, callbacks, evaluators)


def _of_loaded_model(evaluator: Evaluator, plugins: Sequence[Any]) -> Evaluator:
    return dataclasses.replace(
        evaluator, evaluate=lambda saved: evaluator.evaluate(LoadedModel(saved, plugins))
    )


class LoadedModel:
    """A trained model with its tokenizer."""

    def __init__(self, saved: SavedModel, plugins: Sequence[Any] = ()) -> None:
        self._saved, self._plugins = saved, plugins
        self._latest: tuple[float | None, predicting.Predictor] | None = None
        self._has_warned = False

    @property
    def tokenizer(self) -> Tokenizer:
        """`encode(text, pair=None)` gives ids, and `pieces(ids)` their spellings."""
        return self._saved.tokenizer

    @property
    def trained_positions(self) -> int:
        """The longest input that it was trained on, in tokens."""
        return self._saved.trained_positions

    @functools.cached_property
    def module(self) -> Encoder:
        """The Flax NNX encoder. Call it as `module(input_ids, segment_ids, type_ids)`."""
        model = self._saved.structure()
        params = initial_params(model, 0, self._saved.params)
        return model.bind(jax.tree.map(jnp.array, params)).encoder

    def encode(
        self, texts: Iterable[str | tuple[str, str]], truncate: bool = False
    ) -> list[np.ndarray]:
        """One [tokens, hidden] array for each text or pair of texts, with its special tokens.

        An input longer than the model's positions is refused, or with `truncate` loses its end.
        """
        if isinstance(texts, str):
            raise InputError("Give encode a list of texts: encode([text]).")
        features = [self._feature(number, text, truncate) for number, text in enumerate(texts)]
        longest = max((len(each.input_ids) for each in features), default=0)
        if longest > self.trained_positions and not self._has_warned:
            self._has_warned = True
            say(
                f"Warning: an input has {longest:,} tokens, and the model was trained on up to "
                f"{self.trained_positions:,}. Expect poor states for the later ones, or split it."
            )
        return predicting.outputs(self._encoder, features)

    def predict(
        self, inputs: Iterable[Any], threshold: float | None = None
    ) -> list[dict[str, Any]]:
        """The model's answer to each input, as the `predict` command prints it.

        An input is a text; for classification also a (text, pair) tuple; for reading
        comprehension a (question, context) tuple, or a dict with those keys.
        """
        predictor = self._predictor(threshold)
        predictions = predictor.predict(examples_from_inputs(predictor.task, inputs))
        predictor.say_truncated("data.truncation")
        return predictions

    def embed(self, texts: Iterable[str], role: str = "", width: int = 0) -> np.ndarray:
        """[texts, width] float32. A `role` of "query" or "document" adds the model's prefix."""
        if not self._saved.has_pooling:
            Embed().check_start(self._saved)
            raise InputError(
                f"{self._saved.name} is not an embedding model. Fine-tune it with --config=embed."
            )
        # One copy of the weights serves every role and width.
        predictor = self._embedder.with_options(
            {"role": role} | ({"width": width} if width else {})
        )
        examples = examples_from_inputs(predictor.task, texts)
        vectors = np.zeros((len(examples), width or self._saved.spec.embedding_width), "f4")
        for number, prediction in enumerate(predictor.stream(examples)):
            vectors[number] = prediction["embedding"]
        predictor.say_truncated("data.truncation")
        return vectors

    def rank(self, query: str, documents: Iterable[str]) -> list[dict[str, Any]]:
        """The documents from best to worst, each with its `corpus_id`, `score` and `text`.

        A reranker gives `CrossEncoder`'s scores, and an embedding model its similarities.
        """
        texts = [] if isinstance(documents, str) else list(documents)
        if isinstance(documents, str) or not strings_in([query, *texts]):
            raise InputError("Give rank a query and a list of documents, all strings.")
        if self._saved.has_pooling:
            vectors = self.embed([query], "query"), self.embed(texts, "document")
            query_1d, documents_kd = map(cast(Embed, self._embedder.task).comparable, vectors)
            logits = scores = documents_kd @ query_1d[0]
        else:
            reranker, activation = self._reranker, self._saved.history.get("activation", "Identity")
            if activation not in _SCORE_ACTIVATIONS:
                raise InputError(f"{self._saved.name} ends in {activation}. Use its `predict`.")
            pairs = examples_from_inputs(reranker.task, [(query, text) for text in texts])
            logits = np.array([each["score"] for each in reranker.stream(pairs)])
            scores = _SCORE_ACTIVATIONS[activation](logits)
            reranker.say_truncated("data.truncation")
        order = np.argsort(-logits, kind="stable").tolist()
        return [{"corpus_id": n, "score": float(scores[n]), "text": texts[n]} for n in order]

    @functools.cached_property
    def _reranker(self) -> predicting.Predictor:
        return predicting.reranker_of(self._saved)

    @functools.cached_property
    def _embedder(self) -> predicting.Predictor:
        return predicting.Predictor(self._saved.as_embedder(), plugins=self._plugins)

    @functools.cached_property
    def _encoder(self) -> Runner:
        return predicting.encoder_of(self._saved)

    def _predictor(self, threshold: float | None) -> predicting.Predictor:
        if self._latest is None or self._latest[0] != threshold:
            options = {} if threshold is None else {"threshold": threshold}
            self._latest = threshold, predictor_of(self._saved, options, self._plugins)
        return self._latest[1]

    def _feature(self, number: int, text: str | tuple[str, str], truncate: bool) -> Feature:
        parts = strings_in(text) or ()
        if len(parts) not in (1, 2):
            raise InputError(f"Input {number} is {text!r:.80}. Give a string or a pair of strings.")
        ids, types = self.tokenizer.encode_with_types(*parts)
        feature = Feature(number, ids, types, np.zeros_like(ids))
        limit = self._saved.spec.architecture.max_positions
        if len(ids) <= limit:
            return feature
        if not truncate:
            raise InputError(
                f"Input {number} has {len(ids):,} tokens and the model takes {limit}. "
                "Split it, or pass truncate=True."
            )
        kept = np.r_[: limit - 1, -1]  # The special token at the end stays.
        return dataclasses.replace(
            feature, input_ids=ids[kept], type_ids=types[:limit], targets=feature.targets[kept]
        )
