"""An embedding model, which gives each text one vector.

Shapes: e examples, t texts of one, q queries, d width.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.errors import InputError
from pert_jax.finetuning.features import EncodedTexts, LazyFeatures
from pert_jax.finetuning.groups import RaggedSampler
from pert_jax.finetuning.scores import chance_failure, correlations
from pert_jax.finetuning.search import files, ranking
from pert_jax.finetuning.search.files import Texts
from pert_jax.finetuning.search.task import SearchTask, cosent_loss
from pert_jax.finetuning.task import Feature, Features, Logits, Prediction, Predictions, Sampler
from pert_jax.formats.model import DENSE_HEAD, EMBEDDING_TASK, SavedModel
from pert_jax.formats.sentence_transformers_format import DenseModules
from pert_jax.model.architecture import Architecture
from pert_jax.model.attention import MASKED
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.layers import segment_means
from pert_jax.model.model import Batch, Heads, Model
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.training.criterion import Totals, cross_entropy, total
from pert_jax.training.metrics import Scores

_SCALE = 20.0  # It multiplies the cosines, as in sentence-transformers.
_SAME_VECTOR = 1e-3  # The most that any number differs between unit vectors that are alike
_DEFAULTS = {"pooling": "mean", "similarity": "cosine", "query_prefix": "", "document_prefix": ""}


class Embed(SearchTask):
    """A text's targets are [tokens, 2]: a 1 if its pair has a score, and the score."""

    name = EMBEDDING_TASK
    own_keys = (
        *SearchTask.own_keys,
        *("data.pooling", "data.normalize", "data.similarity", "data.matryoshka", "data.width"),
        *("data.query_prefix", "data.document_prefix", "data.role"),
    )
    works_untrained = True

    def from_input(self, number: int, value: Any) -> Texts | None:
        return Texts((value,)) if isinstance(value, str) else None

    def with_context(
        self, examples: Sequence[Texts], options: TaskOptions, is_training: bool
    ) -> Sequence[Texts]:
        """A collection's documents follow its queries."""
        return files.with_documents(examples, examples) if examples[0].role else examples

    def inherited_options(self, options: TaskOptions, start: Mapping[str, Any]) -> TaskOptions:
        found: dict[str, Any] = {
            name: getattr(options, name) or start.get(name) or x for name, x in _DEFAULTS.items()
        }
        normalize = start.get("normalize", found["similarity"] != "dot")
        return dataclasses.replace(
            options,
            **found,
            normalize=normalize if options.normalize is None else options.normalize,
            width=options.width or start.get("width", 0),
        )

    def check_start(self, model: SavedModel) -> None:
        if part := model.history.get("unsupported_module"):
            raise InputError(f"{model.name} has {part}, which pert_jax lacks. Use another model.")

    def negatives_to_mine(self, options: TaskOptions) -> int:
        return options.negatives or 0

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

    def sampler(self, examples: Sequence[Texts], features: Features) -> Sampler:
        return InBatchSampler([len(each.texts) for each in examples], features)

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        modules = self.run_facts.sentence_model.get("dense")
        return {DENSE_HEAD: DenseModules(size, modules, rngs)} if modules else {}

    def logits(self, model: Model, batch: Batch, dropout: Dropout = NO_DROPOUT) -> jax.Array:
        pooled_bnd = model.encode(batch, dropout).astype(jnp.float32)
        if self.options.pooling != "cls":
            pooled_bnd = segment_means(pooled_bnd, batch["segment_ids"])
        return getattr(model, DENSE_HEAD)(pooled_bnd) if hasattr(model, DENSE_HEAD) else pooled_bnd

    def microbatch_embeddings(self, model: Model, batch: Batch, dropout: Dropout) -> Any:
        """Adds [e, t, q] ones where a text is no negative for a query."""
        examples, texts = self.run_facts.group_shape
        size, parts = examples * texts * examples, batch["false_negatives"]
        marks = jnp.zeros((-(-size // parts.shape[1]), parts.shape[1]))
        marks = marks.at[batch["row_numbers"]].add(parts, mode="drop").ravel()[:size]
        found = super().microbatch_embeddings(model, batch, dropout)
        return *found, marks.reshape(examples, texts, examples)

    def whole_batch_loss(self, embeddings: Any) -> Totals:
        vectors_etd, targets_et2, counts_et, marks_etq = embeddings
        targets = jnp.concatenate([targets_et2, marks_etq + (counts_et == 0)[..., None]], -1)
        return super().whole_batch_loss((vectors_etd, targets, counts_et))

    def batch_loss(self, vectors: jax.Array, targets: jax.Array, is_example: jax.Array) -> Totals:
        """After its own two, a text's `targets` say for each query whether it is left out."""
        is_scored, scores_e = targets[:, 0, 0].any(), targets[:, 0, 1]
        loss, scale = jnp.zeros(()), _SCALE if self._is_cosine else 1
        for width in self._widths(vectors.shape[-1]):
            cut_etd = vectors[..., :width]
            if self._is_cosine:
                cut_etd /= optax.safe_norm(cut_etd, 1e-12, axis=-1, keepdims=True)
            own_e = scale * (cut_etd[:, 0] * cut_etd[:, 1]).sum(-1)
            ranked = _ranking_loss(cut_etd, scale, targets[..., 2:] > 0, is_example)
            loss += jnp.where(is_scored, cosent_loss(own_e, scores_e, is_example), ranked)
        return {"loss": (loss * is_example.sum(), is_example.sum())}

    def decode(self, examples: Sequence[Texts], features: Features, logits: Logits) -> Predictions:
        """An example of several texts gets a [texts, width] array."""
        if logits and self.options.width > logits[0].shape[-1]:
            raise InputError(f"The vectors have {logits[0].shape[-1]} numbers. Lower the width.")
        scale = np.asarray if self.options.normalize is False else unit
        # sentence-transformers cuts a vector after it has normalised it, and we do so before.
        last = None if self.options.width else self.run_facts.sentence_model.get("truncate_dim")
        vectors = (scale(each[0, : self.options.width or None])[:last] for each in logits)
        groups = (np.stack(list(itertools.islice(vectors, len(x.texts)))) for x in examples)
        return [{"embedding": each if len(each) > 1 else each[0]} for each in groups]

    def score(self, examples: Sequence[Texts], predictions: Predictions) -> Scores:
        if not examples or not (examples[0].role or examples[0].texts[1:]):
            return {}
        if examples[0].score is None:
            return ranking.retrieval_scores(*self.ranked(examples, predictions))
        return correlations([x.score for x in examples], list(map(self._similarity, predictions)))

    def failure(self, examples: Sequence[Texts], predictions: Predictions, scores: Scores) -> str:
        some = predictions[:: len(predictions) // 500 + 1]
        vectors = np.vstack([each["embedding"] for each in some])
        is_varied = len({text for each in examples for text in each.texts}) > 1
        if is_varied and not np.ptp(unit(vectors), axis=0).max() > _SAME_VECTOR:
            return "it gives every dev text the same vector"
        return chance_failure(scores, "spearman", len(examples))

    def stored_predictions(
        self, examples: Sequence[Texts], predictions: Predictions
    ) -> Predictions:
        if examples[0].score is not None:
            return [{"score": self._similarity(each)} for each in predictions]
        queries, ranked = self.ranked(examples, predictions)
        found = ranking.summaries(queries, ranked)
        by_text = {query.texts[0]: each for query, each in zip(queries, found, strict=True)}
        return found if examples[0].role else [by_text[each.texts[0]] for each in examples]

    def ranked(
        self, examples: Sequence[Texts], predictions: Predictions, depth: int = ranking.DEPTH
    ) -> tuple[list[Texts], list[list[str]]]:
        """Returns the queries, and the ids of each one's best documents."""
        vectors = (self.comparable(each["embedding"]) for each in predictions)
        if examples[0].role:
            queries = list(itertools.takewhile(lambda x: x.role == "query", examples))
            queries_qd = np.stack(list(itertools.islice(vectors, len(queries))))
            documents = ((str(x.id), x.texts[0]) for x in examples if x.role == "document")
            return queries, ranking.by_vectors(queries, queries_qd, documents, vectors, depth)
        every, by_text = list(vectors), dict[str, np.ndarray]()
        for example, own_td in zip(examples, every, strict=True):
            by_text |= zip(example.texts[1:], own_td[1:], strict=True)
        by_query = {x.texts[0]: own_td[0] for x, own_td in zip(examples, every, strict=True)}
        queries, queries_qd = files.as_queries(examples), np.stack(list(by_query.values()))
        own = files.documents_of(examples), by_text.values()
        return queries, ranking.by_vectors(queries, queries_qd, *own, depth)

    def comparable(self, vectors: np.ndarray) -> np.ndarray:
        """Returns vectors whose dot product is the model's similarity."""
        return vectors if self.options.similarity == "dot" else unit(vectors)

    @property
    def _is_cosine(self) -> bool:
        return self.options.similarity != "dot" or self.options.normalize is not False

    def _similarity(self, prediction: Prediction) -> float:
        first, second = self.comparable(prediction["embedding"])
        return float(first @ second)

    def _prefixed(self, example: Texts) -> Iterator[str]:
        """Both texts of a scored pair are queries. A text with no role has the default prompt."""
        query, document = self.options.query_prefix, self.options.document_prefix
        model, by_role = self.run_facts.sentence_model, {"query": query, "document": document}
        default = (model.get("prompts", {}) | by_role).get(model.get("default_prompt_name"), "")
        prefixes: Any = [by_role.get(example.role or self.options.role, default)]
        if example.score is not None:
            prefixes = [query or default] * 2
        elif example.texts[1:]:
            prefixes = itertools.chain([query], itertools.repeat(document))
        return (prefix + text for prefix, text in zip(prefixes, example.texts, strict=False))

    def _widths(self, full: int) -> list[int]:
        given = [each.strip() for each in self.options.matryoshka.split(",") if each.strip()]
        if not all(each.isdecimal() and 0 < int(each) <= full for each in given):
            raise InputError(f"Set data.matryoshka to widths of at most {full}, such as 128,64.")
        used = self.options.width or self.run_facts.sentence_model.get("truncate_dim") or full
        return sorted({full, used, *map(int, given)})


class InBatchSampler(RaggedSampler):
    """Every row is used. A batch lists the texts that are no negatives for each query."""

    def __init__(self, sizes: Sequence[int], features: Features) -> None:
        super().__init__(sizes)
        hashes = [hash(each.input_ids.tobytes()) for each in features]
        self._texts = np.unique(hashes, return_inverse=True)[1]  # Equal texts have one number.
        self._right = np.unique(self._pairs(self.starts, self.starts + 1))

    def shared_arrays(self, step: np.ndarray, batch_size: int, rows: int) -> dict[str, np.ndarray]:
        """`false_negatives` is an [e, t, q] mask, cut into numbered rows to travel with a batch."""
        slots = self.slots(step)
        queries_q = step[slots % self.size == 0]
        pairs_kq = self._pairs(queries_q, step[:, None])
        nearest_kq = self._right.take(np.searchsorted(self._right, pairs_kq), mode="clip")
        is_false_kq = (nearest_kq == pairs_kq) | (self._texts[step, None] == self._texts[queries_q])
        is_false_kq &= step[:, None] != queries_q + 1  # A query's own document stays.
        texts, queries = np.nonzero(is_false_kq)
        mask = np.zeros((rows, -(-batch_size * self.size * batch_size // rows)), bool)
        mask.flat[slots[texts] * batch_size + queries] = True
        return {"false_negatives": mask, "row_numbers": np.arange(rows, dtype=np.int32)}

    def _pairs(self, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
        return self._texts[queries] * len(self._texts) + self._texts[documents]


def _ranking_loss(
    vectors_etd: jax.Array, scale: float, is_left_out_etq: jax.Array, is_example_e: jax.Array
) -> jax.Array:
    """Each query picks its own document among all the documents and negatives of the batch."""
    logits_qte = scale * jnp.einsum("qd,etd->qte", vectors_etd[:, 0], vectors_etd[:, 1:])
    logits = jnp.where(is_left_out_etq[:, 1:].T, MASKED, logits_qte).reshape(len(vectors_etd), -1)
    summed, count = total(cross_entropy(logits, jnp.arange(len(logits))), is_example_e)
    return summed / jnp.maximum(count, 1)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
