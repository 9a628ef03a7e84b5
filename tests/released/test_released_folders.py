"""What each release stored still opens, resumes and gives the same outputs."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from released_commands import (
    FINETUNE,
    FIRST,
    HERE,
    RELEASES,
    STUDY,
    TEXTS,
    THIRD,
    UNFINISHED,
    unfinished,
)
from toy_runs import metrics, run, weights

import pert_jax
from pert_jax.errors import InputError
from pert_jax.runtime import storage
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.resuming import settings_for


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(autouse=True)
def stored(release, tmp_path, monkeypatch):
    with tarfile.open(HERE / f"{release}.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("release", "name"), [(x, name) for x in RELEASES for name in unfinished(x)]
)
def test_an_unfinished_run_resumes_with_its_own_recipe_to_the_same_losses(release, name, capsys):
    expected = metrics(name)
    for _ in range(2):  # The second resume reads the folder as this release wrote it.
        run(*unfinished(release)[name])
        said = capsys.readouterr().err
        assert "Resuming from step 3" in said and "Continuing with another" not in said
        for ours, theirs in zip(metrics(name), expected, strict=True):
            if "train/masked_loss" in theirs and ours["step"] > 3:  # It was the pointer's alone.
                ours |= {k: ours[k.replace("/", "/pointer_")] for k in theirs if "chance_loss" in k}
            assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)
        shutil.rmtree(f"{name}/checkpoints/6")


def test_runs_and_exports_give_the_same_outputs():
    outputs = json.loads(Path("outputs.json").read_text())
    predictions = outputs.pop("predictions")
    for name, expected in outputs.items():
        for ours, theirs in zip(pert_jax.load(name).encode(TEXTS), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
    for name in ("tuned", "export"):
        for ours, theirs in zip(pert_jax.load(name).predict(TEXTS), predictions, strict=True):
            assert (ours["label"], ours["score"]) == (
                theirs["label"],
                pytest.approx(theirs["score"]),
            )


def test_a_fine_tuning_and_a_study_resume_to_the_same_results():
    results = json.loads(Path("tuned/results.json").read_text())
    run(*FINETUNE)
    now = json.loads(Path("tuned/results.json").read_text())
    assert {name: now[name] for name in results} == pytest.approx(results)

    before = json.loads(Path("study/study.json").read_text())["results"]
    (cut_short,) = Path("study/perlm").glob("classify-[0-9]*")
    shutil.rmtree(cut_short)
    for _ in range(2):  # The second resume reads the folder as this release wrote it.
        run(*STUDY)
        after = json.loads(Path("study/study.json").read_text())["results"]
        assert after.keys() == before.keys()
        assert flatten_dict(after).items() >= flatten_dict(before).items()


@pytest.mark.parametrize("release", [FIRST])
@pytest.mark.parametrize("stored_as", ["old", "old/seed-0"])
def test_only_a_new_classifier_works_its_learning_rate_out(stored_as):
    shutil.copytree("tuned", stored_as)

    def rate(folder, **overrides):
        settings = settings_for((FinetuneSettings,), "classify", overrides, storage.path(folder))
        return settings.train.learning_rate

    assert (rate("old"), rate("new")) == (2e-5, None)
    assert rate("old", **{"train.learning_rate": 1e-4}) == 1e-4


@pytest.mark.parametrize("release", [THIRD])
def test_a_run_that_began_with_dev_rows_in_training_counts_them():
    assert json.loads(run(*unfinished(THIRD)["shared"]))["shared_with_training"] == 19


def test_another_config_is_still_refused():
    command = [x.replace("=tiny:fast", "=tiny") for x in UNFINISHED["fast"]]
    with pytest.raises(InputError, match="train.optimizer"):
        run(*command)


@pytest.mark.parametrize("release", [FIRST])
def test_checkpoints_that_were_written_under_square_brackets_open():
    """Orbax left out the last part of each save there: the merging of the hosts' files."""
    name = next(iter(UNFINISHED))
    folder = shutil.copytree(name, "[v1]/run")
    for merged in Path(folder).glob("checkpoints/*/*/manifest.ocdbt"):
        merged.unlink()
        shutil.rmtree(merged.with_name("d"), ignore_errors=True)
    assert np.array_equal(weights(folder), weights(name))
