"""Models on their way out to transformers and Orbax, and on their way in."""

import os
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from published_models import edit_config
from toy_runs import ROOT, metrics, run, weights

import pert_jax
from pert_jax.errors import InputError, PertError
from pert_jax.formats import transformers_format

PAIRS = [("The old cat sees my house.", "我喜欢吃苹果。"), ("今天用iPhone13拍照", "A dog.")]


def assert_matches_pytorch(ours, theirs):
    model, notes = transformers.AutoModel.from_pretrained(theirs, output_loading_info=True)
    inputs = transformers.AutoTokenizer.from_pretrained(theirs)(
        *zip(*PAIRS, strict=True), padding=True, return_tensors="pt"
    )
    expected, is_real = (
        model(**inputs).last_hidden_state.detach().numpy(),
        inputs.attention_mask > 0,
    )
    assert not is_real.all()
    loaded = pert_jax.load(ours)
    np.testing.assert_allclose(np.concatenate(loaded.encode(PAIRS)), expected[is_real], atol=1e-4)
    arrays = (inputs[name].numpy() for name in ("input_ids", "attention_mask", "token_type_ids"))
    padded = np.asarray(jax.jit(lambda module, *x: module(*x))(loaded.module, *arrays))
    np.testing.assert_allclose(padded[is_real], expected[is_real], atol=1e-4)
    return notes


def tensors_in(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def export(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "hf"
    run("export", toy.run, folder)
    return folder


@pytest.fixture
def copy(export, tmp_path):
    """The export as another tool would have left it, with nothing of ours."""
    folder = shutil.copytree(export, tmp_path / "copy")
    (folder / "pointer_head.safetensors").unlink()
    edit_config(folder, pert_jax=None)
    return folder


@pytest.mark.parametrize("kind", ["wordpiece", "sentencepiece"])
def test_transformers_loads_an_export_whole(toy, tmp_path, kind):
    folder = toy.run if kind == "wordpiece" else tmp_path / "run"
    if kind == "sentencepiece":
        run(*toy.train(folder, data__tokenizer=""))
    run("export", folder, tmp_path / "out")
    assert not any(assert_matches_pytorch(folder, tmp_path / "out").values())
    assert np.array_equal(weights(tmp_path / "out"), weights(folder))  # The pointer head too
    assert f"{metrics(folder)[-1]['eval/loss']:.4f}" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    "name",
    [
        "google/bert_uncased_L-2_H-128_A-2",
        "google-bert/bert-base-chinese",
        "google-bert/bert-base-uncased",
    ],
)
def test_published_models_match_pytorch_and_export_bit_identical(hub_model, tmp_path, name):
    assert_matches_pytorch(hub_model(name), name)
    run("export", name, tmp_path / "out")
    expected, ours = (
        transformers.BertForPreTraining.from_pretrained(name).state_dict(),
        tensors_in(tmp_path / "out"),
    )
    assert all("decoder" in key or "relationship" in key for key in set(ours) ^ set(expected))
    assert all(np.array_equal(ours[key], expected[key]) for key in ours)
    shutil.rmtree(tmp_path / "out")


def test_the_manuals_lines_restore_an_orbax_export(toy, tmp_path, monkeypatch):
    run("export", toy.run, tmp_path / "my-params", "--format=orbax", "--step=14")
    monkeypatch.chdir(tmp_path)
    page, found = (ROOT / "docs/models.md").read_text(encoding="utf-8"), {}
    exec(
        next(code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "orbax" in code),
        found,
    )
    restored = np.concatenate([x.ravel() for x in jax.tree.leaves(found["params"])])
    assert np.array_equal(restored, weights(toy.run, 14))
    assert np.array_equal(restored, weights("my-params"))


def test_export_overwrites_only_when_asked_and_only_its_own(toy, tmp_path):
    out = tmp_path / "out"
    run("export", toy.run, out, "--step=7")
    (out / "LICENSE").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        run("export", toy.run, out)
    with pytest.raises(InputError, match="no step 8. Choose one of: 7, 14, 20"):
        run("export", toy.run, out, "--step=8", "--overwrite")
    with pytest.raises(InputError, match="not an export"):
        run("export", toy.run, toy.run, "--overwrite")
    assert np.array_equal(weights(out), weights(toy.run, 7))
    run("export", toy.run, out, "--overwrite")
    assert np.array_equal(weights(out), weights(toy.run))
    assert (out / "LICENSE").read_text() == "mine"


def test_a_failed_export_leaves_nothing(copy, tmp_path, monkeypatch):
    write = transformers_format.write

    def write_wrongly(model, folder):
        model.params["encoder"]["pooler"]["bias"] = np.ones(32, np.float32)
        write(model, folder)

    monkeypatch.setattr(transformers_format, "write", write_wrongly)
    with pytest.raises(PertError, match="weights did not read back"):
        run("export", copy, tmp_path / "out")
    tensors = tensors_in(copy) | {"pooler.dense.bias": np.full(32, np.nan, np.float32)}
    safetensors.numpy.save_file(tensors, copy / "model.safetensors")
    with pytest.raises(InputError, match="non-finite weights, in pooler.dense.bias"):
        run("export", copy, tmp_path / "out")
    assert os.listdir(tmp_path) == ["copy"]


@pytest.mark.parametrize("prefix", ["", "bert."])
def test_old_names_in_a_pytorch_file_load_and_are_listed(copy, capsys, prefix):
    expected = weights(copy)
    tensors = {"cls.predictions.bias": torch.zeros(3)}
    for name, tensor in tensors_in(copy).items():
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[prefix + name] = torch.tensor(tensor)
    (copy / "model.safetensors").unlink()
    torch.save(tensors, copy / "pytorch_model.bin")
    assert np.array_equal(weights(copy), expected)

    torch.save({k: v for k, v in tensors.items() if "pooler" not in k}, copy / "pytorch_model.bin")
    pert_jax.load(copy)
    said = capsys.readouterr().err
    assert "Loaded 37 tensors" in said and "ignored: cls.predictions.bias; new: pooler." in said

    del tensors[f"{prefix}encoder.layer.0.output.dense.bias"]
    torch.save(tensors, copy / "pytorch_model.bin")
    with pytest.raises(InputError, match="lacks the encoder tensor encoder.layer.0.output.dense"):
        pert_jax.load(copy)


def test_pickled_code_is_not_run(copy):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(copy / "ran"),)

    (copy / "model.safetensors").unlink()
    torch.save({"weight": Code()}, copy / "pytorch_model.bin")
    with pytest.raises(InputError, match="no code in it was run"):
        pert_jax.load(copy)
    assert not (copy / "ran").exists()


def test_init_from_brings_architecture_tokenizer_and_head(toy, export, tmp_path):
    keys = {"data__tokenizer": "", "train__learning_rate": 0}
    run(*toy.train(tmp_path, init_from=export, **keys))
    assert np.array_equal(weights(tmp_path), weights(toy.run))


def test_a_restart_prefers_its_own_checkpoint_to_init_from(toy, copy, tmp_path):
    arguments = toy.train(tmp_path / "run", init_from=copy)
    run(*arguments)
    expected = weights(tmp_path / "run")
    assert metrics(tmp_path / "run")[0]["train/loss"] < np.log(32) + 0.5  # A fresh head is calm.
    shutil.rmtree(copy)
    shutil.rmtree(tmp_path / "run/checkpoints/20")
    run(*arguments)
    assert np.array_equal(weights(tmp_path / "run"), expected)


def test_encode_seldom_compiles_and_never_cuts_silently(toy, unshared):
    model = pert_jax.load(toy.run)
    texts = ["the " * count for count in range(0, 120, 3)]
    one_by_one = [model.encode([text])[0] for text in texts]
    assert [each.shape for each in one_by_one] == [(count + 2, 32) for count in range(0, 120, 3)]
    assert model._encoder._apply._cache_size() == 3
    together = model.encode(texts)
    np.testing.assert_allclose(np.concatenate(together), np.concatenate(one_by_one), atol=1e-5)
    with pytest.raises(InputError, match="Input 1 has 602 tokens and the model takes 512"):
        model.encode(["the", "the " * 600])
    assert model.encode(["the " * 600], truncate=True)[0].shape == (512, 32)
    with pytest.raises(InputError, match="a list of texts"):
        model.encode("the cat")
    assert model.encode([]) == []
