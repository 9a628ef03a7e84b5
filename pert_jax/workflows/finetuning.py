"""Fine-tuning, from task files to results.json, over one seed or several."""

import dataclasses
import functools
import hashlib
import json
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from pert_jax import storage
from pert_jax.console import say
from pert_jax.data.preparation import train_tokenizer
from pert_jax.errors import InputError
from pert_jax.model.heads import Params
from pert_jax.model.spec import ModelSpec
from pert_jax.tasks import batches, catalog, losses
from pert_jax.tasks.finetune_settings import FinetuneSettings
from pert_jax.tasks.options import TaskOptions
from pert_jax.tasks.task import Prediction
from pert_jax.training import hosts, loop
from pert_jax.training.mesh import make_mesh
from pert_jax.training.records import Records
from pert_jax.training.step import Trainer
from pert_jax.workflows.run_folder import (
    PREDICTIONS_FILE,
    RESULTS_FILE,
    RunFolder,
    seed_folders,
    seed_name,
)
from pert_jax.workflows.starting_point import StartingPoint, describe

Results = dict[str, Any]


def finetune(settings: FinetuneSettings, folder: storage.Path) -> Results | None:
    """Returns what results.json holds, on the leader."""
    if not settings.data.train:
        raise InputError("Name the training data with --config.data.train=FILE.")
    hosts.start(settings.train.platform)
    hosts.require_same(settings, "the config")
    with hosts.claim(folder):
        seeds = range(settings.seed, settings.seed + settings.repeats)
        folders = [folder / seed_name(seed) for seed in seeds] if len(seeds) > 1 else [folder]
        if RunFolder(folder).config if len(seeds) > 1 else seed_folders(folder):
            RunFolder(folder).refuse("number of repeats")
        runs = [RunFolder(each) for each in folders]
        for seed, run in zip(seeds, runs, strict=True):
            run.check_settings(dataclasses.replace(settings, seed=seed))
        job = Finetuning(settings, runs[0])
        every = [job.run(seed, run) for seed, run in zip(seeds, runs, strict=True)]
        results = every[0] if len(every) == 1 else _summarise(every, job.task.main_score)
        hosts.on_leader(lambda: storage.write_json(folder / RESULTS_FILE, results))
    say(f"The results, predictions and best model are in {folder}.")
    return results if hosts.is_leader() else None


class Finetuning:
    """What every seed shares."""

    def __init__(self, settings: FinetuneSettings, first_run: RunFolder | None = None) -> None:
        self.settings, data, name = settings, settings.data, settings.task
        self.start = StartingPoint(settings, first_run)
        fields = dataclasses.fields(TaskOptions)
        options = TaskOptions(**{field.name: getattr(data, field.name) for field in fields})
        self.train = catalog.read_examples(name, data.train, options, "train")
        if data.eval:
            self.eval = catalog.read_examples(name, data.eval, options, "eval")
        else:
            self.train, self.eval = catalog.hold_out(name, self.train)
        self.train = _sample(self.train, data.max_train_examples)
        self.eval = _sample(self.eval, data.max_eval_examples)
        held_out = "" if data.eval else ", held out from data.train"
        say(f"{len(self.train):,} examples to train on, {len(self.eval):,} to score{held_out}.")

        if not settings.init_from:
            say("No init_from is set, so the model starts from scratch.")
        own = first_run.tokenizer() if first_run and first_run.has_started else self.start.tokenizer
        self.tokenizer = own or train_tokenizer(map(catalog.text_of, self.train), data)
        labels, before = catalog.find_labels(name, self.train), self.start.spec
        if before and before.task == name and name != "qa" and set(labels) <= set(before.labels):
            labels = before.labels  # So that a head trained on them can be kept.
        architecture = self.start.architecture(self.tokenizer.size)
        self.spec = ModelSpec(architecture, name, data.seq_len, labels, dataclasses.asdict(options))
        self.task = catalog.make_task(name, self.tokenizer, data.seq_len, labels, options)
        self.eval_features = self.task.features(self.eval)
        self._check_labelled()
        # Of a seed and an epoch. The fingerprint and the first steps read the same ones.
        self._features = functools.lru_cache(1)(
            functools.partial(self.task.training_features, self.train)
        )

    def _check_labelled(self) -> None:
        """Refuses evaluation data with no labels now, and not after the training."""
        outputs = 2 if self.task.head == "span" else len(self.spec.labels)
        blank = [np.zeros((len(each.input_ids), outputs)) for each in self.eval_features]
        self._score(self.task.decode(self.eval, self.eval_features, blank))

    def fingerprint(self, seed: int) -> str:
        digest = hashlib.sha256(json.dumps(self.spec.labels).encode())
        for feature in (*self._features(seed, 0), *self.eval_features):
            digest.update(feature.input_ids.tobytes() + feature.targets.tobytes())
        return digest.hexdigest()[:16]

    def run(self, seed: int, run: RunFolder) -> Results:
        settings, train = dataclasses.replace(self.settings, seed=seed), self.settings.train
        features_of, fingerprint = functools.partial(self._features, seed), self.fingerprint(seed)
        hosts.require_same(fingerprint, "the task's data")
        steps_an_epoch = math.ceil(len(features_of(0)) / train.batch_size)
        steps = train.steps or math.ceil(train.epochs * steps_an_epoch)
        run.check_schedule(settings, steps)
        run.record(settings, self.spec, self.tokenizer, fingerprint)

        loss = losses.span_loss if self.task.head == "span" else losses.label_loss
        trainer = Trainer(self.spec, loss, train, steps, settings.model.dropout, seed, make_mesh())
        say(f"Model: {describe(self.spec)}; {trainer.dtype} on {hosts.describe()}.")
        epochs = steps / steps_an_epoch
        say(f"Seed {seed}: {steps:,} steps of {train.batch_size}, {epochs:.2f} epochs.")
        predictions: list[Prediction] = []

        def evaluate(params: Params) -> dict[str, float]:
            predictions[:] = self._predict(trainer, params)
            return self._score(predictions)

        job = loop.Job(
            functools.partial(self.start.params, self.spec, seed),
            functools.partial(
                batches.training_batches, features_of, train.batch_size, seed, trainer.mesh
            ),
            evaluate,
            train.eval_every or steps_an_epoch,
        )
        loop.train(trainer, job, Records(run.folder, train, self.task.main_score))

        best = RunFolder(run.folder).model()
        if not predictions or best.history["step"] != steps:
            evaluate(trainer.place(best.params))
        results = {**self._score(predictions), "step": best.history["step"], "seed": seed}
        hosts.on_leader(lambda: self._write(run.folder, results, predictions))
        return results

    def _predict(self, trainer: Trainer, params: Params) -> list[Prediction]:
        forward = functools.partial(trainer.logits, params)
        logits = batches.outputs(self.eval_features, forward, trainer.mesh, self.spec.seq_len)
        return self.task.decode(self.eval, self.eval_features, logits)

    def _score(self, predictions: Sequence[Prediction]) -> dict[str, float]:
        if scores := self.task.score(self.eval, predictions):
            return scores
        raise InputError(
            f"{self.settings.data.eval} has no labels to score. Name a labelled data.eval, and "
            "give this file to `predict` afterwards."
        )

    def _write(self, folder: storage.Path, results: Results, predictions: list[Prediction]) -> None:
        lines = (json.dumps(each, ensure_ascii=False) + "\n" for each in predictions)
        storage.write_text(folder / PREDICTIONS_FILE, "".join(lines))
        if official := catalog.official_predictions(self.spec.task, self.eval, predictions):
            storage.write_json(folder / "predictions.json", official)
        storage.write_json(folder / RESULTS_FILE, results)


def scores_of(results: Results) -> dict[str, float]:
    """Of one seed's results."""
    return {name: value for name, value in results.items() if name not in ("step", "seed")}


def _summarise(every: list[Results], main_score: str) -> Results:
    """The best run's results, with the mean and the standard deviation over all."""
    best = max(every, key=lambda results: results[main_score])
    values = {name: [results.get(name, 0.0) for results in every] for name in scores_of(best)}
    mean = {name: statistics.mean(each) for name, each in values.items()}
    spread = {name: statistics.stdev(each) for name, each in values.items()}
    say(
        f"{main_score} over {len(every)} seeds: best {best[main_score]:.4f}, "
        f"mean {mean[main_score]:.4f}, standard deviation {spread[main_score]:.4f}."
    )
    return best | {"best_run": seed_name(best["seed"]), "mean": mean, "std": spread, "runs": every}


def _sample(examples: list[catalog.Example], most: int) -> list[catalog.Example]:
    """The same examples in every run, in their order. Files are often sorted by label."""
    if not 0 < most < len(examples):
        return examples
    chosen = np.random.RandomState(0).permutation(len(examples))[:most]
    return [examples[index] for index in sorted(chosen)]
