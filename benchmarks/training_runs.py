"""Real training runs for the benchmarks. They resume, and a finished one is only read."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.measuring import Folders, Row, finetuning, pretraining
from pert_jax.data import store
from pert_jax.data.corpus import PackedCorpus, open_corpus
from pert_jax.data.workers import Workers
from pert_jax.errors import Diverged
from pert_jax.finetuning.run import finetune
from pert_jax.finetuning.seed_noise import clear_gap
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretrain import curriculum
from pert_jax.runtime import storage
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tools.preparing import prepare_ahead
from pert_jax.train import train
from pert_jax.training.rate_search import best_rate

_WIDENINGS = 10  # A search may end a thousand times above or below its first rate.


@functools.cache
def prepared(folders: Folders, language: str) -> storage.Path:
    """Returns a corpus with tiny's vocabulary, packed at every length that the benchmarks use."""
    out = storage.path(folders.work / f"corpus-{language}")
    if not (out / store.MANIFEST).exists():
        keys = {"data.source": folders.corpus(language), "data.seq_len": 512}
        keys |= {"stages": "16:0.1,32:0.1,64:0.1,128:0.1"}
        prepare_ahead(pretraining("tiny", keys), out, Workers())
    return out


def opened(settings: PretrainSettings) -> PackedCorpus:
    """Opens the corpus of settings whose `data.source` is `prepared`."""
    lengths = curriculum(settings, objective_of(settings)).lengths
    return open_corpus(settings.data, lengths, None, storage.path(settings.data.source))


def final_scores(settings: PretrainSettings, folder: storage.PathLike) -> dict[str, float]:
    """Returns the last line of the run's metrics. A run that diverges has an infinite loss."""

    def work() -> dict[str, float]:
        try:
            return train(settings, storage.path(folder))
        except Diverged:
            return {"eval/loss": math.inf}

    return storage.remembered(storage.path(f"{folder}.json"), work)


def short_run(
    folders: Folders, name: str, keys: Mapping[str, Any] | None = None, seed: int = 0
) -> storage.Path:
    """Returns the folder of a shipped config's run on English, with only these keys changed."""
    keys = {**(keys or {}), "seed": seed}
    parts = [name.replace(":", "-"), *(f"{key}-{value}" for key, value in keys.items())]
    run, source = storage.path(folders.work / "-".join(parts)), prepared(folders, "en")
    final_scores(load_settings(PretrainSettings, name, keys | {"data.source": source}), run)
    return run


def fine_tuned(task: str, keys: Mapping[str, Any], folder: storage.PathLike) -> dict[str, Any]:
    """Returns what the fine-tuning's results.json holds."""
    work = functools.partial(finetune, finetuning(task, keys), storage.path(folder))
    return storage.remembered(storage.path(f"{folder}.json"), work)


def seeds_row(measure: str, unit: str, ours: Sequence[float], peer: Sequence[float]) -> Row:
    """Takes each seed's score, where higher is better."""
    details = {"ours": ours, "peer": peer, "beyond_noise": clear_gap(ours, peer) is not None}
    return Row(measure, unit, statistics.mean(ours), statistics.mean(peer), True, details)


def tuned_rate(loss_at: Callable[[float], float], first: float) -> float:
    """Halves or doubles the learning rate until both neighbours are worse."""
    return best_rate((first / 2, first, first * 2), _WIDENINGS, loss_at)


def shortest(reaches: Callable[[int], bool], steps: Sequence[int], first: int) -> int | None:
    """Returns the least of the ascending `steps` that reaches a goal, searching from `first`."""
    at = steps.index(first)
    if not reaches(first):
        return next(filter(reaches, steps[at:]), None)
    return min(itertools.takewhile(reaches, steps[at::-1]))
