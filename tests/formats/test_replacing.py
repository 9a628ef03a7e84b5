"""What `export --overwrite` removes and keeps, also if it fails or is killed at any point."""

import os
import signal
import tarfile

import numpy as np
import pytest
import transformers
from published_models import add_pooling, publish
from toy_runs import ROOT, Process, run, snapshot, weights

from pert_jax.errors import InputError
from pert_jax.formats import onnx_format
from pert_jax.runtime import folders, storage


@pytest.fixture
def out(toy, tmp_path):
    run("export", toy.run, tmp_path / "models/out", "--step=7")
    (tmp_path / "models/out/LICENSE").write_text("The user's own")
    return tmp_path / "models/out"


def test_without_an_atomic_swap_a_failed_or_killed_rename_loses_nothing(toy, out, monkeypatch):
    before, rename = snapshot(out.parent), os.rename

    def fail_to_move_in(source, target):
        if str(source).endswith("/new"):
            raise OSError("Input/output error")
        rename(source, target)

    monkeypatch.setattr(folders, "exchange", lambda *_: False)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "rename", fail_to_move_in)
        run("export", toy.run, out, "--overwrite")
    assert snapshot(out.parent) == before

    out.rename(out.with_name(".out.replaced"))  # As a kill between the two renames leaves it
    run("export", toy.run, out, "--overwrite")
    assert os.listdir(out.parent) == ["out"] and (out / "LICENSE").exists()
    assert np.array_equal(weights(out), weights(toy.run))


def test_a_killed_export_keeps_the_old_one_and_the_next_removes_its_remains(toy, out, tmp_path):
    script = """
import os
from pert_jax.__main__ import main
from pert_jax.runtime import folders
folders.exchange = lambda *_: os.kill(os.getpid(), 9)
main()
"""
    before, command = snapshot(out), ["export", toy.run, out, "--overwrite"]
    Process(tmp_path / "log", *command, python=("-c", script)).expect(-signal.SIGKILL)
    assert snapshot(out) == before and len(os.listdir(out.parent)) == 2
    with folders.scratch(out.parent) as in_use:
        run(*command)
        assert set(os.listdir(out.parent)) == {"out", in_use.name}
    assert np.array_equal(weights(out), weights(toy.run))


def test_in_a_bucket_the_old_or_the_new_export_opens_wherever_it_stops(toy, bucket, monkeypatch):
    out, old, new = "gs://bucket/out", weights(toy.run, 7), weights(toy.run)
    run("export", toy.run, out, "--step=7", "--format=orbax")
    storage.write_text(storage.path(out) / "LICENSE", "The user's own")
    stages = []  # The bucket as a kill before each change would leave it
    bucket.fails = lambda method, _: method != "GET" and stages.append(bucket.objects.copy())
    run("export", toy.run, out, "--overwrite")
    bucket.fails, finished = lambda *_: False, bucket.contents()
    assert "out/LICENSE" in finished and not any("params/" in name for name in finished)

    is_new = []
    for bucket.objects in stages[::2]:
        found = weights(out)
        is_new.append(np.array_equal(found, new))
        assert is_new[-1] or np.array_equal(found, old)
    assert is_new == sorted(is_new) and len(set(is_new)) == 2
    bucket.objects = stages[len(stages) // 2]
    run("export", toy.run, out, "--overwrite")
    assert bucket.contents() == finished


def add_graphs(model, folder, int8):
    for name in ("model.onnx", "model_quantized.onnx"):
        storage.write_text(folder / "onnx" / name, "A graph")
    return []


def files_in(folder):
    return {name: (folder / name).read_bytes() for name in folders.file_names(folder)}


@pytest.mark.parametrize("home", ["disk", "bucket", "disk, from a release that listed no files"])
@pytest.mark.parametrize("formats", [("onnx", "hf"), ("onnx", "orbax"), ("orbax", "hf")])
def test_nothing_of_the_earlier_export_stays_and_all_of_the_users_does(
    toy, tmp_path, request, monkeypatch, home, formats
):
    monkeypatch.setattr(onnx_format, "add", add_graphs)
    out = storage.path(tmp_path / "out")
    if home == "bucket":
        request.getfixturevalue("bucket")
        out = storage.path("gs://bucket/out")
    run("export", add_pooling(publish(tmp_path / "in", "bert", "")), out, f"--format={formats[0]}")
    if "release" in home:
        config = storage.read_json(out / "config.json")
        del config.get("pert_jax", config)["files"]
        storage.write_json(out / "config.json", config)
    mine = dict.fromkeys(("LICENSE", "onnx/notes.txt", "tokenizer/mine.txt", ".git/HEAD"), b"Mine")
    mine |= {"params/mine.json": b"Mine"} if formats == ("onnx", "hf") else {}
    for name, content in mine.items():
        storage.write_bytes(out / name, content)
    for each in (out, tmp_path / "fresh"):
        run("export", toy.run, each, f"--format={formats[1]}", "--overwrite")

    found, fresh = files_in(out), files_in(storage.path(tmp_path / "fresh"))
    if formats[1] == "orbax":  # Its files have random names, which the config lists.
        found, fresh = (
            {k: v for k, v in each.items() if not k.startswith(("params/", "config.json"))}
            for each in (found, fresh)
        )
    assert found == fresh | mine
    assert not (out / "1_Pooling").exists() and (out / "params/d").exists() == (
        "orbax" in formats[1]
    )


@pytest.mark.parametrize("name", ["README.md", "onnx/model.onnx"])
def test_the_users_own_card_or_graph_is_not_written_over(toy, out, monkeypatch, name):
    monkeypatch.setattr(onnx_format, "add", add_graphs)
    storage.write_text(storage.path(out / name), "Mine")
    before = snapshot(out.parent)
    with pytest.raises(InputError, match=f"{name} is your own file.*Rename it"):
        run("export", toy.run, out, "--overwrite", "--format=onnx")
    assert snapshot(out.parent) == before
    run("export", toy.run, out, "--overwrite", "--format=orbax")
    assert (out / name).read_text() == "Mine"


def test_a_model_that_transformers_saved_from_an_export_is_the_users(toy, out, tmp_path):
    transformers.AutoModel.from_pretrained(out).save_pretrained(tmp_path / "tuned")
    with pytest.raises(InputError, match="not an export"):
        run("export", toy.run, tmp_path / "tuned", "--overwrite")


@pytest.mark.parametrize("name", ["export", "export-orbax"])
def test_a_released_export_is_replaced_whole(toy, tmp_path, name):
    with tarfile.open(ROOT / "tests/released/a446246.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    for out in (tmp_path / name, tmp_path / "fresh"):
        run("export", toy.run, out, "--overwrite")
    assert snapshot(tmp_path / name) == snapshot(tmp_path / "fresh")
