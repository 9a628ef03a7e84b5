"""The package as pip installs it, away from the checkout."""

import re
import subprocess
import sys
import tomllib

import pytest
import transformers
from packaging.requirements import Requirement
from toy_runs import FRESH, ROOT, Process, flags


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


def test_each_dependency_is_bounded_and_allows_the_versions_that_are_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lines = (x for file in ROOT.glob("requirements*.txt") for x in file.read_text().splitlines())
    pins = [line.split()[0].split("==") for line in lines if re.match(r"[\w-]+==", line)]
    for each in map(Requirement, project["dependencies"] + extras["beam"] + extras["onnx"]):
        tested = [version for name, version in pins if name == each.name]
        assert tested and all(version in each.specifier for version in tested), each
        assert "<" in str(each.specifier) or each.name == "regex", each  # Its versions are dates.


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_pretrains_and_exports(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    if source == "wheel":
        pip("wheel", ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is not a git checkout")
    pip("install", package, "--target=site")

    def python(*arguments):
        site = str(tmp_path / "site")
        return Process(tmp_path / "log", python=arguments, PYTHONPATH=site, launcher=FRESH).expect()

    assert python("-c", "import pert_jax; print(pert_jax.__file__)").startswith(str(tmp_path))
    python("site/bin/pert-jax", "train", "--config=tiny", *flags(train__steps=2, model__hidden=32))
    python("site/bin/pert-jax", "export", "runs/tiny", "out")
    model, loading = transformers.AutoModel.from_pretrained("out", output_loading_info=True)
    assert model.config.hidden_size == 32 and not loading["missing_keys"]
