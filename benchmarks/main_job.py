"""`base:fast` from raw text to an export, on two devices, narrowed until a CPU can train it."""

import os
import subprocess
import sys
from collections.abc import Iterator

import numpy as np
import transformers

import pert_jax
from benchmarks.measuring import Folders, Row, overrides
from pert_jax.errors import PertError
from pert_jax.runtime import storage
from pert_jax.training.metrics import read_metrics

# The depth, the length, the stages, Muon and FSDP are the config's own.
_KEYS = {"model.hidden": 64, "model.heads": 2, "data.vocab_size": 4096, "eval_rows": 128}
_KEYS |= {"train.batch_size": 4, "train.steps": 700, "train.checkpoint_every": 200}
_RECIPE = {"train.dtype": "bfloat16", "train.learning_rate": 1e-3, "train.warmup": 0.05}
_TEXT = "The model that transformers loads is the one that was trained."


def rows(folders: Folders) -> Iterator[Row]:
    run, export = folders.work / "main-job", folders.work / "main-job-export"
    keys = overrides(
        {**_KEYS, **_RECIPE, "objective": "perlm", "data.source": folders.corpus("en")}
    )
    _command("train", "--config=base:fast", f"--workdir={run}", *keys)
    _command("export", str(run), str(export), "--overwrite")

    inputs = transformers.AutoTokenizer.from_pretrained(export)(_TEXT, return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(export)(**inputs).last_hidden_state[0]
    difference = np.abs(pert_jax.load(run).encode([_TEXT])[0] - theirs.detach().numpy()).max()
    if not difference < 1e-3:
        raise PertError(f"The export's hidden states differ from the run's by {difference:.2g}.")
    last = read_metrics(storage.path(run))[-1]
    scores = last["eval/moved_accuracy"], last["eval/chance_accuracy"]
    details = {"difference from transformers": float(difference)}
    yield Row("Moved accuracy of 12 x 64 beside chance", "share", *scores, True, details)


def _command(*arguments: str) -> None:
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-m", "pert_jax", *arguments], env=environment, check=True)
