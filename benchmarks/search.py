"""Search on SciFact: what hard negatives add, and a training step beside sentence-transformers'."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import pert_jax
from benchmarks.measuring import BERT_TINY, EMBEDDER, RERANKER, Folders, Row
from benchmarks.training_runs import fine_tuned, seeds_row
from pert_jax.data.workers import core_count
from pert_jax.finetuning.search.files import Texts
from pert_jax.finetuning.tasks import TASKS
from pert_jax.settings.finetuning import TaskOptions

_MODELS = {"embed": (EMBEDDER, 32), "rerank": (RERANKER, 8)}  # With their default batches
_STEPS, _PAIRS = 5, 40_000
# getrusage would count the memory of this process too, from before the child began.
_EVALUATE = """
import re, sys, time
from pert_jax.__main__ import dispatch
dispatch(["evaluate", *sys.argv[1:]])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], time.process_time())
"""


def negative_rows(folders: Folders) -> Iterator[Row]:
    """SciFact has no dev queries, so the runs are scored on its test queries, once at the end."""
    data = str(folders.data / "retrieval/scifact")
    keys: dict[str, Any] = {
        "init_from": BERT_TINY,
        "data.train": data,
        "data.eval": data,
        "data.seq_len": 128,
    }
    keys |= {"repeats": 3, "train.epochs": 4, "train.eval_every": 1000}

    def scores(name: str, changes: dict[str, int]) -> list[float]:
        results = fine_tuned("embed", keys | changes, folders.work / f"negatives-{name}")
        return [each["ndcg_at_10"] for each in results["runs"]]

    mined = scores("1", {"data.negatives": 1})
    # A negative nearly doubles a step's tokens.
    for name, title, changes in (("0", "steps", {}), ("longer", "tokens", {"train.epochs": 7})):
        measure = f"BERT-Tiny with a hard negative and without, at equal {title}"
        yield seeds_row(measure, "ndcg_at_10", mined, scores(name, changes))


def step_rows(folders: Folders) -> Iterator[Row]:
    """Both sides take the same rows, one after the other. The first step is not timed."""
    for task, (model, size) in _MODELS.items():
        rows = TASKS[task].read(str(folders.data / "retrieval/scifact"), TaskOptions(), "train")
        rows = TASKS[task].with_context(rows[: size * _STEPS], TaskOptions(), True)
        yield Row(
            f"A step of {task}",
            "s",
            _our_step(task, rows),
            _their_step(task, rows),
            details={"model": model},
        )


def memory_rows(folders: Folders) -> Iterator[Row]:
    """Each pair is twelve words from Wikipedia, cut in half."""
    text = (folders.corpus("en") / "wikipedia-00.txt").read_text(encoding="utf-8").split()
    parts = [" ".join(text[start : start + 6]) for start in range(0, 12 * _PAIRS, 6)]
    file = _written(
        folders.work / "many-pairs.jsonl", map(Texts, zip(parts[::2], parts[1::2], strict=True))
    )
    output = subprocess.check_output([sys.executable, "-c", _EVALUATE, _MODELS["embed"][0], file])
    kilobytes, seconds = map(float, output.splitlines()[-1].split())
    yield Row(
        f"evaluate on {_PAIRS:,} pairs", "GB", kilobytes * 1024 / 1e9, details={"CPU s": seconds}
    )


def _written(file: Path, rows: Any) -> Path:
    records = ({"query": x.texts[0], "pos": x.texts[1], "neg": x.texts[2:]} for x in rows)
    file.write_text("".join(json.dumps(each) + "\n" for each in records))
    return file


def _our_step(task: str, rows: Sequence[Texts]) -> float:
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        files = {"train": rows, "eval": [Texts(("one", "two", "three"))]}
        keys: dict[str, Any] = {
            f"data.{k}": _written(Path(folder, f"{k}.jsonl"), x) for k, x in files.items()
        }
        keys |= {"init_from": _MODELS[task][0], "train.steps": _STEPS, "train.log_every": 1}
        pert_jax.run(task, f"{folder}/run", keys, [lambda *_: ends.append(time.perf_counter())])
    # The first call follows the starting model's scores, and the last the trained one's.
    return float(np.diff(ends[1:-1]).mean())


def _their_step(task: str, rows: Sequence[Texts]) -> float:
    import sentence_transformers
    import torch

    torch.set_num_threads(core_count())
    (name, size), ends = _MODELS[task], []
    loss: Callable[[Sequence[Texts]], Any]
    if task == "embed":
        model: Any = sentence_transformers.SentenceTransformer(name, device="cpu")
        ranking = sentence_transformers.sentence_transformer.losses.MultipleNegativesRankingLoss(
            model
        )

        def loss(batch: Sequence[Texts]) -> Any:
            return ranking([model.preprocess([x.texts[n] for x in batch]) for n in (0, 1)], None)
    else:
        model = sentence_transformers.CrossEncoder(name, device="cpu")
        listwise = sentence_transformers.cross_encoder.losses.ListNetLoss(model)

        def loss(batch: Sequence[Texts]) -> Any:
            labels = [torch.eye(len(x.texts) - 1)[0] for x in batch]
            return listwise(
                ([x.texts[0] for x in batch], [list(x.texts[1:]) for x in batch]), labels
            )

    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)
    for start in range(0, size * (_STEPS - 1), size):
        optimizer.zero_grad()
        loss(rows[start : start + size]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        ends.append(time.perf_counter())
    return float(np.diff(ends).mean())
