"""A task's examples made ready for one model, and one seed's training on them."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Callable

import jax
import numpy as np

from pert_jax.errors import InputError
from pert_jax.finetuning import batches, defaults
from pert_jax.finetuning.features import check_unknowns, lengths_of, spread_over
from pert_jax.finetuning.splits import Splits, sample
from pert_jax.finetuning.task import Features, Predictions, Task
from pert_jax.finetuning.tasks import unused_keys
from pert_jax.formats.model import ModelSpec, rescaled
from pert_jax.formats.transformers_names import check_heads
from pert_jax.model.architecture import Architecture
from pert_jax.model.model import ENCODER_INPUTS, ModelDef, Params
from pert_jax.reading.formats import listed
from pert_jax.runtime.console import say, with_progress
from pert_jax.settings.common import TrainSettings
from pert_jax.settings.finetuning import TaskFiles
from pert_jax.settings.keys import Origin, to_json
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.best_weights import MainScore
from pert_jax.training.mesh import make_mesh
from pert_jax.training.metrics import Scores
from pert_jax.training.run import Run
from pert_jax.training.step import Trainer

_CALIBRATION_EXAMPLES = 512


class Featurised:
    """The features and the model's spec, which every seed shares.

    `before` is the spec of a starting model that had this task, and `trained_positions` is the
    longest input that the starting model has seen. `resumed` is the spec of a run that has begun.
    `prefix` precedes this fine-tuning's config keys in messages.
    """

    def __init__(
        self,
        task: Task,
        splits: Splits,
        files: TaskFiles,
        tokenizer: Tokenizer,
        config: Architecture,
        before: ModelSpec | None = None,
        trained_positions: int = 0,
        resumed: ModelSpec | None = None,
        prefix: str = "",
    ) -> None:
        options = task.inherited_options(files.options, before.options if before else {})
        labels = tuple(task.find_labels(splits.train, before.labels if before else ()))
        sentence_model = before.sentence_model if before else {}
        self.spec = ModelSpec(
            config,
            task.name,
            files.seq_len,
            labels,
            to_json(options, Origin(unused_keys=frozenset(unused_keys(task))), "data."),
            task.transformers_class,
            task.problem_type,
            target_scale=resumed.target_scale if resumed else task.find_scale(splits.train),
            sentence_model=sentence_model,
        )
        self.task = task.bind(tokenizer, files.seq_len, labels, options).with_facts(
            is_run=True,
            key_prefix=prefix,
            target_scale=self.spec.target_scale,
            sentence_model=sentence_model,
        )
        self.train, self.eval = splits.train, splits.eval
        self._eval_file = files.eval or f"The dev part of {files.train}"
        self.eval_features = self.task.features(self.eval)
        self._check_untrained(ModelDef(config, self.task.heads))
        self.training_features = self.task.epochs(splits.train)  # By seed and epoch
        features, flag = self.training_features(0, 0), f"--config.{prefix}data"
        if not features:
            raise InputError("No training example has a label that fits the model. Check the data.")
        self.sampler = self.task.sampler(splits.train, features)
        self.task.say_truncated(f"A larger {prefix}data.seq_len", f"{flag}.truncation")
        if not resumed:
            inputs = [features[number].input_ids for number in spread_over(len(features))]
            check_unknowns(inputs, tokenizer, files.max_unk_rate, f"{flag}.max_unk_rate")
        if files.class_weights:
            weights = self.task.find_class_weights(features, files.class_weights)
            self.task = self.task.with_facts(class_weights=weights)
        longest = int(lengths_of(features).max(initial=0))
        positions = max(longest, trained_positions)
        self.spec = dataclasses.replace(self.spec, trained_positions=positions)
        if 0 < trained_positions < longest:
            say(
                f"The model was trained on up to {trained_positions:,} tokens, and these inputs "
                f"have up to {longest:,}. It must learn the later positions from this data alone."
            )

    def steps_per_epoch(self, train: TrainSettings) -> int:
        return math.ceil(self.sampler.count / train.batch_size)

    def completed(self, train: TrainSettings, is_published: bool) -> TrainSettings:
        """Works out the learning rate and the length, where they are unset."""
        config, examples = self.spec.architecture, self.sampler.count
        return defaults.completed(train, self.task, config, examples, is_published)

    def evaluation_period(self, train: TrainSettings) -> int:
        dev, epoch = (
            lengths_of(x).sum() for x in (self.eval_features, self.training_features(0, 0))
        )
        return defaults.evaluation_period(train.steps, self.steps_per_epoch(train), dev / epoch)

    def fingerprint(self, seed: int) -> str:
        digest = hashlib.sha256(json.dumps(self.spec.labels).encode())
        splits = self.training_features(seed, 0), self.eval_features
        every, count = itertools.chain(*splits), sum(map(len, splits))
        for feature in with_progress(every, "fingerprint", "inputs", count):
            digest.update(feature.input_ids.tobytes() + feature.targets.tobytes())
        return digest.hexdigest()[:16]

    def score(self, predictions: Predictions) -> Scores:
        if scores := self.task.score(self.eval, predictions):
            return scores
        raise InputError(
            f"{self._eval_file} has no labels to score. Name a labelled data.eval, and give this "
            "file to `predict` afterwards."
        )

    def main_score(self, name: str) -> MainScore:
        """`name` is the user's choice, if any."""
        if name in ("", (usual := self.task.main_score_of(self.eval)).name):
            return usual
        # A class that dev lacks is scored only when the model predicts it.
        present = {*self.task.matched_label_names(self.eval).values(), ""}
        names = [x for x in self._score_names if x.partition("/")[2] in present]
        if name not in names:
            raise InputError(f"best_score is {name!r}. Use one of: {listed(names, 20)}.")
        return self.task.score_named(name, self.eval)

    def _check_untrained(self, model: ModelDef) -> None:
        """Refuses dev data with no labels, and a faulty task, now and not after the training."""
        check_heads(model.shapes, self.spec)
        task, batch = self.task, dict.fromkeys(ENCODER_INPUTS, np.zeros((1, 8), np.int32))
        logits = jax.eval_shape(
            lambda params: task.inference_logits(model.bind(params), batch), model.shapes
        )
        lengths = lengths_of(self.eval_features).clip(0, 1 if task.reads_first_token else None)
        zeros = np.zeros((lengths.max(initial=0), *logits.shape[2:]))
        blank = [zeros[:length] for length in lengths]
        scores = self.score(task.decode(self.eval, self.eval_features, blank))
        self._score_names = list(scores)
        if (name := task.main_score_of(self.eval).name) not in scores:
            raise InputError(
                f"{task.name} has no score {name!r}. Set its main_score to one of: "
                f"{', '.join(scores)}."
            )


class Tuning:
    """`predictions` and `dev_loss` are those of the latest evaluation."""

    def __init__(
        self,
        data: Featurised,
        train: TrainSettings,
        dropout: float,
        seed: int,
        attention: str = "auto",
    ) -> None:
        self._data, self._seed = data, seed
        self.steps_per_epoch = data.steps_per_epoch(train)
        steps = train.steps or math.ceil(train.epochs * self.steps_per_epoch)
        self.trainer = Trainer(
            data.spec.architecture,
            data.task.with_facts(group_shape=(train.batch_size, data.sampler.size)),
            train,
            make_mesh(),
            steps=steps,
            dropout=dropout,
            seed=seed,
            attention=(attention, data.spec.seq_len),
        )
        self._logits = self.trainer.jit(data.task.inference_logits)
        self.predictions: Predictions = []
        self.dev_loss = math.nan

    def run(self, initial_params: Callable[[], Params]) -> Run:
        data, trainer = self._data, self.trainer
        stream = functools.partial(
            batches.training_batches,
            functools.partial(data.training_features, self._seed),
            *(data.sampler, trainer.settings.batch_size, self._seed),
            *(trainer.mesh, data.spec.seq_len, trainer.steps),
        )
        return Run(trainer, initial_params, lambda first_step, _: stream(first_step))

    def evaluate(self, params: Params) -> Scores:
        data = self._data
        logits = self._outputs(params, data.eval_features)
        self.predictions = data.task.decode(data.eval, data.eval_features, logits)
        self.dev_loss = data.task.dev_loss(data.eval_features, logits)
        return data.score(self.predictions)

    def calibrated(self, params: Params) -> Params:
        """A kept regression head that errs more than the mean does is fitted to the labels' scale.

        It would otherwise spend the run on unlearning its own, and wreck the encoder on the way.
        """
        some = sample(self._data.train, _CALIBRATION_EXAMPLES)
        features = list(self._data.task.training_features(some))
        ours = np.array([x[0, 0] for x in self._outputs(self.trainer.shard(params), features)])
        gold = np.array([each.targets[0, 1] for each in features])
        if np.mean((ours - gold) ** 2) <= gold.var():
            return params
        (factor, offset), *_ = np.linalg.lstsq(np.stack([ours, np.ones_like(ours)], 1), gold)
        say("The kept head gives scores on another scale, so it is fitted to these labels first.")
        return params | {"head": rescaled(params["head"], offset, factor)}

    def _outputs(self, params: Params, features: Features) -> list[np.ndarray]:
        data, forward = self._data, functools.partial(self._logits, params)
        return batches.outputs(
            features, forward, self.trainer.mesh, data.spec.seq_len, data.task.reads_first_token
        )
