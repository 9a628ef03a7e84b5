"""PerLM as plain Python loops. Given the same random numbers, the pipeline must agree exactly."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import erf, log_softmax

RATE, KEEP, SPAN_WEIGHTS = 0.15, 0.1, (0.4, 0.3, 0.2, 0.1)


class Draws(NamedTuple):
    """Four streams of uniform numbers, which the examples of one sequence share."""

    span_length: Iterator[float]
    span_order: Iterator[float]
    keep: Iterator[float]
    slot_order: Iterator[float]


class Example(NamedTuple):
    length: int  # With its special tokens
    texts: list  # One or two. A text is a list of words, and a word is a list of positions.


def corrupt(ids, examples, draws):
    """Returns the ids that the model is shown, and each selected slot's target."""
    shown, targets, starts = list(ids), {}, span_starts(draws.span_length)
    for example in examples:
        slots = select(example, starts, draws.span_order)
        targets |= shuffle(slots, draws)
    for slot, target in targets.items():
        shown[target] = ids[slot]  # The target is where the slot's own token has gone.
    return shown, targets


def select(example, starts_span, order_draws):
    """Returns the positions of whole words, taken span by span in a random order, up to 15%."""
    spans = []
    for text in example.texts:
        for number, word in enumerate(text):
            if next(starts_span) or number == 0:
                spans.append([])
            spans[-1].append(word)
    spans = in_random_order(spans, [next(order_draws) for _ in spans])
    selected, budget = [], math.floor(RATE * example.length + 1e-9)
    for word in itertools.chain(*spans):
        if len(selected) + len(word) > budget:
            break
        selected += word
    return sorted(selected)


def span_starts(draws):
    """Yields, for one word after another, whether a span of 1 to 4 words starts at it."""
    for draw in draws:
        words = 1 + sum(draw >= edge for edge in itertools.accumulate(SPAN_WEIGHTS[:-1]))
        yield from [True] + [False] * (words - 1)


def shuffle(slots, draws):
    """A tenth of the tokens stay. The others each move to the next slot of one random cycle."""
    targets, moving, keys = {}, [], []
    for slot in slots:
        keep_draw, order_draw = next(draws.keep), next(draws.slot_order)
        if keep_draw < KEEP:
            targets[slot] = slot
        else:
            moving.append(slot)
            keys.append(order_draw)
    cycle = in_random_order(moving, keys)
    return targets | dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))


def losses(hidden, targets, head):
    """Returns each slot's loss, from one example's [tokens, hidden] states."""
    found = []
    for slot, target in targets.items():
        x = hidden[slot] @ head["dense"]["kernel"] + head["dense"]["bias"]
        x = x * (1 + erf(x / math.sqrt(2))) / 2
        query = (x - x.mean()) / x.std() * head["norm"]["scale"] + head["norm"]["bias"]
        logits = hidden @ query + head["position_bias"][: len(hidden)]
        found.append(-log_softmax(logits)[target])
    return found


def in_random_order(items, draws):
    """The pipeline keeps 18 bits of each draw, and a tie keeps its order."""
    return [items[n] for n in np.argsort([int(x * 2**18) for x in draws], kind="stable")]


def examples_of(segment_ids, is_text, starts_word):
    """Takes a packed sequence apart."""
    examples = []
    for segment in range(1, segment_ids.max() + 1):
        positions, texts = np.flatnonzero(segment_ids == segment).tolist(), []
        for position in filter(is_text.__getitem__, positions):
            if not is_text[position - 1]:
                texts.append([])
            if starts_word[position]:
                texts[-1].append([])
            texts[-1][-1].append(position)
        examples.append(Example(len(positions), texts))
    return examples
