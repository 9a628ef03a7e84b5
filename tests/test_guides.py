"""Runs the walk-throughs that open the manual's pages, in order, with the models made small."""

import re
import shlex
import subprocess
from pathlib import Path

from toy_runs import ROOT, corpus_text, flags, run

import pert_jax

# A later page uses the files that an earlier one wrote.
PAGES = ("pretraining", "finetuning", "search", "python", "tpu")
SMALL = {"model.layers": 2, "model.hidden": 16, "model.heads": 2, "data.seq_len": 32}
SMALL |= {"train.steps": 2, "train.batch_size": 4, "train.optimizer": "adamw", "stages": ""}
VARIABLES = {"ZONE": "us-west4-a", "ACCOUNT": "a@b.iam.gserviceaccount.com", "BUCKET": "bucket"}


def walk_through(name):
    """Returns the language and the code of each block above the page's second `##` heading."""
    page = (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")
    introduction, first_section, *_ = page.split("\n## ")
    blocks = re.findall(r"```(\w+)\n(.*?)```", introduction + first_section, re.DOTALL)
    assert blocks, name
    return blocks


def run_line(line):
    if re.fullmatch(r"[A-Z]+=\S+", line):  # VARIABLES replaces the page's own values.
        return
    is_launcher = line.startswith("launch/")
    values = VARIABLES | ({"BUCKET": "gs://bucket"} if is_launcher else {})
    program, verb, *rest = shlex.split(re.sub(r"\$(\w+)", lambda match: values[match[1]], line))
    if is_launcher:
        assert "--dry-run" in rest
        subprocess.run([ROOT / program, verb, *rest], check=True, capture_output=True)
    elif "--config=adapt" in rest:
        run(verb, *rest, *flags(train__steps=2, train__batch_size=4, data__seq_len=32))
    elif verb in ("train", "prepare", "show") and not rest[0].startswith("--workdir"):
        vocabulary = (
            [] if "--config.data.source=prepared" in rest else flags(data__tokenizer="vocab.txt")
        )
        run(verb, *rest, *flags(**SMALL), *vocabulary)
    else:
        run(verb, *rest)


def test_the_walk_throughs_run(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("vocab.txt").symlink_to(toy.vocabulary)
    Path("corpus").mkdir()
    Path("corpus/text.txt").write_text(corpus_text(), encoding="utf-8")
    Path("new-text.txt").write_text(corpus_text(seed=1), encoding="utf-8")
    for name in ("train.tsv", "dev.tsv"):
        Path(name).write_text("sentence\tlabel\na cat\tcat\na dog\tdog\n")
    for name in ("pairs.jsonl", "test.jsonl"):
        pairs = (f'{{"query": "cat {n}", "document": "a cat sat {n}"}}\n' for n in range(20))
        Path(name).write_text("".join(pairs))
    whole_run = pert_jax.run

    def small_run(config, workdir, overrides, hooks):
        return whole_run(config, workdir, overrides | SMALL, hooks)

    monkeypatch.setattr(pert_jax, "run", small_run)
    for page in PAGES:
        for language, code in walk_through(page):
            if language == "python":
                exec(code, {})
            else:
                for line in code.replace("\\\n", "").splitlines():
                    run_line(line)
    for export in ("my-encoder", "my-classifier", "replaced-encoder"):
        assert Path(export, "model.safetensors").exists()
