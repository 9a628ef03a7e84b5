"""Finds each query's best documents and scores the result, by BEIR's and trec_eval's rules.

Shapes: q queries, k documents, d width.
"""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy

from pert_jax.finetuning.search.files import Texts
from pert_jax.runtime.spool import CHUNK_SIZE, chunked
from pert_jax.training.metrics import Scores

DEPTH = 100  # Each query keeps this many documents.
_DISCOUNTS = 1 / np.log2(np.arange(10) + 2)
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75  # BM25's k1 and b, as Lucene has them
_WORD = re.compile(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+")  # A Chinese character counts as one.


def by_vectors(
    queries: Sequence[Texts],
    queries_qd: np.ndarray,
    documents: Iterable[tuple[str, str]],
    vectors: Iterable[np.ndarray],
    depth: int = DEPTH,
) -> list[list[str]]:
    """Returns the ids of each query's documents, by their dot products. It holds few `vectors`.

    Copies of a text share its first vector, so that rounding cannot break their tie.
    """
    ids, firsts, copies = list[str](), dict[int, int](), collections.defaultdict(list)
    for number, (key, text) in enumerate(documents):
        ids.append(key)
        copies[firsts.setdefault(hash(text), number)].append(number)
    places_k = np.argsort(np.argsort(np.array(ids, object)))
    distinct = (
        (places_k[copies[number]].max(), vector)
        for number, vector in enumerate(vectors)
        if number in copies
    )
    by_place = {int(places_k[x].max()): [ids[n] for n in x] for x in copies.values()}
    ranked = []
    for query, best_k in zip(queries, _best(queries_qd, distinct, depth + 1), strict=True):
        found = zip(best_k.real.tolist(), best_k.imag.astype(int).tolist(), strict=True)
        scored = ((score, key) for score, place in found if place >= 0 for key in by_place[place])
        ranked.append(in_order(query, scored)[:depth])
    return ranked


def _best(
    queries_qd: np.ndarray, documents: Iterator[tuple[int, np.ndarray]], depth: int
) -> np.ndarray:
    """Returns [q, depth] complex numbers, which sort by score and then by the id's place."""
    best_qk = np.full((len(queries_qd), depth), complex(-np.inf, -1))
    for number, some in enumerate(chunked(documents, CHUNK_SIZE)):
        places_k, vectors_kd = map(np.array, zip(*some, strict=True))
        for start in range(0, len(queries_qd), CHUNK_SIZE):
            block = np.s_[start : start + CHUNK_SIZE]
            scores_qk = queries_qd[block] @ vectors_kd.T
            # Only the few scores that can still enter the list are sorted.
            floor_q1 = best_qk[block].real.min(1, keepdims=True).astype(scores_qk.dtype)
            if number == 0 and len(some) > depth:
                floor_q1 = np.partition(scores_qk, -depth)[:, -depth, None]
            rows, columns = np.divmod(np.flatnonzero(scores_qk >= floor_q1), len(some))
            slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
            new_qk = np.full((len(scores_qk), slots.max(initial=0) + 1), complex(-np.inf, -1))
            new_qk[rows, slots] = scores_qk[rows, columns] + 1j * places_k[columns]
            best_qk[block] = np.partition(np.hstack([best_qk[block], new_qk]), -depth)[:, -depth:]
    return best_qk


def by_bm25(
    queries: Sequence[Texts], documents: Iterable[tuple[str, str]], depth: int
) -> list[list[str]]:
    """Returns the ids of each query's documents, by the words that they share with it."""
    words = {word: n for n, word in enumerate({x for q in queries for x in _words(q.texts[0])})}
    ids, lengths, cells = list[str](), list[int](), list[np.ndarray]()
    for key, text in documents:
        own = _words(text)
        cells.append(np.array([words[x] for x in own if x in words], np.int32))
        ids.append(key)
        lengths.append(len(own))
    places = np.concatenate(cells), np.repeat(np.arange(len(ids)), list(map(len, cells)))
    counts = scipy.sparse.csr_array((np.ones(len(places[0])), places), (len(words), len(ids)))
    frequencies = np.diff(counts.indptr)
    rarities = np.log1p((len(ids) - frequencies + 0.5) / (frequencies + 0.5))
    norms_k = 1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * np.divide(lengths, np.mean(lengths) or 1)
    counts.data *= np.repeat(rarities, frequencies) / (
        counts.data + _SATURATION * norms_k[counts.indices]
    )
    ranked = []
    for query in queries:
        # Rounded, so that the same documents are found on every machine.
        scores_k = counts[[words[x] for x in _words(query.texts[0])]].sum(0).round(6)
        best = np.argsort(-scores_k, kind="stable")[: depth + 1].tolist()
        ranked.append(in_order(query, ((scores_k[n], ids[n]) for n in best))[:depth])
    return ranked


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def in_order(query: Texts, scored: Iterable[tuple[float, str]]) -> list[str]:
    """trec_eval breaks a tie by the larger id. BEIR leaves out the query's own id."""
    own = query.id if query.collection else None
    return [key for _, key in sorted(scored, reverse=True) if key != own]


def retrieval_scores(queries: Sequence[Texts], ranked: Sequence[Sequence[str]]) -> Scores:
    rows = list[tuple[Any, ...]]()
    for query, ids in zip(queries, ranked, strict=True):
        grades = {key: grade for key, grade in query.relevant.items() if grade > 0}
        gains = [grades.get(key, 0) for key in ids[:10]]
        ideal = sorted(grades.values(), reverse=True)[:10]
        ndcg = _DISCOUNTS[: len(gains)] @ gains / (_DISCOUNTS[: len(ideal)] @ ideal or 1)
        recall = len(grades.keys() & ids[:DEPTH]) / max(len(grades), 1)
        rows.append((ndcg, recall, next((1 / n for n, gain in enumerate(gains, 1) if gain), 0)))
    names = "ndcg_at_10", "recall_at_100", "mrr_at_10"
    return dict(zip(names, np.mean(rows, axis=0).tolist(), strict=True))


def summaries(queries: Sequence[Texts], ranked: Sequence[Sequence[str]]) -> list[dict]:
    """Returns what a run stores of each query: its best ten, and its first right one's place."""
    places = (
        next(itertools.compress(itertools.count(1), (x.relevant.get(y, 0) > 0 for y in ids)), None)
        for x, ids in zip(queries, ranked, strict=True)
    )
    return [{"best": ids[:10], "rank": place} for ids, place in zip(ranked, places, strict=True)]
