"""Text embeddings, beside sentence-transformers and trec_eval."""

import json
import random

import numpy as np
import pytest
import pytrec_eval
import sentence_transformers
import torch
from published_models import publish
from sentence_transformers.sentence_transformer import losses
from small_models import pair_features
from task_helpers import read
from toy_runs import CHOICES, Process, metrics, run, sentence

import pert_jax
from pert_jax import api
from pert_jax.config import finetuning_config
from pert_jax.errors import InputError
from pert_jax.finetuning.embed.task import rank, retrieval_scores, unit
from pert_jax.finetuning.groups import GroupSampler

RNG = random.Random(0)
WORDS = sorted({word for words in CHOICES for word in words}) * 2
TEXTS = [
    f"{WORDS[n]} {WORDS[n // 3]} " + " ".join(sentence(RNG) for _ in range(n % 3))
    for n in range(18)
]


def write(file, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def theirs(folder):
    return sentence_transformers.SentenceTransformer(str(folder), device="cpu")


@pytest.mark.parametrize(
    ("family", "columns", "options"),
    [
        ("roberta", ("query", "document"), {"query_prefix": "q: ", "document_prefix": "d: "}),
        ("modernbert", ("anchor", "positive", "negative"), {"matryoshka": "8", "pooling": "cls"}),
        ("distilbert", ("sentence1", "sentence2", "score"), {"normalize": False}),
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


def test_no_text_is_twice_in_a_batch():
    rng = np.random.default_rng(0)
    ids = [np.array([n, rng.integers(40)]) for _ in range(100) for n in range(2)]
    steps = GroupSampler(pair_features(ids), False).steps(rng.permutation(100), 8)
    assert all(len({ids[n].tobytes() for n in step}) == len(step) for step in steps)
    used = np.concatenate(steps)
    assert len(steps) == 13 and len(set(used)) == len(used) > 190


def test_retrieval_scores_equal_trec_evals():
    rng = np.random.default_rng(0)
    documents = {f"d{n}": rng.normal(size=8) for n in range(5000)}
    queries = np.stack([documents[f"d{n * 150}"] + rng.normal(0, 0.3, 8) for n in range(30)])
    judged = [{f"d{n * 150}": 2, f"d{n + 1}": 1, f"d{n + 99}": 0} for n in range(30)]
    ours = retrieval_scores(rank(queries, documents.items()), judged)
    cosines = [{k: q @ v / np.linalg.norm(v) for k, v in documents.items()} for q in queries]
    for name, measure, depth in (
        ("ndcg_at_10", "ndcg_cut_10", 5000),
        ("recall_at_100", "recall_100", 5000),
        ("mrr_at_10", "recip_rank", 10),
    ):
        scorer = pytrec_eval.RelevanceEvaluator(
            {str(n): x for n, x in enumerate(judged)}, {measure}
        )
        tops = [dict(sorted(x.items(), key=lambda item: -item[1])[:depth]) for x in cosines]
        found = scorer.evaluate({str(n): x for n, x in enumerate(tops)})
        assert 0 < ours[name] == pytest.approx(np.mean([x[measure] for x in found.values()]))


@pytest.fixture
def beir(tmp_path):
    home = tmp_path / "beir"
    write(
        home / "corpus.jsonl",
        [{"_id": f"d{n}", "title": "The", "text": x} for n, x in enumerate(TEXTS)],
    )
    write(home / "queries.jsonl", [{"_id": n, "text": f"The {x}"} for n, x in enumerate(TEXTS)])
    (home / "qrels").mkdir()
    for name, numbers, shift in (("train", range(8), 0), ("dev", (8, 9), 1), ("test", (10, 11), 0)):
        lines = (f"{n}\td{n + shift}\t1\n" for n in numbers)
        (home / f"qrels/{name}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))
    return home


def test_a_beir_folder_is_trained_on_scored_and_embedded(toy, beir, tmp_path):
    keys = {f"data.{name}": beir for name in ("train", "eval", "test")}
    home, out = tmp_path / "run", tmp_path / "documents.npy"
    results = pert_jax.run("embed", home, keys | {"init_from": toy.run, "data.seq_len": 32})
    assert (
        results["ndcg_at_10"] < results["test"]["ndcg_at_10"] == 1
    )  # A test query is its document.
    assert json.loads(run("evaluate", home, beir)) == results["test"]
    first = json.loads((home / "test_predictions.jsonl").read_text().splitlines()[0])
    assert (first["id"], first["gold"], first["rank"]) == ("10", {"d10": 1}, 1)

    run("predict", home, beir / "corpus.jsonl", f"--out={out}", "--width=8")
    expected = pert_jax.load(home).embed([f"The {x}" for x in TEXTS])[:, :8]
    np.testing.assert_allclose(np.load(out), unit(expected), atol=1e-5)
    with pytest.raises(InputError, match="a new file"):
        run("predict", home, beir / "corpus.jsonl", f"--out={out}")
    line = json.loads(run("predict", home, beir / "corpus.jsonl").splitlines()[2])
    assert line["id"] == "d2" and len(line["embedding"]) == 32

    for line, missing in (("99\td1", "query '99'"), ("1\td99", "document 'd99'")):
        (beir / "qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{line}\t1\n")
        with pytest.raises(InputError, match=f"line 2: .* has no {missing}"):
            run("evaluate", home, beir)


def test_rows_that_are_not_alike_are_refused(tmp_path):
    with pytest.raises(InputError, match="line 3: .*only one has a score"):
        read(tmp_path, "embed", "a.csv", "text1,text2,score\na,b,1\nc,d,\n")


def test_a_module_that_we_lack_is_refused_by_name_but_its_encoder_is_usable(tmp_path):
    publish(tmp_path, "distilbert", "")
    modules = [{"path": "1", "type": f"x.{x}"} for x in ("Transformer", "Pooling", "Dense")]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    model = pert_jax.load(tmp_path)
    with pytest.raises(InputError, match="the module Dense"):
        model.embed(["a"])
    assert model.encode(["a"])[0].ndim == 2
