"""Reads JSON, Parquet, Arrow and wikiextractor's output as records with named fields."""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from pert_jax.errors import InputError
from pert_jax.reading import lines
from pert_jax.runtime import storage

Located = tuple[str, Any]  # A value follows its file and line, which messages quote.
NumberedLines = Iterable[tuple[int, str]]
_BATCH_SIZE = 128
_DEEPEST_NESTING = 100  # Python parses values that are too deep for it to pickle or to walk.
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class ClassName(str):
    """A `ClassLabel`'s name. Its number matches it to a model whose labels have no names."""

    number: int


@functools.cache
def _class_name(name: str, number: int) -> ClassName:
    found = ClassName(name.strip())
    found.number = number
    return found


def json_lines(numbered: NumberedLines, name: str) -> Iterator[Located]:
    for number, line in numbered:
        if line.strip():
            yield f"{name}, line {number}", _parse_json(line, name, number)


def json_value(numbered: NumberedLines, name: str) -> Iterator[Located]:
    """Yields the items of a JSON array, or the file's one object."""
    parts, length = [], 0
    for _, line in numbered:
        parts.append(line.removesuffix("\n"))
        if (length := length + len(line)) > lines.LONGEST_LINE:
            raise InputError(
                f"{name} is one JSON value, longer than the limit of {lines.LONGEST_LINE:,} "
                "characters. Save it as JSON Lines, with one record per line."
            )
    value = _parse_json("\n".join(parts), name)
    if isinstance(value, list):
        yield from ((f"{name}, item {number}", item) for number, item in enumerate(value, 1))
    else:
        yield name, value


def _parse_json(text: str, name: storage.PathLike, first_line: int = 1) -> Any:
    """Parses JSON that starts at `first_line` of the file `name`."""
    try:
        value = json.loads(text.rstrip(), strict=False)
        if text.count("[") + text.count("{") > _DEEPEST_NESTING and _is_too_deep(value):
            raise RecursionError
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {first_line + error.lineno - 1}: not valid JSON "
            f"({error.msg}, column {error.colno}). Correct or remove the line."
        ) from None
    except RecursionError:
        raise InputError(
            f"{name}, line {first_line}: the JSON is nested deeper than the limit of "
            f"{_DEEPEST_NESTING}. Remove that record."
        ) from None
    except ValueError:
        raise InputError(
            f"{name}, line {first_line}: a number has more digits than the limit of "
            f"{sys.get_int_max_str_digits():,}. Put it in quotes."
        ) from None
    if _ESCAPED_SURROGATE.search(text):
        # Half an emoji, as left by tools that cut UTF-16 strings, cannot be tokenised.
        return json.loads(lines.well_formed(json.dumps(value, ensure_ascii=False)))
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST_NESTING + 1):
        nested = [each for each in level if isinstance(each, list | dict)]
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
    return bool(nested)


def wiki_articles(numbered: NumberedLines, name: str) -> Iterator[str]:
    article: list[str] | None = None
    for number, line in numbered:
        if article is None and line.startswith("<doc "):
            article = []
        elif article is not None and line.strip() == "</doc>":
            yield "".join(article)
            article = None
        elif article is not None:
            article.append(line)
        elif line.strip():
            raise InputError(
                f"{name}, line {number}: text outside <doc> tags, which wikiextractor never "
                "writes. Remove it, or set --config.data.format=text."
            )
    if article is not None:
        raise InputError(f"{name} ends inside a <doc>, so it was cut short. Copy it again.")


def columnar(
    file: storage.Path, kind: str, column: str = "", row_groups: tuple[int, int] | None = None
) -> Iterator[Located]:
    """Yields rows with class labels as names. If `column` is given, all other fields are None."""
    with _open_columnar(file, kind) as reader:
        schema = reader.schema_arrow if kind == "parquet" else reader.schema
        wanted, number = [column] if column in schema.names else schema.names, 0
        if kind == "parquet":
            groups = range(*row_groups or (reader.num_row_groups,))
            number = sum(reader.metadata.row_group(n).num_rows for n in range(groups.start))
            # pyarrow keeps every row group of a call in memory, so each call reads one.
            batches: Iterable[Any] = (
                batch
                for group in groups
                for batch in reader.iter_batches(_BATCH_SIZE, [group], wanted, use_threads=False)
            )
        elif isinstance(reader, pyarrow.ipc.RecordBatchFileReader):
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader
        blank, names = dict.fromkeys(schema.names), {} if column else _label_names(schema, file)
        for batch in batches:
            batch.validate(full=True)  # A damaged offset would crash the process.
            for record in batch.select(wanted).to_pylist():
                number += 1
                yield f"{file}, row {number}", with_label_names(blank | record, names)


def row_group_bytes(file: storage.Path) -> list[int]:
    """Returns the uncompressed size of each row group of a Parquet file."""
    with _open_columnar(file, "parquet") as reader:
        return [reader.metadata.row_group(n).total_byte_size for n in range(reader.num_row_groups)]


def with_label_names(record: dict[str, Any], names: Mapping[str, list[str]]) -> dict[str, Any]:
    """Replaces label ids with names. An id out of range, such as the usual -1, becomes None."""

    def named(value: Any, among: list[str]) -> Any:
        if isinstance(value, list):
            return [named(each, among) for each in value]
        if isinstance(value, int):
            return _class_name(among[value], value) if 0 <= value < len(among) else None
        return value

    return record | {
        key: named(record[key], among) for key, among in names.items() if key in record
    }


def _label_names(schema: pyarrow.Schema, file: storage.Path) -> dict[str, list[str]]:
    """Returns the class names that Hugging Face's datasets recorded for each column."""
    beside = file.parent / "dataset_info.json"
    if stored := (schema.metadata or {}).get(b"huggingface"):
        info = json.loads(stored).get("info", {})
    else:
        info = storage.read_json(beside) if beside.exists() else {}
    found = {}
    for key, feature in (info.get("features") or {}).items():
        feature = feature[0] if isinstance(feature, list) else feature
        feature = feature.get("feature", feature)
        if isinstance(feature, dict) and isinstance(feature.get("names"), list):
            found[key] = feature["names"]
    return found


@contextlib.contextmanager
def _open_columnar(file: storage.Path, kind: str) -> Iterator[Any]:
    with lines.open_binary(file) as raw:
        is_ipc_file = raw.read(6) == b"ARROW1"
        raw.seek(max(raw.seek(0, os.SEEK_END) - len(_END_OF_STREAM), 0))
        is_ended = raw.read() == _END_OF_STREAM
        raw.seek(0)
        try:
            # pyarrow would silently read a stream that was cut short between two batches.
            if kind == "arrow" and not is_ipc_file and not is_ended:
                raise pyarrow.ArrowInvalid("it lacks the mark of its end")
            if kind == "parquet":
                yield pyarrow.parquet.ParquetFile(
                    raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
            else:
                yield pyarrow.ipc.open_file(raw) if is_ipc_file else pyarrow.ipc.open_stream(raw)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            if isinstance(error, OSError) and error.errno:  # The storage failed, not the file.
                raise
            raise InputError(
                f"{file} is not a whole {kind.title()} file ({str(error).splitlines()[0][:120]}). "
                "Copy it again; after `git clone`, run `git lfs pull`."
            ) from None
