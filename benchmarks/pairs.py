"""Tiny encoders on tasks with two texts, with and without the matching loss, beside BERT-Tiny."""

from collections.abc import Iterator

from benchmarks.measuring import BERT_TINY, WITHOUT_COUNTS, Folders, Row
from benchmarks.suites import compared, task_rows
from benchmarks.training_runs import short_run

_SHORT = {"train.steps": 180, "train.eval_every": 180, "train.learning_rate": 6e-4}
_SHORT |= {"data.seq_len": 64, "model.dropout": 0}


def rows(folders: Folders) -> Iterator[Row]:
    for name in ("tiny:fast", "tiny:modern"):
        runs = [
            short_run(folders, name, WITHOUT_COUNTS | keys) for keys in ({}, {"matching.weight": 0})
        ]
        ours, without, _ = compared(folders, "pairs", [*runs, BERT_TINY], ("stsb", "qnli"), _SHORT)
        yield from task_rows(f"{name}, with matching and without", ours, without)
