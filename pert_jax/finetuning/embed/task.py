"""Pooling, losses and scores for embeddings. Shapes: e examples, t texts of one, d width."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pert_jax.errors import InputError
from pert_jax.finetuning.columns import Split
from pert_jax.finetuning.embed import files, retrieval
from pert_jax.finetuning.embed.files import Texts
from pert_jax.finetuning.features import CompactFeatures, cut
from pert_jax.finetuning.groups import GroupTask
from pert_jax.finetuning.scores import correlations, is_chance
from pert_jax.finetuning.task import Feature, Prediction
from pert_jax.formats.model import EMBEDDING_TASK, SavedModel
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.layers import segment_means
from pert_jax.model.model import Batch, Model
from pert_jax.runtime.console import say, with_progress
from pert_jax.runtime.spool import CHUNK_SIZE, chunked
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.tokenization.bulk_encoder import BulkEncoder
from pert_jax.training.best_weights import MainScore
from pert_jax.training.criterion import Totals, cross_entropy, total

_SCALE = 20.0  # Of the cosines, as in sentence-transformers
_SAME_VECTOR = 1e-3  # The most that any number differs between unit vectors that are alike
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
        """A query is held out with all its documents. The documents themselves are everyone's."""
        if example.role == "document":
            return ()
        return [example.texts[:2], *[example.texts[:1]] * (example.score is None)]

    def failure(
        self, examples: Sequence[Texts], predictions: Sequence[Prediction], found: dict[str, float]
    ) -> str:
        vectors = np.vstack(
            [each["embedding"] for each in predictions[:: len(predictions) // 500 + 1]]
        )
        is_varied = len({text for each in examples for text in each.texts}) > 1
        if is_varied and not np.ptp(retrieval.unit(vectors), axis=0).max() > _SAME_VECTOR:
            return "it gives every dev text the same vector"
        if is_chance(spearman := found.get("spearman", 1), len(examples)):
            return f"its dev similarities are no better than guesses (Spearman {spearman:.3f})"
        return ""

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

    def features(self, examples: Sequence[Texts]) -> Sequence[Feature]:
        owners = [(n, each) for n, each in enumerate(examples) for _ in each.texts]
        texts = (text for each in examples for text in self._prefixed(each))
        counted = with_progress(texts, "tokenise", "texts", len(owners))
        ids = [x for some in chunked(counted, CHUNK_SIZE) for x in self._encoder.encode_each(some)]
        frame = self.tokenizer.frame
        lengths = np.array(list(map(len, ids)), np.int32) + frame.added()
        self.truncation_counts.add(lengths, self.seq_len)

        def feature(index: int) -> Feature:
            (number, example), room = owners[index], self.seq_len - frame.added()
            framed, types = frame(cut(ids[index], room, self.options.truncation))
            targets = np.zeros((len(framed), 2), np.float32)
            targets[0] = example.score is not None, example.score or 0
            return Feature(number, framed, types, targets)

        return CompactFeatures(np.minimum(lengths, self.seq_len), feature)

    def logits(self, model: Model, batch: Batch, dropout: Dropout = NO_DROPOUT) -> jax.Array:
        hidden_bnd = model.encode(batch, dropout).astype(jnp.float32)
        is_cls = self.options.pooling == "cls"
        return hidden_bnd if is_cls else segment_means(hidden_bnd, batch["segment_ids"])

    def batch_loss(self, vectors: jax.Array, targets: jax.Array, is_example: jax.Array) -> Totals:
        is_scored, scores_e = targets[:, 0, 0].any(), targets[:, 0, 1]
        loss = jnp.zeros(())
        for width in self._widths(vectors.shape[-1]):
            unit_etd = vectors[..., :width] / optax.safe_norm(
                vectors[..., :width], 1e-12, axis=-1, keepdims=True
            )
            ranking, cosent = (
                _ranking(unit_etd, is_example),
                _cosent(unit_etd, scores_e, is_example),
            )
            loss += jnp.where(is_scored, cosent, ranking)
        return {"loss": (loss * is_example.sum(), is_example.sum())}

    def decode(
        self, examples: Sequence[Texts], features: Sequence[Feature], logits: Sequence[np.ndarray]
    ) -> list[Prediction]:
        """An example of several texts gets a [texts, width] array."""
        if logits and self.options.width > logits[0].shape[-1]:
            raise InputError(f"The vectors have {logits[0].shape[-1]} numbers. Lower the width.")
        scale = np.asarray if self.options.normalize is False else retrieval.unit
        vectors = (scale(each[0, : self.options.width or None]) for each in logits)
        groups = (np.stack(list(itertools.islice(vectors, len(x.texts)))) for x in examples)
        return [{"embedding": each if len(each) > 1 else each[0]} for each in groups]

    def score(
        self, examples: Sequence[Texts], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        if not examples or not (examples[0].role or examples[0].texts[1:]):
            return {}
        if examples[0].score is None:
            return retrieval.scores(*_ranked(examples, predictions))
        return correlations([each.score for each in examples], list(map(_cosine, predictions)))

    def shown_input(self, example: Texts, names: Mapping[str, str]) -> dict[str, Any]:
        gold = example.relevant or (example.score if example.texts[1:] else None)
        fields = {"id": example.id, **dict(zip(("text", "pair"), example.texts, strict=False))}
        return {k: v for k, v in (fields | {"gold": gold}).items() if v is not None}

    def stored_predictions(
        self, examples: Sequence[Texts], predictions: Sequence[Prediction]
    ) -> Sequence[Prediction]:
        if examples[0].score is not None:
            return [{"score": _cosine(each)} for each in predictions]
        ranked, judged = _ranked(examples, predictions)
        return [
            {"best": ids[:10], "rank": next((n for n, x in enumerate(ids, 1) if gold.get(x)), None)}
            for ids, gold in zip(ranked, judged, strict=True)
        ]

    @functools.cached_property
    def _encoder(self) -> BulkEncoder:
        return BulkEncoder(self.tokenizer)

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


def _ranking(unit_etd: jax.Array, is_example_e: jax.Array) -> jax.Array:
    """Each query picks its own document among all the documents and negatives of the batch."""
    logits_ete = _SCALE * jnp.einsum("qd,etd->qte", unit_etd[:, 0], unit_etd[:, 1:])
    logits = jnp.where(is_example_e, logits_ete, -1e9).reshape(len(unit_etd), -1)
    summed, count = total(cross_entropy(logits, jnp.arange(len(logits))), is_example_e)
    return summed / jnp.maximum(count, 1)


def _cosent(unit_etd: jax.Array, scores_e: jax.Array, is_example_e: jax.Array) -> jax.Array:
    """Of any two pairs, the one with the higher score should have the higher cosine."""
    cosines_e = _SCALE * (unit_etd[:, 0] * unit_etd[:, 1]).sum(-1)
    is_lower_ee = (scores_e[:, None] < scores_e) & is_example_e[:, None] & is_example_e
    gaps_ee = jnp.where(is_lower_ee, cosines_e[:, None] - cosines_e, -1e9)
    return jax.nn.logsumexp(jnp.append(gaps_ee, 0))


def _cosine(prediction: Prediction) -> float:
    first, second = retrieval.unit(prediction["embedding"])
    return float(first @ second)


def _ranked(
    examples: Sequence[Texts], predictions: Sequence[Prediction]
) -> tuple[list[list[str]], list[dict[str, float]]]:
    """For each query, its best documents and its judgements.

    Pairs and triplets search all of their own documents, each named after the first one's number.
    """
    vectors = (each["embedding"] for each in predictions)
    if examples[0].role:  # The queries come first.
        judged = [x.relevant for x in itertools.takewhile(lambda x: x.role == "query", examples)]
        queries = np.stack(list(itertools.islice(vectors, len(judged))))
        ids = (str(each.id) for each in examples if each.role == "document")
        return retrieval.rank(queries, zip(ids, vectors, strict=True)), judged
    every, documents = list(vectors), dict[str, tuple[str, np.ndarray]]()
    answers: dict[str, dict[str, float]] = {}
    for number, (example, own) in enumerate(zip(examples, every, strict=True), 1):
        for text, vector, kind in zip(example.texts[1:], own[1:], ("", " negative"), strict=False):
            documents.setdefault(text, (f"{number}{kind}", vector))
        answers.setdefault(example.texts[0], {})[documents[example.texts[1]][0]] = 1
    ranked = retrieval.rank(np.stack([each[0] for each in every]), documents.values())
    return ranked, [answers[each.texts[0]] for each in examples]
