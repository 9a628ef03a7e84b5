"""English BERT-Tiny moved to a Chinese vocabulary, beside a model of its size from scratch."""

from collections.abc import Iterator

from benchmarks.measuring import Folders, Row, pretraining
from benchmarks.modern_recipe import Race
from benchmarks.training_runs import descend, final_scores
from pert_jax.runtime import storage

_MOVED = {"init_from": "google/bert_uncased_L-2_H-128_A-2", "model.transfer_vocabulary": True}


def rows(folders: Folders) -> Iterator[Row]:
    """Both have `tiny:fast` with `perlm+mlm`, and each has its own best learning rate."""
    race = Race(folders, "zh")
    steps = race.steps["fast"] // 2

    def loss(rate: float) -> float:
        keys = {**race.keys, **_MOVED, "train.steps": steps, "train.learning_rate": rate}
        folder = storage.path(folders.work / f"new-vocabulary-{steps}-{rate:g}")
        return final_scores(pretraining("tiny:fast", keys), folder)["eval/loss"]

    scratch_rate = race.best_rate("fast")
    rate, scratch = (
        descend(loss, scratch_rate / 2),
        race.scores("fast", scratch_rate, 0)["eval/loss"],
    )
    details = {"rates": [rate, scratch_rate], "steps": steps}
    yield Row(
        "In half the steps, beside scratch", "held-out loss", loss(rate), scratch, False, details
    )
