"""Features, corrections and scores for word order recovery."""

import itertools
import random
from collections.abc import Sequence
from typing import Literal

import numpy as np

from pert_jax.errors import InputError
from pert_jax.tasks import scores
from pert_jax.tasks.features import FeatureCache
from pert_jax.tasks.tagging.sentence import Sentence
from pert_jax.tasks.tagging.tagger import Alignment, Tagged, Tagger, Window
from pert_jax.tasks.task import IGNORED, Feature, Prediction
from pert_jax.tasks.word_order import generate, swaps
from pert_jax.tasks.word_order.generate import Example, with_fixed_swaps
from pert_jax.text.tokenizer import Tokenizer


class WordOrder:
    head: Literal["sequence", "token", "span"] = "token"
    main_score = "f1"

    def __init__(
        self, tokenizer: Tokenizer, seq_len: int, labels: tuple[str, ...], stride: int
    ) -> None:
        if sorted(labels) != sorted(swaps.LABELS):
            raise InputError(
                f"Word order needs the labels O, B, I and E, and this model has "
                f"{', '.join(labels)}. Use a model that was fine-tuned on word_order."
            )
        self.labels = labels
        self._tagger = Tagger(tokenizer, seq_len, stride, labels, swaps.may_follow)
        self._given = FeatureCache(
            lambda examples: [f for f in self.features(examples) if f.targets.max() != IGNORED]
        )

    def training_features(
        self, examples: Sequence[Example], seed: int, epoch: int
    ) -> Sequence[Feature]:
        correct = [example for example in examples if isinstance(example, generate.Correct)]
        if len(correct) < len(examples):
            return self._given(examples)
        rng = random.Random(f"{seed} {epoch}")
        features = self.features([example.shuffled(rng) for example in correct])
        # A swap can change the number of tokens. One window a sentence keeps the epochs equal.
        groups = (list(g) for _, g in itertools.groupby(features, lambda window: window.example))
        return [group[0] if len(group) == 1 else self._with_swap(group, rng) for group in groups]

    def features(self, examples: Sequence[Example]) -> list[Window]:
        shuffled = with_fixed_swaps(examples)

        def tags_of(number: int, alignment: Alignment) -> list[str] | None:
            if (gold := shuffled[number].swaps) is None:
                return None
            return swaps.to_tags((alignment.visible(*swap) for swap in gold), len(alignment.words))

        return self._tagger.features([e.sentence for e in shuffled], tags_of, generate.breaks)

    def decode(
        self, examples: Sequence[Example], features: Sequence[Feature], logits: Sequence[np.ndarray]
    ) -> list[Prediction]:
        sentences = (example.sentence for example in with_fixed_swaps(examples))
        return list(
            map(_prediction, sentences, self._tagger.decode(len(examples), features, logits))
        )

    def score(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        gold: set[tuple[int, ...]] = set()
        predicted: set[tuple[int, ...]] = set()
        repaired, changed = [], []
        for n, (example, ours) in enumerate(
            zip(with_fixed_swaps(examples), predictions, strict=True)
        ):
            if example.corrected is None:
                continue
            is_right = _letters(ours["corrected"]) == _letters(example.corrected)
            if example.swaps == ():
                changed.append(not is_right)
            else:
                repaired.append(is_right)
            if example.swaps is not None:
                gold |= {(n, *_offsets(example.sentence, swap)) for swap in example.swaps}
                predicted |= {(n, s["start"], s["middle"], s["end"]) for s in ours["swaps"]}
        if not repaired and not changed:
            return {}
        return scores.set_scores(gold, predicted) | {
            "repaired": scores.fraction(sum(repaired), len(repaired)),
            "wrongly_changed": scores.fraction(sum(changed), len(changed)),
        }

    def _with_swap(self, group: list[Window], rng: random.Random) -> Window:
        """One of the windows that hold most of the swap."""
        counts = [
            np.isin(w.targets, (IGNORED, self.labels.index("O")), invert=True).sum() for w in group
        ]
        return rng.choice(
            [w for w, count in zip(group, counts, strict=True) if count == max(counts)]
        )


def _prediction(sentence: Sentence, tagged: Tagged) -> Prediction:
    found, listed = [], []
    for first, second, after in swaps.from_tags(tagged.tags):
        swap = (tagged.words(first, second)[0], *tagged.words(second, after))
        start, middle, end = _offsets(sentence, swap)
        found.append(swap)
        listed.append(
            {
                "first": sentence.text[start:middle].rstrip(),
                "second": sentence.text[middle:end],
                "start": start,
                "middle": middle,
                "end": end,
                "score": float(tagged.chances[first:after].mean()),
            }
        )
    prediction = {"text": sentence.text, "corrected": swaps.apply(sentence, found), "swaps": listed}
    if sentence.came_as_words:
        prediction |= {"words": sentence.words, "tags": swaps.to_tags(found, len(sentence))}
    return prediction


def _offsets(sentence: Sentence, swap: swaps.Swap) -> tuple[int, int, int]:
    return int(sentence.bounds[swap[0], 0]), *sentence.characters(*swap[1:])


def _letters(text: str) -> str:
    """A swap cannot put a capital or a space right, so neither counts."""
    return "".join(text.casefold().split())
