"""Streams a corpus as documents, whatever form it has, whole or in spans that workers share."""

import contextlib
import dataclasses
import functools
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence

import regex
from etils.epath.stat_utils import StatResult

from pert_jax.errors import InputError
from pert_jax.reading import (
    builtin_corpus,
    formats,
    lines,
    listing,
    nested_text,
    records,
    splits,
    tables,
    tfds,
)
from pert_jax.runtime import storage

BUILTIN = "builtin"
# Longer documents continue as new ones. That bounds memory, and lets a file with no blank line
# be split into training and held-out text.
LONGEST_DOCUMENT = 100_000
# After this many pieces of one line, the file is checked for the line limit before it is tokenised.
_PIECES_BEFORE_CHECK = 10
_VISIBLE = regex.compile(r"[^\s\p{Cc}\p{Cf}]")


@dataclasses.dataclass(frozen=True)
class Span:
    """A source of documents that can be read alone: a file, or a part of one."""

    name: str
    part: tuple[int, int] | None = None  # This is a range of Parquet row groups, or of bytes.


@dataclasses.dataclass
class Corpus:
    """Iterates over documents: strings with one paragraph per line.

    `source` is a file, a folder, a glob, "tfds:NAME" or BUILTIN. `split` selects a folder's files.
    Reading counts the lines with nothing visible in `dropped_lines`, and marks the `columns` used.
    """

    source: str
    encoding: str = ""
    text_field: str = "text"
    format: str = ""
    split: splits.Wanted | None = None
    dropped_lines: int = 0
    columns: dict[str, bool] = dataclasses.field(default_factory=dict)

    def __iter__(self) -> Iterator[str]:
        found = False
        for document in self.read([Span(name) for name in self.names]):
            found = True
            yield document
        if not found:
            raise InputError(f"{self.source} holds no text. Name a corpus that does.")

    @property
    def has_files(self) -> bool:
        return self.source != BUILTIN and not self.source.startswith(tfds.PREFIX)

    @property
    def names(self) -> list[str]:
        return list(map(str, self._files[0])) if self.has_files else [self.source]

    def read(self, spans: Sequence[Span]) -> Iterator[str]:
        self.dropped_lines = 0
        for span in spans:
            try:
                for text in self._texts(span):
                    yield from self._documents(text)
            except InputError:
                # A part counts lines from its own start. The whole file fails with the true number.
                if span.part:
                    all(True for text in self._texts(Span(span.name)) for _ in text)
                raise

    def format_of(self, name: str) -> str:
        found = formats.file_format(name, self.format, self.encoding)
        if found in ("", "conll"):
            raise formats.unknown_format(name)
        return found

    def understood(self, first: str) -> str:
        """Describes how the source is read. Call it after reading the `first` document."""
        parts = []
        if self.has_files:
            count, kind = len(self.names), self.format_of(self.names[0])
            parts.append(kind if count == 1 else f"{count:,} files, the first as {kind}")
        for verb, is_used in (("took", True), ("left", False)):
            if names := [repr(name) for name in self.columns if self.columns[name] == is_used]:
                parts.append(f"{verb} {formats.listed(names)}")
        if self.has_files and self._files[1]:
            parts.append(f"skipped {formats.listed(file.name for file in self._files[1])}")
        read_as = f" is read as {'; '.join(parts)}. It" if self.has_files else ""
        return f"{self.source}{read_as} starts with {first[:100]!r}."

    def stamp(self) -> list[object]:
        """Returns a cache key for the corpus, without reading its text."""
        if self.source == BUILTIN:
            return [BUILTIN, builtin_corpus.versions()]
        options: list[object] = [self.encoding, self.text_field, *filter(None, [self.format])]
        if self.source.startswith(tfds.PREFIX):
            return [self.source, *options]
        stats = self.stats.items()
        return [[name, stat.length, _modified(name, stat.mtime)] for name, stat in stats] + options

    @functools.cached_property
    def stats(self) -> dict[str, StatResult]:
        """Returns the size and date of every file, including the skipped ones."""
        return {str(file): stat for file, stat in listing.find_files(self.source).items()}

    @functools.cached_property
    def _files(self) -> tuple[list[storage.Path], list[storage.Path]]:
        return formats.data_files(self.source, self.format, self.split)

    def _texts(self, span: Span) -> Iterator[Iterable[str]]:
        """Yields the lines of each record or text file. No document spans two of those."""
        name, kind = span.name, self.format_of(span.name) if self.has_files else ""
        if self.source == BUILTIN:
            yield from map(_pieces, builtin_corpus.documents())
        elif kind == "text":
            yield self._plain_pieces(span)
        elif kind == "wikiextractor":
            yield from map(
                _pieces, records.wiki_articles(lines.read_lines(name, self.encoding), name)
            )
        else:
            yield from (_pieces(self._field(row, name)) for row in self._rows(span, kind))

    def _plain_pieces(self, span: Span) -> Iterator[str]:
        read = functools.partial(
            lines.read_lines, span.name, self.encoding, LONGEST_DOCUMENT, span.part
        )
        unended, is_checked = 0, False
        for _, piece in read():
            unended = 0 if piece.endswith("\n") else unended + 1
            if unended > _PIECES_BEFORE_CHECK and not is_checked:
                is_checked = all(read())
            yield piece

    def _rows(self, span: Span, kind: str) -> Iterator[tables.Row]:
        if kind in formats.BINARY:
            values = records.columnar(storage.path(span.name), kind, self.text_field, span.part)
        elif kind == "jsonl":
            numbered = lines.read_lines(span.name, self.encoding, part=span.part)
            values = records.json_lines(numbered, span.name)
        else:
            source = tables.Source(span.name, self.encoding, kind)
            source.columns = self.columns
            if (rows := tables.stream_rows(source, [self.text_field])) is None and source.head:
                raise InputError(
                    f"{source.where(1)}: no column {self.text_field!r} in {source.head[0][:80]!r}. "
                    "Set --config.data.text_field to the column's name, or to its number from 1."
                )
            return rows or iter(())
        return (tables.as_row(where, value, self.columns) for where, value in values)

    def _field(self, row: tables.Row, name: str) -> str:
        key = self.text_field if self.text_field in row.fields else row.find([self.text_field])
        top = regex.split(r"[.\[]", self.text_field)[0]
        if key is None and top in row.fields:
            value = row.value(top)
            found = [x for at, x in nested_text.strings_in(value, top) if at == self.text_field]
            if found or not value:
                self.dropped_lines += not found
                return "\n".join(found)
        if key is None:
            raise InputError(
                f"{row.where}: no field {self.text_field!r}; it has "
                f"{formats.listed(row.fields) or 'none'}. {self._advice(row, name)}"
            )
        text = row.value(key)
        if not isinstance(text, str | None):
            raise InputError(f"{row.where}: {key!r} is not a string. {self._advice(row, name)}")
        self.dropped_lines += text is None
        return text or ""

    def _advice(self, row: tables.Row, name: str) -> str:
        """Returns the fix for a record with no text, which depends on whether others have text."""
        if self._starts_with_text(name):
            return "Correct or remove the record."
        if other := next(filter(self._starts_with_text, self.names), None):
            apart = [x for x in storage.path(other).parents if x not in storage.path(name).parents]
            how = f"--config.data.source={apart[-1]}" if apart else "a glob"
            return f"{other} does hold text. Name only such files, with {how}."
        if path := nested_text.likeliest_path(row.fields):
            return f"Set --config.data.text_field to the text's field, such as {shlex.quote(path)}."
        return "It holds no text at all: name a corpus that does."

    def _starts_with_text(self, name: str) -> bool:
        kind = self.format_of(name) if self.has_files else ""
        if kind in ("text", "wikiextractor"):
            return True
        with contextlib.suppress(InputError, StopIteration):  # A faulty or empty file does not.
            row = next(self._rows(Span(name), kind))
            paths = dict(nested_text.strings_in(row.fields))
            return self.text_field in paths or isinstance(row.get([self.text_field]), str)
        return False

    def _documents(self, pieces: Iterable[str]) -> Iterator[str]:
        """Groups lines into documents. A piece with no line end continues in the next."""
        kept: list[str] = []
        length, carried = 0, ""
        for piece in pieces:
            piece, carried = carried + piece, ""
            if len(piece) >= LONGEST_DOCUMENT and not piece.endswith("\n"):
                cut = max(piece.rfind(mark, -1000) for mark in " 。") + 1 or len(piece)
                piece, carried = piece[:cut], piece[cut:]
            is_visible = _VISIBLE.search(piece)
            self.dropped_lines += not is_visible and piece != "\n"
            if kept and (piece.isspace() or length + len(piece) > LONGEST_DOCUMENT):
                yield "\n".join(kept)
                kept, length = [], 0
            if is_visible:
                kept.append(piece.strip(" \t\n"))
                length += len(piece)
        if _VISIBLE.search(carried):
            kept.append(carried.strip(" \t\n"))
        if kept:
            yield "\n".join(kept)


def _modified(name: str, seconds: int) -> int:
    return seconds if storage.is_remote(name) else os.stat(name).st_mtime_ns


def _pieces(text: str) -> Iterator[str]:
    """Yields a record's lines without the blank ones, because a record is one document."""
    for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n"):
        if not line.isspace():
            for start in range(0, len(line), LONGEST_DOCUMENT):
                end = start + LONGEST_DOCUMENT
                yield line[start:end] + ("\n" if end >= len(line) else "")
