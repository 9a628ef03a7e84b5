"""Scores and repairs word order with a pretrained model, and no fine-tuning."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from pert_jax.errors import InputError
from pert_jax.finetuning import predicting, scores
from pert_jax.finetuning.task import Prediction
from pert_jax.finetuning.word_order.generate import exchanged, with_fixed_swap, word_spans
from pert_jax.finetuning.word_order.swaps import Shuffled
from pert_jax.finetuning.word_order.task import WordOrder
from pert_jax.formats.model import SavedModel
from pert_jax.model.family import MASKED_LM
from pert_jax.objectives.perlm import is_pointer
from pert_jax.runtime.spool import chunked
from pert_jax.tokenization import boundaries
from pert_jax.tools.order_heads import Reader, Reading, tokenized

_READERS = {"pointer": Reader.by_pointer, "mask": Reader.by_masking}
_CHECKED = 4  # The proposals for a sentence that the second head reads
_LONGEST_PIECE = 1000  # Characters, of a text that never ends a sentence
_TEXTS_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class _Search:
    """Gains and costs are sums of log probabilities, each times its head's weight."""

    weights: Mapping[str, float]  # By head. The first proposes changes, and the second checks them.
    suspects: int  # The words of a sentence that it tries to move
    least_gain: float  # Of a change, at the default threshold. Models doubt correct text too.
    far_cost: float = 0.0  # Of exchanging words that are not neighbours, which is the rarer error


_SEARCHES = {
    "pointer": _Search({"pointer": 1}, suspects=3, least_gain=9),
    "mask": _Search({"mask": 1}, suspects=4, least_gain=8),
    "both": _Search({"pointer": 0.5, "mask": 1}, suspects=8, least_gain=11, far_cost=6),
}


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
        self._readers = [_READERS[name](model) for name in self._search.weights]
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

    def _predict(self, texts: list[str]) -> list[Prediction]:
        by_text = list(map(_sentences, texts))
        sentences = list(itertools.chain(*by_text))
        readings = [read(sentences) for read in self._readers]
        corrected = iter(self._corrected(readings))
        return [
            {
                "text": text,
                "corrected": "".join(itertools.islice(corrected, len(parts))),
                "order_score": score,
            }
            for text, parts, score in zip(
                texts, by_text, self._means(by_text, readings), strict=True
            )
        ]

    def _corrected(self, readings: list[list[Reading]]) -> list[str]:
        """`readings` are each reader's, of the same sentences."""
        gains = [self._proposals(each) for each in readings[0]]
        weights = self._search.weights.values()
        for read, weight, originals in zip(self._readers, weights, readings, strict=True):
            tried = iter(read(list(itertools.chain(*gains))))
            for number, original in enumerate(originals):
                own = {
                    text: gain + weight * (next(tried).total - original.total)
                    for text, gain in gains[number].items()
                }
                gains[number] = dict(sorted(own.items(), key=lambda each: -each[1])[:_CHECKED])
        return [
            next((text for text, gain in own.items() if gain > self._least_gain), original.text)
            for own, original in zip(gains, readings[0], strict=True)
        ]

    def _proposals(self, reading: Reading) -> dict[str, float]:
        """Changed sentences, each with its gain before any head has read it."""
        search, found = self._search, _candidates(reading, self._search.suspects)
        gains = {text: -search.far_cost * is_far for text, is_far in found.items()}
        if "mask" not in search.weights:
            return gains
        # A word beside a bracket may have other pieces, whose odds say nothing of the order.
        own, *others = (
            sorted(x.ids) for x in tokenized([reading.text, *gains], self.task.tokenizer)
        )
        return {text: gains[text] for text, ids in zip(gains, others, strict=True) if ids == own}

    def order_scores(self, texts: list[str]) -> list[float]:
        by_text = list(map(_sentences, texts))
        sentences = list(itertools.chain(*by_text))
        return self._means(by_text, [read(sentences) for read in self._readers])

    def _means(self, by_text: list[list[str]], readings: list[list[Reading]]) -> list[float]:
        """For each text, the mean over its tokens of the heads' weighted log probabilities."""
        weights = list(self._search.weights.values())
        sums = iter(np.dot(weights, [[each.total for each in own] for own in readings]).tolist())
        lengths = (len(each.fits) for each in readings[0])
        return [
            sum(itertools.islice(sums, count)) / max(sum(itertools.islice(lengths, count)), 1)
            for count in map(len, by_text)
        ]


def _sentences(text: str) -> list[str]:
    """Joined, they are the text. A very long one is cut after a space, if it has one."""
    pieces = []
    for start, end in itertools.pairwise([*boundaries.sentence_starts(text).tolist(), len(text)]):
        while end - start > _LONGEST_PIECE:
            cut = text.rfind(" ", start, start + _LONGEST_PIECE) + 1 or start + _LONGEST_PIECE
            pieces.append(text[start:cut])
            start = cut
        pieces.append(text[start:end])
    return pieces


def _candidates(reading: Reading, most_suspects: int) -> dict[str, bool]:
    """Each of the most doubted words, exchanged with a neighbour or with the one it points at.

    With each changed sentence comes whether the two words are far apart.
    """
    text, words = reading.text, word_spans(reading.text)
    if len(words) < 2:
        return {}
    word_of = words[:, 1].searchsorted(reading.starts, "right").clip(max=len(words) - 1)
    suspects: dict[int, int] = {}
    for token in np.argsort(reading.fits, kind="stable").tolist():
        if len(suspects) < most_suspects:
            target = word_of[reading.targets[token].clip(0, len(word_of) - 1)]
            suspects.setdefault(int(word_of[token]), int(target))
    pairs = {
        (min(word, other), max(word, other))
        for word, target in suspects.items()
        for other in (word - 1, word + 1, target)
        if other != word and 0 <= other < len(words)
    }
    changed = {(a, b): exchanged(text, *words[[a, b]].ravel().tolist()) for a, b in sorted(pairs)}
    return {each: b - a > 1 for (a, b), each in changed.items() if each}
