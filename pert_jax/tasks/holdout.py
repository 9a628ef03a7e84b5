"""Chooses the examples to evaluate on when the user gave none."""

import collections
import hashlib
from collections.abc import Sequence

_SHARE = 0.1
_MOST = 2000


def held_out(groups: Sequence[str]) -> set[str]:
    """Whole groups that together hold about a tenth of the examples, given each one's group.

    The choice depends on the groups alone, not on their order. At least one is left to train on.
    """
    sizes = collections.Counter(groups)
    if len(sizes) < 2:
        return set()
    wanted = min(max(1, round(_SHARE * len(groups))), _MOST)
    chosen, count = set(), 0
    for group in sorted(sizes, key=lambda g: hashlib.sha256(g.encode(errors="replace")).digest()):
        if count < wanted and count + sizes[group] <= 1.25 * wanted:
            chosen.add(group)
            count += sizes[group]
    if count < wanted / 2 and len(chosen) < len(sizes) - 1:  # The groups are few and large.
        chosen.add(min(sizes.keys() - chosen, key=lambda group: (sizes[group], group)))
    return chosen
