"""Small encoders beside BERT-Tiny: with and without the matching loss, and `laptop`."""

import shutil
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.measuring import BERT_TINY, STSB_COLUMNS, Folders, Row
from benchmarks.training_runs import final_scores, seeds_row, short_run
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import RESULTS_FILE
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tools.compare.running import compare
from pert_jax.tools.compare.suites import KEYS_FILE

_PAIRS = {  # By their places in the suite
    "regress/stsb/train.csv": "regression/stsb/stsb-en-train.csv",
    "regress/stsb/dev.csv": "regression/stsb/stsb-en-dev.csv",
    "classify/qnli/train.jsonl": "classification/qnli-sample/train.jsonl",
    "classify/qnli/dev.jsonl": "classification/qnli-sample/dev.jsonl",
}
_SINGLE_TEXTS = {
    "classify/sst2/train.tsv": "classification/sst2/train.tsv",
    "classify/sst2/dev.tsv": "classification/sst2/dev.tsv",
    "ner/wnut17/train.conll": "ner/wnut17/wnut17train.conll",
    "ner/wnut17/dev.conll": "ner/wnut17/emerging.dev.conll",
}
_SHORT = {"train.steps": 180, "train.eval_every": 180, "train.learning_rate": 6e-4}
_SHORT |= {"data.seq_len": 64, "model.dropout": 0}


def matching_rows(folders: Folders) -> Iterator[Row]:
    runs = {
        name: [str(short_run(folders, name, keys)) for keys in ({}, {"matching.weight": 0})]
        for name in ("tiny:fast", "tiny:modern")
    }
    models = [*(run for both in runs.values() for run in both), BERT_TINY]
    results = _compared(folders, "pairs", _PAIRS, models, seeds=3)
    for name, both in runs.items():
        for task in results[BERT_TINY]["tasks"]:
            ours, peer = (results[run]["tasks"][task] for run in both)
            title = f"{name} on {task}, with matching and without"
            yield seeds_row(title, ours["score"], ours["values"], peer["values"])


def laptop_rows(folders: Folders) -> Iterator[Row]:
    """It trains for a twelfth of the config's steps."""
    keys = {"data.source": f"{folders.corpus('en')}*/*", "train.steps": 1400}
    run = str(folders.work / "laptop-run")
    last = final_scores(load_settings(PretrainSettings, "laptop", keys), run)
    yield Row("laptop's training", "tokens/s", last["tokens_per_second"])
    results = _compared(folders, "laptop", _PAIRS | _SINGLE_TEXTS, [run, BERT_TINY], seeds=1)
    for task, peer in results[BERT_TINY]["tasks"].items():
        ours = results[run]["tasks"][task]
        yield Row(f"laptop on {task}", ours["score"], ours["mean"], peer["mean"], True)


def _compared(
    folders: Folders, name: str, files: Mapping[str, str], models: list[str], seeds: int
) -> dict[str, Any]:
    suite, out = storage.path(folders.work / f"{name}-suite"), storage.path(folders.work / name)
    for place, source in files.items():
        (suite / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folders.data / source, suite / place)
    storage.write_json(suite / KEYS_FILE, {"stsb": STSB_COLUMNS})
    say(compare(models, str(suite), seeds, _SHORT, out))
    return storage.read_json(out / RESULTS_FILE)["models"]
