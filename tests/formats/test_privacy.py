"""No export says where its user keeps things, and each still does what it did."""

import dataclasses
import json
import shutil
import sys

import pytest
import sentencepiece
from published_models import edit_config, publish
from toy_runs import ROOT, corpus_text, run

from pert_jax.errors import InputError
from pert_jax.formats.opening import open_model
from pert_jax.formats.privacy import without_paths

SECRET = "client-acme"


def assert_is_private(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    paths = SECRET, "pytest-of", str(ROOT), sys.prefix, "site-packages"
    assert files and not [(x, y) for x in files for y in paths if y.encode() in x.read_bytes()]


@pytest.fixture(scope="module")
def mixed(toy, tmp_path_factory):
    """A run on two corpora, with a SentencePiece model that its user trained."""
    home = tmp_path_factory.mktemp("private") / SECRET
    home.mkdir()
    for seed, name in enumerate(("domain.txt", "general.txt")):
        (home / name).write_text(corpus_text(seed=seed), encoding="utf-8")
    sentencepiece.SentencePieceTrainer.train(
        input=home / "domain.txt", model_prefix=home / "own", vocab_size=80, minloglevel=2
    )
    assert SECRET.encode() in (home / "own.model").read_bytes()
    mixture = (str(home / "domain.txt"), 3), (str(home / "general.txt"), 1)
    keys = {"data__mixture": mixture, "data__tokenizer": home / "own.model", "train__steps": 2}
    command = toy.train(home / "run", objective="perlm", **keys)
    run(*(flag for flag in command if "data.source" not in flag))  # The config's own stays.
    return home / "run"


@pytest.mark.parametrize("kind", ["hf", "orbax", "onnx"])
def test_no_file_of_any_format_has_a_path(mixed, tmp_path, kind):
    run("export", mixed, tmp_path / SECRET, f"--format={kind}", *["--int8"] * (kind == "onnx"))
    assert_is_private(tmp_path / SECRET)


def test_the_card_names_the_true_sources_and_the_export_scores_as_its_run(mixed, toy, tmp_path):
    run("export", mixed, tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "`domain.txt (75.0%), general.txt (25.0%)`" in card and "builtin" not in card
    assert run("evaluate", tmp_path / "out", toy.corpus) == run("evaluate", mixed, toy.corpus)
    before, after = (
        sentencepiece.SentencePieceProcessor(str(file)).encode(corpus_text(5))
        for file in (mixed.parent / "own.model", tmp_path / "out/sentencepiece.model")
    )
    assert before == after


def test_an_older_export_loses_its_paths_when_it_is_exported_again(mixed, tmp_path):
    run("export", mixed, tmp_path / "old")
    manifest = json.loads((tmp_path / "old/config.json").read_text())["pert_jax"]
    edit_config(tmp_path / "old", pert_jax=manifest | {"history": open_model(str(mixed)).history})
    shutil.copy(mixed.parent / "own.model", tmp_path / "old/sentencepiece.model")
    run("export", tmp_path / "old", tmp_path / "new")
    assert_is_private(tmp_path / "new")


def test_a_converted_folder_is_known_by_its_own_name(tmp_path):
    run("export", publish(tmp_path / SECRET / "their-bert", "bert"), tmp_path / "out")
    assert_is_private(tmp_path / "out")
    assert "Converted from `their-bert`" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("key", "value", "public"),
    [
        ("init_from", f"{SECRET}/tiny", "tiny"),  # It has a hub name's form, and is gone.
        ("teacher", f"gs://{SECRET}/runs/base/", "base"),
        ("data.source", f"~/{SECRET}/*.txt", "*.txt"),
        ("data.source", f"tfds:/data/{SECRET}/notes@train", "tfds:notes@train"),
        ("data.source", "tfds:wikipedia/20230601.en", "tfds:wikipedia/20230601.en"),
        ("probe.data.train", f"../{SECRET}/train.csv", "train.csv"),
        ("data.word_separator", "/", "/"),
        ("best_score", "f1/PER", "f1/PER"),
        ("task.lexicon", f"/srv/{SECRET}", None),
        ("objective.lists", [f"{SECRET}/words.txt"], None),
        ("task.units", "km/h", "km/h"),
    ],
)
def test_a_path_is_told_from_other_values(mixed, key, value, public):
    *sections, name = key.split(".")
    settings = {name: value}
    for section in reversed(sections):
        settings = {section: settings}
    model = dataclasses.replace(open_model(str(mixed)), history={"settings": settings})
    found = without_paths(model).history["settings"]
    assert SECRET not in json.dumps(found)
    for part in key.split("."):
        found = (found or {}).get(part)
    assert found == public


def scores(*arguments):
    return json.loads(run("evaluate", *arguments))


def test_a_students_export_asks_where_its_teacher_is(toy, tmp_path):
    teacher = publish(tmp_path / SECRET / "teacher", "bert")
    keys = {"objective": "distill", "teacher": teacher, "data__tokenizer": "", "train__steps": 1}
    run(*toy.train(tmp_path / "run", **keys))
    run("export", tmp_path / "run", tmp_path / "out")
    assert_is_private(tmp_path / "out")
    with pytest.raises(InputError, match="Add --config.teacher=MODEL"):
        scores(tmp_path / "out", toy.corpus)
    found = scores(tmp_path / "out", toy.corpus, f"--config.teacher={teacher}")
    assert found == scores(tmp_path / "run", toy.corpus)


def test_an_export_of_mac_is_scored_with_or_without_its_synonyms(toy, tmp_path):
    synonyms = tmp_path / f"{SECRET}/synonyms.txt"
    synonyms.parent.mkdir()
    synonyms.write_text("cat dog bird\nold small\n")
    run(*toy.train(tmp_path / "run", objective="mac", mac__synonyms=synonyms, train__steps=1))
    run("export", tmp_path / "run", tmp_path / "out")
    assert_is_private(tmp_path / "out")
    expected = scores(tmp_path / "run", toy.corpus)
    assert scores(tmp_path / "out", toy.corpus, f"--config.mac.synonyms={synonyms}") == expected
    assert scores(tmp_path / "out", toy.corpus) == pytest.approx(expected, abs=0.1)
