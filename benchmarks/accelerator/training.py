"""The fast recipe through all its stages, in the real loop, for as many steps as there is time."""

import time
from collections.abc import Generator

import jax

from benchmarks.accelerator.stored_batches import Batch, StoredBatches
from benchmarks.accelerator.timing import Timed
from pert_jax.errors import InputError
from pert_jax.model.dropout import NO_DROPOUT
from pert_jax.model.families import new_architecture
from pert_jax.model.initialisation import fresh_params
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretrain import curriculum, make_trainer
from pert_jax.pretraining import batches
from pert_jax.settings.keys import with_values
from pert_jax.training import loop
from pert_jax.training.hooks import Evaluation, Logging
from pert_jax.training.mesh import make_mesh, shard_batch
from pert_jax.training.metrics import Scores, mean_scores
from pert_jax.training.run import Run

_FEWEST_STEPS = 10
_WARMUP = 0.05  # The config's suits a run a hundred times as long.
_MARGIN = 0.85  # Steps get this share of the time that is left. Evaluation takes some too.


def train(timed: Timed, stored: StoredBatches, deadline: float, most_steps: int) -> str:
    """Returns a line with the held-out scores."""
    settings, mesh = with_values(timed.fast, {"train.warmup": _WARMUP}), make_mesh()
    objective, seq_len = objective_of(settings), settings.data.seq_len
    stages = curriculum(settings, objective)
    compiling = timed.compile_seconds * (len(stages.lengths) + 1)
    steps = int(_MARGIN * (deadline - time.monotonic() - compiling) / timed.step_seconds)
    if steps < _FEWEST_STEPS:
        raise InputError("Compiling leaves no time to train. Raise --seconds.")
    steps = min(steps, most_steps)
    schedule = stages.schedule(steps)
    size = new_architecture(settings.model, stored.vocab_size, seq_len)
    trainer = make_trainer(settings, objective, size, steps, mesh)
    loss = trainer.jit(lambda model, batch: objective.loss(model, batch, NO_DROPOUT))

    def training_batches(_step: int, _skipped: int) -> Generator[Batch, None, None]:
        for stage in schedule:
            yield from stored.training(stage)

    def held_out_scores(run: Run) -> Scores:
        sharded = (shard_batch(each, mesh) for each in stored.held_out(settings.train.batch_size))
        return mean_scores(jax.device_get(loss(run.state.params, each)) for each in sharded)

    run = Run(
        trainer,
        lambda: fresh_params(trainer.model, settings.seed, settings.model.init, seq_len),
        training_batches,
        {stage.last_step: batches.abstract(objective, stage, mesh) for stage in schedule},
    )
    logged: dict[int, Scores] = {}
    evaluation = Evaluation("eval", max(steps // 4, 1), held_out_scores)
    loop.train(run, [evaluation, Logging([evaluation], [logged.__setitem__])])
    last = logged[steps]
    return (
        f"\nAfter {', then '.join(map(str, schedule))}: held-out loss {last['eval/loss']:.3f}, "
        f"moved accuracy {last['eval/moved_accuracy']:.4f}, where chance is "
        f"{last['eval/chance_accuracy']:.4f}."
    )
