"""What every task does with the names of its labels: counts, compares and matches them."""

import collections
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from pert_jax.errors import InputError
from pert_jax.reading.formats import listed
from pert_jax.reading.records import ClassName
from pert_jax.runtime.console import say, table

Counts = collections.Counter[str]
_MOST_SHOWN = 15


def counted(every: Iterable[Iterable[str] | None]) -> Counts:
    """`every` has each example's labels, or None for an unlabelled one."""
    return collections.Counter(label for labels in every for label in labels or ())


def describe(by_split: Mapping[str, Counts]) -> None:
    """Shows the counts, and the labels that the first split, the training data, lacks."""
    train, *others = by_split.values()
    every = sum(by_split.values(), Counts())
    rows = [
        [label, *(f"{counts[label]:,}" for counts in by_split.values())]
        for label, _ in every.most_common(_MOST_SHOWN)
    ]
    more = f"\nand {len(every) - len(rows):,} more labels" if len(every) > len(rows) else ""
    say(table([["label", *by_split], *rows]) + more)
    spellings = _by_spelling(train)
    for split, counts in zip(list(by_split)[1:], others, strict=True):
        if unseen := sorted(label for label in counts if _plain(label) not in spellings):
            say(
                f"No training example has the {split} labels {listed(map(repr, unseen))}, so they "
                "count as wrong."
            )


def merged_spellings(every: Iterable[Iterable[str] | None]) -> dict[str, str]:
    """Maps each rarer spelling of a training label to the commonest one."""
    counts, usual, renamed = counted(every), dict[str, str](), {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        # A data set that declares its classes means each of them.
        name = label if isinstance(label, ClassName) else usual.setdefault(_spelling(label), label)
        if name != label:
            renamed[label] = name
    if renamed:
        pairs = (f"{a!r} is {b!r}" for a, b in renamed.items())
        say(f"Labels that are spelt nearly alike are one: {listed(pairs)}.")
    return renamed


def for_head(found: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """Returns a new model's labels. If a `known` head has them all, its order is kept."""
    if set(found) <= set(known):
        return tuple(known)
    ours = {label.casefold(): label for label in found}
    theirs = [label.casefold() for label in known]
    if len(ours) == len(found) and len(set(theirs)) == len(known) and ours.keys() <= set(theirs):
        return tuple(ours.get(label.casefold(), label) for label in known)
    return tuple(found)


def match(
    counts: Counts, known: Sequence[str], note: Callable[[str], None], by_index: bool = True
) -> dict[str, str]:
    """Returns the model's name for each of a file's labels. One that it lacks keeps its own."""
    spellings, names = _by_spelling(known), {label: label for label in counts.keys() & set(known)}
    for label in counts.keys() - names.keys():
        if len(alike := spellings.get(_plain(label), [])) == 1:
            names[label] = alike[0]
    how = "spelling"
    if not names and by_index:
        numbered = {x: known[n] for x in counts if (n := _index(x)) is not None and n < len(known)}
        if are_unnamed(known) or len(numbered) == len(counts):
            names, how = numbered, "index"
    if counts and not names:
        raise InputError(
            f"None of the file's labels ({listed(map(repr, sorted(counts)))}) is one of the "
            f"model's ({listed(map(repr, known))}). Rename them, or name the labels' column with "
            "--config.data.label_column (--label_column for predict)."
        )
    if renamed := [f"{a!r} is {b!r}" for a, b in sorted(names.items()) if a != b]:
        note(f"Labels are matched to the model's by {how}: {listed(renamed)}.")
    if unseen := sorted(counts.keys() - names.keys()):
        note(
            f"The model lacks the labels {unseen[:10]}, so their "
            f"{sum(counts[x] for x in unseen):,} uses count as wrong. It has {list(known[:20])}."
        )
    return {label: names.get(label, label) for label in counts}


def are_unnamed(known: Collection[str]) -> bool:
    """transformers calls class 0 "LABEL_0" when it was given no names."""
    return bool(known) and all(re.fullmatch(r"LABEL_\d+", label) for label in known)


def _index(label: str) -> int | None:
    if isinstance(label, ClassName):
        return label.number
    digits = label.removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 9 else None


def _spelling(label: str) -> str:
    spaced = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    text = "".join(filter(str.isprintable, spaced))
    return text.removesuffix(".0").rstrip(".") or text


def _plain(label: str) -> str:
    """Training keeps "01" and "1" apart, as codes, but a model with one of them matches both."""
    return _spelling(label).lstrip("0")


def _by_spelling(labels: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for label in labels:
        groups.setdefault(_plain(label), []).append(label)
    return groups
