"""Rerankers, beside sentence-transformers' CrossEncoder."""

import json

import numpy as np
import pytest
import pytrec_eval
import torch
from published_models import add_pooling, edit_config, publish
from search_files import TEXTS, small_beir, theirs, write
from sentence_transformers import CrossEncoder
from toy_runs import metrics, run

import pert_jax
from pert_jax.errors import InputError
from pert_jax.finetuning.splits import Splits
from pert_jax.finetuning.tasks import TASKS
from pert_jax.settings.finetuning import TaskFiles


@pytest.fixture
def reranker(tmp_path):
    return publish(tmp_path / "reranker", "bert", "ForSequenceClassification", num_labels=1)


def assert_ranks_alike(ours, folder, query=TEXTS[2], documents=TEXTS):
    found = pert_jax.load(ours).rank(query, documents)
    expected = CrossEncoder(str(folder), device="cpu").rank(query, documents)
    assert [x["corpus_id"] for x in found] == [x["corpus_id"] for x in expected]
    np.testing.assert_allclose(
        *([x["score"] for x in each] for each in (found, expected)), atol=1e-4
    )


@pytest.mark.parametrize("activation", [None, "torch.nn.modules.linear.Identity"])
def test_a_published_reranker_and_its_export_give_cross_encoders_scores(
    reranker, tmp_path, activation
):
    edit_config(reranker, sbert_ce_default_activation_function=activation)
    run("export", reranker, tmp_path / "out")
    assert_ranks_alike(reranker, reranker)
    assert_ranks_alike(reranker, tmp_path / "out")
    assert_ranks_alike(tmp_path / "out", reranker)


def test_ms_marcos_reranker_gives_cross_encoders_scores(hub_model, shared_data):
    name = hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    lines = (shared_data / "retrieval/scifact/corpus.jsonl").read_text().splitlines()[:4]
    documents = [json.loads(line)["text"] for line in lines]
    assert_ranks_alike(name, name, "Does MRI show white matter?", [*documents, " ".join(documents)])


def test_it_continues_a_reranker_with_a_softmax_over_each_row(reranker, tmp_path):
    lists = [TEXTS[:4], TEXTS[4:7], TEXTS[7:12]]
    file = write(tmp_path / "a.jsonl", [{"query": a, "pos": b, "neg": c} for a, b, *c in lists])
    keys = {"init_from": reranker, "data.train": file, "data.eval": file, "model.dropout": 0}
    keys |= {"train.steps": 30, "train.log_every": 1, "train.learning_rate": 3e-3}
    results = pert_jax.run("rerank", tmp_path / "run", keys | {"train.microbatch_size": 2})
    assert results["before"]["ndcg_at_10"] < results["ndcg_at_10"] == 1

    model = CrossEncoder(str(reranker), device="cpu", activation_fn=torch.nn.Identity())
    logits = [
        model.predict([(query, x) for x in rest], convert_to_tensor=True) for query, *rest in lists
    ]
    expected = np.mean([-each.log_softmax(0)[0] for each in logits])
    assert metrics(tmp_path / "run")[1]["train/loss"] == pytest.approx(expected, rel=1e-4)

    run("export", tmp_path / "run", tmp_path / "out")
    assert_ranks_alike(tmp_path / "run", tmp_path / "out")
    lines = list(map(json.loads, run("predict", tmp_path / "out", file).splitlines()))
    assert [x["pair"] for x in lines[:3]] == TEXTS[1:4] and lines[0]["score"] > lines[1]["score"]


def test_evaluate_scores_a_retriever_alone_and_with_a_reranker(reranker, tmp_path):
    retriever, beir = (
        add_pooling(publish(tmp_path / "first", "bert", "")),
        small_beir(tmp_path / "beir"),
    )
    found = json.loads(
        run("evaluate", retriever, beir, f"--reranker={reranker}", "--config.data.candidates=5")
    )
    first, second, runs = theirs(retriever), CrossEncoder(str(reranker), device="cpu"), {}
    for query in (10, 11):
        cosines = first.similarity(first.encode(TEXTS[query]), first.encode(TEXTS))[0]
        best = cosines.topk(5).indices.tolist()
        scores = second.predict([(TEXTS[query], TEXTS[n]) for n in best]).tolist()
        runs[str(query)] = {f"d{n}": score for n, score in zip(best, scores, strict=True)}
    scorer = pytrec_eval.RelevanceEvaluator({x: {f"d{x}": 1} for x in runs}, {"ndcg_cut_10"})
    expected = np.mean([each["ndcg_cut_10"] for each in scorer.evaluate(runs).values()])
    assert found["ndcg_at_10"] == 1 > found["reranked/ndcg_at_10"] == pytest.approx(expected)
    assert json.loads(run("evaluate", reranker, beir)).keys() == {"ndcg_at_10", "mrr_at_10"}
    with pytest.raises(InputError, match="is not a reranker"):
        run("evaluate", retriever, beir, f"--reranker={retriever}")


def test_plain_pairs_get_negatives_and_candidates_from_bm25(tmp_path):
    splits = Splits.read(TASKS["rerank"], TaskFiles(train=str(small_beir(tmp_path)), candidates=4))
    assert all(len(set(row.texts[1:])) == 4 for row in splits.train) and len(splits.train) == 8
    assert [(x.candidates[0], len(x.candidates)) for x in splits.eval] == [("d8", 4), ("d9", 4)]


def test_graded_pairs_are_compared_only_within_their_query(tmp_path):
    rows = [
        {"query": q, "document": q + d, "score": n} for q in "ab" for n, d in enumerate("xyz", 1)
    ]
    file = str(write(tmp_path / "a.jsonl", rows))
    splits = Splits.read(TASKS["rerank"], TaskFiles(train=file, eval=file))
    assert [x.texts for x in splits.train[:2]] == [("a", "ay", "ax"), ("a", "az", "ax", "ay")]
    assert (splits.eval[0].texts, splits.eval[0].relevant) == (
        ("a", "az", "ay", "ax"),
        {"1": 2, "2": 1},
    )


def test_a_long_graded_list_is_not_squared_and_keeps_its_first_row(tmp_path):
    rows = [{"query": q, "document": f"{q} {n}", "score": n} for q in "ab" for n in range(50)]
    file = str(write(tmp_path / "a.jsonl", rows))
    splits = Splits.read(TASKS["rerank"], TaskFiles(train=file, eval=file))
    assert max(len(each.texts) for each in splits.train) == 9 and splits.eval_rows == [1, 51]


def test_pairs_with_a_query_each_are_ranked_by_their_scores(reranker, tmp_path):
    rows = [{"sentence1": TEXTS[n], "sentence2": TEXTS[n + 6], "score": n} for n in range(6)]
    file = write(tmp_path / "a.jsonl", rows)
    keys = {"init_from": reranker, "data.train": file, "data.eval": file, "model.dropout": 0}
    results = pert_jax.run(
        "rerank", tmp_path / "run", keys | {"train.steps": 30, "train.learning_rate": 3e-3}
    )
    assert results["before"]["spearman"] < results["spearman"] == pytest.approx(1)
