"""Where a run's model comes from: its own folder, `init_from`, or nothing."""

import dataclasses
from typing import Any

from pert_jax.console import say
from pert_jax.errors import InputError
from pert_jax.model.heads import Params
from pert_jax.model.initialisation import initial_params
from pert_jax.model.spec import Architecture, ModelSpec
from pert_jax.text.tokenizer_files import load_tokenizer, with_lowercase
from pert_jax.workflows.opening import open_model
from pert_jax.workflows.run_folder import RunFolder
from pert_jax.workflows.saved_model import SavedModel


class StartingPoint:
    """`settings` are those of pretraining or of fine-tuning."""

    def __init__(self, settings: Any, run: RunFolder | None = None) -> None:
        self._settings = settings
        data = settings.data
        self.tokenizer = load_tokenizer(data.tokenizer, data.lowercase) if data.tokenizer else None
        self.spec: ModelSpec | None = None
        self._model = None
        # A run with a checkpoint does not need `init_from`, which may be gone by now.
        if run and run.has_started:
            self.spec, own = run.spec, run.tokenizer()
            if self.tokenizer and self.tokenizer.fingerprint != own.fingerprint:
                run.refuse("tokenizer")
            if settings.init_from:
                self.tokenizer = own
        elif settings.init_from:
            self._model = self._open()
            self.spec, own = self._model.spec, with_lowercase(self._model.tokenizer, data.lowercase)
            if self.tokenizer and self.tokenizer.fingerprint != own.fingerprint:
                raise InputError(
                    f"data.tokenizer is not the tokenizer of {settings.init_from}. Leave it out: "
                    "init_from brings its own."
                )
            self.tokenizer = own
        if self.spec:
            self.spec.architecture.check_length(data.seq_len)
        else:
            Architecture.of(settings.model, 0, data.seq_len)  # Fails before any long work.

    def architecture(self, vocab_size: int) -> Architecture:
        if self.spec:
            return self.spec.architecture
        return Architecture.of(self._settings.model, vocab_size, self._settings.data.seq_len)

    def params(self, spec: ModelSpec, seed: int) -> Params:
        """The head is kept if it was trained for the same task and labels."""
        given = None
        if self._settings.init_from:
            model = self._model or self._open()
            has_head = (model.spec.task, model.spec.labels) == (spec.task, spec.labels)
            given = (model if has_head else model.encoder_alone()).params
            say(f"Starting from {model.name}, with {'its own' if has_head else 'a new'} head.")
        return initial_params(spec, seed, self._settings.model.init, given)

    def _open(self) -> SavedModel:
        is_mlm = getattr(self._settings, "objective", "") == "mlm"
        return open_model(self._settings.init_from, with_mlm_head=is_mlm)


def describe(spec: ModelSpec) -> str:
    size = dataclasses.asdict(spec.architecture)
    return "{layers} x {hidden}, {heads} heads, {vocab_size:,} pieces".format(**size)
