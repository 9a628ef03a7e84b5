"""Features, predictions and scores for named entities."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from pert_jax.errors import InputError
from pert_jax.finetuning import labels as label_sets
from pert_jax.finetuning.ner import files, schemes
from pert_jax.finetuning.ner.files import Annotated
from pert_jax.finetuning.scores import set_scores
from pert_jax.finetuning.tagging import Alignment, Sentence, TaggingTask
from pert_jax.finetuning.task import Prediction, Predictions
from pert_jax.finetuning.task_files import Split, read_file
from pert_jax.reading import tables
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.metrics import Scores

Sentences = Sequence[Annotated]


class Entities(TaggingTask):
    name = "ner"
    own_keys = ("data.stride", "data.tag_names", "data.offsets")

    def read(self, source: str, options: TaskOptions, split: Split) -> Sentences:
        return read_file(files.read, source, options, split)

    def from_input(self, number: int, value: Any) -> Annotated | None:
        sentence = Sentence.from_input(value)
        return None if sentence is None else Annotated(sentence)

    def text_of(self, example: Annotated) -> str:
        return example.sentence.text

    def is_labelled(self, example: Annotated) -> bool:
        return example.entities is not None

    def labels_of(self, example: Annotated) -> Sequence[str] | None:
        return None if example.entities is None else [kind for kind, _, _ in example.entities]

    def find_labels(self, examples: Sentences, known: tuple[str, ...]) -> tuple[str, ...]:
        if not (types := label_sets.counted(map(self.labels_of, examples))):
            raise InputError("The training sentences hold no entity. Tag some, as B-PER I-PER.")
        labels = schemes.complete_labels((c for each in examples for c in each.letters), types)
        return label_sets.for_head(labels, known)

    def bind(
        self, tokenizer: Tokenizer, seq_len: int, labels: tuple[str, ...], options: TaskOptions
    ) -> Self:
        given = tuple(name.strip() for name in options.tag_names.split(","))
        is_naming = label_sets.are_unnamed(labels) and len(given) == len(labels)
        return super().bind(tokenizer, seq_len, given if is_naming else labels, options)

    def matched_label_names(self, examples: Sentences) -> dict[str, str]:
        counts = label_sets.counted(map(self.labels_of, examples))
        if counts and label_sets.are_unnamed(self.labels):
            raise InputError(
                f"The model's {len(self.labels)} tags have no names. Give them in order with "
                f"{tables.flag('tag_names')}, as in O,B-PER,I-PER."
            )
        return label_sets.match(counts, sorted(self._scheme.types), self.say_once, by_index=False)

    def shown_input(self, example: Annotated, names: Mapping[str, str]) -> dict[str, Any]:
        text = example.sentence.text
        gold = [_entity(text, names.get(kind, kind), a, b) for kind, a, b in example.mentions()]
        return {"id": example.id, "text": text, "gold": gold if self.is_labelled(example) else None}

    @functools.cached_property
    def _scheme(self) -> schemes.Scheme:
        return schemes.Scheme(self.labels)

    def may_follow(self, before: str | None, after: str | None) -> bool:
        return self._scheme.may_follow(before, after)

    def gold_tags(self, example: Annotated, alignment: Alignment) -> list[str] | None:
        if example.entities is None:
            return None
        edges = ((kind, alignment.visible(start, end)) for kind, start, end in example.entities)
        return self._scheme.tags([(k, a, b) for k, (a, b) in edges], len(alignment.words))

    def prediction_from(
        self, sentence: Sentence, alignment: Alignment, tags: list[str], probabilities: np.ndarray
    ) -> Prediction:
        found, listed = [], []
        for kind, first, after in schemes.entities(tags):
            words = alignment.word_span(first, after)
            found.append((kind, *words))
            entity = _entity(sentence.text, kind, *sentence.characters(*words))
            listed.append(entity | {"score": float(probabilities[first:after].mean())})
        prediction: Prediction = {"text": sentence.text, "entities": listed}
        if sentence.came_as_words:
            prediction |= {"words": sentence.words, "tags": self._scheme.tags(found, len(sentence))}
        return prediction

    def score(self, examples: Sentences, predictions: Predictions) -> Scores:
        if not any(map(self.is_labelled, examples)):
            return {}
        names = self.matched_label_names(examples)
        gold, predicted = set[tuple](), set[tuple]()
        for n, (example, prediction) in enumerate(zip(examples, predictions, strict=True)):
            if example.entities is not None:
                gold |= {(names[kind], n, start, end) for kind, start, end in example.mentions()}
                predicted |= {(e["type"], n, e["start"], e["end"]) for e in prediction["entities"]}
        results = set_scores(gold, predicted)
        for kind in sorted({entity[0] for entity in gold | predicted} - {""}):
            of_kind = ({e for e in found if e[0] == kind} for found in (gold, predicted))
            results |= {f"{key}/{kind}": v for key, v in set_scores(*of_kind).items()}
        return results

    def failure(self, examples: Sentences, predictions: Predictions, scores: Scores) -> str:
        count = sum(len(each.entities or ()) for each in examples)
        is_useless = count and not scores.get("f1", 1)
        return f"it finds no entity of the {count:,} in the dev sentences" if is_useless else ""


def _entity(text: str, kind: str, start: int, end: int) -> dict[str, Any]:
    return {"type": kind, "text": text[start:end], "start": start, "end": end}
