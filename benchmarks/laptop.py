"""`--config=laptop` from raw text, on tasks: beside BERT-Tiny, PyTorch, masking and tiny:modern."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import pytorch_mlm
from benchmarks.measuring import BERT_TINY, Folders, Row, pretraining
from benchmarks.suites import TEST_TASKS, TUNING_TASKS, compared, task_rows
from benchmarks.training_runs import final_scores, opened
from pert_jax.data.corpus import CORPUS_FOLDER
from pert_jax.data.workers import core_count
from pert_jax.formats.exporting import Export, export
from pert_jax.runtime import storage
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings

_PEER_SECONDS = 7200
_SHORT_STEPS = 1800
_GLUE = {"data.seq_len": 128}  # As in BERT's own fine-tunings
# The shorter comparisons give every model three epochs, on as many examples as the samples have.
_CAPPED = _GLUE | {"train.epochs": 3, "data.max_train_examples": 9000}
_CAPPED |= {"data.max_eval_examples": 3000}


def bert_tiny_rows(folders: Folders) -> Iterator[Row]:
    run, seconds = _from_raw_text(folders, "laptop-en", "en", {})
    yield Row("laptop, from raw text", "core-hours", seconds / 3600)
    ours, peer = compared(folders, "glue", [run, BERT_TINY], TUNING_TASKS + TEST_TASKS, _GLUE)
    yield from task_rows("laptop beside BERT-Tiny", ours, peer)


def pytorch_rows(folders: Folders) -> Iterator[Row]:
    run, seconds = _short_run(folders)
    peer, trained = _pytorch_peer(folders, run)
    yield Row("Pretraining", "core-minutes", seconds / 60, trained["seconds"] / 60, details=trained)
    tasks = TUNING_TASKS + TEST_TASKS
    ours, theirs = compared(folders, "capped", [run, peer], tasks, _CAPPED, seeds=1)
    yield from task_rows("A short laptop run beside PyTorch", ours, theirs)


def shuffling_rows(folders: Folders) -> Iterator[Row]:
    (both, seconds), (masking, masking_seconds) = (
        _short_run(folders, objective) for objective in ("perlm+mlm", "mlm")
    )
    yield Row("Pretraining", "core-minutes", seconds / 60, masking_seconds / 60)
    tasks = *TUNING_TASKS, "cola", "order"
    ours, peer = compared(folders, "capped", [both, masking], tasks, _CAPPED)
    yield from task_rows("perlm+mlm beside mlm", ours, peer)


def chinese_rows(folders: Folders) -> Iterator[Row]:
    return _beside_earlier_recipe(folders, {"laptop": 1200, "tiny:modern": 7000})


def long_chinese_rows(folders: Folders) -> Iterator[Row]:
    return _beside_earlier_recipe(folders, {"laptop": 4500})


def _beside_earlier_recipe(folders: Folders, steps_by_config: Mapping[str, int]) -> Iterator[Row]:
    """The peer's training steps alone take as long as the longest of our whole runs."""
    runs, times = {}, {}
    for config, steps in steps_by_config.items():
        name, keys = f"{config.replace(':', '-')}-zh-{steps}", {"train.steps": steps}
        runs[config], times[config] = _from_raw_text(folders, name, "zh", keys, config)

    def earlier(steps: int) -> tuple[Path, float]:
        keys = {"data.source": folders.corpus("zh"), "train.steps": steps}
        settings = pretraining("tiny:modern", keys | {"train.learning_rate": None})
        folder, tokens = folders.work / f"earlier-zh-{steps}", settings.data.seq_len * steps
        speed = final_scores(settings, folder)["tokens_per_second"] / core_count()
        return folder, tokens * settings.train.batch_size / speed

    peer, peer_seconds = earlier(math.ceil(200 * max(times.values()) / earlier(200)[1]))
    tasks = "stsb-zh", "ocnli", "peopledaily", "order-zh"
    *ours, theirs = compared(folders, "capped-zh", [*runs.values(), peer], tasks, _CAPPED)
    for (config, seconds), own in zip(times.items(), ours, strict=True):
        yield Row(f"Pretraining {config}", "core-minutes", seconds / 60, peer_seconds / 60)
        yield from task_rows(f"{config} beside the earlier tiny:modern", own, theirs)


def _short_run(folders: Folders, objective: str = "perlm+mlm") -> tuple[Path, float]:
    keys = {"train.steps": _SHORT_STEPS, "objective": objective}
    return _from_raw_text(folders, f"laptop-short-{objective}", "en", keys)


def _pytorch_peer(folders: Folders, run: Path) -> tuple[Path, dict[str, float]]:
    like, prepared = folders.work / f"{run.name}-export", storage.path(run / CORPUS_FOLDER)
    export(str(run), None, Export(storage.path(like), overwrite=True))
    corpus = opened(load_settings(PretrainSettings, "laptop", {"data.source": prepared}))
    return pytorch_mlm.pretrained(like, corpus, _PEER_SECONDS, folders.work / "pytorch-mlm")


def _from_raw_text(
    folders: Folders, name: str, language: str, keys: Mapping[str, Any], config: str = "laptop"
) -> tuple[Path, float]:
    """Returns a run and its CPU seconds, with those of its workers and of stopped attempts."""
    run, clock = folders.work / name, storage.path(folders.work / f"{name}-seconds.json")
    source = {"data.source": f"{folders.corpus(language)}*/*"}  # English has two folders.
    earlier = storage.read_json(clock) if clock.exists() else 0
    if Path(f"{run}.json").exists():  # A peer's length follows this time, so it must not creep.
        return run, earlier
    started = sum(os.times()[:4])
    try:
        final_scores(load_settings(PretrainSettings, config, source | dict(keys)), run)
    finally:
        storage.write_json(clock, seconds := earlier + sum(os.times()[:4]) - started)
    return run, seconds
