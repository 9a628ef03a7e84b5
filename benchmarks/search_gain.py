"""A published embedder and reranker, before and after fine-tuning with the defaults."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy

import pert_jax
from benchmarks.measuring import EMBEDDER, RERANKER, Folders, Row
from pert_jax.finetuning.predicting import reranker_of
from pert_jax.finetuning.search import files, ranking
from pert_jax.finetuning.search.files import Texts
from pert_jax.finetuning.splits import Splits, sample
from pert_jax.finetuning.tasks import TASKS
from pert_jax.formats.opening import open_model
from pert_jax.runtime import storage
from pert_jax.settings.finetuning import FinetuneSettings, TaskOptions
from pert_jax.settings.loading import load as load_settings

_CANDIDATES = 10  # The reranker orders so many of the embedder's documents.
_COMPARED_QUERIES = 2
Ranked = list[list[str]]  # The ids of each query's documents


def scifact_rows(folders: Folders) -> Iterator[Row]:
    return _rows(folders, "scifact", {}, queries=300)


def nfcorpus_rows(folders: Folders) -> Iterator[Row]:
    """An epoch of its 110,000 pairs would take a core three days, so each split is sampled."""
    keys = {"data.max_train_examples": 800, "data.max_eval_examples": 60}
    return _rows(folders, "nfcorpus", keys, queries=100)


def _rows(folders: Folders, name: str, keys: Mapping[str, Any], queries: int) -> Iterator[Row]:
    data, work = str(folders.data / "retrieval" / name), storage.path(folders.work / name)
    keys = {**keys, "data.train": data}
    tests = sample(TASKS["embed"].read(data, TaskOptions(), "eval"), queries)
    text_of = dict(files.documents_of(tests))

    def kept(step: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return storage.remembered(work / f"{step}.json", functools.partial(function, *arguments))

    for task, model in (("embed", EMBEDDER), ("rerank", RERANKER)):
        kept(task, pert_jax.run, task, work / task, keys | {"init_from": model})
    found = kept("found", _retrieved, EMBEDDER, tests, text_of)
    own_found = kept("own-found", _retrieved, str(work / "embed"), tests, text_of)
    logits = kept("logits", _logits, RERANKER, tests, text_of, found, own_found)
    own_logits = kept("own-logits", _logits, str(work / "rerank"), tests, text_of, own_found)

    together = _reranked(tests, own_found, own_logits)
    comparisons = {
        "the embedder": (own_found, found),
        "the reranker, on the same candidates": (together, _reranked(tests, own_found, logits)),
        "the two together": (together, _reranked(tests, found, logits)),
    }
    trained = Splits.read(TASKS["embed"], load_settings(FinetuneSettings, "embed", keys).data).train
    answers = {each.texts[1] for each in trained}
    seen = {key for key, text in text_of.items() if text in answers}
    for title, both in comparisons.items():
        yield _paired_row(f"{name}: {title}", *(_ndcgs(tests, x, set()) for x in both))
        yield _paired_row(f"{name}: {title}, unseen", *(_ndcgs(tests, x, seen) for x in both))
    difference = _beside_cross_encoder(tests[:_COMPARED_QUERIES], text_of, found)
    yield Row(f"{name}: rank beside CrossEncoder", "largest difference", difference)


def _retrieved(name: str, queries: Sequence[Texts], text_of: Mapping[str, str]) -> Ranked:
    model = pert_jax.load(name)
    vectors_qd = model.embed([each.texts[0] for each in queries], "query")
    documents_kd = model.embed(text_of.values(), "document")
    return ranking.by_vectors(queries, vectors_qd, text_of.items(), documents_kd)


def _logits(
    name: str, queries: Sequence[Texts], text_of: Mapping[str, str], *rankings: Ranked
) -> list[dict[str, float]]:
    """Scores the candidates of all the `rankings`, each of them once."""
    reranker = reranker_of(open_model(name))
    ids = [sorted({x for y in own for x in y[:_CANDIDATES]}) for own in zip(*rankings, strict=True)]
    pairs = [
        Texts((x.texts[0], text_of[key]))
        for x, own in zip(queries, ids, strict=True)
        for key in own
    ]
    predictions = reranker.stream(pairs)
    return [{key: next(predictions)["score"] for key in own} for own in ids]


def _reranked(queries: Sequence[Texts], ranked: Ranked, logits: list[dict[str, float]]) -> Ranked:
    return [
        ranking.in_order(query, ((own[key], key) for key in ids[:_CANDIDATES]))
        for query, ids, own in zip(queries, ranked, logits, strict=True)
    ]


def _ndcgs(queries: Sequence[Texts], ranked: Ranked, seen: set[str]) -> list[float]:
    """A right document that is `seen` leaves the query's judgements and its ranking."""
    scores = []
    for query, ids in zip(queries, ranked, strict=True):
        if grades := {key: x for key, x in query.relevant.items() if x > 0 and key not in seen}:
            rest = [key for key in ids if key not in seen or key not in query.relevant]
            judged = dataclasses.replace(query, relevant=grades)
            scores.append(ranking.retrieval_scores([judged], [rest])["ndcg_at_10"])
    return scores


def _paired_row(measure: str, ours: Sequence[float], download: Sequence[float]) -> Row:
    """The noise is the standard error of the queries' own gains."""
    details = {"queries": len(ours), "error": scipy.stats.sem(np.subtract(ours, download))}
    return Row(measure, "nDCG@10", float(np.mean(ours)), float(np.mean(download)), True, details)


def _beside_cross_encoder(
    queries: Sequence[Texts], text_of: Mapping[str, str], ranked: Ranked
) -> float:
    from sentence_transformers import CrossEncoder

    differences, models = [], (pert_jax.load(RERANKER), CrossEncoder(RERANKER, device="cpu"))
    for query, ids in zip(queries, ranked, strict=False):
        texts = [text_of[key] for key in ids[:_CANDIDATES]]
        ours, theirs = (
            {each["corpus_id"]: each["score"] for each in model.rank(query.texts[0], texts)}
            for model in models
        )
        differences += [abs(ours[number] - float(theirs[number])) for number in theirs]
    return max(differences)
