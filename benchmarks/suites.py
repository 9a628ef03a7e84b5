"""`compare` on the data folder's tasks. It resumes, so benchmarks can share its fine-tunings."""

import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measuring import STSB_COLUMNS, Folders, Row, passages
from benchmarks.training_runs import seeds_row
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import RESULTS_FILE
from pert_jax.tools.compare.running import compare
from pert_jax.tools.compare.suites import KEYS_FILE


@dataclasses.dataclass(frozen=True)
class _DataSet:
    task: str
    train: str
    dev: str
    keys: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def copy(self, data: Path, home: Path) -> None:
        home.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(data / self.train, home / f"train{Path(self.train).suffix}")
        if self.task == "word_order":  # Errors are made in passages that no corpus here has.
            (home / "dev.txt").write_text("\n\n".join(passages(data / self.dev)), encoding="utf-8")
        else:
            shutil.copyfile(data / self.dev, home / f"dev{Path(self.dev).suffix}")


def _files(task: str, pattern: str, train: str, dev: str, keys: Mapping[str, Any]) -> _DataSet:
    return _DataSet(task, pattern.format(train), pattern.format(dev), keys)


def _classified(pattern: str, score: str = "accuracy", train: str = "train") -> _DataSet:
    return _files("classify", f"classification/{pattern}", train, "dev", {"best_score": score})


_DATA_SETS = {
    "stsb": _files("regress", "regression/stsb/stsb-en-{}.csv", "train", "dev", STSB_COLUMNS),
    "qnli": _classified("qnli-sample/{}.jsonl"),
    "sst2": _classified("sst2/{}.tsv"),
    "wnut17": _files("ner", "ner/wnut17/{}.conll", "wnut17train", "emerging.dev", {}),
    "cola": _classified("cola/{}.jsonl", "matthews"),
    "mrpc": _classified("mrpc/{}.tsv"),
    "qqp": _classified("qqp-sample/{}.jsonl"),
    "mnli": _classified("mnli-sample/{}.jsonl"),
    "rte": _classified("rte/{}.tsv"),
    "order": _DataSet("word_order", "corpus/en/wikipedia-09.txt", "qa/xquad/xquad.en.json"),
    "stsb-zh": _files(
        "regress", "regression/stsb-zh/STS-B.{}.data", "train", "valid", STSB_COLUMNS
    ),
    "ocnli": _classified("ocnli/{}.json", train="train.10k"),
    "peopledaily": _files("ner", "ner/peopledaily/{}.txt", "train", "dev", {}),
    "order-zh": _DataSet(
        "word_order", "corpus/zh/wikipedia-02.txt", "qa/cmrc2018/cmrc2018_dev.json"
    ),
}
TUNING_TASKS = ("stsb", "qnli", "sst2", "wnut17")
TEST_TASKS = ("cola", "mrpc", "qqp", "mnli", "rte")  # No choice in a recipe may look at these.

Entry = dict[str, Any]  # A model's part of results.json


def compared(
    folders: Folders,
    name: str,
    models: Sequence[storage.PathLike],
    tasks: Sequence[str],
    keys: Mapping[str, Any],
    seeds: int = 3,
) -> list[Entry]:
    """Returns an entry for each model. The fine-tunings stay in the folder `name`."""
    suite, out = folders.work / "suites" / "+".join(tasks), storage.path(folders.work / name)
    for task in tasks:
        _DATA_SETS[task].copy(folders.data, suite / _DATA_SETS[task].task / task)
    storage.write_json(storage.path(suite / KEYS_FILE), {x: _DATA_SETS[x].keys for x in tasks})
    say(compare(list(map(str, models)), str(suite), seeds, keys, out))
    entries = storage.read_json(out / RESULTS_FILE)["models"]
    return [entries[str(model)] for model in models]


def task_rows(title: str, ours: Entry, peer: Entry) -> Iterator[Row]:
    for name, own in ours["tasks"].items():
        values = own["values"], peer["tasks"][name]["values"]
        yield seeds_row(f"{title}: {name}", own["score"], *values)
    yield seeds_row(f"{title}: average", "mean", ours["average_by_seed"], peer["average_by_seed"])
