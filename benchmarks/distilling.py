"""A 2 x 128 student of bert-base-chinese, beside `perlm+mlm` from scratch with its vocabulary."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.measuring import STSB_COLUMNS, Folders, Row, pretraining
from benchmarks.training_runs import final_scores, fine_tuned, seeds_row, tuned_rate
from pert_jax.runtime import storage
from pert_jax.training.metrics import read_metrics

_TEACHER, _STEPS, _RATE = "google-bert/bert-base-chinese", 600, 1.5e-3
_STUDENT_RATE = 3e-3
_SHARED = {"model.layers": 2, "model.hidden": 128, "model.heads": 4, "data.seq_len": 64}
_SHARED |= {"train.batch_size": 8, "train.steps": _STEPS, "train.eval_every": 0, "eval_rows": 128}
_SHARED |= {"train.checkpoint_every": 200}
_LONG_BATCH = 32  # This is `tiny`'s batch, which suits the longer run.
_TUNING = {"repeats": 3, "model.dropout": 0, "train.optimizer": "muon", "train.learning_rate": 1e-3}
_TUNING |= {"data.seq_len": 64, "train.steps": 200, "train.eval_every": 200}
_TUNING |= {"data.max_train_examples": 6400, "data.max_eval_examples": 2000}
_LONGER = {"train.steps": 300, "train.eval_every": 300}
_READING = {"data.seq_len": 128, "data.stride": 80, "data.max_question_tokens": 32}
_READING |= {"data.max_answer_tokens": 30, "train.batch_size": 16}
_READING |= {"data.max_train_examples": 2400, "data.max_eval_examples": 600}
_STS = "regression/stsb-zh/STS-B.train.data", "regression/stsb-zh/STS-B.valid.data"
_SENTIMENT = "classification/chnsenticorp/train.tsv", "classification/chnsenticorp/dev.tsv"
_CMRC = "qa/cmrc2018/cmrc2018_train.json", "qa/cmrc2018/cmrc2018_dev.json"
_SETS: dict[str, tuple[tuple[str, ...], str, dict[str, Any]]] = {  # By task: files, score and keys
    "classify": (_SENTIMENT, "accuracy", {}),
    "ner": (("ner/peopledaily/train.txt", "ner/peopledaily/dev.txt"), "f1", {}),
    "qa": (_CMRC, "f1", _LONGER | _READING),
    "regress": (_STS, "spearman", STSB_COLUMNS),
    "embed": (_STS, "spearman", STSB_COLUMNS | {"train.steps": 100}),
    "word_order": (("corpus/zh",), "f1", _LONGER | {"data.max_train_examples": 9600}),
}


def equal_token_rows(folders: Folders) -> Iterator[Row]:
    return _rows(folders, "tokens")


def equal_time_rows(folders: Folders) -> Iterator[Row]:
    return _rows(folders, "time")


def _rows(folders: Folders, budget: str) -> Iterator[Row]:
    home, shared = folders.work / "distill", {**_SHARED, "data.source": folders.corpus("zh")}

    def trained(name: str, config: str, keys: Mapping[str, Any]) -> tuple[Path, float]:
        scores = final_scores(pretraining(config, {**shared, **keys}), home / name)
        return home / name, scores["eval/loss"]

    def scratch(rate: float, steps: int = _STEPS, batch_size: int = 8) -> tuple[Path, float]:
        keys = {"objective": "perlm+mlm", "data.tokenizer": _TEACHER, "train.learning_rate": rate}
        keys |= {"train.steps": steps, "train.batch_size": batch_size}
        return trained(f"scratch-{steps}-{rate:g}", "tiny:fast", keys)

    def equal_steps() -> int:
        timed, _ = scratch(_RATE, 100, _LONG_BATCH)
        speedup = _tokens_per_second(timed) / _tokens_per_second(student)
        return round(_STEPS * 8 / _LONG_BATCH * speedup)

    distilling = {"teacher": _TEACHER, "train.learning_rate": _STUDENT_RATE}
    student, _ = trained("student", "distill", distilling)
    if budget == "tokens":
        rival, _ = scratch(tuned_rate(lambda rate: scratch(rate)[1], _RATE))
    else:
        steps = storage.remembered(storage.path(home / "steps.json"), equal_steps)
        rival, _ = scratch(_RATE, steps, _LONG_BATCH)
    for task, (files, score, own) in _SETS.items():
        paths = zip(("data.train", "data.eval"), files, strict=False)
        given = _TUNING | own | {key: folders.data / file for key, file in paths}
        by_seed = []
        for start in (student, rival):
            found = fine_tuned(task, {**given, "init_from": start}, f"{start}-{task}")
            by_seed.append([run[score] for run in found["runs"]])
        yield seeds_row(f"{task} on {files[0]}, beside scratch at equal {budget}", score, *by_seed)


def _tokens_per_second(run: Path) -> float:
    return max(row.get("tokens_per_second", 0) for row in read_metrics(storage.path(run)))
