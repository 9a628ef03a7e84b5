"""A whole `tiny:fast` step at each stage's length, with Muon and the input pipeline included."""

from collections.abc import Iterator

from benchmarks.measuring import Folders, Row, pretraining
from benchmarks.training_runs import prepared
from pert_jax.tools.study import timing
from pert_jax.pretraining.setup import PretrainingSetup
from pert_jax.runtime import storage
from pert_jax.settings.pretraining import PretrainSettings

FULL_LENGTH = {"data.seq_len": 512, "train.batch_size": 4, "train.steps": 1900}


def rows(folders: Folders) -> Iterator[Row]:
    """The peer is the last stage's step."""
    settings = pretraining("tiny:fast", {"data.source": prepared(folders, "en"), **FULL_LENGTH})
    seconds = step_seconds(settings)
    for length, each in seconds.items():
        yield Row(f"Whole step at length {length}", "ms", 1000 * each, 1000 * seconds[512])


def step_seconds(settings: PretrainSettings) -> dict[int, float]:
    """By each stage's length. `settings` must name a corpus that is packed for all of them."""
    setup = PretrainingSetup(settings)
    corpus = setup.corpus(None, storage.path(settings.data.source))
    return timing.step_seconds([setup], corpus)[0]
