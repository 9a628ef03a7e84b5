"""Features, corrections and scores for word order recovery."""

import functools
import itertools
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy

from pert_jax.errors import InputError
from pert_jax.finetuning import holdout
from pert_jax.finetuning.scores import fraction, set_scores
from pert_jax.finetuning.tagging import Alignment, Sentence, TaggingTask
from pert_jax.finetuning.task import IGNORED, Examples, Feature, Features, Logits, Predictions
from pert_jax.finetuning.task_files import Split
from pert_jax.finetuning.word_order import files, generate, swaps
from pert_jax.finetuning.word_order.generate import Correct, Example, with_fixed_swaps
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.training.metrics import Scores

_FEW_DOCUMENTS = 10


class WordOrder(TaggingTask):
    name = "word_order"
    own_keys = (
        *("data.stride", "data.tag_names", "data.errors"),
        *("data.threshold", "data.order_heads"),
    )

    def read(self, source: str, options: TaskOptions, split: Split) -> Examples:
        return files.read(source, options, split)

    def from_input(self, number: int, value: Any) -> swaps.Shuffled | None:
        sentence = Sentence.from_input(value)
        return None if sentence is None else swaps.Shuffled(sentence)

    def text_of(self, example: Example) -> str:
        if isinstance(example, Correct):
            return example.text
        return example.corrected or example.sentence.text

    def is_labelled(self, example: Example) -> bool:
        return isinstance(example, Correct) or example.corrected is not None

    def shown_input(self, example: Example, names: Mapping[str, str]) -> dict[str, Any]:
        """The prediction itself has the text."""
        return {"gold": example.text if isinstance(example, Correct) else example.corrected}

    def find_labels(self, examples: Examples, known: tuple[str, ...]) -> tuple[str, ...]:
        labels = (*swaps.LABELS, swaps.GAP) if any(map(_may_have_gap, examples)) else swaps.LABELS
        return known if set(labels) <= set(known) <= {*labels, swaps.GAP} else labels

    def hold_out(self, examples: Examples, stratify: bool) -> tuple[Examples, Examples]:
        groups = [str(each.document) for each in examples if isinstance(each, Correct)]
        # A few documents cannot give a tenth, so their sentences, all distinct, are split instead.
        if len(groups) < len(examples) or len(set(groups)) < _FEW_DOCUMENTS:
            groups = list(map(self.text_of, examples))
        train, held = holdout.split(examples, groups)
        return train, with_fixed_swaps(held)

    def epochs(self, examples: Examples) -> Callable[[int, int], Features]:
        """Correct text gets new swaps in each epoch."""
        if not all(isinstance(example, Correct) for example in examples):
            return super().epochs(examples)
        # The fingerprint and the first steps read the same epoch.
        return functools.lru_cache(1)(functools.partial(self._with_new_swaps, examples))

    def _with_new_swaps(self, examples: Examples, seed: int, epoch: int) -> Features:
        rng = random.Random(f"{seed} {epoch}")
        features = self.features([example.shuffled(rng) for example in examples])
        # A swap can change the number of tokens. One window per sentence keeps the epochs equal.
        groups = (list(g) for _, g in itertools.groupby(features, lambda window: window.example))
        return [group[0] if len(group) == 1 else self._with_swap(group, rng) for group in groups]

    def _with_swap(self, windows: Features, rng: random.Random) -> Feature:
        """Returns one of the windows that hold most of the swap."""
        outside = IGNORED, self.label_index["O"]
        counts = np.array([np.isin(each.targets, outside, invert=True).sum() for each in windows])
        return rng.choice(list(itertools.compress(windows, counts == counts.max())))

    def may_follow(self, before: str | None, after: str | None) -> bool:
        return swaps.may_follow(before, after)

    def window_breaks(self, sentence: Sentence) -> list[int]:
        return generate.breaks(sentence)

    def gold_tags(self, example: swaps.Shuffled, alignment: Alignment) -> list[str] | None:
        if example.swaps is None:
            return None
        return swaps.to_tags((alignment.visible(*x) for x in example.swaps), len(alignment.words))

    def features(self, examples: Examples) -> Features:
        if set(self.labels) - {swaps.GAP} != set(swaps.LABELS):
            raise InputError(
                f"Word order needs the labels O, B, I and E, and this model has "
                f"{', '.join(self.labels)}. Use a model that was fine-tuned on word_order."
            )
        return super().features(with_fixed_swaps(examples))

    def decode(self, examples: Examples, features: Features, logits: Logits) -> Predictions:
        bias = scipy.special.logit(self.options.threshold) * np.equal(self.labels, "O")
        return super().decode(with_fixed_swaps(examples), features, [x + bias for x in logits])

    def prediction_from(
        self, sentence: Sentence, alignment: Alignment, tags: list[str], probabilities: np.ndarray
    ) -> dict[str, Any]:
        text, found, listed = sentence.text, [], []
        for first, gap, second, after in map(swaps.edges, swaps.from_tags(tags)):
            left = alignment.word_span(first, gap)
            swap = (*(left if gap < second else left[:1]), *alignment.word_span(second, after))
            start, middle, end = _offsets(sentence, swap)
            found.append(swap)
            listed.append(
                {
                    "first": text[start : sentence.characters(*swap[:2])[1]],
                    "second": text[middle:end],
                    "start": start,
                    "middle": middle,
                    "end": end,
                    "score": float(probabilities[first:after].mean()),
                }
            )
        prediction = {"text": text, "corrected": swaps.apply(sentence, found), "swaps": listed}
        if sentence.came_as_words:
            prediction |= {"words": sentence.words, "tags": swaps.to_tags(found, len(sentence))}
        return prediction

    def score(self, examples: Examples, predictions: Predictions) -> Scores:
        gold, predicted = set[tuple](), set[tuple]()
        repaired, changed, changes = [], [], []
        shuffled = map(generate.with_fixed_swap, examples)
        for n, (example, ours) in enumerate(zip(shuffled, predictions, strict=True)):
            if example.corrected is None:
                continue
            is_right = _letters(ours["corrected"]) == _letters(example.corrected)
            if ours["corrected"] != ours["text"]:
                changes.append(is_right)
            if example.swaps == ():
                changed.append(not is_right)
            else:
                repaired.append(is_right)
            if example.swaps is not None:
                gold |= {(n, *_offsets(example.sentence, swap)) for swap in example.swaps}
                predicted |= {(n, s["start"], s["middle"], s["end"]) for s in ours.get("swaps", ())}
        if not repaired and not changed:
            return {}
        return set_scores(gold, predicted) | {
            "repaired": fraction(sum(repaired), len(repaired)),
            "rightly_changed": fraction(sum(changes), len(changes)),
            "wrongly_changed": fraction(sum(changed), len(changed)),
        }

    def failure(self, examples: Examples, predictions: Predictions, scores: Scores) -> str:
        has_errors = any(each.swaps != () for each in with_fixed_swaps(examples))
        is_useless = has_errors and not (scores.get("f1", 1) or scores.get("repaired"))
        return f"it repairs none of the {len(examples):,} dev sentences" if is_useless else ""


def _may_have_gap(example: Example) -> bool:
    if isinstance(example, Correct):
        return example.is_natural
    return any(swap[1] < swap[-2] for swap in example.swaps or ())


def _offsets(sentence: Sentence, swap: swaps.Swap) -> tuple[int, int, int]:
    return int(sentence.bounds[swap[0], 0]), *sentence.characters(*swap[-2:])


def _letters(text: str) -> str:
    """A swap cannot put a capital or a space right, so neither counts."""
    return "".join(text.casefold().split())
