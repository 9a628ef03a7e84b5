"""BERT-Tiny on scores of any size, and on classes of very different sizes."""

import csv
import json
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from benchmarks.measuring import Folders, Row
from benchmarks.training_runs import fine_tuned, seeds_row

_MODEL = "google/bert_uncased_L-2_H-128_A-2"
_SICK = {"train": "SICK_train.txt", "eval": "SICK_trial.txt", "test": "SICK_test_annotated.txt"}
_SCALES = {"as published": (1, 0), "times 20": (20, 0), "plus 1,000": (1, 1000)}


def scale_rows(folders: Folders) -> Iterator[Row]:
    found = {}
    for name, (factor, offset) in _SCALES.items():
        keys: dict[str, Any] = {"train.learning_rate": 3e-4, "train.epochs": 2}
        for split, file in _SICK.items():
            keys[f"data.{split}"] = copy = folders.work / f"sick-{factor}-{offset}-{split}.tsv"
            with (folders.data / "regression/sick" / file).open(encoding="utf-8") as lines:
                rows = list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]
            scaled = (f"{a}\t{b}\t{float(y) * factor + offset}\n" for _, a, b, y, _ in rows)
            copy.write_text("text\tpair\tscore\n" + "".join(scaled), encoding="utf-8")
        runs = _by_seed(folders, f"sick-{factor}-{offset}", "regress", keys, 3)
        found[name] = [each["test"]["spearman"] for each in runs]
    plain = found.pop("as published")
    for name, scores in found.items():
        yield seeds_row(f"SICK's test set with its scores {name}", "spearman", scores, plain)


def unbalanced_rows(folders: Folders) -> Iterator[Row]:
    home = folders.data / "classification/chemprot"
    keys: dict[str, Any] = {"data.train": home / "train.txt", "data.eval": home / "dev.txt"}
    keys |= {"data.test": home / "test.txt", "train.learning_rate": 5e-4, "data.seq_len": 128}
    keys["train.epochs"] = 3
    plain = _by_seed(folders, "chemprot", "classify", keys, 5)
    keys |= {"best_score": "f1", "data.class_weights": 0.5}
    weighted = _by_seed(folders, "chemprot-weighted", "classify", keys, 5)
    # As in scikit-learn, one prediction of a class that a set lacks adds a 0 to the mean.
    tested = {json.loads(line)["label"] for line in (home / "test.txt").read_bytes().splitlines()}
    measures: dict[str, Callable[[Any], float]] = {
        "dev set": lambda run: run["f1"],
        "test set": lambda run: run["test"]["f1"],
        "test set, over its own classes": lambda run: statistics.mean(
            run["test"][f"f1/{name}"] for name in tested
        ),
    }
    for name, score in measures.items():
        by_seed = list(map(score, weighted)), list(map(score, plain))
        yield seeds_row(f"With class weights, beside none: chemprot's {name}", "macro F1", *by_seed)


def _by_seed(
    folders: Folders, name: str, task: str, keys: Mapping[str, Any], seeds: int
) -> list[dict[str, Any]]:
    every = ({**keys, "init_from": _MODEL, "seed": seed} for seed in range(seeds))
    return [fine_tuned(task, each, folders.work / f"{name}-seed-{each['seed']}") for each in every]
