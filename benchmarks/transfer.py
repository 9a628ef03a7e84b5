"""Fine-tuning after the fast recipe and after the paper's, given equal pretraining time."""

import functools
from collections.abc import Iterator

from benchmarks.measuring import Folders, Row, finetuning, remembered
from benchmarks.time_to_loss import PAPER_STEPS, Case
from pert_jax.finetuning.run import finetune
from pert_jax.runtime import storage

_SETS = {  # The task, its files, its score, and its keys
    "ChnSentiCorp": (
        "classify",
        ("classification/chnsenticorp/train.tsv", "classification/chnsenticorp/dev.tsv"),
        "accuracy",
        {"data.seq_len": 64, "train.steps": 200},
    ),
    "People's Daily": (
        "ner",
        ("ner/peopledaily/train.txt", "ner/peopledaily/dev.txt"),
        "f1",
        {"data.seq_len": 64, "train.steps": 200, "data.max_train_examples": 6400},
    ),
}
_SHARED = {"repeats": 3, "model.dropout": 0, "train.optimizer": "muon", "train.learning_rate": 1e-3}
_SHARED |= {"train.microbatch_size": 64, "data.max_eval_examples": 2000}


def rows(folders: Folders) -> Iterator[Row]:
    case, paper_steps = Case(folders, "zh", seeds=1), PAPER_STEPS

    def equal_steps() -> int:
        ours, theirs = case.step_seconds()
        return int(paper_steps * theirs / ours) // 100 * 100

    # Kept, so that a resumed benchmark finds the run that it started.
    steps = remembered(folders.work / "equal-steps.json", equal_steps)
    rate = case.best_rate("paper", paper_steps)  # For both: the fast recipe gets no tuning.
    runs = ("fast", steps, rate, 0), ("paper", paper_steps, rate, 0)
    for name, (task, (train, dev), score, keys) in _SETS.items():
        files = {"data.train": folders.data / train, "data.eval": folders.data / dev}
        results = []
        for run in runs:
            case.loss(*run)
            given = {**files, **keys, **_SHARED, "init_from": case.folder(*run)}
            settings = finetuning(task, given)
            folder = f"{case.folder(*run)}-{task}"
            work = functools.partial(finetune, settings, storage.path(folder))
            results.append(remembered(folders.work / f"{folder}.json", work))
        ours, theirs = (each["mean"][score] for each in results)
        details = {"fast_steps": steps, "std": [each["std"][score] for each in results]}
        yield Row(f"{name} after equal pretraining time", score, ours, theirs, True, details)
