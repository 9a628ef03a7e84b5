"""A run folder: what it records about itself, and what may not change when it resumes."""

import contextlib
import copy
import dataclasses
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pert_jax import legacy
from pert_jax.data.corpus import CORPUS_FOLDER
from pert_jax.data.phases import Phase
from pert_jax.errors import InputError, Interrupted, PertError
from pert_jax.formats.model import ModelSpec, SavedModel
from pert_jax.runtime import run_layout, storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import BEST, CONFIG_FILE, LATEST, RESULTS_FILE, saved_steps
from pert_jax.settings import keys
from pert_jax.settings.common import TrainSettings
from pert_jax.settings.keys import Resume, Settings
from pert_jax.tokenization.hub import is_from_hub
from pert_jax.tokenization.tokenizer import FOLDER, Tokenizer
from pert_jax.tokenization.tokenizer_files import load_tokenizer
from pert_jax.training import chance, checkpoint_files, hosts, kernels
from pert_jax.training.checkpoint_files import Checkpoint
from pert_jax.training.metrics import Row, read_metrics
from pert_jax.training.schedule import Schedule

PREDICTIONS_FILE = "predictions.jsonl"
TEST_PREDICTIONS_FILE, CONFUSION_FILE = "test_predictions.jsonl", "confusion.json"
_SPLIT_NOTES = ("score_kind", "left_out_of_training", "shared_with_training")
_FINGERPRINTED = {"data": "corpus or data set", "init_from": "starting model at init_from"}


class RunFolder:
    def __init__(self, folder: storage.Path) -> None:
        self.folder, self.config = folder, run_layout.read_config(folder)
        self.steps = saved_steps(folder / LATEST)
        self.best_steps = saved_steps(folder / BEST)
        self.has_started = run_layout.has_started(folder)
        if (self.steps or self.best_steps) and not self.config:
            raise InputError(f"{folder} has checkpoints but no {CONFIG_FILE}. Restore that file.")

    @classmethod
    @contextlib.contextmanager
    def claimed(cls, folder: storage.Path) -> Iterator["RunFolder"]:
        """Locks the folder for this job, and opens it on every host."""
        with hosts.claim(folder):
            home = hosts.run_on_all_hosts(lambda: cls(folder))
            with home.undone_on_failure():
                yield home

    @property
    def is_pretraining(self) -> bool:
        return self.config.get("kind") == run_layout.PRETRAINING

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec.from_json(self.config["spec"])

    @property
    def stored_settings(self) -> dict[str, Any]:
        return run_layout.settings_in(self.config)

    @property
    def step(self) -> int:
        """The step that it would resume from."""
        return self.steps[-1] if self.steps else 0

    def at(self, step: int) -> "RunFolder":
        """Returns the run as it stood at one of its checkpoints."""
        earlier = copy.copy(self)
        earlier.steps = [each for each in self.steps if each <= step]
        return earlier

    @property
    def phases(self) -> list[Phase]:
        """A pretraining run's phases, both past and planned."""
        return list(map(Phase.from_json, self.config.get("schedule", ())))

    @property
    def planned_steps(self) -> int:
        """A pretraining run's length, or 0 if it is not known."""
        return self.phases[-1].last_step if self.phases else 0

    @property
    def schedule(self) -> Schedule:
        """The learning rates in force. A run that does not record them has those of its keys."""
        if "rate_schedule" in self.config:
            return Schedule(**self.config["rate_schedule"])
        train = keys.updated(TrainSettings(), self.config["train"])
        return Schedule.of(train, self.planned_steps or train.steps or self.step)

    @property
    def kept_steps(self) -> list[int]:
        """The steps before each decay, of those that the run has reached."""
        return [step for step in self.config.get("kept_steps", ()) if step <= self.step]

    @property
    def lanes(self) -> int:
        """The lanes that its batches are read in, or 0 if it has not started."""
        return self.config["lanes"] if self.has_started else 0

    @property
    def results(self) -> dict[str, Any]:
        """A fine-tuning's results.json. It is empty until the run has finished."""
        file = self.folder / RESULTS_FILE
        return storage.read_json(file) if file.exists() else {}

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder / FOLDER)

    def settings(self, kind: type[Settings]) -> Settings:
        """A user's own objective or task comes back as a `StoredPlugin`."""
        return keys.updated(kind(), self.stored_settings)

    def as_begun(self, settings: Any) -> Any:
        """Fills each unset value with the one that was worked out when the run began."""
        if not self.has_started or self.config["kind"] != settings.kind:
            return settings
        now, stored = keys.values(settings), keys.values(self.settings(type(settings)))
        unset = [name for name in ("data.seq_len", "best_score") if not now.get(name, True)]
        unset += ["train.learning_rate"] * (settings.train.learning_rate is None)
        if not (settings.train.steps or settings.train.epochs):
            unset += ["train.steps", "train.epochs"]
            unset += ["train.eval_every"] * (not settings.train.eval_every)
        return keys.with_values(settings, {name: stored[name] for name in unset})

    def check_settings(self, settings: Any, task: str) -> None:
        """Refuses settings that would make the checkpoints mean something else."""
        if not self.has_started:
            return
        if task != self.spec.task or self.config["kind"] != settings.kind:
            self.refuse(f"task ({self.spec.task}, now {task})")
        if refused := self._changes(settings, Resume.REFUSED):
            self.refuse(refused)
        before, now = self.config["train"]["keep_every"], settings.train.keep_every
        kept = [step for step in self.steps if before and step % before == 0]
        if lost := [step for step in kept if not now or step % now]:
            raise InputError(
                f"{self.folder} keeps step {lost[0]:,} for good, and train.keep_every={now} would "
                f"delete it. Set --config.train.keep_every={before}, or first move such "
                f"steps out of {LATEST}/."
            )

    def check_schedule(self, settings: Any, steps: int) -> bool:
        """Returns whether the schedule has changed. A run with no steps left refuses a change."""
        changes = self._changes(settings, Resume.ANNOUNCED) if self.has_started else ""
        if changes:
            if (done := self.step or steps) >= steps:
                self.refuse(f"{changes}, and it has already trained {done:,} steps")
            say(f"Continuing with another {changes}.")
        return bool(changes)

    def continued(self, planned: Schedule, has_changed: bool) -> Schedule:
        """Returns the learning rates from here on, which never rise faster than in a warm-up."""
        if not (has_changed or (self.step and "rate_schedule" in self.config)):
            return planned
        old = self.schedule
        if self.step < old.changed_at and old.rate_then < old.peak:  # A branch from before then
            rows = (x for x in read_metrics(self.folder) if x["step"] <= self.step)
            rate = [0, *(x["learning_rate"] for x in rows if "learning_rate" in x)][-1]
            old, has_changed = old._replace(changed_at=self.step, rate_then=rate), True
        return planned.following(old, self.step) if has_changed else old

    def attention(self, settings: Any) -> str:
        """Returns `model.attention`. Its `auto` keeps what this run chose on such hardware."""
        chosen = self.config.get("kernels", {}) if self.has_started else {}
        asked = settings.model.attention
        return (
            chosen.get(kernels.hardware_key(settings.train.dtype), asked)
            if asked == "auto"
            else asked
        )

    def tracked_as(self, settings: Any, is_continued: bool = True) -> str:
        """Returns the run's id in a tracker. A run that rewrites its past gets a new one."""
        is_same = self.has_started or (
            self.config.get("kind") == settings.kind
            and not self._changes(settings, Resume.REFUSED, Resume.ANNOUNCED)
        )
        known = self.config.get("tracked_as", "") if is_same and is_continued else ""
        return known or (uuid.uuid4().hex[:12] if settings.train.tracker else "")

    def _changes(self, settings: Any, *kinds: Resume) -> str:
        changes = keys.changed_keys(self.settings(type(settings)), settings)
        return " and ".join(words for _, resume, words in changes if resume in kinds)

    def config_writer(
        self,
        settings: Any,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        sources: Mapping[str, str],
        schedule: Schedule,
        is_fused: bool,
        phases: Sequence[Phase] = (),
        **records: Any,
    ) -> Callable[[], None]:
        """Returns the function that writes config.json and the tokenizer. Every host calls it.

        `sources` are the fingerprints of "data", and of whatever else training reads. A run that
        has begun refuses a change to any of them. `records` are stored as they are.
        """
        fingerprints = {"tokenizer": tokenizer.vocabulary_fingerprint, **sources}
        if self.has_started:
            for what, before in self.config["fingerprints"].items():
                if fingerprints.get(what) != before:
                    self.refuse(_FINGERPRINTED.get(what, what))
        chosen = {kernels.hardware_key(settings.train.dtype): "fused" if is_fused else "plain"}
        config = {
            "format_version": run_layout.FORMAT_VERSION,
            "format": "run",
            "kind": settings.kind,
            "recipe": settings.origin.recipe,
            **keys.to_json(settings, settings.origin),
            "spec": dataclasses.asdict(spec),
            "fingerprints": fingerprints,
            "schedule": [dataclasses.asdict(phase) for phase in phases],
            "rate_schedule": schedule._asdict(),
            "base_model": self._base_model(settings),
            "kernels": chosen if settings.model.attention == "auto" else {},
            **records,
        }

        def write() -> None:
            if not self.has_started:
                tokenizer.save(self.folder / FOLDER)
            storage.write_json(self.folder / CONFIG_FILE, config)

        return lambda: hosts.on_leader(write)

    def _base_model(self, settings: Any) -> str:
        """Only the machine that has fetched a model can tell its hub name from a relative path."""
        start = settings.init_from or getattr(settings, "teacher", "")
        known = self.config.get("base_model", "") if self.has_started else ""
        return known or (start.partition("@")[0] if start and is_from_hub(start) else "")

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """A resume that fails before it has saved leaves the run described as it was."""
        if not (self.has_started and hosts.is_leader()):
            yield
            return
        config, corpora = (self.folder / CONFIG_FILE).read_bytes(), self._corpus_folders()
        try:
            yield
        except Interrupted:
            raise
        except Exception as error:
            with contextlib.suppress(OSError, PertError):  # The first error is the one to report.
                self._undo(config, corpora, is_mistake=isinstance(error, InputError))
            raise

    def _undo(self, config: bytes, corpora: set[storage.Path], is_mistake: bool) -> None:
        now = RunFolder(self.folder)
        if now.steps[-1:] > self.steps[-1:] or now.best_steps > self.best_steps:
            return
        if (self.folder / CONFIG_FILE).read_bytes() != config:
            storage.write_bytes(self.folder / CONFIG_FILE, config)
        if is_mistake:  # After any other failure, the next attempt needs the same corpus.
            for made in sorted(self._corpus_folders() - corpora):
                storage.remove_folder(made)

    def _corpus_folders(self) -> set[storage.Path]:
        """Returns the corpora that the run has prepared, and their packed sequences."""
        entries = storage.visible_entries(self.folder)
        homes = {each for each in entries if each.name.startswith(CORPUS_FOLDER) and each.is_dir()}
        return homes | {x for home in homes for x in home.iterdir() if x.name.startswith("rows-")}

    def model(self, step: int | None = None) -> SavedModel:
        found = self.checkpoint(step)
        step, params = found.step, found.trees["params"]
        rows = [row for row in read_metrics(self.folder) if row["step"] <= step]
        logged = {name: x for row in rows if row["step"] == step for name, x in row.items()}
        scores = {k.removeprefix("eval/"): x for k, x in logged.items() if k.startswith("eval/")}
        history = {"settings": self.stored_settings, "step": step, "scores": scores}
        history |= {"kind": self.config["kind"], **self._caveats(step, rows)}
        done = [each.between(0, step) for each in self.phases if each.first_step < step]
        history["base_model"] = self.config.get("base_model", "")
        history["languages"] = self.config.get("languages", [])
        history["tokens"] = sum(each.tokens for each in done)
        spec, reached = self.spec, [each.seq_len for each in done]
        if reached and not self.config["init_from"]:  # It may still be in a short phase.
            spec = dataclasses.replace(spec, trained_positions=max(reached))
        spec, params = spec.in_own_scale(params)
        return SavedModel(str(self.folder), spec, self.tokenizer(), params, history)

    def _caveats(self, step: int, rows: list[Row]) -> dict[str, Any]:
        """Returns what a reader of this step's scores must know."""
        if self.is_pretraining:
            problem = chance.finding(rows, self.stored_settings, self.planned_steps)
            return {"problem": problem} if problem else {}
        results = self.results
        names = (*_SPLIT_NOTES, "problem") if results.get("step") == step else _SPLIT_NOTES
        return legacy.score_kind(self.config) | {x: results[x] for x in names if x in results}

    def checkpoint(self, step: int | None = None) -> Checkpoint:
        """Without a `step`, it returns the best checkpoint, or else the latest undamaged one."""
        saved = [(each, LATEST) for each in self.steps]
        saved += [(each, BEST) for each in self.best_steps]
        if not saved:
            raise InputError(f"{self.folder} has no checkpoint yet. Let it train further.")
        candidates = [(each, home) for each, home in saved if step in (None, each)]
        if not candidates:
            steps = ", ".join(map(str, sorted(dict(saved))))
            raise InputError(f"{self.folder} has no step {step}. Choose one of: {steps}.")
        while True:
            each, home = candidates.pop()
            try:
                return checkpoint_files.read(self.folder / home, each, {"params": None})
            except checkpoint_files.Damaged as damage:
                if not candidates:
                    raise
                say(f"Warning: {damage.finding} Step {candidates[-1][0]:,} is used instead.")

    def refuse(self, difference: str) -> None:
        raise InputError(
            f"{self.folder} holds a run with another {difference}. Repeat its settings to resume "
            "it, or name a new --workdir."
        )
