"""A training step and one long input, beside transformers, in float32 on the CPU."""

import subprocess
import sys
from collections.abc import Iterator

import numpy as np
import torch
import transformers

import pert_jax
from benchmarks.measuring import Folders, Row, pretraining
from benchmarks.our_step import our_step
from benchmarks.pytorch_step import pytorch_step
from pert_jax.data.workers import core_count
from pert_jax.errors import PertError
from pert_jax.reading.documents import Corpus
from pert_jax.runtime.stopwatch import alternate

_SIZES = {"tiny": (32, 30), "mini": (16, 9), "base": (2, 5)}  # The batch size and the rounds
_MODEL, _LENGTH, _ROUNDS = "answerdotai/ModernBERT-base", 8192, 2
# getrusage would count the memory of this process too, from before the child began.
_PEAK_MEMORY = f"""
import re, sys, pert_jax
pert_jax.load({_MODEL!r}).encode([sys.stdin.read()], truncate=True)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def step_rows(_: Folders) -> Iterator[Row]:
    torch.set_num_threads(core_count())
    for name, (batch_size, rounds) in _SIZES.items():
        settings = pretraining(name, {"train.batch_size": batch_size, "model.dropout": 0.1})
        steps = (build(settings, settings.data.vocab_size) for build in (our_step, pytorch_step))
        ours, theirs = alternate(rounds, *steps)
        measure = f"CPU step, {name}, {batch_size} x {settings.data.seq_len}"
        yield Row(measure, "ms", 1000 * ours, 1000 * theirs)


def long_input_rows(folders: Folders) -> Iterator[Row]:
    text = ""
    for document in Corpus(str(folders.corpus("en"))):
        if len(text := text + document) > 8 * _LENGTH:
            break
    child = [sys.executable, "-c", _PEAK_MEMORY]
    kilobytes = int(subprocess.check_output(child, input=text.encode()))
    yield Row("Peak memory of a process that loads it and encodes", "GB", kilobytes * 1024 / 1e9)

    ours, theirs = pert_jax.load(_MODEL), transformers.AutoModel.from_pretrained(_MODEL)
    tokenizer, states = transformers.AutoTokenizer.from_pretrained(_MODEL), {}

    def encode() -> None:
        (states["ours"],) = ours.encode([text], truncate=True)

    def encode_in_pytorch() -> None:
        with torch.inference_mode():
            inputs = tokenizer(text, truncation=True, return_tensors="pt")
            states["theirs"] = theirs(**inputs).last_hidden_state[0].numpy()

    seconds = alternate(_ROUNDS, encode, encode_in_pytorch)
    difference = np.abs(states["ours"] - states["theirs"]).max() / np.abs(states["theirs"]).max()
    if len(states["ours"]) != _LENGTH or not difference < 1e-3:
        raise PertError(f"The hidden states differ from transformers' by {difference:.2g}.")
    details = {"difference, of the largest value": float(difference)}
    yield Row(f"Encoding {_LENGTH:,} tokens", "s", seconds[0], seconds[1], details=details)
