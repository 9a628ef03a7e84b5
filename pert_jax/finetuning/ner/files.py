"""Reads sentences with their entities, given as tags or as character offsets."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import regex

from pert_jax.errors import InputError
from pert_jax.finetuning import tag_files
from pert_jax.finetuning.labels import merged_spellings
from pert_jax.finetuning.ner import schemes
from pert_jax.finetuning.tagging import Sentence
from pert_jax.finetuning.task_files import NOT_USED, Fault, TaskFile, id_of
from pert_jax.reading import tables
from pert_jax.reading.list_cells import printed_list
from pert_jax.tokenization import boundaries

_ENTITIES = ("entities", "spans", "label", "labels")
_TWO_UNITS = re.compile("[\U00010000-\U0010ffff]")  # UTF-16 counts each of these twice.
_INSIDE_WORD = regex.compile(r"[\p{Latin}\p{Cyrillic}\p{Greek}]{2}")
_NO_TAGS = Fault("sentences have no tags", NOT_USED, "Tag them, with an empty list for no entity")
_CUT_WORD = Fault(
    "entities start or end inside a word",
    fix="Count characters from 0, not bytes, with the end just past the last one",
)


@dataclasses.dataclass(frozen=True)
class Annotated:
    sentence: Sentence
    entities: tuple[schemes.Entity, ...] | None = None
    letters: frozenset[str] = frozenset()  # Its tags' first letters tell the scheme.
    id: str | None = dataclasses.field(default=None, compare=False)

    def mentions(self) -> list[tuple[str, int, int]]:
        """Returns each entity's type, and its start and end in characters."""
        return [(kind, *self.sentence.characters(a, b)) for kind, a, b in self.entities or ()]

    def __str__(self) -> str:
        text = self.sentence.text
        found = "".join(f", with {kind} {text[a:b]!r}" for kind, a, b in self.mentions())
        return f"{text[:80]!r}{found}"


def read(file: TaskFile) -> Sequence[Annotated]:
    if file.has_records or tag_files.has_sentence_rows(file):
        if (rows := file.rows((*tag_files.WORDS, *_ENTITIES, *tag_files.TAGS))) is None:
            raise tables.no_header(file, "text_a\tlabel")
        examples = _from_rows(rows, file)
    elif (is_conll := tag_files.is_conll(file)) or not file.is_predicting:
        sentences = tag_files.read_conll(file, needs_tags=file.is_training or not is_conll)
        examples = file.collect(map(_from_tags, sentences))
    elif texts := tables.read_rows(file, file.names(file.options.text_column, tag_files.TEXTS)):
        examples = _from_rows(texts, file)
    else:
        return file.collect(Annotated(Sentence.from_text(line)) for line in file.lines)
    if any(example.entities is not None for example in examples):  # A test set may have none.
        file.report(_NO_TAGS, len(examples))
    elif file.is_training and examples:
        flag = tables.flag("label_column")
        raise InputError(f'{file.name} has no "tags" or "entities". Add them, or set {flag}.')
    return _with_one_spelling(examples) if file.is_training else examples


def _with_one_spelling(examples: Sequence[Annotated]) -> Sequence[Annotated]:
    if not (names := merged_spellings([x[0] for x in e.entities or ()] for e in examples)):
        return examples
    renamed = (
        e.entities and tuple((names.get(k, k), a, b) for k, a, b in e.entities) for e in examples
    )
    return [dataclasses.replace(e, entities=x) for e, x in zip(examples, renamed, strict=True)]


def _from_tags(words: tag_files.Words) -> Annotated:
    if words.tags is None:
        return Annotated(words.sentence)
    letters = frozenset(tag[0] for tag in set(words.tags))
    return Annotated(words.sentence, tuple(schemes.entities(words.tags)), letters)


def _from_rows(rows: Iterable[tables.Row], file: TaskFile) -> Sequence[Annotated]:
    offsets = _OffsetReader(file)

    def from_row(row: tables.Row) -> Annotated:
        words = tag_files.read_record(row, file)
        given = row.get(file.names(file.options.label_column, _ENTITIES))
        if isinstance(given, str) and given.startswith("["):
            given = printed_list(given, row.where)
        if isinstance(given, dict):
            given = _from_cluener(given, row.where)
        if words.tags is not None or words.sentence.came_as_words or not isinstance(given, list):
            example = _from_tags(words)
        else:
            example = offsets.annotate(words.sentence.text, given, row.where)
        if example.entities is None:
            file.count(_NO_TAGS, row.where)
        return dataclasses.replace(example, id=id_of(row))

    examples = file.collect(map(from_row, rows))
    offsets.check_unit()
    file.report(_CUT_WORD, offsets.count)
    return examples


def _from_cluener(by_type: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """Reads {type: {text: [[first, last], ...]}}, where `last` is the last character itself."""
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


class _OffsetReader:
    """Reads a file's offsets, which count characters or, in JavaScript's tools, UTF-16 units."""

    def __init__(self, file: TaskFile) -> None:
        self._file, self.count = file, 0
        # Of the entities that differ by the unit, so many are not whole words under each unit.
        self._misfits = {"characters": 0, "utf16": 0}
        self._doubt = ""

    def annotate(self, text: str, items: list[Any], where: str) -> Annotated:
        spans = sorted((self._span(item, text, where) for item in items), key=lambda x: x[1:])
        sentence = Sentence.from_text(text, {edge for _, *edges in spans for edge in edges})
        found: list[schemes.Entity] = []
        for kind, start, end in spans:
            if found and sentence.word_at(start) < found[-1][2]:
                raise InputError(
                    f"{where}: {text[start:end]!r} overlaps another entity, and a word has only "
                    "one tag. Keep one of them."
                )
            found.append((kind, sentence.word_at(start), sentence.word_at(end)))
            if any(edge and _INSIDE_WORD.match(text, edge - 1) for edge in (start, end)):
                self._file.count(_CUT_WORD, f"{text[start:end]!r} at {where}")
        self.count += len(found)
        return Annotated(sentence, tuple(found))

    def check_unit(self) -> None:
        """If the unit matters, refuses the file unless characters fit its words far better."""
        if self._doubt and 2 * self._misfits["characters"] >= self._misfits["utf16"]:
            raise InputError(f"{self._doubt} Set {tables.flag('offsets')} to characters or utf16.")

    def _span(self, item: Any, text: str, where: str) -> tuple[str, int, int]:
        start = end = kind = quoted = None
        if isinstance(item, dict):
            entity = tables.Row(where, item)
            start, end = entity.get(["start", "start_offset"]), entity.get(["end", "end_offset"])
            kind, quoted = entity.get(["type", "label", "labels"]), entity.get(["text"])
            kind = kind[0] if isinstance(kind, list) and len(kind) == 1 else kind  # Label Studio
        elif isinstance(item, list | tuple) and len(item) == 3:
            start, end, kind = item
        if isinstance(start, int) and isinstance(end, int) and isinstance(kind, str):
            unit = self._file.options.offsets
            # An entity that quotes its own text shows what its offsets count.
            if quoted != text[start:end] and (quoted is not None or unit == "utf16"):
                start, end = _from_utf16(text, start, end)
            elif quoted is None and not unit and _TWO_UNITS.search(text, 0, end):
                self._compare_units(text, start, end, where)
            is_inside = 0 <= start < end <= len(text) and text[start:end].strip()
            if is_inside and quoted in (None, text[start:end]):
                return kind.strip(), start, end
            self.check_unit()
        raise InputError(
            f'{where}: {item!s:.200} is not an entity of this text. Write {{"type", "start", '
            '"end"}, counting characters from 0, with the end just past the last one.'
        )

    def _compare_units(self, text: str, start: int, end: int, where: str) -> None:
        first, last = _from_utf16(text, start, end)
        self._misfits["characters"] += not _is_whole_words(text, start, end)
        self._misfits["utf16"] += not _is_whole_words(text, first, last)
        self._doubt = self._doubt or (
            f"{where}: an entity is {text[start:end][:40]!r} if offsets count characters, and "
            f"{text[first:last][:40]!r} if they count UTF-16 units, two for an emoji."
        )


def _from_utf16(text: str, start: int, end: int) -> tuple[int, int]:
    """Returns offsets in characters. One inside a character, or outside the text, becomes -1."""
    units = itertools.accumulate((1 + (ord(each) > 0xFFFF) for each in text), initial=0)
    places = {unit: place for place, unit in enumerate(units)}
    return places.get(start, -1), places.get(end, -1)


def _is_whole_words(text: str, start: int, end: int) -> bool:
    if not 0 <= start < end <= len(text) or text[start].isspace() or text[end - 1].isspace():
        return False
    starts = boundaries.word_starts(boundaries.CodedText(text))
    return bool(starts[start] and (end == len(text) or starts[end] or text[end].isspace()))
