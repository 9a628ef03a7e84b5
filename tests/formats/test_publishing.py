"""`export --push`, against a stand-in hub on loopback."""

import shutil

import huggingface_hub
import numpy as np
import pytest
from stand_in_hub import Repositories, serving
from toy_runs import run

import pert_jax
from pert_jax.errors import InputError, Interrupted
from pert_jax.tokenization.languages import languages_of

NAME = "someone/encoder"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(Repositories, monkeypatch, tmp_path / "cache") as server:
        yield server


def card_of(hub, name=NAME):
    return huggingface_hub.ModelCard(hub.repositories[name]["files"]["README.md"].decode())


def test_a_push_is_private_and_loads_back_in_transformers(toy, hub, capsys):
    import torch
    import transformers

    run("export", f"{toy.run}@14", f"--push={NAME}")
    assert hub.repositories[NAME]["private"] and "which is private" in capsys.readouterr().err
    text = "the old cat sees 苹果"
    inputs = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt")
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(NAME)(**inputs).last_hidden_state[0]
    np.testing.assert_allclose(theirs, pert_jax.load(toy.run, 14).encode([text])[0], atol=1e-5)

    card = card_of(hub)
    assert (card.data.pipeline_tag, card.data.language) == ("feature-extraction", ["en", "zh"])
    assert f"| tokens seen, with padding | {14 * 8 * 32:,} |" in card.text
    assert not any(str(toy.folder).encode() in x for x in hub.repositories[NAME]["files"].values())


def test_the_card_of_a_continued_hub_model_names_it(toy, hub, tmp_path):
    run("export", toy.run, f"--push={NAME}")
    run(*toy.train(tmp_path / "run", init_from=NAME, objective="mlm", train__steps=2))
    shutil.rmtree(tmp_path / "cache")  # As on another machine
    run("export", tmp_path / "run", "--push=someone/next", "--public", "--language=en,de")
    card = card_of(hub, "someone/next").data
    assert (card.base_model, card.pipeline_tag, card.language) == (NAME, "fill-mask", ["en", "de"])
    assert not hub.repositories["someone/next"]["private"]


def test_nothing_is_published_or_replaced_unasked(toy, hub, tmp_path):
    own = {"notes.txt", "training_config.json", "eval/config.json", "baseline.model"}
    files = dict.fromkeys(("model.onnx", "pytorch_model.bin", "1_Pooling/config.json", *own), b"x")
    hub.repositories[NAME] = {"files": dict(files), "private": False}
    command = "export", toy.run, tmp_path / "out", f"--push={NAME}"
    with pytest.raises(InputError, match="exists and is public. Add --public"):
        run(*command, "--overwrite")
    with pytest.raises(InputError, match="already holds files. Add --overwrite"):
        run(*command, "--public")
    assert hub.repositories[NAME]["files"] == files and not (tmp_path / "out").exists()

    run(*command, "--public", "--overwrite")
    (tmp_path / "out/private.txt").write_text("mine")
    run(*command, "--public", "--overwrite")
    exported = {file.name for file in (tmp_path / "out").iterdir()} - {"private.txt"}
    assert hub.repositories[NAME]["files"].keys() == exported | own


@pytest.mark.parametrize(("status", "error"), [(503, Interrupted), (403, InputError)])
def test_after_a_failed_push_the_same_command_works(toy, hub, tmp_path, status, error):
    hub.fails = lambda _, path: status * ("/commit/" in path)
    with pytest.raises(error, match=str(status)) as raised:
        run("export", toy.run, tmp_path / "out", f"--push={NAME}")
    assert "hf_stand_in" not in str(raised.value)
    hub.fails = lambda *_: 0
    run("export", toy.run, tmp_path / "out", f"--push={NAME}")
    assert "model.safetensors" in hub.repositories[NAME]["files"]


def test_a_bad_name_or_no_token_is_refused(toy, hub, monkeypatch):
    with pytest.raises(InputError, match="USER/NAME"):
        run("export", toy.run, "--push=encoder")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="hf auth login"):
        run("export", toy.run, f"--push={NAME}")


@pytest.mark.parametrize(
    ("text", "languages"),
    [
        ("The river rises in the hills and flows to the sea.", ["en"]),
        ("语言模型可以学习词语的顺序，例如 BERT。", ["zh"]),
        ("東京は日本の首都であり、人口が最も多い都市です。", []),
        ("Der Fluss entspringt in den Bergen und fließt zum Meer.", []),
        ("", []),
    ],
)
def test_only_english_and_chinese_are_named(text, languages):
    assert languages_of([text]) == languages
