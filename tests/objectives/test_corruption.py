"""Selection and shuffling, against the recipe."""

import collections
import dataclasses
import functools
import json
from types import SimpleNamespace

import jax
import numpy as np
import plain_perlm
import pytest
from small_models import SIZE, collate, example, random_params
from toy_runs import corpus_text, run

from pert_jax.data import pipeline, store
from pert_jax.data.corpus import open_corpus
from pert_jax.data.layout import Layout
from pert_jax.model.dropout import NO_DROPOUT
from pert_jax.model.model import ModelDef
from pert_jax.objectives import selection
from pert_jax.objectives.built_in import objective_of
from pert_jax.objectives.mlm import Mlm
from pert_jax.objectives.perlm import Perlm, move_tokens
from pert_jax.objectives.perlm_variants import PerlmVariants
from pert_jax.pretraining.examples import unpack
from pert_jax.runtime import storage
from pert_jax.runtime import tensorflow as tf
from pert_jax.settings.objectives import MlmSettings, PerlmSettings
from pert_jax.settings.pretraining import CorpusSettings, PretrainSettings
from pert_jax.tokenization.tokenizer_files import load_tokenizer


@pytest.fixture(scope="module")
def rows(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    (folder / "text.txt").write_text(corpus_text(400), encoding="utf-8")
    settings = CorpusSettings(source=str(folder / "text.txt"), seq_len=128)
    corpus = open_corpus(settings, (), load_tokenizer(toy.vocabulary), storage.path(folder / "out"))
    return {"train": corpus.full_length, "eval": corpus.eval, "tokenizer": corpus.tokenizer()}


def batch(rows, size=256, seed=0, step=0, own=None, **settings):
    corrupt = functools.partial(
        PerlmVariants(PerlmSettings(**settings)).corrupt, tokenizer=rows["tokenizer"]
    )
    own = own or slice(0, size)
    return next(pipeline.training_batches(rows["train"], corrupt, seed, size, step, own))


def uniform(rows):
    rng = np.random.default_rng(0)
    return lambda draws, length: tf.constant(rng.random((rows, draws, length), np.float32))


def one_token_words(rows, length):
    row = np.arange(length) | store.TEXT | store.WORD
    row[0], row[-1] = store.SPECIAL | store.FIRST, store.SPECIAL
    return Layout.of(tf.constant(np.tile(row, (rows, 1)), tf.int32))


@pytest.mark.parametrize(
    ("original", "shown", "positions", "targets"),
    [
        ("我喜欢吃苹果", "我欢喜吃果苹", [1, 2, 4, 5], [2, 1, 5, 4]),
        ("abc", "cab", [0, 1, 2], [1, 2, 0]),
    ],
)
def test_a_target_is_where_the_slots_own_token_now_sits(original, shown, positions, targets):
    arguments = [list(map(ord, original))], [positions], [targets], [[True] * len(targets)]
    moved = move_tokens(*map(tf.constant, arguments))
    assert "".join(map(chr, moved.numpy()[0])) == shown


@pytest.mark.parametrize("scope", ["example", "sentence", "span", "word"])
def test_targets_restore_the_text_and_stay_in_their_scope(rows, toy, scope):
    tokenizer, moved, crossings = load_tokenizer(toy.vocabulary), 0, collections.Counter()
    full_stops, language = tokenizer.encode(".。")[1:-1], tokenizer.encode("语言")[1:-1]
    for each in unpack(batch(rows, scope=scope), {}):
        original, positions, targets = each.original_ids, each.positions, each.targets
        restored = each.input_ids.copy()
        restored[positions] = each.input_ids[targets]
        assert np.array_equal(restored, original)
        assert sorted(targets) == positions.tolist()
        assert len(positions) <= len(original) * 15 // 100

        is_selected = np.isin(np.arange(len(original)), positions)
        assert np.array_equal(is_selected, np.isin(each.word_ids, each.word_ids[positions]))
        assert (each.word_ids[positions] >= 0).all()
        for at in np.flatnonzero((original[:-1] == language[0]) & (original[1:] == language[1])):
            assert is_selected[at] == is_selected[at + 1]

        moved += np.count_nonzero(positions != targets)
        sentences = np.cumsum(np.roll(np.isin(original, full_stops), 1))
        units = {"word": each.word_ids, "span": np.cumsum(~is_selected), "sentence": sentences}
        crossings.update(
            {k: np.count_nonzero(v[positions] != v[targets]) for k, v in units.items()}
        )
    assert moved > 500
    assert crossings[scope] == 0
    narrower = {"example": "sentence", "sentence": "span", "span": "word"}.get(scope)
    assert not narrower or crossings[narrower] > 0


def test_the_pipeline_selects_and_shuffles_as_the_plain_loops_do(rows):
    packed, drawn = next(rows["train"].batches(0, 64)), []
    layout, draw = Layout.of(tf.constant(packed)), uniform(64)

    def noise(*shape):
        drawn.append(draw(*shape))
        return drawn[-1]

    found = objective_of(PretrainSettings()).corrupt(layout, noise, rows["tokenizer"])
    found, moved = {name: each.numpy() for name, each in found.items()}, 0
    for row in range(64):
        draws = plain_perlm.Draws(*(iter(x) for each in drawn for x in each.numpy()[row]))
        examples = plain_perlm.examples_of(
            *(x.numpy()[row] for x in (layout.segment_ids, layout.is_text, layout.starts_word))
        )
        shown, targets = plain_perlm.corrupt(layout.ids.numpy()[row].tolist(), examples, draws)
        assert found["input_ids"][row].tolist() == shown
        ours = (found[name][row][found["is_target"][row]] for name in ("positions", "targets"))
        assert dict(zip(*ours, strict=True)) == targets
        moved += sum(slot != target for slot, target in targets.items())
    assert moved > 500 and layout.segment_ids.numpy().max() > 2


def test_the_loss_is_the_plain_loops():
    objective, params = objective_of(PretrainSettings()), random_params()
    examples = [[example(20, 4), example(12, 2, 1)], [example(30, 5, 2)]]
    inputs = collate(examples, 32)

    @jax.jit
    def forward(params, inputs):
        model = ModelDef(SIZE, objective.heads).bind(params)
        return objective.loss(model, inputs, NO_DROPOUT)["loss"], model.encode(inputs)

    (summed, count), hidden = jax.device_get(forward(params, inputs))
    expected = []
    for row, packed in enumerate(examples):
        start = 0
        for ids, slots, targets in packed:
            own = hidden[row, start : start + len(ids)]
            expected += plain_perlm.losses(
                own, dict(zip(slots, targets, strict=True)), params["head"]
            )
            start += len(ids)
    assert (summed, count) == (pytest.approx(sum(expected), rel=1e-4), 11)


def test_selection_follows_the_recipe():
    layout, noise = one_token_words(400, 512), uniform(400)
    is_selected, starts = (
        x.numpy() for x in selection.select(layout, noise, 0.15, PerlmSettings().span_weights)
    )
    assert (is_selected.sum(1) == 76).all()
    spans = np.cumsum(starts).reshape(starts.shape)
    sizes = np.bincount(np.unique(spans[is_selected], return_counts=True)[1])
    np.testing.assert_allclose(sizes[1:] / sizes.sum(), [0.4, 0.3, 0.2, 0.1], atol=0.015)
    by_place = is_selected[:, 1:-1].reshape(400, 10, -1).mean((0, 2))
    np.testing.assert_allclose(by_place, 0.149, atol=0.015)


@pytest.mark.parametrize("length", [32, 512])
def test_a_tenth_is_kept_at_any_length(length):
    count = 200_000 // length
    found = Perlm(PerlmSettings()).corrupt(one_token_words(count, length), uniform(count), None)
    is_kept = (found["positions"] == found["targets"]).numpy()[found["is_target"].numpy()]
    assert is_kept.mean() == pytest.approx(0.1, abs=0.008)


def test_a_batch_depends_on_seed_and_step_and_not_on_the_hosts(rows):
    whole, share = batch(rows, 8, step=3), batch(rows, 8, step=3, own=slice(6, 8))
    assert all(np.array_equal(whole[name][6:], share[name]) for name in whole)
    assert not np.array_equal(whole["positions"], batch(rows, 8, 1, 3)["positions"])


def test_each_epoch_is_corrupted_anew(rows):
    two_epochs = batch(rows, 2 * len(rows["train"]))
    distinct = {name: len(np.unique(two_epochs[name], axis=0)) for name in two_epochs}
    assert distinct["original_ids"] <= len(rows["train"]) == distinct["input_ids"] // 2


def test_show_prints_what_training_gets(toy, tmp_path, monkeypatch):
    seen, batches = [], pipeline.training_batches
    with monkeypatch.context() as patch:
        patch.setattr(
            pipeline, "training_batches", lambda *a: (seen.append(x) or x for x in batches(*a))
        )
        run(*toy.train(tmp_path))
    expected = [each.as_json() for rows in seen[:3] for each in unpack(rows, {})]
    shown = run("show", *toy.config(), "--json", f"--count={len(expected)}")
    assert [json.loads(line) for line in shown.splitlines()] == expected
    assert set(expected[0]) == {"original_ids", "input_ids", "word_ids", "positions", "targets"}
    assert run("show", f"--workdir={tmp_path}", "--count=2").count("restored: [CLS]") == 2


def test_predicting_everywhere_keeps_the_shuffle_and_points_the_rest_at_themselves(rows):
    usual, found = batch(rows, 16), batch(rows, 16, predict_at="all")
    assert np.array_equal(usual["input_ids"], found["input_ids"])
    assert np.array_equal(found["is_target"], found["is_text"])
    restored = np.take_along_axis(found["input_ids"], found["targets"], 1)
    assert np.array_equal(restored, found["original_ids"])
    assert (found["targets"] == found["positions"])[~found["is_selected"]].all()


@pytest.mark.parametrize(("kind", "run_length"), [("token", 1.15), ("word", 2.3), ("ngram", 6.6)])
def test_masking_follows_berts_recipe(kind, run_length):
    layout = one_token_words(300, 512)
    two_token_words = layout.is_text & (np.arange(512) % 2 == 1)
    layout = dataclasses.replace(layout, starts_word=two_token_words)
    settings = MlmSettings(selection=kind, span_weights=(0, 0, 1))
    found = Mlm(settings).corrupt(layout, uniform(300), SimpleNamespace(mask_id=9999, size=5000))
    ids, is_selected = found["input_ids"].numpy(), found["is_selected"].numpy()
    is_same = ids == layout.ids.numpy()
    assert is_same[~is_selected].all() and (is_selected.sum(1) == 76).all()
    assert np.mean(ids[is_selected] == 9999) == pytest.approx(0.8, abs=0.01)
    assert is_same[is_selected].mean() == pytest.approx(0.1, abs=0.01)
    assert ids[~is_same & (ids != 9999)].mean() == pytest.approx(2500, rel=0.05)
    runs = np.count_nonzero(is_selected[:, 1:] & ~is_selected[:, :-1])
    assert is_selected.sum() / runs == pytest.approx(run_length, rel=0.05)
