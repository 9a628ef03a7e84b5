"""Chooses the examples to evaluate on when the user gave none."""

import collections
import hashlib
import math
from collections.abc import Sequence
from typing import Any

from pert_jax.errors import InputError

_SHARE = 0.1
_MOST = 2000
_FEWEST = 5  # A rarer class needs all its examples for training.


def split(
    examples: Sequence[Any], groups: Sequence[str], labels: Sequence[Sequence[str] | None] = ()
) -> tuple[list[Any], list[Any]]:
    """Returns training and dev examples with no group in common, stratified by any `labels`."""
    chosen = (any(labels) and _stratified(groups, labels)) or held_out(groups)
    if not chosen:
        raise InputError(
            "The training data has too few distinct texts to hold some out. "
            "Add more, or set --config.data.eval."
        )
    train = [e for e, group in zip(examples, groups, strict=True) if group not in chosen]
    return train, [e for e, group in zip(examples, groups, strict=True) if group in chosen]


def _stratified(groups: Sequence[str], labels: Sequence[Sequence[str] | None]) -> set[str]:
    """A group belongs to its rarest label."""
    counts = collections.Counter(label for each in labels for label in each or ())
    rarest: dict[str, tuple[float, str]] = {}
    for group, each in zip(groups, labels, strict=True):
        # Rows with no class form a stratum, and unlabelled rows form another.
        found = [(counts[x], x) for x in each or ()] or [(len(groups) + 1 + (each is None), "")]
        rarest[group] = min(*found, rarest.get(group, (math.inf, "")))
    strata = collections.defaultdict(list)
    for group in groups:
        strata[rarest[group]].append(group)
    share = min(_SHARE, _MOST / len(groups))
    large = (each for each in strata.values() if len(each) >= _FEWEST)
    return {group for each in large for group in held_out(each, share)}


def held_out(groups: Sequence[str], share: float = _SHARE) -> set[str]:
    """Returns whole groups that hold about a tenth of the examples, given each one's group.

    The choice depends on the groups alone, not on their order. At least one is left to train on.
    """
    sizes = collections.Counter(groups)
    if len(sizes) < 2:
        return set()
    wanted = min(max(1, round(share * len(groups))), _MOST)
    chosen, count = set(), 0
    for group in sorted(sizes, key=lambda g: hashlib.sha256(g.encode(errors="replace")).digest()):
        if count < wanted and count + sizes[group] <= 1.25 * wanted:
            chosen.add(group)
            count += sizes[group]
    if count < wanted / 2 and len(chosen) < len(sizes) - 1:  # The groups are few and large.
        chosen.add(min(sizes.keys() - chosen, key=lambda group: (sizes[group], group)))
    return chosen
