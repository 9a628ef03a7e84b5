"""What `plan` estimates from 4 to 256 chips, and how many tokens one core can feed them."""

import contextlib
import itertools
import time
from collections.abc import Iterator

from matplotlib.figure import Figure

from benchmarks.measuring import Folders, Row, pretraining
from benchmarks.training_runs import prepared
from pert_jax.data import pipeline
from pert_jax.tools.plan.planning import plan
from pert_jax.pretraining.setup import PretrainingSetup
from pert_jax.runtime import storage

_CHIPS = (4, 8, 16, 32, 64, 128, 256)
_CONFIGS = ("base", "base:fast", "base:modern", "large")
_TOKENS_PER_BATCH, _BATCHES = 53_248, 100  # A host's quarter of base's batch


def rows(folders: Folders) -> Iterator[Row]:
    """It also draws slices.svg."""
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(_CHIPS, [chips / _CHIPS[0] for chips in _CHIPS], ":", color="grey", label="ideal")
    for name in _CONFIGS:
        days = [plan(pretraining(name, {}), f"v5e-{chips}")["estimated_days"] for chips in _CHIPS]
        axes.plot(_CHIPS, [days[0] / each for each in days], "o-", markersize=4, label=name)
        yield Row(
            f"{name} on 256 v5e chips beside 4", "days", days[-1], days[0], details={"days": days}
        )
    axes.set(xscale="log", yscale="log", xlabel="v5e chips", ylabel="Estimated speed, over 4 chips")
    axes.set_xticks(_CHIPS, map(str, _CHIPS))
    axes.set_yticks([1, 4, 16, 64], ["1", "4", "16", "64"])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(folders.work / "slices.svg", metadata={"Date": None, "Creator": None})


def feeding_rows(folders: Folders) -> Iterator[Row]:
    """By the process's CPU time, so that it holds for a core however many there are."""
    for objective, length in itertools.product(("perlm", "perlm+mlm"), (16, 512)):
        keys = {
            "objective": objective,
            "data.source": prepared(folders, "en"),
            "data.seq_len": length,
        }
        setup, size = PretrainingSetup(pretraining("base", keys)), _TOKENS_PER_BATCH // length
        corpus = setup.corpus(None, storage.path(folders.work / "feeding"))
        corrupt = setup.corruption(corpus.tokenizer())
        batches = pipeline.training_batches(corpus.full_length, corrupt, 0, size, 0, slice(0, size))
        with contextlib.closing(batches):
            next(batches)
            started = time.process_time()
            tokens = sum(each["input_ids"].size for each in itertools.islice(batches, _BATCHES))
            speed = tokens / (time.process_time() - started)
        yield Row(f"{objective} at length {length}", "tokens per core-second", speed)
