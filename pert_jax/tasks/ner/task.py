"""Features, predictions and scores for named entities."""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from pert_jax.console import say
from pert_jax.errors import InputError
from pert_jax.tasks import scores
from pert_jax.tasks.features import FeatureCache
from pert_jax.tasks.ner import schemes
from pert_jax.tasks.ner.files import Annotated
from pert_jax.tasks.tagging.sentence import Sentence
from pert_jax.tasks.tagging.tagger import Alignment, Tagged, Tagger, Window
from pert_jax.tasks.task import IGNORED, Feature, Prediction
from pert_jax.text.tokenizer import Tokenizer


def find_labels(examples: Sequence[Annotated]) -> tuple[str, ...]:
    types = {kind for example in examples for kind, _, _ in example.entities or ()}
    if not types:
        raise InputError("The training sentences hold no entity. Tag some, as B-PER I-PER.")
    return schemes.complete_labels((c for example in examples for c in example.letters), types)


class Entities:
    head: Literal["sequence", "token", "span"] = "token"
    main_score = "f1"

    def __init__(
        self, tokenizer: Tokenizer, seq_len: int, labels: tuple[str, ...], stride: int
    ) -> None:
        self.labels = labels
        self._scheme = schemes.Scheme(labels)
        self._tagger = Tagger(tokenizer, seq_len, stride, labels, self._scheme.may_follow)
        self._say_once = functools.cache(say)
        self._training = FeatureCache(
            lambda examples: [f for f in self.features(examples) if f.targets.max() != IGNORED]
        )

    def training_features(
        self, examples: Sequence[Annotated], seed: int, epoch: int
    ) -> Sequence[Feature]:
        return self._training(examples)

    def features(self, examples: Sequence[Annotated]) -> list[Window]:
        def tags_of(number: int, alignment: Alignment) -> list[str] | None:
            if (gold := examples[number].entities) is None:
                return None
            edges = ((kind, alignment.visible(start, end)) for kind, start, end in gold)
            return self._scheme.tags([(k, a, b) for k, (a, b) in edges], len(alignment.words))

        return self._tagger.features([example.sentence for example in examples], tags_of)

    def decode(
        self,
        examples: Sequence[Annotated],
        features: Sequence[Feature],
        logits: Sequence[np.ndarray],
    ) -> list[Prediction]:
        every = self._tagger.decode(len(examples), features, logits)
        return list(map(self._prediction, (example.sentence for example in examples), every))

    def score(
        self, examples: Sequence[Annotated], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        if all(example.entities is None for example in examples):
            return {}
        gold: set[tuple[str, int, int, int]] = set()
        predicted: set[tuple[str, int, int, int]] = set()
        for n, (example, prediction) in enumerate(zip(examples, predictions, strict=True)):
            if example.entities is not None:
                gold |= {(k, n, *example.sentence.characters(a, b)) for k, a, b in example.entities}
                predicted |= {(e["type"], n, e["start"], e["end"]) for e in prediction["entities"]}
        if unseen := sorted({entity[0] for entity in gold} - self._scheme.types):
            self._say_once(
                f"The model lacks the types {unseen}, so those entities count as missed. "
                f"It has {sorted(self._scheme.types)}."
            )
        results = scores.set_scores(gold, predicted)
        for kind in sorted({entity[0] for entity in gold | predicted} - {""}):
            of_kind = ({e for e in found if e[0] == kind} for found in (gold, predicted))
            results |= {f"{key}/{kind}": v for key, v in scores.set_scores(*of_kind).items()}
        return results

    def _prediction(self, sentence: Sentence, tagged: Tagged) -> Prediction:
        found, listed = [], []
        for kind, first, after in schemes.entities(tagged.tags):
            words = tagged.words(first, after)
            start, end = sentence.characters(*words)
            found.append((kind, *words))
            listed.append(
                {
                    "type": kind,
                    "text": sentence.text[start:end],
                    "start": start,
                    "end": end,
                    "score": float(tagged.chances[first:after].mean()),
                }
            )
        prediction: Prediction = {"text": sentence.text, "entities": listed}
        if sentence.came_as_words:
            prediction |= {"words": sentence.words, "tags": self._scheme.tags(found, len(sentence))}
        return prediction
