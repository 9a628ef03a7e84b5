"""A run keeps the values that it began with, except those that the user changes."""

import copy
import json
import pickle
import shutil

import pytest
from toy_runs import flags, metrics, run

from pert_jax import config
from pert_jax.errors import InputError
from pert_jax.runtime import storage
from pert_jax.settings import loading
from pert_jax.settings.keys import Origin
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.settings.resuming import settings_for

OWN = """
from pert_jax.config import pretraining_config

def get_config():
    config = pretraining_config(like="tiny")
    config.train.update({})
    return config
"""


def resumed(folder, name="tiny", **overrides):
    return settings_for((PretrainSettings,), name, overrides, storage.path(folder))


@pytest.fixture
def later_release(tmp_path, monkeypatch):
    """Its `tiny` has another warm-up and weight decay."""
    shipped = shutil.copytree(loading._SHIPPED, tmp_path / "configs")
    text = (shipped / "tiny.py").read_text()
    assert "warmup=0.05" in text
    (shipped / "tiny.py").write_text(text.replace("warmup=0.05", "warmup=0.5, weight_decay=0.3"))
    monkeypatch.setattr(loading, "_SHIPPED", shipped)


def test_new_defaults_reach_a_new_run_and_not_one_that_has_begun(toy, tmp_path, request, capsys):
    folder = toy.unfinished(tmp_path / "run")
    request.getfixturevalue("later_release")
    assert resumed(tmp_path / "new").train.weight_decay == 0.3
    run(*toy.train(folder))
    assert "keeps the values that it began with: train.warmup=0.05" in capsys.readouterr().err
    assert metrics(folder) == metrics(toy.run)


def test_a_users_file_changes_what_it_sets_and_not_what_it_inherits(toy, tmp_path, request):
    folder, file = toy.run, tmp_path / "own.py"
    request.getfixturevalue("later_release")
    file.write_text(OWN.format("warmup=0.5, epochs=2"))  # The warm-up equals the new default.
    train = resumed(folder, file).train
    assert (train.warmup, train.weight_decay, train.steps, train.epochs) == (0.5, 0.01, 0, 2)
    given = config.pretraining_config(like="tiny")
    given.train.warmup = 0.25
    train = resumed(folder, given).train
    assert (train.warmup, train.weight_decay, train.steps) == (0.25, 0.01, 20)


def test_the_folder_alone_is_enough_to_resume(toy, tmp_path):
    folder = toy.unfinished(tmp_path / "run")
    stored = json.loads((folder / "config.json").read_text())
    stored["train"]["max_minutes"] = 1e-6  # It belonged to that one start.
    (folder / "config.json").write_text(json.dumps(stored))
    run("train", "--config=tiny", f"--workdir={folder}")
    assert metrics(folder) == metrics(toy.run)


@pytest.mark.parametrize("name", ["mini", "tiny:fast"])
def test_another_config_does_not_pass_for_the_runs_own(toy, tmp_path, name):
    folder = toy.unfinished(tmp_path / "run")
    with pytest.raises(InputError, match="holds a run with another"):
        run("train", f"--config={name}", f"--workdir={folder}", *flags(**toy.keys()))


def test_a_copy_of_a_shipped_config_has_no_more_of_the_users_keys(tmp_path):
    given = config.pretraining_config(like="base:fast")
    given.seed = 1
    copies = copy.deepcopy(given), pickle.loads(pickle.dumps(given))
    for each in (*copies, given.copy_and_resolve_references()):
        assert loading.load(PretrainSettings, each).origin == Origin("base:fast", {"seed"})
    file = shutil.copy(loading._SHIPPED / "base.py", tmp_path)
    assert loading.load(PretrainSettings, f"{file}:fast").origin == Origin("base:fast")
