"""Fine-tuning after each recipe, with the same pretraining time and the same fine-tuning."""

import functools
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import Folders, Row, overrides, remembered
from benchmarks.time_to_loss import PAPER_STEPS, Case
from pert_jax import config, storage
from pert_jax.tasks.finetune_settings import FinetuneSettings
from pert_jax.workflows.finetuning import finetune

_TASKS = {  # Training and dev files, and the score
    "ner": ("ner/peopledaily/dev.txt", "", "f1"),
    "word_order": ("corpus/zh/cmrc2018-train-contexts-00.txt", "", "f1"),
    "classify": (*(f"classification/chnsenticorp/{x}.tsv" for x in ("train", "dev")), "accuracy"),
}
_BUDGET = {"train.steps": 300, "train.learning_rate": 1e-3, "data.seq_len": 64, "repeats": 2}


def rows(folders: Folders) -> Iterator[Row]:
    case, models = Case(folders, "tiny", "zh", seeds=1), {}
    # Four fifths of the steps, which is no more time: a step with Muon takes a little longer.
    for recipe, tuned_at, steps in (
        ("fast", PAPER_STEPS // 8, PAPER_STEPS * 4 // 5),
        ("paper", PAPER_STEPS, PAPER_STEPS),
    ):
        run = (recipe, steps, case.best_rate(recipe, tuned_at), 0)
        case.loss(*run)
        models[recipe] = case.folder(*run)
    for task, (train, dev, score) in _TASKS.items():
        scores = {}
        for recipe, model in models.items():
            keys = {"data.train": folders.data / train, "data.eval": dev and folders.data / dev}
            given = overrides({**_BUDGET, **keys, "init_from": model, "train.eval_every": 300})
            folder = folders.work / f"transfer-{task}-{recipe}"
            settings = config.load(FinetuneSettings, task, given)
            work = functools.partial(finetune, settings, storage.path(folder))
            scores[recipe] = [
                run[score] for run in remembered(Path(f"{folder}.json"), work)["runs"]
            ]
        ours, theirs = map(statistics.mean, scores.values())
        yield Row(f"Fine-tuned on {task}", score, ours, theirs, True, scores)
