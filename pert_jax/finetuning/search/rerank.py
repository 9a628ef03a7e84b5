"""A cross-encoder, which reads a query with a document and scores the two together.

Shapes: e examples, t documents of one.
"""

import collections
import dataclasses
import itertools
import random
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.errors import InputError
from pert_jax.finetuning import task_files
from pert_jax.finetuning.features import EncodedTexts, LazyFeatures
from pert_jax.finetuning.groups import RaggedSampler
from pert_jax.finetuning.scores import chance_failure, correlations
from pert_jax.finetuning.search import files, ranking
from pert_jax.finetuning.search.files import Texts
from pert_jax.finetuning.search.task import SearchTask, cosent_loss, with_negatives
from pert_jax.finetuning.task import Feature, Features, Logits, Predictions, Sampler, strings_in
from pert_jax.finetuning.task_files import Split
from pert_jax.finetuning.text_task import pooled_logits
from pert_jax.model.architecture import Architecture
from pert_jax.model.attention import MASKED
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.family import SEQUENCES
from pert_jax.model.heads import LinearHead
from pert_jax.model.model import Batch, Heads, Model
from pert_jax.runtime.console import say
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.training.criterion import Totals, cross_entropy, total
from pert_jax.training.metrics import Scores

_NEGATIVES, _CANDIDATES = 3, 20
# Negatives are a random few of so many. The very best of them are often unlabelled positives.
_NEGATIVES_FROM = 30
_MOST_WORSE = 7  # A graded document meets so many of lower grades, or a long list would be squared.


class Rerank(SearchTask):
    """A document is a feature. Its targets are [tokens, 3]: 1, a 1 if scored, and the score."""

    name, transformers_class, problem_type = "rerank", SEQUENCES, "regression"
    own_keys = (*SearchTask.own_keys, "data.candidates")
    input_forms = "a (query, document) tuple"

    def read(self, source: str, options: TaskOptions, split: Split) -> Sequence[Texts]:
        if split == "predict":
            pairs = task_files.read_file(files.rows, source, options, split)
            return [
                dataclasses.replace(x, texts=(x.texts[0], y)) for x in pairs for y in x.texts[1:]
            ]
        return super().read(source, options, split)

    def from_input(self, number: int, value: Any) -> Texts | None:
        parts = strings_in(value) or ()
        return Texts(tuple(parts)) if len(parts) == 2 else None

    def identities_of(self, example: Texts) -> Sequence[Sequence[str]]:
        return [example.texts[:2], example.texts[:1]]

    def find_labels(self, examples: Sequence[Texts], known: tuple[str, ...]) -> tuple[str, ...]:
        return known if len(known) == 1 else ("score",)

    def with_context(
        self, examples: Sequence[Texts], options: TaskOptions, is_training: bool
    ) -> Sequence[Texts]:
        """Gives a training row its negatives, and a scored query its candidates, by BM25."""
        if examples[0].score is not None:
            return _graded_lists(examples, is_training) or examples
        if all(each.texts[2:] for each in examples):
            return examples if is_training else _own_lists(examples)
        queries = files.as_queries(examples)
        depth = _NEGATIVES_FROM if is_training else options.candidates or _CANDIDATES
        ranked = ranking.by_bm25(queries, files.documents_of(examples), depth)
        if not is_training:
            say(f"{len(queries):,} queries each order the {depth} documents that BM25 finds.")
            return candidate_lists(examples, queries, ranked)
        if options.negatives == 0:
            raise InputError("A reranker needs negatives. Give some, or leave data.negatives out.")
        rng, count = random.Random(0), options.negatives or _NEGATIVES
        wrong = {
            query.texts[0]: [x for x in rng.sample(ids, len(ids)) if query.relevant.get(x, 0) <= 0]
            for query, ids in zip(queries, ranked, strict=True)
        }
        say(f"A row with no negatives gets {count}, from the {depth} documents that BM25 finds.")
        return with_negatives(examples, count, wrong.__getitem__)

    def features(self, examples: Sequence[Texts]) -> Features:
        owners = [number for number, each in enumerate(examples) for _ in each.texts[1:]]
        inputs = ((each.texts[0], text) for each in examples for text in each.texts[1:])
        texts = EncodedTexts(self, inputs, len(owners))

        def feature(index: int) -> Feature:
            score, (ids, types) = examples[owners[index]].score, texts.framed(index)
            targets = np.zeros((len(ids), 3), np.float32)
            targets[0] = 1, score is not None, score or 0
            return Feature(owners[index], ids, types, targets)

        return LazyFeatures(texts.lengths, feature)

    def sampler(self, examples: Sequence[Texts], features: Features) -> Sampler:
        return RaggedSampler([len(each.texts) - 1 for each in examples])

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        return {"head": LinearHead(size, 1, rngs)}

    def logits(self, model: Model, batch: Batch, dropout: Dropout = NO_DROPOUT) -> jax.Array:
        return pooled_logits(model, batch, dropout)

    def batch_loss(self, vectors: jax.Array, targets: jax.Array, is_example: jax.Array) -> Totals:
        """A softmax over a row's documents must pick the first. The logits' scale is left free."""
        logits_et, count = jnp.where(targets[..., 0] > 0, vectors[..., 0], MASKED), is_example.sum()
        listwise, _ = total(cross_entropy(logits_et, jnp.zeros(len(logits_et), int)), is_example)
        pairwise = count * cosent_loss(vectors[:, 0, 0], targets[:, 0, 2], is_example)
        return {"loss": (jnp.where(targets[:, 0, 1].any(), pairwise, listwise), count)}

    def decode(self, examples: Sequence[Texts], features: Features, logits: Logits) -> Predictions:
        values = (float(each[0, 0]) for each in logits)
        lists = ((x, list(itertools.islice(values, len(x.texts) - 1))) for x in examples)
        return [
            {"score": own[0]} if len(own) == 1 and not x.candidates else {"scores": own}
            for x, own in lists
        ]

    def score(self, examples: Sequence[Texts], predictions: Predictions) -> Scores:
        if examples and examples[0].score is not None:
            return correlations([x.score for x in examples], [x["score"] for x in predictions])
        if not examples or not examples[0].relevant:
            return {}
        scores = ranking.retrieval_scores(examples, reranked(examples, predictions))
        return {name: scores[name] for name in ("ndcg_at_10", "mrr_at_10")}

    def failure(self, examples: Sequence[Texts], predictions: Predictions, scores: Scores) -> str:
        if examples[0].score is not None:
            return chance_failure(scores, "spearman", len(examples))
        rng, queries = random.Random(0), list(examples) * 10
        shuffled = [rng.sample(each.candidates, len(each.candidates)) for each in queries]
        chance = ranking.retrieval_scores(queries, shuffled)["ndcg_at_10"]
        if scores["ndcg_at_10"] <= chance < 1:
            return f"its ndcg_at_10 is no better than a random order's {chance:.3f}"
        return ""

    def stored_predictions(
        self, examples: Sequence[Texts], predictions: Predictions
    ) -> Predictions:
        if examples[0].score is not None:
            return predictions
        return ranking.summaries(examples, reranked(examples, predictions))


def candidate_lists(
    examples: Sequence[Texts], queries: Sequence[Texts], ranked: Sequence[Sequence[str]]
) -> list[Texts]:
    """Gives each query the texts of its `ranked` ids, from the documents of `examples`."""
    text_of = files.texts_by_id(files.documents_of(examples), ranked)
    return [
        dataclasses.replace(
            x, texts=(x.texts[0], *(text_of[y] for y in ids)), candidates=tuple(ids)
        )
        for x, ids in zip(queries, ranked, strict=True)
    ]


def reranked(lists: Sequence[Texts], predictions: Predictions) -> list[list[str]]:
    return [
        ranking.in_order(each, zip(prediction["scores"], each.candidates, strict=True))
        for each, prediction in zip(lists, predictions, strict=True)
    ]


def _own_lists(examples: Sequence[Texts]) -> list[Texts]:
    """Each query orders the right and the wrong documents of its own rows."""
    grades = collections.defaultdict[str, dict[str, float]](dict)
    for query, right, *wrong in (each.texts for each in examples):
        grades[query] = dict.fromkeys(wrong, 0.0) | grades[query] | {right: 1.0}
    return [_listed(query, own) for query, own in grades.items()]


def _graded_lists(examples: Sequence[Texts], is_training: bool) -> list[Texts]:
    """If most pairs share their query with one of another score, only such pairs are compared."""
    scores = collections.defaultdict[str, dict[str, float]](dict)
    for each in examples:
        scores[each.texts[0]][each.texts[1]] = each.score or 0
    lists = {
        query: {text: score - min(own.values()) for text, score in own.items()}
        for query, own in scores.items()
        if len(set(own.values())) > 1
    }
    if (count := sum(map(len, lists.values()))) <= len(examples) / 2:
        return []
    say(f"{count:,} of {len(examples):,} pairs are compared with others of their own query.")
    if not is_training:
        return [_listed(query, grades) for query, grades in lists.items()]
    rows, rng = [], random.Random(0)
    for query, grades in lists.items():
        for text in filter(grades.get, grades):
            worse = [other for other in grades if grades[other] < grades[text]]
            chosen = worse if len(worse) <= _MOST_WORSE else rng.sample(worse, _MOST_WORSE)
            rows.append(Texts((query, text, *chosen)))
    return rows


def _listed(query: str, grades: dict[str, float]) -> Texts:
    """The worse a document is, the larger its id, so that a tie never favours the model."""
    texts = sorted(grades, key=lambda text: -grades[text])
    ids = tuple(f"{number:0{len(str(len(texts)))}}" for number in range(1, len(texts) + 1))
    relevant = {key: grades[text] for key, text in zip(ids, texts, strict=True) if grades[text]}
    return Texts((query, *texts), relevant=relevant, candidates=ids)
