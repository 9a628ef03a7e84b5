"""The files of search, and its scores beside trec_eval's."""

import json

import numpy as np
import pytest
import pytrec_eval
from search_files import TEXTS, small_beir, write, write_beir
from task_helpers import read

from pert_jax.errors import InputError
from pert_jax.finetuning.search import files, ranking
from pert_jax.finetuning.splits import Splits
from pert_jax.finetuning.tasks import TASKS
from pert_jax.settings.finetuning import TaskFiles, TaskOptions

EMBED = TASKS["embed"].bind(None, 16, (), TaskOptions(similarity="dot"))


def scored(folder):
    return EMBED.with_context(EMBED.read(str(folder), TaskOptions(), "eval"), TaskOptions(), False)


@pytest.mark.parametrize("seed", range(12))
def test_random_folders_get_trec_evals_scores_under_beirs_rules(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(ranking, "CHUNK_SIZE", (7, 128)[seed % 2])
    rng = np.random.default_rng(seed)
    count = int(rng.choice([5, 60, 400]))
    # Small whole numbers tie often, and some texts are copies.
    vectors = {f"text {n}": rng.integers(-2, 3, 4).astype("f4") for n in range(count)}
    documents = {f"d{n}": str(rng.choice(list(vectors))) for n in rng.permutation(count)}
    queries = {f"{'dq'[n % 2]}{n}": documents[f"d{n % count}"] for n in range(20)}
    judged = {
        query: {
            f"d{n}": int(rng.integers(-1, 4))
            for n in rng.integers(count + 2, size=rng.integers(1, 30))
        }
        for query in queries
    }
    rows = [(query, *each) for query, grades in judged.items() for each in grades.items()]
    examples = scored(write_beir(tmp_path, documents, queries, test=rows))
    ours = EMBED.score(examples, [{"embedding": vectors[each.texts[0]]} for each in examples])

    runs = {
        query: {
            key: float(vectors[text] @ vectors[x]) for key, x in documents.items() if key != query
        }
        for query, text in queries.items()
    }
    measures = {"ndcg_cut_10", "recall_100", "recip_rank"}
    found = pytrec_eval.RelevanceEvaluator(judged, measures).evaluate(runs).values()
    expected = [
        (x["ndcg_cut_10"], x["recall_100"], x["recip_rank"] * (x["recip_rank"] > 0.099))
        for x in found
    ]
    assert list(ours.values()) == pytest.approx(np.mean(expected, 0))


def test_a_query_counts_once_however_many_right_documents_it_has(tmp_path):
    rows = [
        {"query": "a", "pos": ["x", "y", "['z']"]},
        {"query": "b", "pos": "w"},
        {"query": "c", "pos": []},
    ]
    examples = EMBED.read(str(write(tmp_path / "a.jsonl", rows)), TaskOptions(), "eval")
    assert [each.texts[1] for each in examples] == ["x", "y", "['z']", "w"]
    vectors = [{"embedding": np.array([[1], [x]], "f4")} for x in (4, 3, 2, 1)]
    assert EMBED.score(examples, vectors)["mrr_at_10"] == (1 + 1 / 4) / 2
    assert [each["rank"] for each in EMBED.stored_predictions(examples, vectors)] == [1, 1, 1, 4]


def test_copies_of_a_document_tie_whatever_their_rounding(tmp_path):
    examples = scored(write_beir(tmp_path, {"a": "x", "b": "x"}, {"q": "y"}, test=[("q", "b", 1)]))
    vectors = [{"embedding": np.array([x], "f4")} for x in (1, 1.000001, 1)]
    assert EMBED.score(examples, vectors)["ndcg_at_10"] == 1


@pytest.mark.parametrize(
    ("judged", "extra", "message"),
    [
        ([("r", "a", 1)], [], "line 2: .* has no query 'r'"),
        ([("q", "x", 1), ("q", "y", 1), ("q", "a", 1)], [], "2 of the 3 documents"),
        ([("q", "a", 0.5)], [], "whole grades"),
        ([("q", "a", 1), ("q", "a", 2)], [], "line 3: this pair has another grade"),
        ([("q", "a", 1)], [{"_id": "a", "text": "other"}], "line 2: the id 'a' has another text"),
    ],
)
def test_a_doubtful_folder_is_refused(tmp_path, judged, extra, message):
    write_beir(tmp_path, {}, {"q": "y"}, test=judged)
    write(tmp_path / "corpus.jsonl", [{"_id": "a", "text": "x"}, *extra])
    with pytest.raises(InputError, match=message):
        scored(tmp_path)


def test_a_title_is_kept_under_a_plain_id(tmp_path):
    write_beir(tmp_path, {}, {"q": "y"}, test=[("q", "a", 1)])
    corpus = write(tmp_path / "corpus.jsonl", [{"id": "a", "title": "Tides", "text": "They turn."}])
    alone = EMBED.read(str(corpus), TaskOptions(), "predict")
    assert scored(tmp_path)[1].texts == alone[0].texts == ("Tides They turn.",)


def test_ms_marcos_layout_is_a_collection_and_its_queries_keep_their_ids(tmp_path):
    (tmp_path / "collection.tsv").write_text('1\t"Tides" turn\n2\tBread rises\n3\tRain\n')
    (tmp_path / "queries.dev.small.tsv").write_text("7\twhy tides\n8\twhy bread\n")
    (tmp_path / "qrels.dev.small.tsv").write_text("7\t0\t1\t1\n8 0 2 1\n")
    found = [(x.id, x.texts[0], x.relevant) for x in scored(tmp_path)]
    assert (
        found[1:3] == [("8", "why bread", {"2": 1}), ("1", '"Tides" turn', {})] and len(found) == 5
    )
    texts = EMBED.read(str(tmp_path / "queries.dev.small.tsv"), TaskOptions(), "predict")
    assert [(x.id, x.texts) for x in texts] == [("7", ("why tides",)), ("8", ("why bread",))]


@pytest.mark.parametrize(
    ("names", "most", "queries"),
    [(("train", "test"), 0, 1), (("train", "dev"), 1, 1), (("train", "dev"), 0, 2)],
)
def test_held_out_or_sampled_queries_search_the_whole_corpus(tmp_path, names, most, queries):
    splits = Splits.read(
        EMBED, TaskFiles(train=str(small_beir(tmp_path, names)), max_eval_examples=most)
    )
    assert [x.role for x in splits.eval] == ["query"] * queries + ["document"] * len(TEXTS)
    assert splits.eval[0].id not in {"10", "11", *(x.id for x in splits.train)}


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        (
            "a.jsonl",
            {
                "query": "q",
                "pos": ["a"],
                "neg": ["b", "c"],
                "neg_scores": [1, 2],
                "neg_source": "bm25",
            },
            {},
        ),
        (
            "a.jsonl",
            {"query": "q", "answer": "a", "negative_1": "b", "negative_2": "c", "negative_3": None},
            {},
        ),
        ("a.jsonl", {"query": "q", "title": "a", "neg_title": ["b", "c"], "neg_id": 5}, {}),
        (
            "a.jsonl",
            {
                "question": "q",
                "positive_ctxs": [{"title": "", "text": "a"}],
                "negative_ctxs": [{"text": "b"}],
                "hard_negative_ctxs": [{"text": "c"}],
            },
            {},
        ),
        ("a.csv", "query,pos,neg\nq,['a'],\"['b', 'c']\"\n", {}),
        ("a.csv", "query,document,bad,worse\nq,a,b,c\n", {"negative_column": "bad,worse"}),
    ],
)
def test_every_negative_is_read(tmp_path, name, content, options):
    text = content if isinstance(content, str) else json.dumps(content)
    assert [x.texts for x in read(tmp_path, "embed", name, text, **options)] == [tuple("qabc")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text1,text2,score\na,b,1\nc,d,\n", "line 3: .*only one has a score"),
        ("a.csv", "query,positive,negative,score\na,b,c,1\n", "both a score and a negative"),
        ("a.csv", "premise,hypothesis,label\na,b,0\nc,d,1\n", "classes of entailment"),
        ("a.csv", "sentence1,sentence2,label\na,b,0\nc,d,1\ne,f,2\n", "classes of entailment"),
        (
            "a.json",
            '{"queries": {"q": "a"}, "corpus": {"d": "b"}, "relevant_docs": {"q": ["d"]}}',
            "a BEIR folder",
        ),
    ],
)
def test_rows_that_would_be_misread_are_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "embed", name, content)


def test_bm25_has_its_published_score_on_scifact(shared_data):
    queries = files.read(str(shared_data / "retrieval/scifact"), TaskOptions(), "eval")
    ranked = ranking.by_bm25(queries, files.documents_of(queries), 100)
    assert ranking.retrieval_scores(queries, ranked)["ndcg_at_10"] == pytest.approx(0.665, abs=0.01)
