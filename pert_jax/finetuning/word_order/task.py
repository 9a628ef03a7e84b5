"""Features, corrections and scores for word order recovery."""

import functools
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from pert_jax.errors import InputError
from pert_jax.finetuning import holdout, scores
from pert_jax.finetuning.columns import Split
from pert_jax.finetuning.tagging.sentence import Sentence
from pert_jax.finetuning.tagging.tagger import Alignment, Tagged, Tagger, Window
from pert_jax.finetuning.task import IGNORED, Feature, Prediction, Task
from pert_jax.finetuning.word_order import files, generate, swaps
from pert_jax.finetuning.word_order.generate import Correct, Example, with_fixed_swaps
from pert_jax.settings.finetuning import TaskOptions

_FEW_DOCUMENTS = 10


class WordOrder(Task):
    name = "word_order"
    own_keys = (
        "data.stride",
        "data.tag_names",
        "data.errors",
        "data.threshold",
        "data.order_heads",
    )
    input_forms = "a string or a list of words"
    longest_window = 512

    def read(self, source: str, options: TaskOptions, split: Split) -> Sequence[Example]:
        return files.read(source, options, split)

    def from_input(self, number: int, value: Any) -> swaps.Shuffled | None:
        sentence = Sentence.from_input(value)
        return None if sentence is None else swaps.Shuffled(sentence)

    def text_of(self, example: Example) -> str:
        return (
            example.text
            if isinstance(example, Correct)
            else example.corrected or example.sentence.text
        )

    def is_labelled(self, example: Example) -> bool:
        return isinstance(example, Correct) or example.corrected is not None

    def failure(
        self,
        examples: Sequence[Example],
        predictions: Sequence[Prediction],
        found: dict[str, float],
    ) -> str:
        has_errors = any(each.swaps != () for each in with_fixed_swaps(examples))
        is_useless = has_errors and not (found.get("f1", 1) or found.get("repaired"))
        return f"it repairs none of the {len(examples):,} dev sentences" if is_useless else ""

    def shown_input(self, example: Example, names: Mapping[str, str]) -> dict[str, Any]:
        gold = example.text if isinstance(example, Correct) else example.corrected
        return {} if gold is None else {"gold": gold}  # The prediction has the text.

    def find_labels(self, examples: Sequence[Example], known: tuple[str, ...]) -> tuple[str, ...]:
        labels = (*swaps.LABELS, swaps.GAP) if any(map(_may_have_gap, examples)) else swaps.LABELS
        return known if set(labels) <= set(known) <= {*labels, swaps.GAP} else labels

    def hold_out(
        self, examples: Sequence[Example], stratify: bool
    ) -> tuple[Sequence[Example], Sequence[Example]]:
        groups = [str(each.document) for each in examples if isinstance(each, Correct)]
        # A few documents cannot give a tenth, so their sentences, all distinct, are split instead.
        if len(groups) < len(examples) or len(set(groups)) < _FEW_DOCUMENTS:
            groups = list(map(self.text_of, examples))
        train, held = holdout.split(examples, groups)
        return train, with_fixed_swaps(held)

    def epochs(self, examples: Sequence[Example]) -> Callable[[int, int], Sequence[Feature]]:
        """Correct text gets new swaps in each epoch."""
        if not all(isinstance(example, Correct) for example in examples):
            return super().epochs(examples)
        # The fingerprint and the first steps read the same epoch.
        return functools.lru_cache(1)(functools.partial(self._with_new_swaps, examples))

    @functools.cached_property
    def _tagger(self) -> Tagger:
        if set(self.labels) - {swaps.GAP} != set(swaps.LABELS):
            raise InputError(
                f"Word order needs the labels O, B, I and E, and this model has "
                f"{', '.join(self.labels)}. Use a model that was fine-tuned on word_order."
            )
        stride = self.options.stride
        return Tagger(self.tokenizer, self.seq_len, stride, self.labels, swaps.may_follow)

    def _with_new_swaps(self, examples: Sequence[Any], seed: int, epoch: int) -> list[Window]:
        rng = random.Random(f"{seed} {epoch}")
        features = self.features([example.shuffled(rng) for example in examples])
        # A swap can change the number of tokens. One window per sentence keeps the epochs equal.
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
        doubt = scipy.special.logit(self.options.threshold) * np.equal(self.labels, "O")
        tagged = self._tagger.decode(len(examples), features, [each + doubt for each in logits])
        return list(map(_prediction, sentences, tagged))

    def score(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        gold: set[tuple[int, ...]] = set()
        predicted: set[tuple[int, ...]] = set()
        repaired, changed, changes = [], [], []
        for n, (example, ours) in enumerate(
            zip(map(generate.with_fixed_swap, examples), predictions, strict=True)
        ):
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
        return scores.set_scores(gold, predicted) | {
            "repaired": scores.fraction(sum(repaired), len(repaired)),
            "rightly_changed": scores.fraction(sum(changes), len(changes)),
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


def _may_have_gap(example: Example) -> bool:
    if isinstance(example, Correct):
        return example.is_natural
    return any(swap[1] < swap[-2] for swap in example.swaps or ())


def _prediction(sentence: Sentence, tagged: Tagged) -> Prediction:
    found, listed = [], []
    for first, gap, second, after in map(swaps.edges, swaps.from_tags(tagged.tags)):
        left = tagged.words(first, gap)
        swap = (*(left if gap < second else left[:1]), *tagged.words(second, after))
        start, middle, end = _offsets(sentence, swap)
        found.append(swap)
        listed.append(
            {
                "first": sentence.text[start : sentence.characters(*swap[:2])[1]],
                "second": sentence.text[middle:end],
                "start": start,
                "middle": middle,
                "end": end,
                "score": float(tagged.probabilities[first:after].mean()),
            }
        )
    prediction = {"text": sentence.text, "corrected": swaps.apply(sentence, found), "swaps": listed}
    if sentence.came_as_words:
        prediction |= {"words": sentence.words, "tags": swaps.to_tags(found, len(sentence))}
    return prediction


def _offsets(sentence: Sentence, swap: swaps.Swap) -> tuple[int, int, int]:
    return int(sentence.bounds[swap[0], 0]), *sentence.characters(*swap[-2:])


def _letters(text: str) -> str:
    """A swap cannot put a capital or a space right, so neither counts."""
    return "".join(text.casefold().split())
