"""Rules that hold for the whole project."""

import ast
import importlib
import os
import re
import subprocess
import sys

import pytest
from toy_runs import ROOT

from pert_jax import api, config
from pert_jax.__main__ import COMMANDS

# A module may import its own layer and those after it. The longest name that fits decides.
LAYERS = [
    {"__main__", "__init__", "api", "config", *COMMANDS},
    {"tools"},
    {"pretrain", "pretraining", "finetuning"},
    {"objectives.built_in", "objectives.distill", "objectives.mac"},  # These open other models.
    {"transfer", "evaluators"},
    {"formats"},
    {"objectives"},
    {"training"},
    {"data"},
    {"model"},
    {"tokenization"},
    {"reading"},
    {"settings"},
    {"runtime"},
    {"errors", "legacy"},
]
PUBLIC_MODULES = {"pert_jax", "pert_jax.api", "pert_jax.config"}
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}


def imports_in(source):
    """Our own modules that it imports when it runs, without the package's name."""
    names, waiting = [], [ast.parse(source)]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "Write imports in full"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            waiting += ast.iter_child_nodes(node)
    ours = [name.removeprefix("pert_jax.") for name in names if name.startswith("pert_jax.")]
    return {name if name in FILES else name.rpartition(".")[0] for name in ours}


FILES = {
    ".".join(file.relative_to(ROOT / "pert_jax").with_suffix("").parts): file
    for file in (ROOT / "pert_jax").rglob("*.py")
}
IMPORTS = {name: imports_in(file.read_text(encoding="utf-8")) for name, file in FILES.items()}


def rank(module):
    return RANK.get(module, RANK[module.partition(".")[0]])


def reached_from(module):
    found = {module}
    while (
        new := set().union(*(IMPORTS.get(x) or IMPORTS.get(f"{x}.__init__", ()) for x in found))
        - found
    ):
        found |= new
    return found


def test_imports_run_down_the_layers():
    assert imports_in("def f(): from pert_jax.data import store") == {"data.store"}
    for module, imported in IMPORTS.items():
        assert not [each for each in imported if rank(each) < rank(module)], module


def test_pretraining_and_fine_tuning_import_neither_each_other_nor_a_tool():
    spine, tuning = (
        {name.partition(".")[0] for name in reached_from(each)}
        for each in ("pretrain", "finetuning.run")
    )
    assert {"objectives", "training"} <= spine and not {"finetuning", "tools"} & spine
    assert not {"pretrain", "pretraining", "tools"} & tuning


def test_only_a_rule_for_the_learning_rate_imports_one_family():
    users = {
        module
        for module, imported in IMPORTS.items()
        if any(x.startswith("model.families.") for x in imported)
    }
    assert {x for x in users if not x.startswith("model.families.")} == {"pretraining.defaults"}


def test_the_examples_import_public_names_only_and_each_is_documented():
    for file in (ROOT / "examples").glob("*.py"):
        text = file.read_text(encoding="utf-8")
        assert set(re.findall(r"from (pert_jax\S*)", text)) <= PUBLIC_MODULES
        assert set(re.findall(r"\bapi\.(\w+)", text)) <= set(api.__all__)
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    for name in {*api.__all__, *config.__all__} - {"LoadedModel"}:
        assert re.search(rf"[`.]{name}\b", page), name


def test_help_export_load_and_the_step_do_without_tensorflow(toy, tmp_path):
    script = f"""
import sys, pert_jax
from pert_jax.__main__ import dispatch
dispatch(["--help"])
assert "jax" not in sys.modules
dispatch(["export", {str(toy.run)!r}, {str(tmp_path / "out")!r}])
pert_jax.load({str(tmp_path / "out")!r}).encode(["the cat"])
import pert_jax.training.step, pert_jax.tools.plan.planning
assert not {{"tensorflow", "torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_every_command_speaks_and_refuses_a_bad_flag_before_it_imports_jax(tmp_path):
    script = """
import contextlib, io, sys
from pert_jax.__main__ import dispatch
from pert_jax.errors import InputError
sys.modules["jax"] = None

for line in sys.argv[1:]:
    good, bad = line.split(" | ")
    for arguments, stop in ((good, ImportError), (f"{good} {bad}", InputError)):
        with contextlib.redirect_stderr(io.StringIO()) as said:
            try:
                dispatch(arguments.split())
                sys.exit(f"{arguments} did not stop")
            except stop:
                assert said.getvalue() or stop is InputError, arguments
"""
    lines = [
        "train --config=tiny | --config.train.steps=-1",
        "finetune --config=ner --config.data.train=a | --config.data.seq_len=1",
        "study | --config.repeats=1",
        "compare a --suite=glue | --seeds=0",
        "prepare --config=tiny --out=a | --config.data.sorce=a",
        "plan --config=tiny --tpu=v4-8 | --tpu=v4-7",
        "show --workdir=a | --config.perlm.rat=1",
        "evaluate a b | --config.eval_row=1",
        "predict a b | --threshold=2",
        "export a b | --int8",
        "report a --out=b | --config=none",
    ]
    assert {line.split()[0] for line in lines} == set(COMMANDS)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, "-c", script, *lines], check=True, cwd=tmp_path, env=environment
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_is_in_the_readme(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(f"pert_jax.{name}").main(["--help"])
    assert f"usage: pert-jax {name}" in capsys.readouterr().out
    assert f"`{name}" in (ROOT / "README.md").read_text(encoding="utf-8")


def test_links_between_pages_resolve():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)
