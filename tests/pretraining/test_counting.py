"""What pretraining takes from a corpus's counts: its first weights, and its sampled softmax."""

import random
import shutil

import jax
import numpy as np
import pytest
import scipy
from toy_runs import metrics, weights

import pert_jax
from pert_jax.data import counting
from pert_jax.formats.opening import open_model
from pert_jax.model import vocabulary
from pert_jax.tokenization.tokenizer import SPECIAL_TOKENS

COUNTS = np.random.default_rng(0).permutation(100_000 // np.arange(1, 201) ** 2)
SEEDS = np.random.default_rng(0).integers(0, 2**32, 4000, np.uint32)


def test_a_sample_has_each_token_at_most_once_and_as_often_as_it_says():
    tokens, chances = map(np.array, vocabulary.sample(COUNTS, 40, SEEDS))
    assert tokens.shape == (4000, 40) and (np.diff(tokens) > 0).all()
    shares = np.bincount(tokens.ravel(), minlength=200) / len(SEEDS)
    np.testing.assert_allclose(shares[tokens], chances, atol=0.03)
    assert shares.min() > 0 and shares[COUNTS.argmax()] == 1


def test_the_sampled_rivals_sum_to_the_whole_vocabularys_on_average():
    rng = np.random.default_rng(0)
    queries, matrix = rng.normal(size=(3, 8)), rng.normal(0, 0.3, (200, 8))
    bias, answers = np.log(COUNTS + 1), np.array([COUNTS.argmax(), COUNTS.argmin(), 7])
    arrays = np.tile(queries, (4000, 1, 1)), matrix, bias, np.tile(answers, (4000, 1))
    losses = jax.jit(vocabulary.sampled_losses)(*arrays, *vocabulary.sample(COUNTS, 40, SEEDS))
    whole = -scipy.special.log_softmax(queries @ matrix.T + bias, -1)[range(3), answers]
    np.testing.assert_allclose(np.expm1(losses).mean(0), np.expm1(whole), rtol=0.01)


def test_a_sampled_run_learns_resumes_exactly_and_is_scored_on_the_whole_vocabulary(toy, tmp_path):
    keys = toy.keys(objective="mlm", mlm__sampled_tokens=16, train__learning_rate=0.01)
    last = pert_jax.run("tiny", tmp_path / "run", keys)
    assert "train/accuracy" not in last and last["eval/accuracy"] > 0
    assert last["eval/loss"] < metrics(tmp_path / "run")[0]["train/loss"] - 0.3
    ignored = shutil.ignore_patterns(str(last["step"]))
    again = shutil.copytree(tmp_path / "run", tmp_path / "again", ignore=ignored)
    pert_jax.run("tiny", again, keys)
    assert np.array_equal(weights(again), weights(tmp_path / "run"))


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_counted_embeddings_group_words_by_syntax_and_by_topic(toy, tmp_path, monkeypatch, family):
    """A word such as `noun1b` is a noun of topic 1. Its neighbours tell only that it is a noun."""
    monkeypatch.setattr(
        counting, "_COMMON", 0.02
    )  # In so small a vocabulary, every word is common.
    rng, kinds = random.Random(0), [(x, n) for x in ("noun", "verb") for n in range(3)]
    words = [f"{kind}{topic}{letter}" for kind, topic in kinds for letter in "ab"]
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, "the", "will", *words]))

    def sentence(topic):
        noun, verb = rng.choices("ab", (3, 1), k=2)
        return f"the noun{topic}{noun} will verb{topic}{verb}"

    documents = (" ".join(sentence(n % 3) for _ in range(300)) for n in range(150))
    (tmp_path / "text.txt").write_text("\n\n".join(documents))
    keys = {"data__source": tmp_path / "text.txt", "data__tokenizer": tmp_path / "vocab.txt"}
    keys |= {"model__init": "counts", "model__family": family, "objective": "mlm"}
    last = pert_jax.run(
        "tiny", tmp_path / "run", toy.keys(**keys, train__learning_rate=0, train__steps=1)
    )
    params = open_model(str(tmp_path / "run")).params
    table = params["encoder"]["token_table"]["embedding"][-12:]
    distances, numbers = scipy.spatial.distance_matrix(table, table), np.arange(12)
    same_kind, same_topic = (x[:, None] == x for x in (numbers // 6, numbers // 2 % 3))
    assert (distances.argsort(1)[:, :2] // 2 == numbers[:, None] // 2).all()
    for one_only in (same_kind & ~same_topic, same_topic & ~same_kind):
        assert distances[one_only].mean() < 0.95 * distances[~same_kind & ~same_topic].mean()
    biases = params["vocabulary_head"]["bias"][-12:].reshape(6, 2)
    np.testing.assert_allclose(np.diff(biases), -np.log(3), atol=0.1)
    assert last["eval/loss"] == pytest.approx(last["eval/chance_loss"], abs=0.25)
