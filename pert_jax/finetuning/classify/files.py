"""Reads texts or pairs, and their labels, from tables or plain text."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pert_jax.errors import InputError
from pert_jax.finetuning import labels as label_sets
from pert_jax.finetuning.columns import IDS, Split, collect, column_names, id_of
from pert_jax.finetuning.label_cells import (
    CLASS,
    FLAGS_ADVICE,
    NAMES,
    NUMBER,
    LabelKind,
    from_flag_columns,
    is_flag,
)
from pert_jax.finetuning.unusable import Limit, Tally
from pert_jax.reading import tables
from pert_jax.runtime.console import say
from pert_jax.settings.finetuning import TaskOptions

PAIRS = (
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("#1 String", "#2 String"),
    ("question", "sentence"),
    ("text", "pair"),
    ("text", "text_pair"),
)
TEXTS = (
    "text",
    "sentence",
    "text_a",
    "review",
    "content",
    "comment",
    "tweet",
    "文本",
    "内容",
    "comment_text",
)
QUERY_PAIRS = tuple(
    itertools.product(("query", "question"), ("passage", "document", "context", "answer"))
)
_FASTTEXT_LABEL = "__label__"
_RARE_MARK = 0.05  # The public sets mark under 2% of their rows as unlabelled.


@dataclasses.dataclass(frozen=True)
class Text:
    text: str
    pair: str | None = None
    label: Any = None  # A class's name. Other tasks on texts have other kinds.
    id: str | None = dataclasses.field(default=None, compare=False)

    def __str__(self) -> str:
        texts = " and ".join(repr(text[:80]) for text in (self.text, self.pair) if text is not None)
        return texts if self.label is None else f"{texts}, labelled {self.label!r}"


def read(
    source: tables.Source, options: TaskOptions, split: Split, kind: LabelKind = CLASS
) -> Sequence[Text]:
    named = filter(None, (options.text_column, options.pair_column, options.label_column))
    known = (*named, *TEXTS, *itertools.chain(*PAIRS, *QUERY_PAIRS), *kind.usual_columns)
    if kind is NAMES:
        known += tuple(filter(None, map(str.strip, options.label_column.split(","))))
    rows = _fasttext_rows(source) or tables.stream_rows(source, known)
    if rows is None:
        if split != "predict" or (source.is_named_as_table and source.head):
            raise tables.no_header(source, "text" if split == "predict" else f"text,{kind.noun}")
        return collect(_plain_lines(source), split)
    if (first := next(rows, None)) is None:
        return []
    empty, marked = Tally(), Tally()
    with_label = collections.defaultdict[Any, Tally](Tally)

    def each_example() -> Iterator[Text]:
        names = None
        for row in itertools.chain([first], rows):
            if row.fields.keys() != names:
                names, columns = row.fields.keys(), _columns(row, options, split, kind)
            text, pair, label = columns
            is_marked = isinstance(label, str) and _is_mark(row.value(label), options.unlabelled)
            example = _example(row, text, pair, None if is_marked else label, kind)
            if not example.text.strip():
                empty.add(row.where)
            may_be_mark = isinstance(example.label, str | None) or example.label == -1
            tally = marked if is_marked else with_label[example.label if may_be_mark else ...]
            tally.add(row.where)
            yield example

    examples = collect(each_example(), split)
    marks = set() if options.unlabelled else _unlabelled_marks(set(with_label))
    if split != "predict" and with_label.keys() - {None, *marks}:
        _refuse_frequent({mark: with_label[mark] for mark in sorted(marks)}, len(examples))
    if marks:
        examples = collect(
            (dataclasses.replace(e, label=None) if e.label in marks else e for e in examples), split
        )
    unlabelled = [tally for label, tally in with_label.items() if label in (None, *marks)]
    count = sum(tally.count for tally in unlabelled)
    if split == "train" and count + marked.count == len(examples):
        _require_label(first, options.label_column, kind)
        raise InputError(f"{source.name}: every {kind.noun} is empty. Train on a labelled file.")
    if kind is NAMES and _are_flags(examples):
        raise InputError(f"{source.name}: the labels are flags, and not names. {FLAGS_ADVICE}")
    limit = Limit(len(examples), options.max_unusable_rate, split)
    fix = f"Correct them, name the texts' column with {tables.flag('text_column')}"
    limit.check(empty, "rows have an empty text", "read as they are", fix)
    fate = "left out of training" if split == "train" else "predicted, but not scored"
    if marked:
        say(f"{marked.count:,} rows have the mark {options.unlabelled!r}, and are {fate}.")
    if count + marked.count == len(examples):  # A test set may have no labels at all.
        limit = dataclasses.replace(limit, share=1)
    fault = 'rows have no label, or a mark for none such as "-"'
    limit.check(Tally(count, unlabelled[0].first if count else ""), fault, fate, "Label them")
    return _with_one_spelling(examples) if split == "train" and kind is not NUMBER else examples


def _is_mark(cell: Any, mark: str) -> bool:
    return mark not in ("", "none") and str(cell).strip() in (mark, f"{mark}.0")


def _refuse_frequent(marks: dict[Any, Tally], total: int) -> None:
    for mark, rows in marks.items():
        if rows.count > max(1, _RARE_MARK * total):
            raise InputError(
                f"{rows.count:,} of {total:,} rows have the label {mark!r} (first: {rows.first}), "
                "which may be a class or a mark for no label. Set --config.data.unlabelled=none "
                f"if it is a class, and --config.data.unlabelled={mark} if not."
            )


def _with_one_spelling(examples: Sequence[Text]) -> Sequence[Text]:
    counts = label_sets.counted(
        [e.label] if isinstance(e.label, str) else e.label for e in examples
    )
    if not (names := label_sets.merged_spellings(counts)):
        return examples

    def renamed(label: Any) -> Any:
        if isinstance(label, tuple):
            return tuple(dict.fromkeys(map(renamed, label)))
        return names.get(label, label)

    return [dataclasses.replace(e, label=renamed(e.label)) for e in examples]


def _fasttext_rows(source: tables.Source) -> Iterator[tables.Row] | None:
    """Each line has its labels, each after "__label__", and then its text."""
    if not next(filter(str.strip, source.head), "").startswith(_FASTTEXT_LABEL):
        return None
    source.format = "fastText"

    def row(number: int, line: str) -> tables.Row:
        labels = re.findall(rf"{_FASTTEXT_LABEL}(\S+)", line)
        text = re.sub(rf"{_FASTTEXT_LABEL}\S+\s*", "", line).strip()
        return tables.as_row(source.where(number), {"text": text, "label": labels}, source.columns)

    return (row(number, line) for number, line in enumerate(source.stream(), 1) if line.strip())


def _are_flags(examples: Sequence[Text]) -> bool:
    """Lists of label numbers differ in length, or hold other numbers than 0 and 1."""
    lengths = set()
    for example in examples:
        if example.label is not None:
            if not all(map(is_flag, example.label)):
                return False
            lengths.add(len(example.label))
    return len(examples) > 1 and len(lengths) == 1 and lengths != {0}


def _unlabelled_marks(labels: set[Any]) -> set[Any]:
    """The inference sets write "-" where annotators disagreed, and Hugging Face's write -1."""
    if labels - {None} == {-1}:  # As a score
        return {-1}
    marks = {"-"} if "+" not in labels else set()
    others = labels - {"-1", None}
    is_scale = any(str(label).startswith("-") for label in others - {"-"})
    if not others or not (others <= {"0", "1"} or is_scale):
        marks.add("-1")
    return marks & labels


def _plain_lines(source: tables.Source) -> Iterator[Text]:
    if {line.strip().count("\t") for line in source.lines if line.strip()} == {1}:
        say(f"{source.name}: every line has one tab, so each is read as a pair of texts.")
        return (Text(*line.strip().split("\t")) for line in source.lines)
    return map(Text, source.lines)


def _columns(
    row: tables.Row, options: TaskOptions, split: Split, kind: LabelKind
) -> tuple[str, str | None, str | list[str] | None]:
    """Those of the text, the pair and the label. Labels may have a column each."""
    known = PAIRS if row.find(TEXTS) else PAIRS + QUERY_PAIRS
    usual = next((pair for pair in known if all(row.find([name]) for name in pair)), ())
    texts = column_names(options.text_column, (*usual[:1], *TEXTS), split)
    text = row.require(texts, "text_column", ", and for pairs of texts pair_column too")
    is_named = options.text_column and row.find([options.text_column])
    pairs = column_names(options.pair_column, () if is_named else usual[1:], split)
    pair = row.require(pairs, "pair_column") if pairs else None
    if options.label_column and split != "predict":
        _require_label(row, options.label_column, kind)
    flags = [row.find([name]) or "" for name in _listed(row, options.label_column, kind)]
    if flags and all(flags):
        return text, pair, flags
    key = row.find(column_names(options.label_column, kind.usual_columns, split))
    return text, pair, None if key in (text, pair) else key


def _listed(row: tables.Row, named: str, kind: LabelKind) -> list[str]:
    is_list = kind is NAMES and "," in named and not row.find([named])
    return [name.strip() for name in named.split(",") if name.strip()] if is_list else []


def _require_label(row: tables.Row, named: str, kind: LabelKind) -> None:
    advice, flags = "", [k for k, v in row.fields.items() if is_flag(str(v)) and k != row.find(IDS)]
    if kind is NAMES and len(flags) > 1:
        advice = f" to one column, or to a column for each label: {','.join(flags):.300}"
    for name in _listed(row, named, kind) or [named]:
        row.require(column_names(name, kind.usual_columns, "train"), "label_column", advice)


def _example(
    row: tables.Row, text: str, pair: str | None, label: str | list[str] | None, kind: LabelKind
) -> Text:
    found = None
    if isinstance(label, list):
        found = from_flag_columns(row, label)
    elif label is not None and row.value(label) is not None:
        found = kind.read(row, label)
    return Text(row.text(text), row.text(pair) if pair else None, found, id_of(row))
