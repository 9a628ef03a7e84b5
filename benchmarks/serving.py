"""Embeddings beside sentence-transformers' own trainer, and an int8 ONNX file beside PyTorch."""

import csv
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import numpy as np
import onnxruntime
import scipy
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import losses

import pert_jax
from benchmarks.measuring import BERT_TINY, STSB_COLUMNS, Folders, Row
from pert_jax.data.workers import core_count
from pert_jax.formats.exporting import Export, export
from pert_jax.runtime import storage

_SEEDS, _RATE, _BATCH, _EPOCHS, _LENGTH = 3, 3e-4, 32, 1, 128
_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def trainer_rows(folders: Folders) -> Iterator[Row]:
    """Both train CoSENT on STS-B. They take turns, and the first step is not timed."""
    torch.set_num_threads(core_count())
    train, test = (
        str(folders.data / f"regression/stsb/stsb-en-{x}.csv") for x in ("train", "test")
    )
    found = [[side(train, test, seed) for side in (_ours, _theirs)] for seed in range(_SEEDS)]
    for index, (measure, unit) in enumerate((("STS-B test", "spearman"), ("A step", "seconds"))):
        ours, peer = ([each[side][index] for each in found] for side in (0, 1))
        means = statistics.mean(ours), statistics.mean(peer)
        yield Row(f"{measure}, BERT-Tiny", unit, *means, not index, {"ours": ours, "peer": peer})


def int8_rows(folders: Folders) -> Iterator[Row]:
    """Each sentence is timed alone in both, in turn, from ids to logits."""
    out = folders.work / "sst2-onnx"
    export(_SST2, None, Export(storage.path(out), "onnx", overwrite=True, int8=True))
    torch.set_num_threads(core_count())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = core_count()
    # Idle threads that spin would slow the peer down.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(out / "onnx/model_quantized.onnx", options)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(_SST2).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(_SST2)
    lines = (folders.data / "classification/sst2/dev.tsv").read_text(encoding="utf-8").splitlines()
    seconds, right = np.zeros(2), np.zeros(2)
    for text, label in (line.split("\t") for line in lines[1:]):
        ids = np.array([tokenizer.encode(text)])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        tensors = {name: torch.from_numpy(each) for name, each in feed.items()}
        sides: list[Callable[[], Any]] = [
            functools.partial(session.run, None, feed),
            functools.partial(torch.inference_mode()(model), **tensors),
        ]
        for side, serve in enumerate(sides):
            started = time.perf_counter()
            logits = serve()[0]
            seconds[side] += time.perf_counter() - started
            right[side] += int(logits.argmax()) == int(label)
    accuracy, delay = right / len(lines[1:]), 1000 * seconds / len(lines[1:])
    yield Row("SST-2 dev, int8 beside PyTorch", "accuracy", accuracy[0], accuracy[1], True)
    yield Row("One sentence, int8 beside PyTorch", "ms", delay[0], delay[1])


def _ours(train: str, test: str, seed: int) -> tuple[float, float]:
    keys = {"data.train": train, "data.eval": test, "data.seq_len": _LENGTH, **STSB_COLUMNS}
    keys |= {"init_from": BERT_TINY, "seed": seed, "train.learning_rate": _RATE}
    keys |= {"train.epochs": _EPOCHS, "train.batch_size": _BATCH, "train.log_every": 1}
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        results = pert_jax.run("embed", folder, keys, [lambda *_: ends.append(time.perf_counter())])
    # The first call follows the starting model's scores, and the last the trained one's.
    return results["spearman"], float(np.diff(ends[1:-1]).mean())


def _theirs(train: str, test: str, seed: int) -> tuple[float, float]:
    def columns(file: str) -> dict[str, list[Any]]:
        with open(file, encoding="utf-8", newline="") as lines:
            first, second, scores = zip(*csv.reader(lines), strict=True)
        return {"first": list(first), "second": list(second), "score": list(map(float, scores))}

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    model = sentence_transformers.SentenceTransformer(BERT_TINY, device="cpu")
    model.max_seq_length = _LENGTH
    with tempfile.TemporaryDirectory() as folder:
        arguments = sentence_transformers.SentenceTransformerTrainingArguments(
            folder,
            num_train_epochs=_EPOCHS,
            per_device_train_batch_size=_BATCH,
            learning_rate=_RATE,
            warmup_steps=0.1,
            weight_decay=0.01,
            adam_epsilon=1e-6,
            seed=seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        pairs, loss = datasets.Dataset.from_dict(columns(train)), losses.CoSENTLoss(model)
        sentence_transformers.SentenceTransformerTrainer(
            model, arguments, pairs, loss=loss, callbacks=[Clock()]
        ).train()
    first, second, gold = columns(test).values()
    cosines = model.similarity_pairwise(model.encode(first), model.encode(second))
    return float(scipy.stats.spearmanr(gold, cosines).statistic), float(np.diff(ends).mean())
