"""What wrote each release's two files here. To write them again, in a checkout of that commit:

PYTHONPATH=.:tests python PATH/TO/released_commands.py COMMIT
"""

import contextlib
import dataclasses
import io
import json
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from flax import traverse_util
from toy_runs import CHOICES, corpus_text, flags, run, write_vocabulary

import pert_jax
from pert_jax import config
from pert_jax.__main__ import COMMANDS, dispatch

FIRST, SECOND, THIRD = RELEASES = "a446246", "8a54b13", "3fa7519"
HERE = Path(__file__).resolve().parent
SIZES, TASKS = ("tiny", "mini", "base", "large"), ("classify", "ner", "qa", "word_order")
TEXTS = ["The old cat sees my house.", "我喜欢吃苹果。"]
OWN_CONFIG = """
from pert_jax.config import apply_variant, pretraining_config

def get_config():
    config = pretraining_config()
    config.train.update(steps=6, batch_size=2)
    return apply_variant(config, "fast", fast_learning_rate=4e-3)
"""
_MODEL = flags(model__layers=2, model__hidden=16, model__heads=2, data__eval_fraction=0.2)
_BRIEF = [*_MODEL, *flags(data__source="prepared", train__log_every=1, train__checkpoint_every=3)]
_LONG = flags(data__seq_len=128)
_SIX_STEPS = flags(train__steps=6, train__batch_size=2)
_PETS = {"data__train": "pets.tsv", "data__eval": "pets.tsv", "train__steps": 4}
_RAW = flags(data__source="corpus.txt", data__tokenizer="vocab.txt")

PREPARE = ["prepare", "--config=tiny", "--out=prepared", *_MODEL, *_RAW]
UNFINISHED = {  # Each is stored as it was at step 3, with its log up to step 6.
    "tiny": ["train", "--config=tiny", "--workdir=tiny", *_BRIEF, *_SIX_STEPS],
    "fast": ["train", "--config=tiny:fast", "--workdir=fast", *_BRIEF, *_SIX_STEPS, *_LONG],
    "own": ["train", "--config=own.py", "--workdir=own", *_BRIEF, *_LONG],
}
FINETUNE = ["finetune", "--config=classify", "--workdir=tuned", *flags(init_from="tiny", **_PETS)]
_HALTED = {"init_from": "tiny", "train__steps": 6, "train__checkpoint_every": 3}
_HALTED |= {"train__eval_every": 3, "train__log_every": 1, "train__batch_size": 4}
UNFINISHED_SINCE_SECOND = {  # Stored as the others are. The tasks hold their own dev data out.
    "both": [
        *("train", "--config=adapt", "--workdir=both", *_BRIEF, *_SIX_STEPS, *_LONG),
        *flags(init_from="fast", stages="32:0.6", train__eval_every=3),
    ],
    **{
        task: [
            "finetune",
            f"--config={task}",
            f"--workdir={task}",
            *flags(data__train=file, **_HALTED),
        ]
        for task, file in {
            "classify": "skewed.tsv",
            "regress": "prices.tsv",
            "multilabel": "skewed.tsv",
        }.items()
    },
}
_EACH_STEP = flags(train__checkpoint_every=3, train__log_every=1)
UNFINISHED_SINCE_THIRD = {  # These leave the rate and the length to their configs.
    "modern": ["train", "--config=tiny:modern", "--workdir=modern", *_BRIEF, *_SIX_STEPS],
    "shared": [  # Its dev rows are in its training file.
        *("finetune", "--config=classify", "--workdir=shared", *_EACH_STEP),
        *flags(init_from="modern", data__train="skewed.tsv", data__eval="shared.tsv"),
    ],
    "embed": [
        *("finetune", "--config=embed", "--workdir=embed", *_EACH_STEP),
        *flags(init_from="tiny", data__train="pairs.tsv", train__batch_size=10),
    ],
}
STUDY = [
    *("study", "--workdir=study", *_MODEL),
    *flags(data__source="prepared", train__steps=2, train__optimizer="adamw"),
    *flags(repeats=2, rate_factors="(1,)", ablations="", classify__train__optimizer="adamw"),
    *flags(**{f"classify__{key}": value for key, value in _PETS.items()}),
]


def flags_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.suppress(SystemExit):
        dispatch([command, "--help"])
    return sorted(set(re.findall(r"^  (--[\w-]+)", stdout.getvalue(), re.MULTILINE)))


def released_values(name, release):
    """A shipped config's, by dotted key, through the modules that the release had."""
    if release != FIRST:
        from pert_jax.settings.keys import declared_keys
        from pert_jax.settings.loading import load_any

        kinds = config.PretrainSettings, config.FinetuneSettings, config.StudySettings
        settings = load_any(kinds, name, {"init_from": "model"} if name == "adapt" else {})
        return {key: value for key, _, value in declared_keys(settings)}
    kind = config.PretrainSettings
    if name in TASKS or name == "study":
        kind = config.StudySettings if name == "study" else config.FinetuneSettings
    return traverse_util.flatten_dict(dataclasses.asdict(config.load(kind, name, ())), sep=".")


def write_interface(release):
    names = [*SIZES, *(f"{size}:fast" for size in SIZES), *TASKS, "study"]
    names += [] if release == FIRST else ["adapt", "regress", "multilabel"]
    names += [*(f"{size}:modern" for size in SIZES), "embed"] * (release == THIRD)
    commands = {name: flags_of(name) for name in COMMANDS}
    parts = {"commands": commands} | {name: released_values(name, release) for name in names}
    lines = (f"{json.dumps(name)}: {json.dumps(part)}" for name, part in parts.items())
    (HERE / f"{release}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def unfinished(release):
    added = UNFINISHED, UNFINISHED_SINCE_SECOND, UNFINISHED_SINCE_THIRD
    return {k: v for each in added[: RELEASES.index(release) + 1] for k, v in each.items()}


def write_folders(release):
    Path("corpus.txt").write_text(corpus_text(), encoding="utf-8")
    write_vocabulary(Path("vocab.txt"))
    Path("own.py").write_text(OWN_CONFIG)
    pets = (f"{'the ' * (n % 9)}{pet}\t{pet}" for n in range(10) for pet in CHOICES[2][:2])
    Path("pets.tsv").write_text("\n".join(["sentence\tlabel", *pets]))
    texts = [f"{a} {b} {c}" for a in CHOICES[0] for b in CHOICES[1] for c in CHOICES[2]]
    rare = (f"{text}\t{'rare' if n % 9 == 0 else 'usual'}" for n, text in enumerate(texts))
    Path("skewed.tsv").write_text("\n".join(["sentence\tlabel", *rare]))
    Path("prices.tsv").write_text(
        "\n".join(["sentence\tlabel", *(f"{x}\t{len(x)}00" for x in texts)])
    )
    Path("shared.tsv").write_text("\n".join(Path("skewed.tsv").read_text().split("\n")[:20]))
    Path("pairs.tsv").write_text(
        "\n".join(["query\tpositive", *(f"{x}\t{x} house" for x in texts)])
    )
    run(*PREPARE)
    for name, command in unfinished(release).items():
        run(*command)
        shutil.rmtree(f"{name}/checkpoints/6")
        shutil.rmtree(f"{name}/best/6", ignore_errors=True)
    run(*FINETUNE)
    run(*STUDY)
    run("export", "tuned", "export")
    run("export", "fast", "export-orbax", "--format=orbax")
    outputs = {
        name: [hidden.tolist() for hidden in pert_jax.load(name).encode(TEXTS)]
        for name in (*UNFINISHED, "tuned", "export", "export-orbax")
    }
    outputs["predictions"] = pert_jax.load("tuned").predict(TEXTS)
    Path("outputs.json").write_text(json.dumps(outputs))


if __name__ == "__main__":
    write_interface(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_folders(sys.argv[1])
        with tarfile.open(HERE / f"{sys.argv[1]}.tar.xz", "w:xz") as tar:
            tar.add(".")
