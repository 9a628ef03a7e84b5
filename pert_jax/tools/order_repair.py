"""Scores and repairs word order with a pretrained model, and no fine-tuning.

Shapes: b batch, n tokens, k masked slots, v vocabulary.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from pert_jax.errors import InputError
from pert_jax.finetuning import predicting, scores
from pert_jax.finetuning.features import windows
from pert_jax.finetuning.task import Feature, Prediction
from pert_jax.finetuning.word_order.generate import exchanged, with_fixed_swap, word_spans
from pert_jax.finetuning.word_order.swaps import Shuffled
from pert_jax.finetuning.word_order.task import WordOrder
from pert_jax.formats.model import SavedModel
from pert_jax.model.dropout import NO_DROPOUT
from pert_jax.model.family import MASKED_LM
from pert_jax.model.heads import VocabularyHead, at_slots
from pert_jax.model.model import Batch, Model
from pert_jax.objectives.mlm import token_logits
from pert_jax.objectives.perlm import PointerHead, is_pointer
from pert_jax.runtime.spool import chunked
from pert_jax.tokenization import boundaries, spelling
from pert_jax.tokenization.tokenizer import Tokenizer, Tokens
from pert_jax.training.criterion import cross_entropy
from pert_jax.training.inference import Runner

_STRIDE = 8  # A pass masks every eighth token, which is about the share that pretraining masks.
_LONGEST_WINDOW = 512
_RERANKED = 4  # The second head scores only this many of a sentence's best proposals.
_LONGEST_PIECE = 1000  # A sentence of more characters is cut.
_TEXTS_AT_ONCE = 256


class _Search(NamedTuple):
    """Gains and costs are sums of log probabilities, each times its head's weight."""

    weights: Mapping[str, float]  # The first head proposes changes, and the second reranks them.
    suspects: int  # It tries to move this many words of a sentence.
    least_gain: float  # A change must gain this much, because models doubt correct text too.
    far_cost: float = 0.0  # Exchanging words that are not neighbours costs this much more.


_SEARCHES = {
    "pointer": _Search({"pointer": 1}, suspects=3, least_gain=9),
    "mask": _Search({"mask": 1}, suspects=4, least_gain=8),
    "both": _Search({"pointer": 0.5, "mask": 1}, suspects=8, least_gain=11, far_cost=6),
}


class _Scored(NamedTuple):
    """One head's scores for one sentence."""

    text: str
    starts_n: np.ndarray  # Each token's offset in the text
    log_probs_n: np.ndarray  # The log probability that each token belongs where it is
    targets_n: np.ndarray  # The likeliest other token for each place, if the head can tell
    total: float


def _heads_of(model: SavedModel) -> list[str]:
    can_fill_in = model.spec.transformers_class == MASKED_LM and model.tokenizer.mask_id is not None
    return ["pointer"] * is_pointer(model.params.get("head", {})) + ["mask"] * can_fill_in


def predictor_of(
    model: SavedModel, options: Mapping[str, Any], plugins: Iterable[Any]
) -> predicting.Predictor:
    if _heads_of(model):
        return OrderPredictor(model, options)
    return predicting.Predictor(model, options, plugins)


class OrderPredictor(predicting.Predictor):
    """It reads the files of the word order task, and makes at most one change in a sentence."""

    def __init__(self, model: SavedModel, options: Mapping[str, Any]) -> None:
        self._options = predicting.checked_options(model.spec.options, options)
        self.task = WordOrder().bind(model.tokenizer, model.spec.seq_len, (), self._options)
        own = _heads_of(model)
        self._search = _SEARCHES[self._options.order_heads or ("both" if own[1:] else own[0])]
        if self._search.weights.keys() - own:
            raise InputError(f"{model.name} has only the {own[0]} head. Leave order_heads out.")
        self._scorers = [_Scorer(model, name) for name in self._search.weights]
        shift = 2 * scipy.special.logit(self._options.threshold)
        self._least_gain = max(self._search.least_gain + shift, 0)

    def predict(self, examples: Sequence[Shuffled]) -> list[Prediction]:
        texts = (with_fixed_swap(example).sentence.text for example in examples)
        return [x for some in chunked(texts, _TEXTS_AT_ONCE) for x in self._predict(some)]

    def score(
        self, examples: Sequence[Shuffled], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        found = self.task.score(examples, predictions)
        pairs = (
            (ours["order_score"], example.corrected)
            for example, ours in zip(examples, predictions, strict=True)
            if example.corrected not in (None, example.sentence.text)
        )
        ranked = collections.Counter[bool]()
        for some in chunked(pairs, _TEXTS_AT_ONCE):
            right = self.order_scores([text for _, text in some])
            ranked.update(better > wrong for better, (wrong, _) in zip(right, some, strict=True))
        whole = {name: found[name] for name in found if name not in ("precision", "recall", "f1")}
        return whole and whole | {"ranked_right": scores.fraction(ranked[True], ranked.total())}

    def order_scores(self, texts: list[str]) -> list[float]:
        by_text = list(map(_sentences, texts))
        return self._means(by_text, [x(list(itertools.chain(*by_text))) for x in self._scorers])

    def _predict(self, texts: list[str]) -> list[Prediction]:
        by_text = list(map(_sentences, texts))
        by_head = [scorer(list(itertools.chain(*by_text))) for scorer in self._scorers]
        sentences, means = iter(self._corrected(by_head)), self._means(by_text, by_head)
        corrected = ["".join(itertools.islice(sentences, len(parts))) for parts in by_text]
        return [
            {"text": text, "corrected": ours, "order_score": mean}
            for text, ours, mean in zip(texts, corrected, means, strict=True)
        ]

    def _corrected(self, by_head: list[list[_Scored]]) -> list[str]:
        """Each head in turn adds its gain to every proposal, and keeps a sentence's best few."""
        gains = [self._proposals(each) for each in by_head[0]]
        weights = self._search.weights.values()
        for scorer, weight, originals in zip(self._scorers, weights, by_head, strict=True):
            tried = iter(scorer(list(itertools.chain(*gains))))
            for number, original in enumerate(originals):
                own = gains[number]
                for text in own:
                    own[text] += weight * (next(tried).total - original.total)
                gains[number] = dict(sorted(own.items(), key=lambda each: -each[1])[:_RERANKED])
        return [
            next((text for text, gain in own.items() if gain > self._least_gain), original.text)
            for own, original in zip(gains, by_head[0], strict=True)
        ]

    def _proposals(self, sentence: _Scored) -> dict[str, float]:
        """Returns changed sentences, each with its gain before any head has scored it."""
        search, found = self._search, _candidates(sentence, self._search.suspects)
        gains = {text: -search.far_cost * is_far for text, is_far in found.items()}
        if "mask" not in search.weights:
            return gains
        # A word beside a bracket may have other pieces, whose odds say nothing of the order.
        own, *others = _tokenized([sentence.text, *gains], self.task.tokenizer)
        pairs = zip(gains, others, strict=True)
        return {text: gains[text] for text, other in pairs if sorted(other.ids) == sorted(own.ids)}

    def _means(self, by_text: list[list[str]], by_head: list[list[_Scored]]) -> list[float]:
        """Returns each text's mean, over its tokens, of the heads' weighted log probabilities."""
        weights = list(self._search.weights.values())
        sums = iter(np.dot(weights, [[each.total for each in own] for own in by_head]).tolist())
        lengths = (len(each.log_probs_n) for each in by_head[0])
        return [
            sum(itertools.islice(sums, count)) / max(sum(itertools.islice(lengths, count)), 1)
            for count in map(len, by_text)
        ]


def _sentences(text: str) -> list[str]:
    """The pieces join up to the text. A very long one is cut after a space, if it has one."""
    pieces = []
    for start, end in itertools.pairwise([*boundaries.sentence_starts(text).tolist(), len(text)]):
        while end - start > _LONGEST_PIECE:
            cut = text.rfind(" ", start, start + _LONGEST_PIECE) + 1 or start + _LONGEST_PIECE
            pieces.append(text[start:cut])
            start = cut
        pieces.append(text[start:end])
    return pieces


def _candidates(sentence: _Scored, most_suspects: int) -> dict[str, bool]:
    """Exchanges each of the least likely words with a neighbour, or with the one it points at.

    Returns each changed sentence, and whether its two words are far apart.
    """
    text, words = sentence.text, word_spans(sentence.text)
    if len(words) < 2:
        return {}
    word_of = words[:, 1].searchsorted(sentence.starts_n, "right").clip(max=len(words) - 1)
    suspects: dict[int, int] = {}
    for token in np.argsort(sentence.log_probs_n, kind="stable").tolist():
        if len(suspects) < most_suspects:
            target = word_of[sentence.targets_n[token].clip(0, len(word_of) - 1)]
            suspects.setdefault(int(word_of[token]), int(target))
    pairs = {
        (min(word, other), max(word, other))
        for word, target in suspects.items()
        for other in (word - 1, word + 1, target)
        if other != word and 0 <= other < len(words)
    }
    changed = {(a, b): exchanged(text, *words[[a, b]].ravel().tolist()) for a, b in sorted(pairs)}
    return {each: b - a > 1 for (a, b), each in changed.items() if each}


class _Scorer:
    """Scores sentences with one head. A long sentence is read in overlapping windows."""

    def __init__(self, model: SavedModel, head: str) -> None:
        self._tokenizer, self._seq_len = model.tokenizer, model.spec.seq_len
        if head == "pointer":
            structure = model.structure(lambda *args: {"head": PointerHead(*args)})
            self._runner = Runner(structure, model.params, _pointer_scores)
        else:
            structure = model.structure(lambda *args: {"vocabulary_head": VocabularyHead(*args)})
            forward = functools.partial(_masked_scores, model.tokenizer)
            self._runner = Runner(structure, model.params, forward)
            self._seq_len = min(self._seq_len, _LONGEST_WINDOW)

    def __call__(self, sentences: list[str]) -> list[_Scored]:
        size = self._seq_len - self._tokenizer.frame.added()
        every, features, places = _tokenized(sentences, self._tokenizer), [], []
        for number, tokens in enumerate(every):
            for start, end in windows(len(tokens.ids), size, size // 2):
                ids, types = self._tokenizer.frame(tokens.ids[start:end])
                features.append(Feature(number, ids, types, types))
                # Each window takes over in the middle of its overlap with the one before.
                places.append((number, start, size // 4 if start else 0, end))
        merged = [np.zeros((len(tokens.ids), 2)) for tokens in every]
        outputs = predicting.outputs(self._runner, features)
        for (number, start, skip, end), values in zip(places, outputs, strict=True):
            merged[number][start + skip : end] = values[1 + skip : -1] + np.array([0, start - 1])
        return [
            _Scored(text, tokens.offsets[:, 0], x[:, 0], x[:, 1].astype(int), float(x[:, 0].sum()))
            for text, tokens, x in zip(sentences, every, merged, strict=True)
        ]


def _tokenized(sentences: list[str], tokenizer: Tokenizer) -> list[Tokens]:
    """Adds a leading space, because pretraining never moves a first word that has none."""
    if not spelling.omits_first_space(tokenizer):
        return tokenizer.tokenize(sentences)
    spaces = [" " * spelling.starts_spaced_word(text) for text in sentences]
    every = tokenizer.tokenize([a + b.rstrip() for a, b in zip(spaces, sentences, strict=True)])
    return [Tokens(x.ids, x.offsets - len(a)) for a, x in zip(spaces, every, strict=True)]


def _pointer_scores(model: Model, batch: Batch) -> jax.Array:
    """Returns [b, n, 2]: each slot's log probability for itself, and its likeliest other place."""
    segments_bn, positions_bn = batch["segment_ids"], batch["position_ids"]
    slots_bn = jnp.broadcast_to(jnp.arange(segments_bn.shape[1]), segments_bn.shape)
    is_candidate_bnn = segments_bn[:, :, None] == segments_bn[:, None, :]
    hidden_bnd, is_self_nn = model.encode(batch), jnp.eye(segments_bn.shape[1], dtype=bool)
    logits_bnn = model.head(hidden_bnd, slots_bn, positions_bn, is_candidate_bnn, NO_DROPOUT)
    stays_bn = jnp.diagonal(jax.nn.log_softmax(logits_bnn), axis1=1, axis2=2)
    others_bn = jnp.where(is_self_nn, -jnp.inf, logits_bnn).argmax(-1)
    return jnp.stack([stays_bn, jnp.take_along_axis(positions_bn, others_bn, 1)], -1)


def _masked_scores(tokenizer: Tokenizer, model: Model, batch: Batch) -> jax.Array:
    """Returns [b, n, 2]: each token's log probability when it is masked, and its own position."""
    ids_bn, length = batch["input_ids"], batch["input_ids"].shape[1]
    is_text_bn = (ids_bn != tokenizer.cls_id) & (ids_bn != tokenizer.sep_id)

    def one_pass(offset: jax.Array) -> jax.Array:
        is_masked_bn = is_text_bn & (jnp.arange(length) % _STRIDE == offset)
        masked = {**batch, "input_ids": jnp.where(is_masked_bn, tokenizer.mask_id or 0, ids_bn)}
        slots_k = jnp.minimum(offset + jnp.arange(0, length, _STRIDE), length - 1)
        slots_bk = jnp.broadcast_to(slots_k, (len(ids_bn), len(slots_k)))
        logits_bkv = token_logits(model, model.encode(masked), slots_bk)
        return -cross_entropy(logits_bkv, at_slots(ids_bn, slots_bk))

    fits_bn = jax.lax.map(one_pass, jnp.arange(_STRIDE)).transpose(1, 2, 0).reshape(len(ids_bn), -1)
    return jnp.stack([fits_bn[:, :length], batch["position_ids"]], -1)
