"""Continuing a model: its defaults, a new vocabulary, a task's own text, and the verdict."""

import itertools
import json
import random
import shutil

import numpy as np
import pytest
import scipy
import transformers
from published_models import TEXTS, publish, publish_tokenizer, pytorch_outputs
from toy_runs import flags, metrics, run, sentence, weights, write_vocabulary

import pert_jax
from pert_jax.config import pretraining_config
from pert_jax.errors import InputError, Interrupted
from pert_jax.formats.opening import open_model
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tokenization.tokenizer import SPECIAL_TOKENS
from pert_jax.tokenization.tokenizer_files import load_tokenizer
from pert_jax.tools.probe import ProbeEvaluation
from pert_jax.transfer.vocabulary_transfer import transferred


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("bert"), "bert", tie_word_embeddings=False)


def test_a_config_file_can_set_the_length_either_way():
    for changes in ({}, {"steps": 7}, {"epochs": 2.0}, {"steps": 0, "epochs": 2.0}):
        config = pretraining_config(like="adapt")
        steps, config.init_from = config.train.steps, "model"
        for name, value in changes.items():
            config.train[name] = value
        train = load_settings(PretrainSettings, config).train
        expected = {"steps": 0 if changes else steps, "epochs": 0} | changes
        assert {"steps": train.steps, "epochs": train.epochs} == expected


def test_the_same_pieces_in_another_order_give_the_same_model(bert, tmp_path):
    old = open_model(str(bert), with_mlm_head=True)
    new = transferred(old, load_tokenizer(write_vocabulary(tmp_path / "vocab.txt", reverse=True)))
    old_ids = [
        old.tokenizer.pipeline.token_to_id(x)
        for x in new.tokenizer.pieces(range(new.tokenizer.size))
    ]
    assert old_ids != sorted(old_ids)
    (table, head), (before, own) = (
        (x.params["encoder"], x.params["vocabulary_head"]) for x in (new, old)
    )
    assert np.array_equal(
        table["token_table"]["embedding"], before["token_table"]["embedding"][old_ids]
    )
    assert np.array_equal(head["bias"], own["bias"][old_ids])
    assert np.array_equal(head["decoder"]["kernel"], own["decoder"]["kernel"][:, old_ids])


def test_a_new_piece_is_the_mean_of_its_old_spelling_or_else_its_own(bert, tmp_path):
    entries = [*SPECIAL_TOKENS, "playing", "cats", "Dog", "##ing", "龘", "龖"]
    (tmp_path / "vocab.txt").write_text("\n".join(entries), encoding="utf-8")
    moved = transferred(open_model(str(bert)), load_tokenizer(tmp_path / "vocab.txt"))
    ours = dict(zip(entries, moved.params["encoder"]["token_table"]["embedding"], strict=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    table = transformers.AutoModel.from_pretrained(bert).get_input_embeddings().weight.detach()
    for piece in ("playing", "cats", "Dog", "[MASK]"):
        expected = table[tokenizer.encode(piece, add_special_tokens=False)].mean(0)
        np.testing.assert_allclose(ours[piece], expected, atol=1e-6)
    assert np.array_equal(ours["##ing"], table[tokenizer.vocab["##ing"]])
    assert np.abs(ours["龘"] - ours["龖"]).mean() > 0.01


def test_unknown_pieces_start_near_those_in_like_contexts_and_at_their_frequency(
    toy, bert, tmp_path
):
    rng, kinds = random.Random(0), ["甲乙丙丁", "戊己庚辛", "壬癸子丑"]
    entries = [*SPECIAL_TOKENS, "cat", "dog", *"".join(kinds)]
    (tmp_path / "vocab.txt").write_text("\n".join(entries), encoding="utf-8")
    picks = [[rng.choices(x, (8, 4, 2, 1))[0] for x in kinds] for _ in range(3000)]
    text = " ".join("cat {}{}{} dog".format(*each) for each in picks)
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    keys = {"data__source": tmp_path / "text.txt", "data__tokenizer": tmp_path / "vocab.txt"}
    keys |= {"init_from": bert, "model__transfer_vocabulary": True, "train__learning_rate": 0}
    pert_jax.run("adapt:mlm", tmp_path / "run", toy.keys(**keys, train__steps=1))
    params = open_model(str(tmp_path / "run")).params
    head, table = params["vocabulary_head"], params["encoder"]["token_table"]["embedding"]
    for rows in (table[-12:], head["decoder"]["kernel"].T[-12:]):
        nearest = scipy.spatial.distance_matrix(rows, rows).argsort(1)[:, :4]
        assert (nearest // 4 == np.arange(12)[:, None] // 4).all()
    np.testing.assert_allclose(np.diff(head["bias"][-12:].reshape(3, 4)), -np.log(2), atol=0.2)


@pytest.mark.parametrize(
    ("family", "vocabulary"),
    [("roberta", "bert"), ("bert", "roberta"), ("modernbert", "xlm-roberta"), ("roberta", "")],
)
def test_a_moved_model_trains_resumes_and_exports(toy, tmp_path, family, vocabulary):
    start = publish(tmp_path / "start", family)
    keys = {"init_from": start, "data__tokenizer": "", "data__vocab_size": 120, "train__steps": 8}
    if vocabulary:
        publish_tokenizer(tmp_path / "new", vocabulary)
        keys["data__tokenizer"] = tmp_path / "new"
    command = ["train", "--config=adapt:mlm", *flags(**toy.keys(**keys))]
    if vocabulary:
        with pytest.raises(InputError, match=r"add (--config.model.transfer_vocabulary=True)\."):
            run(*command, f"--workdir={tmp_path / 'run'}")
    command.append("--config.model.transfer_vocabulary=True")
    run(*command, f"--workdir={tmp_path / 'run'}")
    run("export", tmp_path / "run", tmp_path / "out")
    model = pert_jax.load(tmp_path / "run")
    assert model.tokenizer.encode(TEXTS[0]) != pytorch_outputs(start, TEXTS[0])[0]
    for text, ours in zip(TEXTS, model.encode(TEXTS), strict=True):
        expected = pytorch_outputs(tmp_path / "out", text)[1].last_hidden_state[0]
        np.testing.assert_allclose(ours, expected, atol=1e-4)
    again = shutil.copytree(tmp_path / "run", tmp_path / "b", ignore=shutil.ignore_patterns("8"))
    shutil.rmtree(start)
    run(*command, f"--workdir={again}")
    assert np.array_equal(weights(again), weights(tmp_path / "run"))


def test_a_moved_roberta_keeps_its_positions(tmp_path):
    old = open_model(str(publish(tmp_path / "old", "roberta")))
    new = transferred(old, load_tokenizer(write_vocabulary(tmp_path / "vocab.txt")))
    states = []
    for model, text in ((old, " cat dog"), (new, "cat dog")):
        encoder = (
            model.structure()
            .bind(model.params | {"encoder": {"pooler": _POOLER} | model.params["encoder"]})
            .encoder
        )
        states.append(encoder(np.array([model.tokenizer.encode(text)])))
    np.testing.assert_allclose(*states, atol=1e-6)


_POOLER = {"kernel": np.zeros((32, 32), "f4"), "bias": np.zeros(32, "f4")}


def test_the_tasks_text_joins_the_corpus_and_the_run_ends_with_a_verdict(
    toy, bert, tmp_path, capsys, monkeypatch
):
    rng = random.Random(0)
    for name, mark in (("train", "x"), ("dev", "z")):
        rows = [f"{n},{mark} {(text := sentence(rng))},{'cat' in text}" for n in range(60)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["id,sentence,label", *rows]))
    keys = {"init_from": bert, "data__source": "", "data__format": "text", "train__eval_every": 0}
    keys |= {"data__mixture": (("probe:train", 1), (str(toy.corpus), 1))}
    with pytest.raises(InputError, match="--config.probe.data.train=FILE"):
        pert_jax.run("adapt:mlm", tmp_path / "run", toy.keys(**keys))
    keys |= {
        "probe__data__train": tmp_path / "train.csv",
        "probe__data__eval": tmp_path / "dev.csv",
    }
    keys = toy.keys(**keys, probe__train__steps=10, probe__train__learning_rate=0.003)
    pert_jax.run("adapt:mlm", tmp_path / "run", keys)
    texts = (tmp_path / "run/corpus-task-texts.jsonl").read_text().splitlines()
    assert len(texts) > 50 and all(json.loads(line)["text"].startswith("x ") for line in texts)

    logged = metrics(tmp_path / "run")
    before, after = ([logged[n][f"probe/seed-{s}/f1"] for s in range(3)] for n in (0, -1))
    assert logged[-1]["probe/f1"] == after[0]
    rate = pretraining_config(like="adapt").rate_times_hidden / 32 * (8 * 32) / 4096
    assert max(row.get("learning_rate", 0) for row in logged) == pytest.approx(rate, rel=5e-3)
    verdict = capsys.readouterr().err.splitlines()[-1]
    assert f"was {np.mean(before):.3f} ± {np.std(before, ddof=1):.3f} before" in verdict
    is_clear = scipy.stats.ttest_ind(before, after, equal_var=False).pvalue < 0.05
    assert ("beyond seed noise" in verdict) == is_clear
    pert_jax.run("adapt:mlm", tmp_path / "run", keys)
    assert capsys.readouterr().err.splitlines()[-1] == verdict
    assert "original" in run("show", f"--workdir={tmp_path / 'run'}")

    fine_tune, calls = ProbeEvaluation._scores, itertools.count()

    def stopped_in_the_first_probe_and_the_last(*arguments):
        if next(calls) in (0, 4):
            raise Interrupted("Interrupted.")
        return fine_tune(*arguments)

    monkeypatch.setattr(ProbeEvaluation, "_scores", stopped_in_the_first_probe_and_the_last)
    for _ in range(2):
        with pytest.raises(Interrupted):
            pert_jax.run("adapt:mlm", tmp_path / "stopped", keys)
    pert_jax.run("adapt:mlm", tmp_path / "stopped", keys)
    assert capsys.readouterr().err.splitlines()[-1] == verdict
