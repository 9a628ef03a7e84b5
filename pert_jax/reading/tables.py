"""Reads any table or file of records as rows. The cells of a CSV or TSV file stay strings."""

import collections
import contextlib
import csv
import dataclasses
import datetime
import decimal
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pert_jax.errors import InputError
from pert_jax.reading import formats, json_layouts, lines, records, splits, tfds
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.spool import Spool

Cells = tuple[int, list[str]]  # A row's cells follow the number of its first line.

_HEAD_LINES = 200
_TITLE_LINES = 20  # The header must be among this many lines that are not blank.
_DELIMITERS = "\t,;|"
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_NO_EMPTY_CELL = re.compile(rf"[^{_DELIMITERS}]++([{_DELIMITERS}][^{_DELIMITERS}]++)+")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d%?")
_TOTAL = re.compile(r"(?i)((grand|sub) ?)?totals?:?|sum|合计|总计|合計|總計|汇总")
_JSON_READERS = {"jsonl": records.json_lines, "json": records.json_value}


class Source:
    """A file, a data set's folder, stdin or `tfds:NAME`. `format` is empty if it is unknown.

    `has_header` overrides the detection of a header. `columns` marks those that a reader used.
    With no `split`, every row is read.
    """

    def __init__(
        self,
        name: str,
        encoding: str = "",
        given_format: str = "",
        split: splits.Wanted | None = None,
        has_header: bool | None = None,
    ) -> None:
        self.encoding, self.split, self.has_header = encoding, split, has_header
        self.columns: dict[str, bool] = {}
        self.note = functools.cache(say)  # A reader may pass over the rows several times.
        self.files, self.skipped = [name], list[storage.Path]()
        if name.startswith(tfds.PREFIX):
            self.name, self.format = name, "tfds"
        elif name == lines.STDIN:
            self.name, self.lines = "stdin", Spool(self._read(name))
            opening = formats.opening_of(line + "\n" for line in self.lines)
            self.format = formats.format_of(self.name, given_format, opening)
            if self.format in formats.BINARY:
                raise InputError(f"{self.format} cannot be read from stdin. Name the file.")
        else:
            if storage.path(name).is_dir():
                files, self.skipped = formats.data_files(name, given_format, split)
                self.files = list(map(str, files))
            self.name = name if self.files[1:] else self.files[0]
            every = {formats.file_format(file, given_format, encoding) for file in self.files}
            self.format = every.pop()
            if every or (self.files[1:] and not self.has_records):
                raise InputError(
                    f"{name} holds {formats.listed(file.name for file in files)}. Name one of them."
                )

    def stream(self) -> Iterator[str]:
        """Yields the lines without holding them all in memory."""
        return iter(self.lines) if self.files == [lines.STDIN] else self._read(self.name)

    def _read(self, name: str) -> Iterator[str]:
        return (line.removesuffix("\n") for _, line in lines.read_lines(name, self.encoding))

    @functools.cached_property
    def head(self) -> list[str]:
        return [] if self.has_records else list(itertools.islice(self.stream(), _HEAD_LINES))

    @property
    def has_records(self) -> bool:
        return self.format in (*formats.RECORDS, "tfds")

    @property
    def is_named_as_table(self) -> bool:
        return self.format in formats.TABLES

    def where(self, number: int) -> str:
        return f"{self.name}, line {number}"

    def understood(self) -> str:
        """Describes the format, the columns that were taken and left, and the skipped files."""
        taken = [repr(name) for name, is_used in self.columns.items() if is_used]
        left = [repr(name) for name, is_used in self.columns.items() if not is_used]
        lists = {"took": taken, "left": left, "skipped": [file.name for file in self.skipped]}
        told = (f"; {verb} {formats.listed(names)}" for verb, names in lists.items() if names)
        return f"{self.name} is read as {self.format or 'text'}{''.join(told)}."

    @functools.cached_property
    def lines(self) -> Sequence[str]:
        return Spool(self.stream())


@dataclasses.dataclass(frozen=True)
class Row:
    where: str  # Messages quote this file and line.
    fields: dict[str, Any]
    columns: dict[str, bool] = dataclasses.field(default_factory=dict)  # The source shares it.

    def find(self, names: Iterable[str]) -> str | None:
        """Returns the key for the first of `names`, in any case. Numbers count columns from 1."""
        return _find(tuple(self.fields), tuple(names))

    def get(self, names: Iterable[str]) -> Any:
        key = self.find(names)
        return None if key is None else self.value(key)

    def value(self, key: str) -> Any:
        """Returns a field and marks it as used. NaN, pandas' missing value, becomes None."""
        self.columns[key], value = True, self.fields[key]
        return None if isinstance(value, float) and math.isnan(value) else value

    def require(self, names: Sequence[str], option: str = "", advice: str = "") -> str:
        if (key := self.find(names)) is None:
            fix = f"Set {flag(option)}{advice}." if option else "Add or rename it."
            raise InputError(
                f"{self.where}: no column or field {names[0]!r}; it has "
                f"{formats.listed(map(repr, self.fields)) or 'none'}. {fix}"
            )
        return key

    def text(self, key: str) -> str:
        return as_text(self.value(key), f"{self.where}: {key!r}")


def flag(option: str) -> str:
    return f"--config.data.{option} (--{option} for predict)"


def as_text(value: Any, what: str) -> str:
    """Returns a string as it is, and a number or a boolean as JSON writes it."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, decimal.Decimal | datetime.date):
        return str(value)
    found = "null" if value is None else "an object" if isinstance(value, dict) else "a list"
    raise InputError(f"{what} is {found}, not text. Write one string there.")


def read_rows(source: Source, known: Sequence[str]) -> Sequence[Row] | None:
    rows = stream_rows(source, known)
    return None if rows is None else Spool(rows)


def stream_rows(source: Source, known: Sequence[str]) -> Iterator[Row] | None:
    """Returns the rows, or None for plain text. A header is a line with some `known` names.

    If a known name is a number, a table needs no header. A split column selects the rows.
    """
    rows = _every_row(source, known)
    if rows is None or source.split is None or source.split == "predict":
        return rows
    if (first := next(rows, None)) is None:
        return rows
    rows, (column, held) = itertools.chain([first], rows), _split_column(source, known, first)
    if not held:
        return rows
    is_wanted = splits.row_filter(source.name, held, source.split)
    return (row for row in rows if is_wanted(row.value(column)))


def row_splits(source: Source, known: Sequence[str]) -> set[splits.Name]:
    """Returns the splits that a split column divides the rows into, if there is one."""
    first = next(_every_row(source, known) or iter(()), None)
    return _split_column(source, known, first)[1] if first else set()


def _split_column(source: Source, known: Sequence[str], first: Row) -> tuple[str, set[splits.Name]]:
    others = {first.find([name]) for name in known}  # A class may be called "train" too.
    named = [first.find([name]) for name in splits.COLUMNS]
    likely = [key for key, cell in first.fields.items() if splits.is_bare_name(cell)]
    for column in dict.fromkeys(key for key in named + likely if key and key not in others):
        # A column with another name, or with none, must hold nothing but splits.
        with contextlib.nullcontext() if column in named else contextlib.suppress(InputError):
            rows = _every_row(source, known) or ()
            held = splits.in_column(column, ((x.where, x.fields.get(column)) for x in rows))
            if held and (column in named or "train" in held):
                return column, held
    return "", set()


def _every_row(source: Source, known: Sequence[str]) -> Iterator[Row] | None:
    if source.has_records:
        return _records(source)
    is_numbered = any(name.isdecimal() for name in known)
    found = None if source.has_header is False else _find_header(source, known)
    if found and (source.has_header or not is_numbered or not _repeats_below(source, *found)):
        return _table(source, *found, has_header=True)
    first = next((index for index, line in enumerate(source.head) if line.strip()), None)
    if first is None:
        return None
    line, filled = source.head[first], filter(str.strip, source.head)
    delimiters = _DELIMITERS if source.is_named_as_table else "\t"
    if all(";" in x and not re.search(r"(?<!\d),|,(?!\d)", x.rpartition(";")[2]) for x in filled):
        delimiters = delimiters.replace(",", "")  # Any commas in the last cell are decimal ones.
    delimiter = next((each for each in delimiters if each in line), "")
    is_one_column = {int(name) for name in known if name.isdecimal()} == {1}
    if is_numbered and (delimiter or (source.is_named_as_table and is_one_column)):
        delimiter, has_header = delimiter or "\t", source.has_header
        if has_header is None and (has_header := _is_above_numbers(source, first, delimiter)):
            source.note(
                f"{source.where(first + 1)} is read as a header. If it is not, set "
                f"{flag('header')} to False."
            )
        return _table(source, first, delimiter, bool(has_header))
    return None


def no_header(source: Source, example: str) -> InputError:
    number, line = next(((n, s) for n, s in enumerate(source.head, 1) if s.strip()), (0, ""))
    if not number:
        return InputError(f"{source.name} is empty. Name a file that holds examples.")
    if re.search("[,\t]", example) and (cause := _delimiter_advice(source, line)):
        return InputError(f"{source.where(number)}: {cause}")
    return InputError(
        f"{source.where(number)}: no known column name in {line[:80]!r}. Start the file with a "
        f"header such as {example!r}, or set {flag('text_column')} and the other columns to their "
        "names, or to their numbers from 1 if there is no header."
    )


def _delimiter_advice(source: Source, line: str) -> str:
    """Returns the fix for a file whose first `line` is one cell, and "" for any other file."""
    if any(each in line for each in (_DELIMITERS if source.is_named_as_table else "\t")):
        return ""
    filled = list(filter(str.strip, source.head))
    for delimiter in _DELIMITERS:
        if all(delimiter in each for each in filled):
            return (
                f"only tabs separate the columns of a file with this suffix, and {line[:80]!r} has "
                f"none. If {delimiter!r} separates them, set {formats.FORMAT_FLAG} to csv."
            )
    return (
        f"no separator divides {line[:80]!r} into columns. Put a tab between the parts of each "
        "line, below a header that names them, and remove any title."
    )


def split_cells(source: Source, delimiter: str, first: int = 0) -> Iterator[Cells]:
    """Returns every row from the line at index `first` on, including the empty ones."""

    def bare() -> Iterator[Cells]:
        rest = itertools.islice(source.stream(), first, None)
        return ((number, line.split("\t")) for number, line in enumerate(rest, first + 1))

    if delimiter != "\t":
        return _quoted_cells(source, delimiter, first)
    # Spreadsheets quote cells, while corpora hold bare quotes that must not join lines.
    quotes = {bool(_QUOTED.fullmatch(x)) for _, cells in bare() for x in cells if '"' in x}
    if quotes:
        count, is_ragged = _row_shape(bare())
        with contextlib.suppress(InputError):
            if is_ragged or all(quotes):
                unquoted_count, is_ragged = _row_shape(_quoted_cells(source, delimiter, first))
                if unquoted_count == count or not is_ragged:
                    return _quoted_cells(source, delimiter, first)
    return bare()


def _records(source: Source) -> Iterator[Row]:
    for file in source.files:
        if source.format == "tfds":
            is_scored = source.split in ("scored", "predict")
            values = tfds.records(file, "validation" if is_scored else source.split or "train")
        elif source.format in formats.BINARY:
            values = records.columnar(storage.path(file), source.format)
        elif file == lines.STDIN:
            values = _JSON_READERS[source.format](enumerate(source.lines, 1), source.name)
        else:
            values = _JSON_READERS[source.format](lines.read_lines(file, source.encoding), file)
        for located in values:
            for where, value in json_layouts.rows_in(*located):
                yield as_row(where, value, source.columns)


def as_row(where: str, value: Any, columns: dict[str, bool]) -> Row:
    if not isinstance(value, dict):
        raise InputError(f'{where}: expected an object such as {{"text": "..."}}.')
    if not columns:
        columns.update(dict.fromkeys(value, False))
    return Row(where, value, columns)


def _head_rows(source: Source, first: int, delimiter: str) -> list[list[str]]:
    rows = (line.split(delimiter) for line in source.head[first:] if line.strip())
    return [[cell.strip(' "') for cell in row] for row in rows]


def _repeats_below(source: Source, first: int, delimiter: str) -> bool:
    """Returns whether a cell of this row repeats below it, as labels do and headers do not."""
    top, *rest = _head_rows(source, first, delimiter)
    return any(a and a == b for row in rest if row != top for a, b in zip(top, row, strict=False))


def _is_above_numbers(source: Source, first: int, delimiter: str) -> bool:
    """Returns whether this row has a word above a column of numbers."""
    top, *rest = _head_rows(source, first, delimiter)
    columns = zip(top, *(row for row in rest if len(row) == len(top)), strict=False)
    return any(
        name[:1].isalpha() and len(cells) > 1 and all(map(_NUMBER.fullmatch, cells))
        for name, *cells in columns
    )


def _find_header(source: Source, known: Sequence[str]) -> tuple[int, str] | None:
    """Returns the index and the delimiter of the first line with the most known names."""
    names = {_normalised(name) for name in known if not name.isdecimal()}
    filled = [(index, line) for index, line in enumerate(source.head) if line.strip()]
    best, most = None, 0
    # In a spreadsheet, titles and notes above the header leave some of their cells empty.
    full = (
        index
        for index, line in filled
        if source.is_named_as_table and _NO_EMPTY_CELL.fullmatch(line)
    )
    first_full = next(full, None)
    for index, line in filled[:_TITLE_LINES]:
        is_first = index in (filled[0][0], first_full)
        # A tie goes to the delimiter that makes most cells, then to the one that the name implies.
        implied = "," if source.format == "csv" else "\t"
        for delimiter in sorted(_DELIMITERS, key=lambda d: (-line.count(d), d != implied)):
            count = len(names & set(map(_normalised, line.split(delimiter))))
            # One name alone could be a word of plain text, or a cell of a table with no header.
            is_likely = is_first and (source.is_named_as_table or delimiter == "\t" in line)
            is_delimited = source.is_named_as_table or is_first or delimiter == "\t"
            if count > most and (is_likely or (count > 1 and is_delimited)):
                best, most = (index, delimiter), count
    return best


def _table(source: Source, first: int, delimiter: str, has_header: bool) -> Iterator[Row]:
    if any(line.strip(' "' + _DELIMITERS) for line in source.head[:first]):
        source.note(
            f"{source.name}: the header is line {first + 1}; the lines above it are not read."
        )
    table = (row for row in split_cells(source, delimiter, first) if "".join(row[1]).strip())
    if (top := next(table, None)) is None:
        return
    source.format = "tsv" if delimiter == "\t" else "csv"
    header = top[1] if has_header else [""] * len(top[1])
    names = [cell.strip() or str(number) for number, cell in enumerate(header, 1)]
    if len(set(map(_normalised, names))) < len(names):
        raise InputError(f"{source.where(first + 1)}: two columns have one name. Rename one.")
    needed = max((n for n, cell in enumerate(header, 1) if cell.strip()), default=len(header))
    rows = itertools.chain(() if has_header else [top], table, [(0, [])])
    above = collections.deque[list[str]](maxlen=_HEAD_LINES)
    for (number, cells), (following, _) in itertools.pairwise(rows):
        if not following and number > top[0] + 1 and _is_total(cells, above):
            source.note(f"{source.where(number)} is a total, and is not read as a row.")
        elif len(cells) < needed or "".join(cells[len(names) :]).strip():
            raise InputError(
                f"{source.where(number)}: {len(cells)} cells where line {first + 1} has "
                f"{len(names)}. Add the missing cell, or put a cell that holds {delimiter!r} or a "
                "line break in double quotes."
            )
        elif cells == header:
            source.note(f"{source.where(number)} repeats the header and is not read as a row.")
        else:
            above.append(cells)
            fields = dict(zip(names, itertools.chain(cells, itertools.repeat("")), strict=False))
            yield as_row(source.where(number), fields, source.columns)


def _is_total(cells: list[str], above: Iterable[list[str]]) -> bool:
    """Tells a total from an example whose text is "sum": a total exceeds the numbers above it."""
    (_, first), *rest = ((n, cell.strip()) for n, cell in enumerate(cells) if cell.strip())
    if not _TOTAL.fullmatch(first) or not all(_NUMBER.fullmatch(cell) for _, cell in rest):
        return False
    with contextlib.suppress(ValueError, IndexError):
        return not rest or any(
            abs(float(cell)) > max(abs(float(row[n] or 0)) for row in above) for n, cell in rest
        )
    return True


def _quoted_cells(source: Source, delimiter: str, first: int) -> Iterator[Cells]:
    csv.field_size_limit(lines.LONGEST_LINE)
    reader = csv.reader(
        (line + "\n" for line in itertools.islice(source.stream(), first, None)),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=delimiter != "\t",
    )
    number = first + 1
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source.where(number)}: a quoted cell does not end properly ({error}). Close it, "
            'and write a quote inside it as "".'
        ) from None


def _row_shape(rows: Iterable[Cells]) -> tuple[int, bool]:
    """Returns the number of rows, and whether those that are not empty differ in width."""
    widths = collections.Counter(len(cells) if "".join(cells).strip() else 0 for _, cells in rows)
    return widths.total(), len(widths.keys() - {0}) > 1


def _normalised(name: str) -> str:
    return re.sub(r'[\s_"-]', "", name.casefold())


@functools.lru_cache(maxsize=256)
def _find(keys: tuple[str, ...], names: tuple[str, ...]) -> str | None:
    plain = {_normalised(key): key for key in reversed(keys)}
    for name in names:
        if name in keys:
            return name
        if _normalised(name) in plain:
            return plain[_normalised(name)]
        if name.isdecimal() and len(name) < 9 and 1 <= int(name) <= len(keys):
            return keys[int(name) - 1]
    return None
