"""A corpus, a vocabulary and a config that train in seconds, and ways to run commands on them."""

import contextlib
import functools
import io
import json
import os
import random
import shutil
import string
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from forking import Forked

from pert_jax.__main__ import dispatch
from pert_jax.formats.opening import open_model
from pert_jax.runtime import storage
from pert_jax.runtime.command import split_overrides
from pert_jax.runtime.run_layout import saved_steps
from pert_jax.tokenization.tokenizer import SPECIAL_TOKENS
from pert_jax.training import loop

ROOT = Path(__file__).resolve().parents[1]
INPUTS = ROOT / "tests/inputs"  # Small files as other tools write them
FRESH = ("env",)
CHINESE = ["我喜欢吃苹果。", "今天天气很好。", "语言模型可以学习词语的顺序。", "他在北京大学工作。"]
CHOICES = [
    ["The", "A", "One", "That"],
    ["old", "small", "red", "quiet"],
    ["cat", "dog", "bird", "child"],
    ["sees", "follows", "likes", "paints"],
    ["my", "your", "their"],
    ["house", "garden", "river", "playing"],
]


def sentence(rng):
    return " ".join(rng.choice(words) for words in CHOICES) + "."


def corpus_text(documents=40, seed=0):
    rng = random.Random(seed)

    def line():
        if rng.random() < 0.3:
            return "".join(rng.choices(CHINESE, k=2))
        return " ".join(sentence(rng) for _ in range(rng.randint(1, 3)))

    return "\n\n".join(f"{line()}\n{line()}" for _ in range(documents)) + "\n"


def write_vocabulary(file, reverse=False):
    letters = string.ascii_lowercase + string.digits
    entries = [word.lower() for words in CHOICES for word in words if word != "playing"]
    entries += [*"".join(CHINESE), *"哈用拍照", *letters, *(f"##{each}" for each in letters)]
    entries = list(dict.fromkeys([*entries, *string.punctuation, "play", "##ing"]))
    lines = [*SPECIAL_TOKENS, *(reversed(entries) if reverse else entries)]
    file.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return file


def flags(**keys):
    """`train__steps=3` is `--config.train.steps=3`."""
    return [f"--config.{name.replace('__', '.')}={value}" for name, value in keys.items()]


def overrides(arguments):
    """What a command makes of these flags."""
    found, rest = split_overrides([str(each) for each in arguments])
    assert not rest
    return found


def run(*arguments):
    """Runs a command in this process, and returns its stdout. Failures are raised."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        dispatch([str(argument) for argument in arguments])
    return stdout.getvalue()


class Process:
    """A command in a process of its own, with stdout and stderr in `log`.

    It is forked, unless it is a script or has a `launcher`.
    `FRESH` is the launcher for a test of start-up.
    """

    def __init__(self, log, *arguments, python=("-m", "pert_jax"), launcher=(), **environment):
        self.log, arguments = log, [*python, *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"} | environment
        with open(log, "wb") as output:
            if not launcher and python[0] in ("-m", "-c"):
                self.process = Forked(arguments, environment, log)
                return
            self.process = subprocess.Popen(
                [*launcher, sys.executable, *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self.log.read_text(encoding="utf-8", errors="replace")

    def wait_until(self, condition):
        deadline = time.monotonic() + 240
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise AssertionError(self.output)
            time.sleep(0.002)

    def expect(self, code=0):
        try:
            assert self.process.wait(300) == code, self.output
        finally:
            self.process.kill()
        return self.output


def metrics(folder):
    """The rows of metrics.jsonl, without the timings."""
    file = storage.path(folder) / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    rows = map(json.loads, lines)
    return [{key: row[key] for key in row if key != "tokens_per_second"} for row in rows]


def weights(model, step=None):
    leaves = jax.tree.leaves(open_model(str(model), step).params)
    return np.concatenate([leaf.ravel() for leaf in leaves])


def steps_in(folder):
    return saved_steps(storage.path(folder) / "checkpoints")


def snapshot(folder):
    """Every entry under `folder`, with a file's content."""
    return {str(x.relative_to(folder)): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def before_each_step(monkeypatch, action):
    """`action(step, state)` may return another state for that step."""
    start_step = loop._start_step

    def act_and_start(run, batch):
        run.state = action(run.step + 1, run.state) or run.state
        return start_step(run, batch)

    monkeypatch.setattr(loop, "_start_step", act_and_start)


def poison(state):
    head = state.params["head"] | {"position_bias": state.params["head"]["position_bias"] * np.nan}
    return state._replace(params=state.params | {"head": head})


class Toy:
    def __init__(self, folder):
        self.folder = folder
        self.corpus = folder / "corpus.txt"
        self.corpus.write_text(corpus_text(), encoding="utf-8")
        self.vocabulary = write_vocabulary(folder / "vocab.txt")

    def keys(self, **changes):
        keys = {
            "data__source": self.corpus,
            "data__tokenizer": self.vocabulary,
            "data__seq_len": 32,
            "data__eval_fraction": 0.2,
            "model__layers": 2,
            "model__hidden": 32,
            "model__heads": 2,
            "model__dropout": 0.1,
            "train__steps": 20,
            "train__batch_size": 8,
            "train__log_every": 2,
            "train__eval_every": 10,
            "train__checkpoint_every": 7,
        }
        if changes.get("init_from"):  # It brings its own size.
            keys = {k: v for k, v in keys.items() if k == "model__dropout" or "model__" not in k}
        return {name.replace("__", "."): value for name, value in (keys | changes).items()}

    def config(self, **changes):
        return ["--config=tiny", *flags(**self.keys(**{"objective": "perlm"} | changes))]

    def train(self, workdir, **changes):
        return ["train", f"--workdir={workdir}", *self.config(**changes)]

    def unfinished(self, folder):
        """A copy of `run` that was killed between its checkpoints at 14 and 20."""
        return shutil.copytree(self.run, folder, ignore=shutil.ignore_patterns("20"))

    @functools.cached_property
    def run(self):
        """Twenty straight steps. Tests read this folder and never change it."""
        run(*self.train(self.folder / "run"))
        return self.folder / "run"
