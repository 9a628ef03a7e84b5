"""Entities as tags and back, in BIO, BIOES, BMES and BILOU."""

import functools
from collections.abc import Iterable, Sequence

from pert_jax.finetuning.tag_files import TAG

Entity = tuple[str, int, int]  # Its type, its first word, and the word after its last
OUTSIDE = "O"
_SYNONYMS = {"M": "I", "L": "E", "U": "S"}


@functools.cache
def parse(tag: str) -> tuple[str, str]:
    """Returns a tag's role (O, B, I, E or S) and type. A label with no role is read as I."""
    match = TAG.fullmatch(tag)
    if not match:
        return "I", tag
    return _SYNONYMS.get(tag[0], tag[0]), match[2] or ""


def entities(tags: Sequence[str]) -> list[Entity]:
    """Reads tags as conlleval does: an I or E that continues nothing starts an entity."""
    found: list[Entity] = []
    open_type = None
    for index, (role, kind) in enumerate(map(parse, tags)):
        if role in "IE" and kind.casefold() == open_type:
            found[-1] = (found[-1][0], found[-1][1], index + 1)
        elif role != OUTSIDE:
            found.append((kind, index, index + 1))
        open_type = kind.casefold() if role in "BI" else None
    return found


def complete_labels(letters: Iterable[str], types: Iterable[str]) -> tuple[str, ...]:
    """Returns every tag of the scheme that uses `letters`, so that any entity can be written."""
    seen, roles = set(letters), "BI"
    if seen & set("MESLU"):
        roles = "BMES" if "M" in seen else "BILU" if seen & set("LU") else "BIES"
    tags = (f"{role}-{kind}" if kind else role for kind in sorted(set(types)) for role in roles)
    return (OUTSIDE, *tags)


class Scheme:
    """The way of tagging that a model's labels imply."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._names = {parse(label): label for label in labels}
        self.types = {kind for role, kind in self._names if role != OUTSIDE}

    def tags(self, found: Iterable[Entity], length: int) -> list[str]:
        tags = [OUTSIDE] * length
        for kind, start, end in found:
            if end - start == 1:
                tags[start] = self._name("SBI", kind)
            elif end > start:
                inner = [self._name("I", kind)] * (end - start - 2)
                tags[start:end] = [self._name("BI", kind), *inner, self._name("EI", kind)]
        return tags

    def may_follow(self, before: str | None, after: str | None) -> bool:
        (role, kind), (next_role, next_kind) = parse(before or OUTSIDE), parse(after or OUTSIDE)
        if role in "BI" and next_role in "IE" and kind == next_kind:
            return True
        left_open = role in "BI" and ("E", kind) in self._names
        starts_inside = next_role in "IE" and ("B", next_kind) in self._names
        return not left_open and not starts_inside

    def _name(self, roles: str, kind: str) -> str:
        """Returns the label of the first of `roles` that the model has."""
        names = (self._names[role, kind] for role in roles if (role, kind) in self._names)
        return next(names, f"{roles[0]}-{kind}")
