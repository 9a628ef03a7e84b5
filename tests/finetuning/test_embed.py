"""Text embeddings, beside sentence-transformers."""

import json

import numpy as np
import pytest
import torch
from published_models import add_pooling, publish
from search_files import TEXTS, small_beir, theirs, write
from sentence_transformers.sentence_transformer import losses
from small_models import pair_features
from toy_runs import Process, metrics, run

import pert_jax
from pert_jax import api
from pert_jax.config import finetuning_config
from pert_jax.errors import InputError
from pert_jax.finetuning.groups import GroupSampler
from pert_jax.finetuning.mining import guarded
from pert_jax.finetuning.search.embed import unit
from pert_jax.finetuning.search.files import Texts


@pytest.mark.parametrize(
    ("family", "columns", "options"),
    [
        ("roberta", ("query", "document"), {"query_prefix": "q: ", "document_prefix": "d: "}),
        ("modernbert", ("anchor", "positive", "negative"), {"matryoshka": "8", "pooling": "cls"}),
        ("distilbert", ("sentence1", "sentence2", "score"), {"normalize": False}),
        ("mpnet", ("query", "pos"), {"similarity": "dot"}),
    ],
)
def test_the_loss_and_the_export_are_sentence_transformers(tmp_path, family, columns, options):
    publish(tmp_path / "start", family)
    is_scored, scores = "score" in columns, [0.0, 3.0, 1.0, 3.0, 5.0, 2.0]
    table = [TEXTS[:6], TEXTS[6:12], scores if is_scored else TEXTS[12:]][: len(columns)]
    file = write(
        tmp_path / "a.jsonl", [dict(zip(columns, x, strict=True)) for x in zip(*table, strict=True)]
    )
    keys = {"train": file, "eval": file, "seq_len": 16, **options}
    keys = {f"data.{name}": value for name, value in keys.items()}
    keys |= {"init_from": tmp_path / "start", "model.dropout": 0, "train.learning_rate": 0}
    results = pert_jax.run("embed", tmp_path / "run", keys | {"train.microbatch_size": 4})
    assert results["before"].items() <= results.items() and results["before"]
    run("export", tmp_path / "run", tmp_path / "out")

    model = theirs(tmp_path / "out").eval()
    loss = (losses.CoSENTLoss if is_scored else losses.MultipleNegativesRankingLoss)(model)
    if "similarity" in options:
        loss = losses.MultipleNegativesRankingLoss(model, 1, model.similarity)
    if "matryoshka" in options:
        loss = losses.MatryoshkaLoss(model, loss, [model.get_embedding_dimension(), 8])
    prefixes = [options.get(f"{x}_prefix", "") for x in ("query", "document", "document")]
    texts = table[:2] if is_scored else table
    inputs = [
        model.preprocess([p + x for x in each]) for p, each in zip(prefixes, texts, strict=False)
    ]
    expected = loss(inputs, torch.tensor(scores)).item()
    assert metrics(tmp_path / "run")[1]["train/loss"] == pytest.approx(expected, rel=1e-4)

    model.save(str(tmp_path / "saved"))  # In its own newest layout
    for folder in ("run", "saved"):
        ours = pert_jax.load(tmp_path / folder).embed(TEXTS, role="query")
        np.testing.assert_allclose(ours, model.encode_query(TEXTS), atol=1e-4)


class Nearest(api.GroupTask):
    """A task of a user's own: it reports how many rows its loss sees."""

    name = "nearest"

    def read(self, source, options, split):
        return [(TEXTS[n], TEXTS[n + 9]) for n in range(9)]

    def text_of(self, example):
        return example[0]

    def features(self, examples):
        every = ((n, np.array(self.tokenizer.encode(x))) for n, e in enumerate(examples) for x in e)
        return [api.Feature(n, ids, 0 * ids, 0 * ids + n) for n, ids in every]

    def batch_loss(self, vectors, targets, is_example):
        gaps = ((vectors[:, 0] - vectors[:, 1]) ** 2).sum(-1)
        together = api.total(targets[:, 0] == targets[:, 1], is_example)
        return {
            "loss": api.total(gaps, is_example),
            "rows": (is_example.sum(), 1),
            "same": together,
        }

    def decode(self, examples, features, logits):
        return [{}] * len(examples)

    def score(self, examples, predictions):
        return {"f1": 0.0}


def test_an_own_task_sees_whole_examples_of_the_whole_batch(toy, tmp_path):
    keys = {"init_from": toy.run, "data.train": "a", "data.eval": "a", "data.seq_len": 32}
    keys |= {"train.steps": 1, "train.batch_size": 8, "train.microbatch_size": 2}
    pert_jax.run(finetuning_config(Nearest()), tmp_path, keys)
    assert (metrics(tmp_path)[0]["train/rows"], metrics(tmp_path)[0]["train/same"]) == (8, 1)


def test_four_microbatches_on_four_devices_give_one_whole_batchs_gradient(tmp_path):
    script = "from small_models import check_cached_gradient; check_cached_gradient()"
    Process(tmp_path / "log", python=("-c", script), JAX_NUM_CPU_DEVICES="4").expect()


def test_an_own_tasks_batch_repeats_a_text_only_to_leave_no_row_out():
    rng = np.random.default_rng(0)
    ids = [np.array([n, rng.integers(40)]) for _ in range(100) for n in range(2)]
    steps = GroupSampler(pair_features(ids), False).steps(rng.permutation(100), 8)
    assert all(len({ids[n].tobytes() for n in step}) == len(step) for step in steps[:9])
    used = np.concatenate(steps)
    assert len(steps) == 13 and sorted(used) == list(range(200))


def test_every_row_trains_and_no_right_document_is_a_negative(tmp_path):
    a, b, c, d, e, *queries = TEXTS[:9]
    rows = [
        {"query": queries[0], "pos": [a, b], "neg": [c, d, e]},
        {"query": queries[1], "pos": [a], "neg": []},
        {"query": queries[2], "pos": [c], "neg": [b]},
        {"query": d, "pos": [a], "neg": [c]},
    ]
    file, start = (
        write(tmp_path / "a.jsonl", rows),
        add_pooling(publish(tmp_path / "start", "bert", "")),
    )
    keys = {"data.train": file, "data.eval": file, "init_from": start, "model.dropout": 0}
    pert_jax.run("embed", tmp_path / "run", keys | {"train.steps": 1, "train.microbatch_size": 2})

    model = pert_jax.load(start)
    shown, losses = [x for row in rows for x in row["pos"] + row["neg"]], []
    for row in rows:
        wrong = [x for x in shown if x not in (*row["pos"], row["query"])]
        for right in row["pos"]:
            query, *documents = unit(model.embed([row["query"], right, *wrong]))
            losses.append(-torch.tensor(20 * np.array(documents) @ query).log_softmax(0)[0])
    assert metrics(tmp_path / "run")[1]["train/loss"] == pytest.approx(np.mean(losses), rel=1e-4)


def test_a_beir_folder_is_trained_on_scored_and_embedded(toy, tmp_path):
    beir = small_beir(tmp_path / "beir")
    keys = {f"data.{name}": beir for name in ("train", "eval", "test")}
    home, out = tmp_path / "run", tmp_path / "documents.npy"
    results = pert_jax.run("embed", home, keys | {"init_from": toy.run, "data.seq_len": 32})
    assert results["ndcg_at_10"] < results["test"]["ndcg_at_10"] == 1
    assert json.loads(run("evaluate", home, beir)) == results["test"]
    first = json.loads((home / "test_predictions.jsonl").read_text().splitlines()[0])
    assert (first["id"], first["gold"], first["rank"]) == ("10", {"d10": 1}, 1)

    run("predict", home, beir / "corpus.jsonl", f"--out={out}", "--width=8")
    expected = pert_jax.load(home).embed(TEXTS)[:, :8]
    np.testing.assert_allclose(np.load(out), unit(expected), atol=1e-5)
    with pytest.raises(InputError, match="a new file"):
        run("predict", home, beir / "corpus.jsonl", f"--out={out}")
    line = json.loads(run("predict", home, beir / "corpus.jsonl").splitlines()[2])
    assert line["id"] == "d2" and len(line["embedding"]) == 32
    assert pert_jax.load(home).rank(TEXTS[3], TEXTS)[0] == {
        "corpus_id": 3,
        "score": pytest.approx(1),
        "text": TEXTS[3],
    }


def test_hard_negatives_come_from_below_the_right_document():
    query, ranked = Texts(("q",), relevant={"c": 1, "e": 2, "f": 0}), list("abcdefgh")
    assert guarded(query, ranked, 1) == ["d", "f", "g"]
    assert guarded(query, list("abdgc"), 2) == ["d", "g"] == guarded(query, list("abdg"), 2)


def test_the_starting_model_mines_the_corpus_once_and_a_resume_keeps_its_finds(
    tmp_path, monkeypatch
):
    start, beir = (
        add_pooling(publish(tmp_path / "start", "bert", "")),
        small_beir(tmp_path / "beir"),
    )
    keys = {"init_from": start, "data.train": beir, "data.negatives": 2, "train.steps": 2}
    pert_jax.run("embed", tmp_path / "run", keys)
    model = pert_jax.load(start)
    for query, ids in json.loads((tmp_path / "run/negatives.json").read_text()).items():
        assert ids == [f"d{each['corpus_id']}" for each in model.rank(query, TEXTS)[1:3]]
    monkeypatch.delattr("pert_jax.finetuning.mining._mined")
    pert_jax.run("embed", tmp_path / "run", keys | {"train.steps": 3})
    assert metrics(tmp_path / "run")[-1]["step"] == 3
