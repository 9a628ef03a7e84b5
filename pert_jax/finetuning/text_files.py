"""Reads texts or pairs, each with a class, a number or several names as its label."""

import collections
import contextlib
import dataclasses
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pert_jax.errors import InputError
from pert_jax.finetuning.labels import merged_spellings
from pert_jax.finetuning.task_files import EMPTY_TEXT, NOT_USED, Fault, TaskFile, id_of
from pert_jax.reading import tables
from pert_jax.reading.list_cells import printed_list
from pert_jax.reading.records import ClassName
from pert_jax.reading.tables import Row
from pert_jax.runtime.console import say

TEXTS = (
    *("text", "sentence", "text_a", "review", "content", "comment", "tweet"),
    *("文本", "内容", "comment_text"),
)
PAIRS = (
    *(("text_a", "text_b"), ("sentence1", "sentence2"), ("sentence_a", "sentence_b")),
    *(("text1", "text2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("#1 String", "#2 String"), ("question", "sentence")),
    *(("text", "pair"), ("text", "text_pair")),
)
QUERY_PAIRS = tuple(
    itertools.product(("query", "question"), ("passage", "document", "context", "answer"))
)
_LABELS = (
    *("label", "gold_label", "labels", "class", "category", "target", "sentiment"),
    *("quality", "is_duplicate", "标签", "类别"),
)
_SEPARATORS = ",;|，；、"
_YES, _NO = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "n", "")
_FLAGS_ADVICE = (
    "List the labels' names instead, or give each label a column and name them all, as in "
    "--config.data.label_column=food,noise,price."
)
_FASTTEXT_LABEL = re.compile(r"__label__(\S+)\s*")
_RARE_MARK = 0.05  # The public sets mark under 2% of their rows as unlabelled.
_NO_LABEL = Fault('rows have no label, or a mark for none such as "-"', NOT_USED, "Label them")
_MARKED = Fault("rows have the mark that data.unlabelled names", NOT_USED)


@dataclasses.dataclass(frozen=True)
class Text:
    text: str
    pair: str | None = None
    label: Any = None  # A class's name, a number, or a tuple of names
    id: str | None = dataclasses.field(default=None, compare=False)

    def __str__(self) -> str:
        texts = " and ".join(repr(text[:80]) for text in (self.text, self.pair) if text is not None)
        return texts if self.label is None else f"{texts}, labelled {self.label!r}"


@dataclasses.dataclass(frozen=True)
class LabelKind:
    noun: str
    usual_columns: tuple[str, ...]
    parse: Callable[[Row, str], Any]  # It returns None if the row has no label.


def read(file: TaskFile, kind: LabelKind) -> Sequence[Text]:
    usual = (*TEXTS, *itertools.chain(*PAIRS, *QUERY_PAIRS), *kind.usual_columns)
    rows = _fasttext_rows(file) or file.rows((*usual, *_flag_columns(file, kind)))
    if rows is None:
        return _from_lines(file, "text" if file.is_predicting else f"text,{kind.noun}")
    if (first := next(rows, None)) is None:
        return []
    examples = file.collect(_from_rows(itertools.chain([first], rows), file, kind))
    if not file.options.unlabelled:
        examples = _without_usual_marks(examples, file, kind)
    has_labels = any(example.label is not None for example in examples)
    if file.is_training and not has_labels:
        if not file.options.label_column:
            advice = ". It may list a column for each label, as in food,noise,price"
            first.require(kind.usual_columns, "label_column", advice if kind is NAMES else "")
        raise InputError(f"{file.name}: every {kind.noun} is empty. Train on a labelled file.")
    if kind is NAMES and _are_flags(examples):
        raise InputError(f"{file.name}: the labels are flags, and not names. {_FLAGS_ADVICE}")
    file.report(EMPTY_TEXT, len(examples))
    file.report(_MARKED, len(examples))
    if has_labels:  # A test set may have no labels at all.
        file.report(_NO_LABEL, len(examples))
    return _with_one_spelling(examples) if file.is_training and kind is not NUMBER else examples


def _from_lines(file: TaskFile, header: str) -> Sequence[Text]:
    lines = file.plain_lines(header)
    if {line.strip().count("\t") for line in lines if line.strip()} == {1}:
        say(f"{file.name}: every line has one tab, so each is read as a pair of texts.")
        return file.collect(Text(*line.strip().split("\t")) for line in lines)
    return file.collect(map(Text, lines))


def _fasttext_rows(file: TaskFile) -> Iterator[Row] | None:
    """Each line has its labels, each after "__label__", and then its text."""
    if not next(filter(str.strip, file.head), "").startswith("__label__"):
        return None
    file.format = "fastText"

    def row(number: int, line: str) -> Row:
        text, labels = _FASTTEXT_LABEL.sub("", line).strip(), _FASTTEXT_LABEL.findall(line)
        return tables.as_row(file.where(number), {"text": text, "label": labels}, file.columns)

    return (row(number, line) for number, line in enumerate(file.stream(), 1) if line.strip())


def _from_rows(rows: Iterator[Row], file: TaskFile, kind: LabelKind) -> Iterator[Text]:
    keys, mark = None, file.options.unlabelled
    marks = () if mark in ("", "none") else (mark, f"{mark}.0")
    for row in rows:
        if row.fields.keys() != keys:  # Records may differ in their fields.
            keys, (text, pair) = row.fields.keys(), _text_columns(row, file)
            flags, column = _label_columns(row, file, kind)
            column = None if column in (text, pair) else column
        cell = None if column is None else row.value(column)
        label, is_marked = None, column is not None and str(cell).strip() in marks
        if flags:
            label = _parse_flags(row, flags)
        elif column is not None and cell is not None and not is_marked:
            label = kind.parse(row, column)
        if label is None:
            file.count(_MARKED if is_marked else _NO_LABEL, row.where)
        if not row.text(text).strip():
            file.count(EMPTY_TEXT, row.where)
        yield Text(row.text(text), row.text(pair) if pair else None, label, id_of(row))


def _text_columns(row: Row, file: TaskFile) -> tuple[str, str | None]:
    given = file.options.text_column
    known = PAIRS if row.find(TEXTS) else PAIRS + QUERY_PAIRS
    usual = next((pair for pair in known if all(row.find([name]) for name in pair)), ())
    texts = file.names(given, (*usual[:1], *TEXTS))
    text = row.require(texts, "text_column", ", and for pairs of texts pair_column too")
    pairs = file.names(file.options.pair_column, () if given and row.find([given]) else usual[1:])
    return text, row.require(pairs, "pair_column") if pairs else None


def _label_columns(row: Row, file: TaskFile, kind: LabelKind) -> tuple[list[str], str | None]:
    """Returns either a column of flags for each label, or the one column that holds the label."""
    given = file.options.label_column
    flags = [] if row.find([given]) else _flag_columns(file, kind)
    if flags and (not file.is_predicting or all(row.find([name]) for name in flags)):
        return [row.require([name], "label_column") for name in flags], None
    if given and not file.is_predicting:
        return [], row.require([given], "label_column")
    return [], row.find(file.names(given, kind.usual_columns))


def _flag_columns(file: TaskFile, kind: LabelKind) -> list[str]:
    names = file.options.label_column.split(",")
    return list(filter(None, map(str.strip, names))) if kind is NAMES and names[1:] else []


def _without_usual_marks(
    examples: Sequence[Text], file: TaskFile, kind: LabelKind
) -> Sequence[Text]:
    """The inference sets write "-" where annotators disagreed, and Hugging Face's write -1."""
    marks: set[Any] = set()
    if kind is NUMBER and all(example.label in (None, -1) for example in examples):
        marks = {-1}
    elif kind is CLASS:
        counts = collections.Counter(x.label for x in examples if x.label is not None)
        marks = _marks_among(set(counts))
        for mark in sorted(marks) if counts.keys() - marks and not file.is_predicting else ():
            if counts[mark] > max(1, _RARE_MARK * len(examples)):
                raise InputError(
                    f"{file.name}: {counts[mark]:,} of {len(examples):,} rows have the label "
                    f"{mark!r}, which may be a mark for no label. Set --config.data.unlabelled=none"
                    f" if it is a class, and --config.data.unlabelled={mark} if not."
                )

    def unmarked(number: int, example: Text) -> Text:
        if example.label not in marks:
            return example
        file.count(_NO_LABEL, f"{file.name}, row {number}")
        return dataclasses.replace(example, label=None)

    return file.collect(map(unmarked, itertools.count(1), examples)) if marks else examples


def _marks_among(classes: set[str]) -> set[str]:
    marks = set() if "+" in classes else {"-"}
    others = classes - {"-1"}
    is_scale = others <= {"0", "1"} or any(name.startswith("-") for name in others - {"-"})
    if not others or not is_scale:
        marks.add("-1")
    return marks & classes


def _with_one_spelling(examples: Sequence[Text]) -> Sequence[Text]:
    names = merged_spellings([x.label] if isinstance(x.label, str) else x.label for x in examples)
    if not names:
        return examples
    return [dataclasses.replace(each, label=renamed(each.label, names)) for each in examples]


def renamed(label: Any, names: Mapping[str, str]) -> Any:
    if isinstance(label, tuple):
        return tuple(dict.fromkeys(names.get(name, name) for name in label))
    return names.get(label, label)


def _are_flags(examples: Sequence[Text]) -> bool:
    """Lists of label numbers differ in length, or hold other numbers than 0 and 1."""
    if len(examples) < 2 or not all(_is_flag(name) for x in examples for name in x.label or ()):
        return False
    lengths = {len(example.label) for example in examples if example.label is not None}
    return len(lengths) == 1 and lengths != {0}


def _parse_class(row: Row, key: str) -> str | None:
    value = row.value(key)
    if isinstance(value, str) and re.fullmatch(r"""\[(['"].*['"])?\]""", value.strip(), re.DOTALL):
        value = printed_list(value, row.where)
    if isinstance(value, list):  # doccano writes even a single label as a list.
        if len(value) > 1:
            raise InputError(
                f"{row.where}: it has {len(value)} labels. Keep one, or use --config=multilabel."
            )
        value = value[0] if value else ""
    return _name(value, f"{row.where}: {key!r}") or None


def _parse_number(row: Row, key: str) -> float | None:
    if not (text := row.text(key).strip()):
        return None
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise InputError(
        f"{row.where}: {text[:40]!r} is not a number. Write one such as 3.5, with no other marks."
    )


def _parse_names(row: Row, key: str) -> tuple[str, ...]:
    """Reads a list, or one cell with one kind of separator between the names."""
    value = row.value(key)
    if not isinstance(value, list) and (value := printed_list(row.text(key), row.where)) is None:
        cell = row.text(key)
        if len(set(cell.replace("，", ",").replace("；", ";")) & set(_SEPARATORS)) > 1:
            raise InputError(
                f"{row.where}: {cell[:60]!r} has two kinds of separator, and either could be part "
                'of a name. Write it as JSON, such as ["a, b", "c"].'
            )
        value = [part.strip(" '\"") for part in re.split(f"[{_SEPARATORS}]", cell)]
    names = [_name(each, f"{row.where}: a label") for each in value if each is not None]
    if len(names) > len(set(names)) and all(map(_is_flag, names)):
        raise InputError(f"{row.where}: {key!r} is a row of flags. {_FLAGS_ADVICE}")
    return tuple(filter(None, names))


def _parse_flags(row: Row, keys: list[str]) -> tuple[str, ...] | None:
    """Returns the columns that hold a 1. Kaggle's test sets have -1 in rows that are not scored."""
    cells = {k: "" if row.value(k) is None else _flag_text(row.text(k)) for k in keys}
    if set(cells.values()) <= {"", "-1"}:
        return None
    if other := next((key for key, cell in cells.items() if cell not in _YES + _NO), None):
        raise InputError(
            f"{row.where}: {other!r} holds {cells[other][:40]!r}, and a label's column holds 1 or "
            "0. Correct it, or leave it out of data.label_column."
        )
    return tuple(key for key, cell in cells.items() if cell in _YES)


def _is_flag(text: str) -> bool:
    return bool(re.fullmatch(r"[01]( [01])*|true|false", _flag_text(text)))


def _flag_text(text: str) -> str:
    return re.sub(r"\.0*$", "", text.strip().lower())


def _name(value: Any, what: str) -> str:
    if isinstance(value, ClassName):
        return value
    return sys.intern(tables.as_text(value, what).strip())


CLASS = LabelKind("label", _LABELS, _parse_class)
NUMBER = LabelKind(
    "score", (*_LABELS[:3], "target", "score", "similarity", *_LABELS), _parse_number
)
NAMES = LabelKind("label", (*_LABELS, "score", "similarity"), _parse_names)
