"""Where a run's model comes from: its own folder, `init_from`, a teacher, or nothing."""

import contextlib
import dataclasses
from collections.abc import Sequence

from pert_jax.data import store
from pert_jax.data.sequences import Sequences
from pert_jax.errors import InputError
from pert_jax.formats.model import EMBEDDING_TASK, ModelSpec, SavedModel, rescaled
from pert_jax.formats.opening import open_model
from pert_jax.formats.run_folder import RunFolder
from pert_jax.model.architecture import Architecture
from pert_jax.model.families import family_of, new_architecture
from pert_jax.model.family import MASKED_LM, SPANS
from pert_jax.model.initialisation import (
    counted_params,
    fresh_params,
    inherited_params,
    initial_params,
)
from pert_jax.model.model import ModelDef, Params
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import split_step
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tokenization import tokenizer_files
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.tokenization.tokenizer_files import load_tokenizer
from pert_jax.training.criterion import checksum
from pert_jax.transfer.student import check_student, student_architecture, student_params
from pert_jax.transfer.vocabulary_transfer import (
    counted_contexts,
    transferred,
    transferred_architecture,
)

_USUAL_POSITIONS = 512  # A model that is fine-tuned from scratch gets this many.
_DISTIL = "make a model of another size with --config=distill"


class StartingPoint:
    """The tokenizer, the architecture and the first weights of a run.

    `tokenizer` and `spec` are None if the run has yet to make them. `prepared` are the folders
    that may hold its corpora, already tokenised.
    """

    def __init__(
        self,
        settings: PretrainSettings | FinetuneSettings,
        seq_len: int,
        transformers_class: str,
        run: RunFolder | None = None,
        teacher: SavedModel | None = None,
        prepared: Sequence[storage.PathLike] = (),
    ) -> None:
        if settings.model.transfer_vocabulary and not settings.init_from:
            raise InputError(
                "model.transfer_vocabulary needs a model to move. Add --config.init_from=MODEL."
            )
        self._settings, self._teacher = settings, teacher
        self._seq_len = seq_len or _USUAL_POSITIONS
        self._with_mlm_head = transformers_class == MASKED_LM
        self._inherits_tokenizer = settings.init_from and not settings.model.transfer_vocabulary
        self.model: SavedModel | None = None  # This is `init_from`, once it has been opened.
        self.spec: ModelSpec | None = None
        self.trained_positions = 0
        self.tokenizer: Tokenizer | None
        self.fingerprints: dict[str, str] = {}  # A resume refuses other weights at `init_from`.

        data = settings.data
        named = load_tokenizer(data.tokenizer, data.lowercase) if data.tokenizer else None
        if run and run.has_started:
            self.tokenizer = self._resumed_tokenizer(named, run)
            self._resume(run)
        else:
            if settings.init_from:
                self._open_init_from()
            self.tokenizer = self._new_tokenizer(named, prepared)

        # These mistakes are refused now, before any long work.
        self.architecture(0).check_length(seq_len)
        if teacher:
            check_student(teacher, self.tokenizer, seq_len)

    def architecture(self, vocabulary: Tokenizer | int) -> Architecture:
        """`vocabulary` is the run's tokenizer or, before there is one, a number of pieces."""
        if self.model and self._settings.model.transfer_vocabulary:
            if isinstance(vocabulary, int):
                return dataclasses.replace(self.model.spec.architecture, vocab_size=vocabulary)
            return transferred_architecture(self.model.spec.architecture, vocabulary)
        if self.spec:
            return self.spec.architecture
        if self._teacher:
            return student_architecture(self._teacher, self._settings.model, self._seq_len)
        pieces = vocabulary if isinstance(vocabulary, int) else vocabulary.size
        return new_architecture(self._settings.model, pieces, self._seq_len)

    def params(
        self,
        model: ModelDef,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        seed: int,
        corpus: Sequences | None = None,
        supervised_layer: int | None = None,
    ) -> Params:
        """Returns the weights of step 0. A trained head is kept if it suits this run."""
        settings = self._settings
        if self._teacher and not settings.init_from:
            return student_params(self._teacher, settings.model, model, seed, self._seq_len)
        if not settings.init_from:
            init, length = settings.model.init, self._seq_len
            if init == "counts" and corpus:
                counted = counted_contexts(corpus, model.config, with_topics=True)
                return counted_params(model, seed, length, *counted, supervised_layer)
            return fresh_params(model, seed, init, length, supervised_layer=supervised_layer)
        saved, is_same_task = self._init_model(), self.keeps_task_head(model, spec)
        if settings.model.transfer_vocabulary:
            saved = transferred(saved, tokenizer, corpus)
        if is_same_task and spec.target_scale:  # A regression trains on standardised scores.
            mean, deviation = spec.target_scale
            head = rescaled(saved.params["head"], -mean / deviation, 1 / deviation)
            saved = dataclasses.replace(saved, params=saved.params | {"head": head})

        given, told = inherited_params(model, saved.params), []
        heads = {name: getattr(model.abstract, name) for name in model.shapes if name != "encoder"}
        for name, head in heads.items():  # A user's own module need not be a `Head`.
            is_reusable = is_same_task or getattr(head, "suits_any_objective", False)
            if is_kept := is_reusable and name in saved.matching_heads(model):
                given[name] = saved.params[name]
            title = getattr(head, "title", "head") if len(heads) > 1 else "head"
            told.append(f"{'its own' if is_kept else 'a new'} {title}")
        say(f"Starting from {saved.name}, with {' and '.join(told) or 'no head'}.")
        return initial_params(model, seed, given)

    @property
    def is_published(self) -> bool:
        """It is false for a model that began from scratch in pert_jax."""
        settings = self.model.history.get("settings") if self.model else None
        return bool(self._settings.init_from and (not settings or settings.get("init_from")))

    def usual_length(self, task: str) -> int:
        """Returns the longest input that the model was trained on, or its publisher's limit."""
        model = self.model
        # An embedder's limit applies to its vectors, and not to its encoder.
        if model and model.has_pooling and task == EMBEDDING_TASK:
            return model.as_embedder().spec.seq_len
        if model and model.is_imported and not model.is_embedder:
            return model.spec.seq_len
        return min(self.trained_positions or self._seq_len, self.architecture(0).max_positions)

    def spec_for(self, task: str, transformers_class: str) -> ModelSpec | None:
        """Returns the starting model's, if it had this task. An adapted embedder still has it."""
        if task == EMBEDDING_TASK and self.model and self.model.has_pooling:
            return self.model.as_embedder().spec
        return self.spec if self.was_trained_for(task, transformers_class) else None

    def with_pooling(self, spec: ModelSpec) -> ModelSpec:
        """A pretraining keeps an embedder's pooling and prompts, for when it is trained again."""
        if not (self.spec and self.spec.options.get("pooling")):
            return spec
        others = {"max_seq_length": self.spec.seq_len} | self.spec.sentence_model
        options = dict(self.spec.options)
        if others.pop("dense", None):
            say("The Dense modules are left out, because they will not fit the changed encoder.")
            others.pop("truncate_dim", None)
            options["width"] = 0
        return dataclasses.replace(spec, options=options, sentence_model=others)

    def was_trained_for(self, task: str, transformers_class: str) -> bool:
        """A published model names no task, so its class decides."""
        if not self.spec:
            return False
        return self.spec.task in ("", task) and self.spec.transformers_class == transformers_class

    def keeps_task_head(self, model: ModelDef, spec: ModelSpec) -> bool:
        """Returns whether `init_from` has a head for the same task, labels and shapes."""
        kind = spec.transformers_class
        if not (self._settings.init_from and self.was_trained_for(spec.task, kind)):
            return False
        saved = self._init_model()
        before, now = ([x.casefold() for x in each.labels] for each in (saved.spec, spec))
        # A span head has two outputs, whether or not it may decline to answer.
        return (before == now or kind == SPANS) and bool(saved.matching_heads(model))

    def _open_init_from(self) -> None:
        self.model = self._read_init_from()
        _refuse_other_size(self._settings, self.model)
        self.spec, self.trained_positions = self.model.spec, self.model.trained_positions
        self.fingerprints = {"init_from": checksum(self.model.params)}

    def _new_tokenizer(
        self, named: Tokenizer | None, prepared: Sequence[storage.PathLike]
    ) -> Tokenizer | None:
        """Returns the tokenizer of `init_from`, of `data.tokenizer` or of the teacher."""
        data = self._settings.data
        if self.model and self._inherits_tokenizer:
            tokenizer = tokenizer_files.with_lowercase(self.model.tokenizer, data.lowercase)
            is_published = self.model.is_imported
            if named and named.fingerprint != tokenizer.fingerprint:
                raise InputError(
                    f"data.tokenizer is not the tokenizer of {self._settings.init_from}. Leave it "
                    "out: init_from brings its own. Or add --config.model.transfer_vocabulary=True."
                )
        elif named:
            tokenizer, is_published = named, tokenizer_files.is_published(data.tokenizer)
        elif self._teacher:
            tokenizer, is_published = self._teacher.tokenizer, self._teacher.is_imported
        else:
            return None
        # Training may lower-case a published vocabulary, unless a corpus has used it as it is.
        if is_published and tokenizer.fingerprint not in _tokenizer_fingerprints(prepared):
            return tokenizer_files.for_training(tokenizer, data.lowercase)
        return tokenizer

    def _resume(self, run: RunFolder) -> None:
        """A run that has a checkpoint needs neither the hub nor a folder that has since gone."""
        self.spec, stored = run.spec, run.config["fingerprints"]
        if not self._settings.init_from:
            return
        self.trained_positions = self.spec.known_positions
        if "init_from" in stored:
            self.fingerprints = {"init_from": stored["init_from"]}
            if storage.path(split_step(self._settings.init_from)[0]).is_dir():
                with contextlib.suppress(InputError):
                    self.fingerprints = {"init_from": checksum(self._read_init_from().params)}

    def _resumed_tokenizer(self, named: Tokenizer | None, run: RunFolder) -> Tokenizer:
        own = run.tokenizer()
        if not named and self._teacher and not self._inherits_tokenizer:
            named = self._teacher.tokenizer
        if named and own.fingerprint not in tokenizer_files.casings(named):
            run.refuse("tokenizer")
        return own

    def _init_model(self) -> SavedModel:
        """A resumed fine-tuning opens `init_from` only now, for a seed that has not begun."""
        if self.model is None:
            self.model = self._read_init_from()
            if self.fingerprints and self.fingerprints["init_from"] != checksum(self.model.params):
                raise InputError(
                    f"{self._settings.init_from} has changed since this run began. Name a new "
                    "--workdir."
                )
        return self.model

    def _read_init_from(self) -> SavedModel:
        return open_model(self._settings.init_from, with_mlm_head=self._with_mlm_head)


def _tokenizer_fingerprints(prepared: Sequence[storage.PathLike]) -> set[str]:
    folders = (storage.path(each) for each in prepared if store.is_store(each))
    return {load_tokenizer(x).fingerprint for x in folders if (x / store.MANIFEST).exists()}


def _refuse_other_size(settings: PretrainSettings | FinetuneSettings, saved: SavedModel) -> None:
    """A shipped config's size gives way to that of `init_from`, but a user's own must not."""
    config = saved.spec.architecture
    sizes = ("family", "layers", "hidden", "heads", "intermediate")
    pairs = {f"model.{x}": (getattr(settings.model, x), getattr(config, x)) for x in sizes}
    windows = [*family_of(config).windows, None]
    pairs["model.global_every"] = (
        min(settings.model.global_every, config.layers),
        windows.index(None, 1),
    )
    # A trained vocabulary may have come out smaller than was asked.
    asked_then = saved.history.get("settings", {}).get("data", {}).get("vocab_size")
    if not settings.model.transfer_vocabulary and settings.data.vocab_size != asked_then:
        pairs["data.vocab_size"] = settings.data.vocab_size, saved.tokenizer.size
    for name, (asked, actual) in pairs.items():
        if name in settings.origin.own_keys and asked and asked != actual:
            other = "add --config.model.transfer_vocabulary=True" if "vocab" in name else _DISTIL
            raise InputError(
                f"{name} is {asked}, and {saved.name} has {actual}. init_from brings its own: "
                f"leave {name} out, or {other}."
            )
