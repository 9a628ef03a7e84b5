"""What a pretraining config means: `train` runs it, `plan` compiles it, and `show` samples it."""

import dataclasses
import functools
import math

import jax

from pert_jax.data import pipeline, store
from pert_jax.data.corpus import PackedCorpus, open_corpus
from pert_jax.data.stages import Curriculum, Stage
from pert_jax.data.workers import Workers
from pert_jax.errors import InputError
from pert_jax.jobs.starting_point import StartingPoint
from pert_jax.model.architecture import Architecture
from pert_jax.model.model import Batch
from pert_jax.pretraining import defaults
from pert_jax.pretraining.distill import Distill
from pert_jax.pretraining.objective import ReadsFiles, step_shapes
from pert_jax.pretraining.objectives import objective_of
from pert_jax.pretraining.perlm_mlm import PerlmMlm
from pert_jax.pretraining.task_text import with_task_text
from pert_jax.runtime import locks, storage
from pert_jax.saved.model import ModelSpec
from pert_jax.saved.run_folder import RunFolder
from pert_jax.saved.transformers_names import check_heads
from pert_jax.settings.pretraining import PROBE_SOURCE, PretrainSettings
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.tokenization.tokenizer_files import for_training, is_published, load_tokenizer
from pert_jax.training.mesh import AnyMesh, batch_sharding, padded_size
from pert_jax.training.step import Trainer


class PretrainingSetup:
    def __init__(self, settings: PretrainSettings) -> None:
        self.settings, self.objective = settings, objective_of(settings)
        self.seq_len, selection_rate = settings.data.seq_len, self.objective.selection_rate
        self.curriculum = Curriculum(
            settings.stages, self.seq_len, settings.train.batch_size, selection_rate
        )

    def starting_point(
        self, run: RunFolder | None = None, corpus_folder: storage.Path | None = None
    ) -> StartingPoint:
        settings, kind = self.settings, self.objective.transformers_class
        distill = self.objective if isinstance(self.objective, Distill) else None
        teacher = distill.teacher if distill else None
        prepared = [*(name for name, _ in settings.data.sources), *filter(None, [corpus_folder])]
        start = StartingPoint(settings, self.seq_len, kind, run, teacher, prepared)
        if distill:
            distill.check_student(start.tokenizer, self.seq_len)
        return start

    def fingerprints(self, tokenizer: Tokenizer) -> dict[str, str]:
        objective = self.objective
        return objective.fingerprints(tokenizer) if isinstance(objective, ReadsFiles) else {}

    def corpus(
        self, tokenizer: Tokenizer | None, folder: storage.Path, is_ready: bool = False
    ) -> PackedCorpus:
        data = self.settings.data if is_ready else with_task_text(self.settings, folder)
        return open_corpus(data, self.curriculum.lengths, tokenizer, folder, is_ready)

    def prepare_ahead(self, out: storage.Path, workers: Workers) -> PackedCorpus:
        data = self.settings.data
        if data.mixture or data.eval:
            raise InputError(
                "Prepare one corpus at a time, as data.source. Give each later one the first one's "
                "folder as data.tokenizer, and then name the folders in data.mixture or data.eval."
            )
        if data.source in ("", PROBE_SOURCE):
            raise InputError("Name the corpus with --config.data.source=PATH.")
        if store.is_store(data.source):
            raise InputError(
                f"{data.source} is prepared already. Give it to `train` as data.source."
            )
        start = "" if self.settings.model.transfer_vocabulary else self.settings.init_from
        name = data.tokenizer or self.settings.teacher or start
        tokenizer = load_tokenizer(name, data.lowercase) if name else None
        if tokenizer and is_published(name):
            tokenizer = for_training(tokenizer, data.lowercase)
        with locks.exclusive(out):
            return open_corpus(data, self.curriculum.lengths, tokenizer, out, workers=workers)

    def schedule(self, corpus: PackedCorpus) -> list[Stage]:
        train = self.settings.train
        steps = train.steps or math.ceil(train.epochs * len(corpus.full_length) / train.batch_size)
        return self.curriculum.schedule(steps)

    def corruption(self, tokenizer: Tokenizer) -> pipeline.Corruption:
        return functools.partial(self.objective.corrupt, tokenizer=tokenizer)

    def check_corruption(self, corpus: PackedCorpus) -> None:
        """It also reads the held-out text, so that damage there is found before training."""
        corrupt = self.corruption(corpus.tokenizer())
        self.inputs(pipeline.evaluation_batches(corpus.held_out, corrupt, 1, 1, slice(0, 1))[0])

    def spec(self, config: Architecture, inherited_positions: int = 0) -> ModelSpec:
        objective = self.objective
        return ModelSpec(
            config,
            objective.name,
            self.seq_len,
            objective.labels,
            {"order_heads": "both"} if isinstance(objective, PerlmMlm) else {},
            transformers_class=objective.transformers_class,
            trained_positions=max(self.seq_len, inherited_positions),
        )

    def trainer(
        self, config: Architecture, steps: int, mesh: AnyMesh, token_entropy: float = 0.0
    ) -> Trainer:
        settings, train = self.settings, self.settings.train
        rate = defaults.learning_rate(settings, config, steps)
        trainer = Trainer(
            config,
            self.objective.with_token_entropy(token_entropy),
            dataclasses.replace(train, learning_rate=rate),
            mesh,
            steps=steps,
            dropout=settings.model.dropout,
            seed=settings.seed,
            full_length=self.seq_len,
        )
        check_heads(trainer.model.shapes, self.spec(config))
        return trainer

    def abstract_batch(self, stage: Stage, mesh: AnyMesh) -> Batch:
        shapes = step_shapes(self.objective, stage.seq_len) | {"stop": ((), bool)}
        return {
            name: jax.ShapeDtypeStruct(
                (padded_size(stage.batch_size, mesh), *shape), dtype, sharding=batch_sharding(mesh)
            )
            for name, (shape, dtype) in shapes.items()
        }

    def inputs(self, batch: pipeline.Batch) -> pipeline.Batch:
        """What the step takes of the pipeline's batch, checked against the declared shapes."""
        shapes = step_shapes(self.objective, batch["segment_ids"].shape[1])
        for name, (shape, dtype) in shapes.items():
            array = batch.get(name)
            if array is None or (array.shape[1:], array.dtype) != (tuple(shape), dtype):
                found = "none" if array is None else f"{array.shape[1:]} of {array.dtype}"
                raise InputError(
                    f"For each sequence, {self.objective.name} must give {name!r} as {shape} of "
                    f"{jax.numpy.dtype(dtype)}, and it gives {found}. Correct its `corrupt` or its "
                    "`batch_shapes`."
                )
        return {name: batch[name] for name in shapes}
