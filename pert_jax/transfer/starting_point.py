"""Where a run's model comes from: its own folder, `init_from`, or nothing."""

import contextlib
import dataclasses
from collections.abc import Sequence

from pert_jax.data import store
from pert_jax.data.sequences import Sequences
from pert_jax.errors import InputError
from pert_jax.formats.model import ModelSpec, SavedModel, rescaled
from pert_jax.formats.opening import open_model
from pert_jax.formats.run_folder import RunFolder
from pert_jax.model.architecture import Architecture
from pert_jax.model.families import new_architecture
from pert_jax.model.family import MASKED_LM, SPANS
from pert_jax.model.initialisation import fresh_params, inherited_params, initial_params
from pert_jax.model.model import ModelDef, Params, shapes_of
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.settings.common import TokenizerSettings
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.tokenization.tokenizer_files import (
    casings,
    for_training,
    is_published,
    load_tokenizer,
    with_lowercase,
)
from pert_jax.training.criterion import checksum
from pert_jax.transfer.student import check_student, student_architecture, student_params
from pert_jax.transfer.vocabulary_transfer import transferred, transferred_architecture

_USUAL_POSITIONS = 512  # Of a model that is fine-tuned from scratch
_DISTIL = "make a model of another size with --config=distill"


class StartingPoint:
    """`tokenizer` and `spec` are None where the run has yet to make them.

    With a `teacher`, the tokenizer is the teacher's, and a new model starts from its weights.
    `prepared` are the folders that may hold the run's corpora, already tokenised.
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
        init_from, model, data = settings.init_from, settings.model, settings.data
        self._init_from, self._settings = init_from, model
        self._seq_len = seq_len or _USUAL_POSITIONS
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
        self.model: SavedModel | None = None
        self.trained_positions = 0
        self.fingerprints: dict[str, str] = {}  # A resume refuses other weights at `init_from`.
        # A run with a checkpoint does not need `init_from`, which may be gone by now.
        if run and run.has_started:
            self.spec, own = run.spec, run.tokenizer()
            if self.tokenizer and own.fingerprint not in casings(self.tokenizer):
                run.refuse("tokenizer")
            if self.tokenizer or (init_from and not self._is_moved):
                self.tokenizer = own
            if init_from:
                self.trained_positions = self.spec.known_positions
                self.fingerprints = self._checked_again(run.config["fingerprints"])
        elif init_from:
            self.model = self._open()
            self.fingerprints = {"init_from": checksum(self.model.params)}
            _refuse_other_size(settings, self.model)
            self.trained_positions = self.model.trained_positions
            self.spec = self.model.spec
            if not self._is_moved:
                self._take_tokenizer(with_lowercase(self.model.tokenizer, data.lowercase))
        if self.tokenizer and not (run and run.has_started) and self._has_published_tokenizer(data):
            self.tokenizer = _unless_prepared(self.tokenizer, data.lowercase, prepared)
        self.architecture(0).check_length(seq_len)  # Fails before any long work.
        if teacher:
            check_student(teacher, self.tokenizer, seq_len)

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

    @property
    def is_published(self) -> bool:
        """It is false for a model that began from scratch here."""
        settings = self.model.history.get("settings") if self.model else None
        return bool(self._init_from and (not settings or settings.get("init_from")))

    def usual_length(self, task: str) -> int:
        """The longest input that the model has been trained on. A publisher's limit holds too."""
        model = self.model
        # An embedder's limit is that of its vectors, and not of its encoder.
        if model and (
            task == model.spec.task if model.is_embedder else "settings" not in model.history
        ):
            return model.spec.seq_len
        return min(self.trained_positions or self._seq_len, self.architecture(0).max_positions)

    def keeps_task_head(self, model: ModelDef, spec: ModelSpec) -> bool:
        """Whether `init_from` has a head for the same thing, with the same shapes."""
        if not (self._init_from and self.was_trained_for(spec.task, spec.transformers_class)):
            return False
        saved = self._saved()
        before, now = ([x.casefold() for x in each.labels] for each in (saved.spec, spec))
        # A span head has two outputs, whether or not it may decline to answer.
        if before != now and spec.transformers_class != SPANS:
            return False
        return any(_fits(saved, model, name) for name in model.shapes if name != "encoder")

    def params(
        self,
        model: ModelDef,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        seed: int,
        corpus: Sequences | None = None,
    ) -> Params:
        if self._teacher and not self._init_from:
            return student_params(self._teacher, self._settings, model, seed, self._seq_len)
        if not self._init_from:
            return fresh_params(model, seed, self._settings.init, self._seq_len)
        saved, is_same_task = self._saved(), self.keeps_task_head(model, spec)
        if self._is_moved:
            saved = transferred(saved, tokenizer, corpus)
        if is_same_task and spec.target_scale:
            mean, deviation = spec.target_scale
            head = rescaled(saved.params["head"], -mean / deviation, 1 / deviation)
            saved = dataclasses.replace(saved, params=saved.params | {"head": head})

        given, told = inherited_params(model, saved.params), []
        heads = {name: getattr(model.abstract, name) for name in model.shapes if name != "encoder"}
        for name, head in heads.items():  # A user's own module may be no `Head`.
            is_reusable = is_same_task or getattr(head, "suits_any_objective", False)
            if is_kept := is_reusable and _fits(saved, model, name):
                given[name] = saved.params[name]
            title = getattr(head, "title", "head") if len(heads) > 1 else "head"
            told.append(f"{'its own' if is_kept else 'a new'} {title}")
        say(f"Starting from {saved.name}, with {' and '.join(told) or 'no head'}.")
        return initial_params(model, seed, given)

    def _has_published_tokenizer(self, data: TokenizerSettings) -> bool:
        """Otherwise an earlier run has settled its casing."""
        source = self.model if self.model and not self._is_moved else None
        if source := source or (None if data.tokenizer else self._teacher):
            return "settings" not in source.history
        return is_published(data.tokenizer)

    def _take_tokenizer(self, own: Tokenizer) -> None:
        if self.tokenizer and self.tokenizer.fingerprint != own.fingerprint:
            raise InputError(
                f"data.tokenizer is not the tokenizer of {self._init_from}. Leave it out: "
                "init_from brings its own. Or add --config.model.transfer_vocabulary=True."
            )
        self.tokenizer = own

    def _checked_again(self, stored: dict[str, str]) -> dict[str, str]:
        """A run that has begun does not wait for a hub, nor need a folder that has since gone."""
        if "init_from" not in stored:
            return {}
        if storage.path(self._init_from).is_dir():
            with contextlib.suppress(InputError):
                return {"init_from": checksum(self._open().params)}
        return {"init_from": stored["init_from"]}

    def _saved(self) -> SavedModel:
        """A later seed of a resumed fine-tuning must start from the first one's weights."""
        if self.model is None:
            self.model = self._open()
            if self.fingerprints and self.fingerprints["init_from"] != checksum(self.model.params):
                raise InputError(
                    f"{self._init_from} has changed since this run began. Name a new --workdir."
                )
        return self.model

    def _open(self) -> SavedModel:
        return open_model(self._init_from, with_mlm_head=self._with_mlm_head)


def _unless_prepared(
    tokenizer: Tokenizer, lowercase: bool | None, prepared: Sequence[storage.PathLike]
) -> Tokenizer:
    """The tokenizer for training, unless a corpus has been prepared with it as it was published."""
    folders = (storage.path(each) for each in prepared if store.is_store(each))
    used = {load_tokenizer(x).fingerprint for x in folders if (x / store.MANIFEST).exists()}
    return tokenizer if tokenizer.fingerprint in used else for_training(tokenizer, lowercase)


def _fits(saved: SavedModel, model: ModelDef, head: str) -> bool:
    return shapes_of(saved.params.get(head, {})) == shapes_of(model.shapes[head])


def _refuse_other_size(settings: PretrainSettings | FinetuneSettings, saved: SavedModel) -> None:
    """A config's size gives way to that of `init_from`, but one that the user set must not."""
    config = saved.spec.architecture
    sizes = ("family", "layers", "hidden", "heads", "intermediate")
    pairs = {f"model.{x}": (getattr(settings.model, x), getattr(config, x)) for x in sizes}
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
