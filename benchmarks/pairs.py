"""Tasks with two texts, for tiny models with and without the matching loss, beside BERT-Tiny."""

import shutil
from collections.abc import Iterator

from benchmarks.measuring import BERT_TINY, STSB_COLUMNS, Folders, Row
from benchmarks.training_runs import seeds_row, short_run
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import RESULTS_FILE
from pert_jax.tools.compare.running import compare
from pert_jax.tools.compare.suites import KEYS_FILE

_FILES = {  # By their places in the suite
    "regress/stsb/train.csv": "regression/stsb/stsb-en-train.csv",
    "regress/stsb/dev.csv": "regression/stsb/stsb-en-dev.csv",
    "classify/qnli/train.jsonl": "classification/qnli-sample/train.jsonl",
    "classify/qnli/dev.jsonl": "classification/qnli-sample/dev.jsonl",
}
_SHORT = {"train.steps": 180, "train.eval_every": 180, "train.learning_rate": 6e-4}
_SHORT |= {"data.seq_len": 64, "model.dropout": 0}


def rows(folders: Folders) -> Iterator[Row]:
    suite, out = storage.path(folders.work / "pairs-suite"), storage.path(folders.work / "pairs")
    for place, source in _FILES.items():
        (suite / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folders.data / source, suite / place)
    storage.write_json(suite / KEYS_FILE, {"stsb": STSB_COLUMNS})
    runs = {
        name: [str(short_run(folders, name, keys)) for keys in ({}, {"matching.weight": 0})]
        for name in ("tiny:fast", "tiny:modern")
    }
    models = [*(run for both in runs.values() for run in both), BERT_TINY]
    say(compare(models, str(suite), 3, _SHORT, out))
    results = storage.read_json(out / RESULTS_FILE)["models"]
    for name, both in runs.items():
        for task in results[BERT_TINY]["tasks"]:
            ours, peer = (results[run]["tasks"][task] for run in both)
            title = f"{name} on {task}, with matching and without"
            yield seeds_row(title, ours["score"], ours["values"], peer["values"])
