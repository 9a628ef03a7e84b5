"""Where a run's model comes from: its own folder, `init_from`, or nothing."""

import dataclasses

import numpy as np

from pert_jax.data.mixture import Sequences
from pert_jax.errors import InputError
from pert_jax.jobs.student import student_architecture, student_params
from pert_jax.jobs.vocabulary_transfer import transferred, transferred_architecture
from pert_jax.model.architecture import Architecture
from pert_jax.model.families import new_architecture
from pert_jax.model.family import MASKED_LM, SPANS
from pert_jax.model.heads import PointerHead, VocabularyHead
from pert_jax.model.initialisation import fresh_params, inherited_params, initial_params
from pert_jax.model.model import ModelDef, Params, shapes_of
from pert_jax.runtime.console import say
from pert_jax.saved.model import ModelSpec, SavedModel, rescaled
from pert_jax.saved.opening import open_model
from pert_jax.saved.run_folder import RunFolder
from pert_jax.settings.common import ModelSettings, TokenizerSettings
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.tokenization.tokenizer_files import load_tokenizer, with_lowercase

_FAR_OFF = 5  # Standard deviations of the scores
_HEAD_NAMES: dict[type, str] = {PointerHead: "pointer head", VocabularyHead: "masked-token head"}


class StartingPoint:
    """`tokenizer` and `spec` are None where the run has yet to make them.

    With a `teacher`, the tokenizer is the teacher's, and a new model starts from its weights.
    """

    def __init__(
        self,
        init_from: str,
        model: ModelSettings,
        data: TokenizerSettings,
        seq_len: int,
        transformers_class: str,
        run: RunFolder | None = None,
        teacher: SavedModel | None = None,
    ) -> None:
        self._init_from, self._settings, self._seq_len = init_from, model, seq_len
        self._with_mlm_head = transformers_class == MASKED_LM
        self.tokenizer = load_tokenizer(data.tokenizer, data.lowercase) if data.tokenizer else None
        self._teacher, self._is_moved = teacher, model.transfer_vocabulary
        if self._is_moved and not init_from:
            raise InputError(
                "model.transfer_vocabulary needs a model to move. Add --config.init_from=MODEL."
            )
        if teacher and (self._is_moved or not init_from):
            self.tokenizer = self.tokenizer or teacher.tokenizer
        self.spec: ModelSpec | None = None
        self.model, self.trained_positions = None, 0
        # A run with a checkpoint does not need `init_from`, which may be gone by now.
        if run and run.has_started:
            self.spec, own = run.spec, run.tokenizer()
            if self.tokenizer and self.tokenizer.fingerprint != own.fingerprint:
                run.refuse("tokenizer")
            if init_from:
                self.tokenizer = self.tokenizer if self._is_moved else own
                self.trained_positions = self.spec.known_positions(run.stored_settings)
        elif init_from:
            self.model = self._open()
            self.trained_positions = self.model.trained_positions
            self.spec = self.model.spec
            if not self._is_moved:
                self._take_tokenizer(with_lowercase(self.model.tokenizer, data.lowercase))
        self.architecture(0).check_length(seq_len)  # Fails before any long work.

    def architecture(self, vocabulary: Tokenizer | int) -> Architecture:
        """For the run's tokenizer, or before there is one, for a number of pieces."""
        if self.model and self._is_moved:
            if isinstance(vocabulary, int):
                return dataclasses.replace(self.model.spec.architecture, vocab_size=vocabulary)
            return transferred_architecture(self.model.spec.architecture, vocabulary)
        if self.spec:
            return self.spec.architecture
        if self._teacher:
            return student_architecture(self._teacher, self._settings, self._seq_len)
        pieces = vocabulary if isinstance(vocabulary, int) else vocabulary.size
        return new_architecture(self._settings, pieces, self._seq_len)

    def was_trained_for(self, task: str, transformers_class: str) -> bool:
        """A published model names no task, so its class decides."""
        spec = self.spec
        return bool(
            spec and spec.task in ("", task) and spec.transformers_class == transformers_class
        )

    def params(
        self,
        model: ModelDef,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        seed: int,
        corpus: Sequences | None = None,
    ) -> Params:
        """A head is kept if it was trained for the same thing, and has the same shapes."""
        if self._teacher and not self._init_from:
            return student_params(self._teacher, self._settings, model, seed, self._seq_len)
        if not self._init_from:
            return fresh_params(model, seed, self._settings.init, self._seq_len)
        saved = self.model or self._open()
        if self._is_moved:
            saved = transferred(saved, tokenizer, corpus)
        is_same_task = self.was_trained_for(spec.task, spec.transformers_class)
        # A span head has two outputs, whether or not it may decline to answer.
        before, now = ([x.casefold() for x in each.labels] for each in (saved.spec, spec))
        is_same_task &= before == now or spec.transformers_class == SPANS
        if is_same_task and spec.target_scale:
            mean, deviation = spec.target_scale
            head = rescaled(saved.params["head"], -mean / deviation, 1 / deviation)
            saved = dataclasses.replace(saved, params=saved.params | {"head": head})
            # A head for scores of another size would take the whole run to unlearn.
            is_same_task = all(np.linalg.norm(x) < _FAR_OFF for x in head["classifier"].values())

        def is_kept(name: str) -> bool:
            # These two heads mean the same under any objective.
            is_general = isinstance(getattr(model.abstract, name), PointerHead | VocabularyHead)
            fits = shapes_of(saved.params.get(name, {})) == shapes_of(model.shapes[name])
            return fits and (is_same_task or is_general)

        heads = {name: is_kept(name) for name in model.shapes if name != "encoder"}
        given = inherited_params(model, saved.params)
        given |= {name: saved.params[name] for name, kept in heads.items() if kept}
        told = []
        for name, kept in heads.items():
            kind = (
                _HEAD_NAMES.get(type(getattr(model.abstract, name)), "head")
                if len(heads) > 1
                else "head"
            )
            told.append(f"{'its own' if kept else 'a new'} {kind}")
        say(f"Starting from {saved.name}, with {' and '.join(told) or 'no head'}.")
        return initial_params(model, seed, given)

    def _take_tokenizer(self, own: Tokenizer) -> None:
        if self.tokenizer and self.tokenizer.fingerprint != own.fingerprint:
            raise InputError(
                f"data.tokenizer is not the tokenizer of {self._init_from}. Leave it out: "
                "init_from brings its own. Or add --config.model.transfer_vocabulary=True."
            )
        self.tokenizer = own

    def _open(self) -> SavedModel:
        return open_model(self._init_from, with_mlm_head=self._with_mlm_head)
