"""Real pretraining runs for the benchmarks. They resume, and a finished one is only read."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measuring import Folders, Row, finetuning, pretraining, remembered
from pert_jax.data import store
from pert_jax.data.workers import Workers
from pert_jax.errors import Diverged
from pert_jax.finetuning.run import finetune
from pert_jax.finetuning.seed_noise import clear_gap
from pert_jax.pretrain import pretrain
from pert_jax.pretraining.setup import PretrainingSetup
from pert_jax.runtime import storage
from pert_jax.settings.pretraining import PretrainSettings

SHORT_LENGTH = 32


@functools.cache
def prepared(folders: Folders, language: str) -> storage.Path:
    """With tiny's vocabulary, and packed for every length that the benchmarks use."""
    out = storage.path(folders.work / f"corpus-{language}")
    if not (out / store.MANIFEST).exists():
        keys = {"data.source": folders.corpus(language), "data.seq_len": 512}
        keys |= {"stages": "16:0.1,32:0.1,64:0.1,128:0.1"}
        PretrainingSetup(pretraining("tiny", keys)).prepare_ahead(out, Workers())
    return out


def final_scores(settings: PretrainSettings, folder: storage.Path) -> dict[str, float]:
    """The last row of the run's metrics. A run that diverges has an infinite loss."""

    def train() -> dict[str, float]:
        try:
            return pretrain(settings, folder)
        except Diverged:
            return {"eval/loss": math.inf}

    return remembered(Path(f"{folder}.json"), train)


def fine_tuned(task: str, keys: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """What the fine-tuning's results.json holds."""
    settings = finetuning(task, keys)
    return remembered(Path(f"{folder}.json"), lambda: finetune(settings, storage.path(folder)))


def seeds_row(measure: str, unit: str, ours: Sequence[float], peer: Sequence[float]) -> Row:
    """Of a score where higher is better, by seed."""
    details = {"ours": ours, "peer": peer, "beyond_noise": clear_gap(ours, peer) is not None}
    return Row(measure, unit, statistics.mean(ours), statistics.mean(peer), True, details)


def short_run(folders: Folders, keys: Mapping[str, Any]) -> PretrainSettings:
    """`tiny:fast` on short English examples, where a model of any size soon leaves chance."""
    shared = {"data.source": prepared(folders, "en"), "data.seq_len": SHORT_LENGTH}
    shared |= {"train.eval_every": 0, "train.checkpoint_every": 10_000, "eval_rows": 2048}
    return pretraining("tiny:fast", {**shared, "train.microbatch_size": 128, **keys})


def descend(loss_at: Callable[[float], float], rate: float) -> float:
    """Halves or doubles the learning rate until both neighbours are worse."""
    while (best := min((rate, rate / 2, rate * 2), key=loss_at)) != rate:
        rate = best
    return rate


def shortest(reaches: Callable[[int], bool], steps: Sequence[int], first: int) -> int | None:
    """The least of the ascending `steps` that reaches a goal, searching from `first`."""
    at = steps.index(first)
    if not reaches(first):
        return next(filter(reaches, steps[at:]), None)
    return min(itertools.takewhile(reaches, steps[at::-1]))
