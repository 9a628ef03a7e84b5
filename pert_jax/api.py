"""What `pert_jax.load` returns."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pert_jax.errors import InputError
from pert_jax.model.encoder import Encoder
from pert_jax.model.heads import abstract_model
from pert_jax.tasks import catalog
from pert_jax.tasks.task import Feature
from pert_jax.text.tokenizer import Tokenizer
from pert_jax.workflows.inference import Predictor, Runner
from pert_jax.workflows.saved_model import SavedModel


class LoadedModel:
    """A trained model with its tokenizer."""

    def __init__(self, saved: SavedModel) -> None:
        self._saved = saved

    @property
    def tokenizer(self) -> Tokenizer:
        """`encode(text, pair=None)` gives ids, and `pieces(ids)` their spellings."""
        return self._saved.tokenizer

    @functools.cached_property
    def module(self) -> Encoder:
        """The Flax NNX encoder. Call it as `module(input_ids, segment_ids, type_ids)`."""
        encoder = self._saved.encoder_alone()
        structure, _ = abstract_model(encoder.spec)
        return nnx.merge(structure, jax.tree.map(jnp.array, encoder.whole_params())).encoder

    def encode(
        self, texts: Iterable[str | tuple[str, str]], truncate: bool = False
    ) -> list[np.ndarray]:
        """One [tokens, hidden] array for each text or pair of texts, [CLS] and [SEP] included.

        An input longer than the model's positions is refused, or with `truncate` loses its end.
        """
        if isinstance(texts, str):
            raise InputError("Give encode a list of texts: encode([text]).")
        features = [self._feature(number, text, truncate) for number, text in enumerate(texts)]
        return self._encoder.outputs(features)

    def predict(self, inputs: Iterable[Any]) -> list[dict[str, Any]]:
        """A fine-tuned model's answer to each input, as the `predict` command prints it.

        An input is a text; for classification also a (text, pair) tuple; for reading
        comprehension a (question, context) tuple, or a dict with those keys.
        """
        predictor = self._predictor
        return predictor.predict(catalog.examples_from_inputs(self._saved.spec.task, inputs))

    @functools.cached_property
    def _encoder(self) -> Runner:
        return Runner(self._saved.encoder_alone())

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._saved)

    def _feature(self, number: int, text: str | tuple[str, str], truncate: bool) -> Feature:
        parts = [text] if isinstance(text, str) else text
        is_valid = isinstance(parts, list | tuple) and len(parts) in (1, 2)
        if not is_valid or not all(isinstance(part, str) for part in parts):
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
        kept = np.r_[: limit - 1, -1]  # The last [SEP] stays.
        return dataclasses.replace(
            feature, input_ids=ids[kept], type_ids=types[:limit], targets=feature.targets[kept]
        )
