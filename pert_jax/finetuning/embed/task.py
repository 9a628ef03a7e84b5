"""Pooling, losses and scores for embeddings.

Shapes: e examples, t texts of one, q queries, k documents, d width.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pert_jax.errors import InputError
from pert_jax.finetuning.embed import files
from pert_jax.finetuning.embed.files import Texts
from pert_jax.finetuning.features import EncodedTexts, LazyFeatures
from pert_jax.finetuning.groups import GroupTask
from pert_jax.finetuning.scores import chance_failure, correlations
from pert_jax.finetuning.task import Feature, Features, Logits, Prediction, Predictions
from pert_jax.finetuning.task_files import Split
from pert_jax.formats.model import EMBEDDING_TASK, SavedModel
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.layers import segment_means
from pert_jax.model.model import Batch, Model
from pert_jax.runtime.console import say
from pert_jax.runtime.spool import CHUNK_SIZE, chunked
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.training.best_weights import MainScore
from pert_jax.training.criterion import Totals, cross_entropy, total
from pert_jax.training.metrics import Scores

_SCALE = 20.0  # It multiplies the cosines, as in sentence-transformers.
_SAME_VECTOR = 1e-3  # The most that any number differs between unit vectors that are alike
_DEPTH = 100  # Each query keeps this many documents.
_DEFAULTS = {"pooling": "mean", "normalize": True, "query_prefix": "", "document_prefix": ""}


class Embed(GroupTask):
    """A text's targets are [tokens, 2]: a 1 if its pair has a score, and the score."""

    name = EMBEDDING_TASK
    own_keys = (
        *("data.truncation", "data.pooling", "data.normalize", "data.matryoshka", "data.width"),
        *("data.query_prefix", "data.document_prefix", "data.role"),
    )
    works_untrained = True

    def read(self, source: str, options: TaskOptions, split: Split) -> Sequence[Texts]:
        return files.read(source, options, split)

    def from_input(self, number: int, value: Any) -> Texts | None:
        return Texts((value,)) if isinstance(value, str) else None

    def text_of(self, example: Texts) -> str:
        return example.texts[0]

    def identities_of(self, example: Texts) -> Sequence[Sequence[str]]:
        """A query is held out with all its pairs. Every split may search a document."""
        if example.role == "document":
            return ()
        return [example.texts[:2], *[example.texts[:1]] * (example.score is None)]

    def failure(self, examples: Sequence[Texts], predictions: Predictions, scores: Scores) -> str:
        some = predictions[:: len(predictions) // 500 + 1]
        vectors = np.vstack([each["embedding"] for each in some])
        is_varied = len({text for each in examples for text in each.texts}) > 1
        if is_varied and not np.ptp(unit(vectors), axis=0).max() > _SAME_VECTOR:
            return "it gives every dev text the same vector"
        return chance_failure(scores, "spearman", len(examples))

    def describe_splits(self, by_split: Mapping[str, Sequence[Texts]]) -> None:
        train = next(iter(by_split.values()))
        if values := [each.score for each in train if each.score is not None]:
            if len(set(values)) == 1:
                raise InputError(f"Every score is {values[0]:g}. Remove that column.")
            say(f"The pairs have scores from {min(values):g} to {max(values):g}: CoSENT's loss.")
        else:
            say("Each query must tell its document from all the others in its batch.")

    def inherited_options(self, options: TaskOptions, start: Mapping[str, Any]) -> TaskOptions:
        unset = (name for name in _DEFAULTS if getattr(options, name) in ("", None))
        return dataclasses.replace(options, **{x: start.get(x, _DEFAULTS[x]) for x in unset})

    def check_start(self, model: SavedModel) -> None:
        if part := model.history.get("unsupported_module"):
            raise InputError(f"{model.name} has {part}, which pert_jax lacks. Use another model.")

    def main_score_of(self, examples: Sequence[Texts]) -> MainScore:
        return MainScore("ndcg_at_10" if examples[0].score is None else "spearman")

    def may_share_batch(self, examples: Sequence[Texts]) -> bool:
        return examples[0].score is not None

    def features(self, examples: Sequence[Texts]) -> Features:
        owners = [(n, each) for n, each in enumerate(examples) for _ in each.texts]
        inputs = ((text, None) for each in examples for text in self._prefixed(each))
        texts = EncodedTexts(self, inputs, len(owners))

        def feature(index: int) -> Feature:
            (number, example), (ids, types) = owners[index], texts.framed(index)
            targets = np.zeros((len(ids), 2), np.float32)
            targets[0] = example.score is not None, example.score or 0
            return Feature(number, ids, types, targets)

        return LazyFeatures(texts.lengths, feature)

    def logits(self, model: Model, batch: Batch, dropout: Dropout = NO_DROPOUT) -> jax.Array:
        hidden_bnd = model.encode(batch, dropout).astype(jnp.float32)
        is_cls = self.options.pooling == "cls"
        return hidden_bnd if is_cls else segment_means(hidden_bnd, batch["segment_ids"])

    def batch_loss(self, vectors: jax.Array, targets: jax.Array, is_example: jax.Array) -> Totals:
        is_scored, scores_e = targets[:, 0, 0].any(), targets[:, 0, 1]
        loss = jnp.zeros(())
        for width in self._widths(vectors.shape[-1]):
            cut_etd = vectors[..., :width]
            unit_etd = cut_etd / optax.safe_norm(cut_etd, 1e-12, axis=-1, keepdims=True)
            ranking = _ranking_loss(unit_etd, is_example)
            loss += jnp.where(is_scored, _cosent_loss(unit_etd, scores_e, is_example), ranking)
        return {"loss": (loss * is_example.sum(), is_example.sum())}

    def decode(self, examples: Sequence[Texts], features: Features, logits: Logits) -> Predictions:
        """An example of several texts gets a [texts, width] array."""
        if logits and self.options.width > logits[0].shape[-1]:
            raise InputError(f"The vectors have {logits[0].shape[-1]} numbers. Lower the width.")
        scale = np.asarray if self.options.normalize is False else unit
        vectors = (scale(each[0, : self.options.width or None]) for each in logits)
        groups = (np.stack(list(itertools.islice(vectors, len(x.texts)))) for x in examples)
        return [{"embedding": each if len(each) > 1 else each[0]} for each in groups]

    def score(self, examples: Sequence[Texts], predictions: Predictions) -> Scores:
        if not examples or not (examples[0].role or examples[0].texts[1:]):
            return {}
        if examples[0].score is None:
            return retrieval_scores(*_ranked(examples, predictions))
        return correlations([each.score for each in examples], list(map(_cosine, predictions)))

    def shown_input(self, example: Texts, names: Mapping[str, str]) -> dict[str, Any]:
        gold = example.relevant or (example.score if example.texts[1:] else None)
        texts = dict(zip(("text", "pair"), example.texts, strict=False))
        return {"id": example.id, **texts, "gold": gold}

    def stored_predictions(
        self, examples: Sequence[Texts], predictions: Predictions
    ) -> Predictions:
        if examples[0].score is not None:
            return [{"score": _cosine(each)} for each in predictions]
        ranked, judged = _ranked(examples, predictions)
        return [
            {"best": ids[:10], "rank": next((n for n, x in enumerate(ids, 1) if gold.get(x)), None)}
            for ids, gold in zip(ranked, judged, strict=True)
        ]

    def _prefixed(self, example: Texts) -> Iterator[str]:
        """Both texts of a scored pair count as queries."""
        roles = [example.role or self.options.role]
        if example.texts[1:]:
            roles = ["query"] * 2 if example.score is not None else ["query", *["document"] * 2]
        for role, text in zip(roles, example.texts, strict=False):
            yield (getattr(self.options, f"{role}_prefix") if role else "") + text

    def _widths(self, full: int) -> list[int]:
        given = [each.strip() for each in self.options.matryoshka.split(",") if each.strip()]
        if not all(each.isdecimal() and 0 < int(each) <= full for each in given):
            raise InputError(f"Set data.matryoshka to widths of at most {full}, such as 128,64.")
        return sorted({full, *map(int, given)})


def _ranking_loss(unit_etd: jax.Array, is_example_e: jax.Array) -> jax.Array:
    """Each query picks its own document among all the documents and negatives of the batch."""
    logits_ete = _SCALE * jnp.einsum("qd,etd->qte", unit_etd[:, 0], unit_etd[:, 1:])
    logits = jnp.where(is_example_e, logits_ete, -1e9).reshape(len(unit_etd), -1)
    summed, count = total(cross_entropy(logits, jnp.arange(len(logits))), is_example_e)
    return summed / jnp.maximum(count, 1)


def _cosent_loss(unit_etd: jax.Array, scores_e: jax.Array, is_example_e: jax.Array) -> jax.Array:
    """Of any two pairs, the one with the higher score should have the higher cosine."""
    cosines_e = _SCALE * (unit_etd[:, 0] * unit_etd[:, 1]).sum(-1)
    is_lower_ee = (scores_e[:, None] < scores_e) & is_example_e[:, None] & is_example_e
    gaps_ee = jnp.where(is_lower_ee, cosines_e[:, None] - cosines_e, -1e9)
    return jax.nn.logsumexp(jnp.append(gaps_ee, 0))


def _cosine(prediction: Prediction) -> float:
    first, second = unit(prediction["embedding"])
    return float(first @ second)


def _ranked(
    examples: Sequence[Texts], predictions: Predictions
) -> tuple[list[list[str]], list[dict[str, float]]]:
    """Returns, for each query, its best documents and its judgements.

    Pairs and triplets search all of their own documents, each named after the first one's number.
    """
    vectors = (each["embedding"] for each in predictions)
    if examples[0].role:  # The queries come first.
        judged = [x.relevant for x in itertools.takewhile(lambda x: x.role == "query", examples)]
        queries = np.stack(list(itertools.islice(vectors, len(judged))))
        ids = (str(each.id) for each in examples if each.role == "document")
        return rank(queries, zip(ids, vectors, strict=True)), judged
    every, documents = list(vectors), dict[str, tuple[str, np.ndarray]]()
    answers: dict[str, dict[str, float]] = {}
    for number, (example, own) in enumerate(zip(examples, every, strict=True), 1):
        for text, vector, kind in zip(example.texts[1:], own[1:], ("", " negative"), strict=False):
            documents.setdefault(text, (f"{number}{kind}", vector))
        answers.setdefault(example.texts[0], {})[documents[example.texts[1]][0]] = 1
    ranked = rank(np.stack([each[0] for each in every]), documents.values())
    return ranked, [answers[each.texts[0]] for each in examples]


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def rank(queries_qd: np.ndarray, documents: Iterable[tuple[str, np.ndarray]]) -> list[list[str]]:
    """Returns the ids of each query's best documents, and holds only a chunk of them at a time."""
    ids: list[str] = []
    cosines_qk, best_qk = (np.zeros((len(queries_qd), 0), kind) for kind in (np.float32, np.int64))
    for some in chunked(documents, CHUNK_SIZE):
        new_qk = unit(queries_qd) @ unit(np.stack([vector for _, vector in some])).T
        numbers_qk = np.broadcast_to(len(ids) + np.arange(len(some)), new_qk.shape)
        cosines_qk, best_qk = np.hstack([cosines_qk, new_qk]), np.hstack([best_qk, numbers_qk])
        order_qk = np.argsort(-cosines_qk, axis=1, kind="stable")[:, :_DEPTH]
        cosines_qk, best_qk = (np.take_along_axis(x, order_qk, 1) for x in (cosines_qk, best_qk))
        ids += [name for name, _ in some]
    return [[ids[number] for number in row] for row in best_qk.tolist()]


def retrieval_scores(ranked: list[list[str]], judged: list[dict[str, float]]) -> Scores:
    """They equal trec_eval's."""

    def discounted(gains: Sequence[float]) -> float:
        return sum(gain / np.log2(place + 2) for place, gain in enumerate(gains[:10]))

    rows = []
    for ids, grades in zip(ranked, judged, strict=True):
        gains = [max(grades.get(name, 0), 0) for name in ids]
        ideal = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
        first = next((1 / place for place, gain in enumerate(gains[:10], 1) if gain), 0)
        recall = np.count_nonzero(gains) / max(len(ideal), 1)
        rows.append((discounted(gains) / (discounted(ideal) or 1), recall, first))
    names = "ndcg_at_10", "recall_at_100", "mrr_at_10"
    return dict(zip(names, np.mean(rows, axis=0).tolist(), strict=True))
