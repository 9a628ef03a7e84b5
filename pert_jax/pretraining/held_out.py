"""Scores a pretraining run on held-out text, which is corrupted in the same way every time."""

import functools
import itertools
import sys
from collections.abc import Callable

import jax

from pert_jax.data import pipeline
from pert_jax.data.corpus import PackedCorpus
from pert_jax.data.sequences import Sequences
from pert_jax.model.dropout import NO_DROPOUT
from pert_jax.model.model import Batch, Params
from pert_jax.objectives.objective import Objective
from pert_jax.pretraining import batches, examples
from pert_jax.runtime.console import with_progress
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training import hosts, metrics
from pert_jax.training.criterion import Totals
from pert_jax.training.hooks import Evaluation
from pert_jax.training.mesh import host_rows, padded_size, shard_batch
from pert_jax.training.metrics import Scores
from pert_jax.training.run import Run
from pert_jax.training.step import Trainer

_SAMPLES = 3
_SAMPLE_LENGTHS = range(30, 130)  # Long enough to have moves, short enough to read


def held_out_evaluations(
    settings: PretrainSettings, objective: Objective, corpus: PackedCorpus, trainer: Trainer
) -> "list[HeldOut]":
    """Returns one for the whole corpus, and in a mixture one more for each source."""
    loss = trainer.jit(lambda model, batch: trainer.criterion.loss(model, batch, NO_DROPOUT))
    held_out = functools.partial(HeldOut, settings, objective, corpus.tokenizer(), loss)
    sources = enumerate(corpus.sources, 1) if len(corpus.sources) > 1 else ()
    others = [held_out(f"source-{number}", each.eval) for number, each in sources if each.eval]
    return [held_out("eval", corpus.held_out), *others]


class HeldOut(Evaluation):
    def __init__(
        self,
        settings: PretrainSettings,
        objective: Objective,
        tokenizer: Tokenizer,
        loss: Callable[[Params, Batch], Totals],
        name: str,
        sequences: Sequences,
    ) -> None:
        super().__init__(name, settings.train.eval_every, self._scores)
        self._objective, self._tokenizer, self._loss = objective, tokenizer, loss
        self._sequences, self._count = sequences, settings.eval_rows
        self._corrupted: list[pipeline.Batch] = []

    def conclusion(self, run: Run) -> str:
        """Shows the model's answers on the first examples of a readable length."""
        if self.name != "eval":
            return ""
        batch, mesh = self.batches(run.trainer)[0], run.trainer.mesh
        answer = run.trainer.jit(self._objective.answers)
        inputs = shard_batch(batches.step_inputs(self._objective, batch), mesh)
        answers = jax.device_get(answer(run.state.params, inputs))
        if not hosts.is_leader():
            return ""
        own = {name: each[host_rows(len(each), mesh)] for name, each in answers.items()}
        every = list(examples.unpack(batch, own))
        readable = (each for each in every if len(each.input_ids) in _SAMPLE_LENGTHS)
        chosen = list(itertools.islice(readable, _SAMPLES)) or every[:1]
        return "Held-out text. " + examples.render(chosen, self._tokenizer, sys.stderr)

    def _scores(self, run: Run) -> Scores:
        inputs = (batches.step_inputs(self._objective, x) for x in self.batches(run.trainer))
        totals = (self._loss(run.state.params, shard_batch(x, run.trainer.mesh)) for x in inputs)
        counted = with_progress(totals, "evaluate", "batches", len(self._corrupted))
        return metrics.mean_scores(map(jax.device_get, counted))

    def batches(self, trainer: Trainer) -> list[pipeline.Batch]:
        """Returns this host's rows, which are corrupted only once."""
        if not self._corrupted:
            mesh, sequences = trainer.mesh, self._sequences
            at_once = mesh.size * trainer.microbatch_size(sequences.seq_len)
            size = min(at_once, padded_size(trainer.settings.batch_size, mesh))
            corrupt = batches.corruption(self._objective, self._tokenizer)
            own = host_rows(size, mesh)
            self._corrupted = pipeline.evaluation_batches(
                sequences, corrupt, self._count, size, own
            )
        return self._corrupted
