"""What a card says is true, and its code gives the model's own answers."""

import dataclasses
import json
import re

import numpy as np
import pytest
from published_models import edit_config, publish
from toy_runs import INPUTS, corpus_text, run

import pert_jax
from pert_jax.formats import exporting
from pert_jax.formats.opening import open_model

TUNED = {
    "task": "classify",
    "init_from": "in",
    "data": {"train": "a/rows.csv", "eval": "b/rows.csv"},
}


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Exports a published model as if a fine-tuning had ended in it, and gives the card."""

    def card(family="bert", head="ForSequenceClassification", history=None, **spec):
        model = open_model(str(publish(tmp_path / "in", family, head)))
        settings = TUNED | {"train": {"learning_rate": 1e-4}}
        settings["task"] = task = "classify" if "Sequence" in head else "ner"
        history = {"settings": settings, "step": 7, "scores": {"f1": 0.5}} | (history or {})
        spec = dataclasses.replace(model.spec, task=task, **spec)
        model = dataclasses.replace(model, spec=spec, history=history)
        with monkeypatch.context() as patch:
            patch.setattr(
                exporting, "open_model", lambda x, *_, **__: model if x == "run" else open_model(x)
            )
            run("export", "run", tmp_path / "out")
        return (tmp_path / "out/README.md").read_text(encoding="utf-8")

    return card


def code_of(card, folder):
    names = {"FOLDER": folder}
    exec("".join(re.findall(r"```python\n(.*?)```", card, re.S)), names)
    return names


def test_an_ordinary_run_has_held_out_scores_and_no_caution(export):
    card = export()
    assert "| Held-out score |" in card and "**" not in card and "left out" not in card


@pytest.mark.parametrize(
    ("history", "words"),
    [
        ({"problem": "It always answers 'no'."}, "run failed.** It always answers 'no'."),
        ({"score_kind": "training"}, "| Training score |"),
        ({"left_out_of_training": 1338}, "dev or test has them too: 1,338."),
        ({"step": 0}, "the starting model's weights"),
    ],
)
def test_the_card_says_what_the_run_found_and_so_does_a_copy(export, tmp_path, history, words):
    card = export(history=history)
    assert words in card and ("Held-out" in card) == ("score_kind" not in history)
    run("export", tmp_path / "out", tmp_path / "again")
    assert (tmp_path / "again/README.md").read_text(encoding="utf-8") == card


def test_export_prints_the_problem(export, capsys):
    export(history={"problem": "It finds no entity."})
    assert capsys.readouterr().err.rstrip().endswith("It finds no entity.")


def test_an_older_export_scored_on_its_training_file_is_not_called_held_out(export, tmp_path):
    data = {"train": "rows.csv", "eval": "rows.csv"}
    export(history={"settings": TUNED | {"data": data, "train": {"learning_rate": 1e-4}}})
    manifest = json.loads((tmp_path / "out/config.json").read_text())["pert_jax"]
    del manifest["history"]["withheld"]  # An older export has no such list.
    edit_config(tmp_path / "out", pert_jax=manifest)
    run("export", tmp_path / "out", tmp_path / "again")
    assert "| Training score |" in (tmp_path / "again/README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_its_code_cuts_the_middle_as_training_did(export, tmp_path, family):
    names = code_of(export(family, seq_len=25, options={"truncation": "middle"}), tmp_path / "out")
    first, second = (" ".join(corpus_text(n, seed=n).split()) for n in (3, 4))
    inputs = [(first,), ("A cat.",), (first, second), ("A cat.", second), (second, "A cat.")]
    for texts, ours in zip(inputs, pert_jax.load(tmp_path / "out").predict(inputs), strict=True):
        theirs = names["model"](**names["inputs_of"](*texts)).logits[0].softmax(0).detach()
        np.testing.assert_allclose(list(ours["scores"].values()), theirs, atol=1e-5)


@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_its_code_gives_split_words_the_ids_of_running_text(export, tmp_path, family):
    card = export(family, "ForTokenClassification")
    names, ours = code_of(card, tmp_path / "out"), pert_jax.load(tmp_path / "out").tokenizer
    for line in (INPUTS / "models/ner_byte_level.jsonl").read_text(encoding="utf-8").splitlines():
        words = json.loads(line)["text"].split()
        inputs = names["inputs_of_words"](words)
        assert inputs.input_ids[0].tolist() == ours.encode(" ".join(words))
        assert set(inputs.word_ids()) == {None, *range(len(words))}
