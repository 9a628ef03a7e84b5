"""Reads sentences with their entities, given as tags or as character offsets."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pert_jax.errors import InputError
from pert_jax.finetuning import labels as label_sets
from pert_jax.finetuning.columns import Split, collect, column_names, id_of
from pert_jax.finetuning.ner import offsets, schemes
from pert_jax.finetuning.tagging import files
from pert_jax.finetuning.tagging.sentence import Sentence
from pert_jax.finetuning.unusable import Limit, Tally
from pert_jax.reading import tables
from pert_jax.reading.list_cells import printed_list
from pert_jax.settings.finetuning import TaskOptions

_ENTITIES = ("entities", "spans", "label", "labels")


@dataclasses.dataclass(frozen=True)
class Annotated:
    sentence: Sentence
    entities: tuple[schemes.Entity, ...] | None = None
    letters: frozenset[str] = frozenset()  # Those that its tags began with: they tell the scheme.
    id: str | None = dataclasses.field(default=None, compare=False)

    def __str__(self) -> str:
        sentence = self.sentence
        spans = (
            (kind, sentence.characters(start, end)) for kind, start, end in self.entities or ()
        )
        found = "".join(f", with {kind} {sentence.text[a:b]!r}" for kind, (a, b) in spans)
        return f"{sentence.text[:80]!r}{found}"


def read(source: tables.Source, options: TaskOptions, split: Split) -> Sequence[Annotated]:
    untagged = Tally()
    if source.has_records or files.has_sentence_rows(source):
        named = (options.text_column, options.label_column)
        rows = tables.read_rows(
            source, (*filter(None, named), *files.WORDS, *_ENTITIES, *files.TAGS)
        )
        if rows is None:
            raise tables.no_header(source, "text_a\tlabel")
        examples = _from_rows(rows, options, split, untagged)
    elif files.is_conll(source):
        examples = collect(map(_from_tags, files.read_conll(source, options, split)), split)
    elif split != "predict":
        examples = list(map(_from_tags, files.read_conll(source, options, "train")))
    elif rows := tables.read_rows(source, column_names(options.text_column, files.TEXTS, split)):
        examples = _from_rows(rows, options, split, untagged)
    else:
        return collect((Annotated(Sentence.from_text(line)) for line in source.lines), split)
    unlabelled = sum(example.entities is None for example in examples)
    if split == "train" and examples and unlabelled == len(examples):
        raise InputError(
            f'{source.name} has no "tags" or "entities". Add them, or set '
            f"{tables.flag('label_column')}."
        )
    if unlabelled < len(examples):  # A test set may have no tags at all.
        limit = Limit(len(examples), options.max_unusable_rate, split)
        fix = "Tag them, give an empty list to those that hold no entity"
        limit.check(untagged, "sentences have no tags", "neither trained on nor scored", fix)
    return _with_one_spelling(examples) if split == "train" else examples


def _with_one_spelling(examples: Sequence[Annotated]) -> Sequence[Annotated]:
    counts = label_sets.counted([kind for kind, _, _ in e.entities or ()] for e in examples)
    if not (names := label_sets.merged_spellings(counts)):
        return examples
    renamed = (
        e.entities and tuple((names.get(k, k), a, b) for k, a, b in e.entities) for e in examples
    )
    return [dataclasses.replace(e, entities=x) for e, x in zip(examples, renamed, strict=True)]


def _from_tags(words: files.Words) -> Annotated:
    if words.tags is None:
        return Annotated(words.sentence)
    letters = frozenset(tag[0] for tag in set(words.tags))
    return Annotated(words.sentence, tuple(schemes.entities(words.tags)), letters)


def _from_rows(
    rows: Sequence[tables.Row], options: TaskOptions, split: Split, untagged: Tally
) -> Sequence[Annotated]:
    doubts, cut, count = offsets.Doubts(), Tally(), 0

    def from_row(row: tables.Row) -> Annotated:
        nonlocal count
        example = _annotated(row, options, split, doubts)
        sentence = example.sentence
        if example.entities is None:
            untagged.add(row.where)
        for _, first, after in () if sentence.came_as_words else example.entities or ():
            span, count = sentence.characters(first, after), count + 1
            if offsets.cuts_a_word(sentence.text, span):
                cut.add(f"{sentence.text[slice(*span)]!r} at {row.where}")
        return dataclasses.replace(example, id=id_of(row))

    examples = collect(map(from_row, rows), split)
    doubts.check()
    fix = "Count characters from 0, not bytes, with the end just past the last one"
    limit = Limit(count, options.max_unusable_rate, split)
    limit.check(cut, "entities start or end inside a word", "read as they are", fix)
    return examples


def _annotated(
    row: tables.Row, options: TaskOptions, split: Split, doubts: offsets.Doubts
) -> Annotated:
    words = files.read_record(row, options, split)
    given = row.get(column_names(options.label_column, _ENTITIES, split))
    if isinstance(given, str) and given.startswith("["):
        given = printed_list(given, row.where)
    if isinstance(given, dict):
        given = _from_cluener(given, row.where)
    if words.tags is not None or words.sentence.came_as_words or not isinstance(given, list):
        return _from_tags(words)
    text = words.sentence.text
    spans = [_span(item, text, row.where, options.offsets, doubts) for item in given]
    spans.sort(key=lambda span: span[1:])
    sentence = Sentence.from_text(text, {edge for _, *edges in spans for edge in edges})
    found: list[schemes.Entity] = []
    for kind, start, end in spans:
        if found and sentence.word_at(start) < found[-1][2]:
            raise InputError(
                f"{row.where}: {text[start:end]!r} overlaps another entity, and a word has only "
                "one tag. Keep one of them."
            )
        found.append((kind, sentence.word_at(start), sentence.word_at(end)))
    return Annotated(sentence, tuple(found))


def _from_cluener(by_type: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """{type: {text: [[first, last], ...]}}, where `last` is the last character itself."""
    try:
        return [
            {"type": kind, "text": text, "start": first, "end": last + 1}
            for kind, by_text in by_type.items()
            for text, places in by_text.items()
            for first, last in places
        ]
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f'{where}: its entities are not a list. Write [{{"type", "start", "end"}}, ...].'
        ) from None


def _span(
    item: Any, text: str, where: str, unit: str, doubts: offsets.Doubts
) -> tuple[str, int, int]:
    start = end = kind = quoted = None
    if isinstance(item, dict):
        entity = tables.Row(where, item)
        start, end = entity.get(["start", "start_offset"]), entity.get(["end", "end_offset"])
        kind, quoted = entity.get(["type", "label", "labels"]), entity.get(["text"])
        kind = kind[0] if isinstance(kind, list) and len(kind) == 1 else kind  # Label Studio
    elif isinstance(item, list | tuple) and len(item) == 3:
        start, end, kind = item
    if isinstance(start, int) and isinstance(end, int) and isinstance(kind, str):
        # An entity that quotes its own text shows what its offsets count.
        if quoted != text[start:end] and (quoted is not None or unit == "utf16"):
            start, end = offsets.from_utf16(text, (start, end))
        elif quoted is None and not unit:
            doubts.add(text, (start, end), where)
        is_inside = 0 <= start < end <= len(text) and text[start:end].strip()
        if is_inside and quoted in (None, text[start:end]):
            return kind.strip(), start, end
        doubts.check()
    raise InputError(
        f'{where}: {item!s:.200} is not an entity of this text. Write {{"type", "start", "end"}}, '
        "counting characters from 0, with the end just past the last one."
    )
