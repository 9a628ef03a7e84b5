"""Rules that hold for the whole project."""

import ast
import importlib
import re
import subprocess
import sys

import pytest
from toy_runs import ROOT

from pert_jax import config
from pert_jax.__main__ import COMMANDS

# A module may import its own layer and those after it.
LAYERS = [
    {"__main__", "__init__", *COMMANDS},
    {"api", "config", "command"},
    {"studies"},
    {"reporting"},
    {"workflows"},
    {"tasks"},
    {"training"},
    {"data"},
    {"model"},
    {"text"},
    {"settings", "storage", "locks", "console", "quiet", "errors", "allocator"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}


def upward_imports(owner, source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "Write imports in full"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    ours = (name for name in names if name.startswith("pert_jax."))
    return [name for name in ours if RANK[name.split(".")[1]] < RANK[owner]]


def test_imports_run_down_the_layers():
    assert upward_imports("model", "from pert_jax import data") == ["pert_jax.data"]
    for file in (ROOT / "pert_jax").rglob("*.py"):
        owner = file.relative_to(ROOT / "pert_jax").parts[0].removesuffix(".py")
        assert not upward_imports(owner, file.read_text(encoding="utf-8")), file


def test_help_export_load_and_the_step_do_without_tensorflow(toy, tmp_path):
    script = f"""
import sys, pert_jax
from pert_jax.__main__ import dispatch
dispatch(["--help"])
assert "jax" not in sys.modules
dispatch(["export", {str(toy.run)!r}, {str(tmp_path / "out")!r}])
pert_jax.load({str(tmp_path / "out")!r}).encode(["the cat"])
import pert_jax.training.step, pert_jax.workflows.planning
assert not {{"tensorflow", "torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_is_in_the_readme(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(f"pert_jax.{name}").main(["--help"])
    assert f"usage: pert-jax {name}" in capsys.readouterr().out
    assert f"`{name}" in (ROOT / "README.md").read_text(encoding="utf-8")


def test_every_config_key_is_documented():
    text = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    for keys in (config.pretraining_config(), config.finetuning_config("qa")):
        for name in config.key_names(keys.to_dict()):
            assert f"`{name}`" in text
    for name in config.key_names(config.study_config().to_dict()):
        task, _, key = name.partition(".")
        assert (
            f"`{name}`" in text or (f"`{task}`" in text and f"`{key}`" in text) or key == "dropout"
        )


def test_links_between_pages_resolve():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)
