"""Features, predictions and scores for named entities."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from pert_jax.errors import InputError
from pert_jax.finetuning import labels as label_sets
from pert_jax.finetuning import scores
from pert_jax.finetuning.columns import Split, read_source
from pert_jax.finetuning.ner import files, schemes
from pert_jax.finetuning.ner.files import Annotated
from pert_jax.finetuning.tagging.sentence import Sentence
from pert_jax.finetuning.tagging.tagger import Alignment, Tagged, Tagger, Window
from pert_jax.finetuning.task import Feature, Prediction, Task
from pert_jax.reading import tables
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.tokenization.tokenizer import Tokenizer


class Entities(Task):
    name = "ner"
    own_keys = ("data.stride", "data.tag_names", "data.offsets")
    input_forms = "a string or a list of words"
    longest_window = 512

    def read(self, source: str, options: TaskOptions, split: Split) -> Sequence[Annotated]:
        return read_source(files.read, source, options, split)

    def from_input(self, number: int, value: Any) -> Annotated | None:
        sentence = Sentence.from_input(value)
        return None if sentence is None else Annotated(sentence)

    def text_of(self, example: Annotated) -> str:
        return example.sentence.text

    def find_labels(self, examples: Sequence[Annotated], known: tuple[str, ...]) -> tuple[str, ...]:
        types = {kind for example in examples for kind, _, _ in example.entities or ()}
        if not types:
            raise InputError("The training sentences hold no entity. Tag some, as B-PER I-PER.")
        labels = schemes.complete_labels((c for each in examples for c in each.letters), types)
        return label_sets.for_head(labels, known)

    def labels_of(self, example: Annotated) -> Sequence[str] | None:
        return None if example.entities is None else [kind for kind, _, _ in example.entities]

    def matched_label_names(self, examples: Sequence[Annotated]) -> dict[str, str]:
        counts = label_sets.counted(map(self.labels_of, examples))
        if counts and label_sets.are_unnamed(self.labels):
            raise InputError(
                f"The model's {len(self.labels)} tags have no names. Give them in order with "
                f"{tables.flag('tag_names')}, as in O,B-PER,I-PER."
            )
        return label_sets.match(counts, sorted(self._scheme.types), self.say_once, by_index=False)

    def bind(
        self, tokenizer: Tokenizer, seq_len: int, labels: tuple[str, ...], options: TaskOptions
    ) -> Self:
        given = tuple(name.strip() for name in options.tag_names.split(","))
        is_naming = label_sets.are_unnamed(labels) and len(given) == len(labels)
        return super().bind(tokenizer, seq_len, given if is_naming else labels, options)

    def shown_input(self, example: Annotated, names: Mapping[str, str]) -> dict[str, Any]:
        text = example.sentence.text
        fields: dict[str, Any] = {"id": example.id} if example.id is not None else {}
        if example.entities is None:
            return fields | {"text": text}
        spans = ((kind, *example.sentence.characters(a, b)) for kind, a, b in example.entities)
        gold = [
            {"type": names.get(kind, kind), "text": text[start:end], "start": start, "end": end}
            for kind, start, end in spans
        ]
        return fields | {"text": text, "gold": gold}

    def is_labelled(self, example: Annotated) -> bool:
        return example.entities is not None

    def failure(
        self,
        examples: Sequence[Annotated],
        predictions: Sequence[Prediction],
        found: dict[str, float],
    ) -> str:
        count = sum(len(each.entities or ()) for each in examples)
        if not count or found.get("f1", 1):
            return ""
        return f"it finds no entity of the {count:,} in the dev sentences"

    @functools.cached_property
    def _scheme(self) -> schemes.Scheme:
        return schemes.Scheme(self.labels)

    @functools.cached_property
    def _tagger(self) -> Tagger:
        stride, rule = self.options.stride, self._scheme.may_follow
        return Tagger(self.tokenizer, self.seq_len, stride, self.labels, rule)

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
        names = self.matched_label_names(examples)
        gold: set[tuple[str, int, int, int]] = set()
        predicted: set[tuple[str, int, int, int]] = set()
        for n, (example, prediction) in enumerate(zip(examples, predictions, strict=True)):
            if example.entities is not None:
                characters = example.sentence.characters
                gold |= {(names[k], n, *characters(a, b)) for k, a, b in example.entities}
                predicted |= {(e["type"], n, e["start"], e["end"]) for e in prediction["entities"]}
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
                    "score": float(tagged.probabilities[first:after].mean()),
                }
            )
        prediction: Prediction = {"text": sentence.text, "entities": listed}
        if sentence.came_as_words:
            prediction |= {"words": sentence.words, "tags": self._scheme.tags(found, len(sentence))}
        return prediction
