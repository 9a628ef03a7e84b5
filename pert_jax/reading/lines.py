"""The one place where bytes become text: compression, byte order marks, encodings and line ends."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

import pyarrow
import regex

from pert_jax.errors import InputError
from pert_jax.runtime import storage

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STDIN = "-"
LONGEST_LINE = 200_000_000  # Characters, also of a JSON value that spans lines
DEEPEST_NESTING = 100
COMPRESSED = regex.compile(r"\.(gz|zst|zstd|bz2|xz)$")
ByteRange = tuple[int, int]  # Of whole lines in an uncompressed UTF-8 file

_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # For `--long`
# By their first bytes, because stdin has no suffix.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": lambda raw: gzip.GzipFile(fileobj=raw),
    rb"BZh\d(1AY|\x17rE)": bz2.BZ2File,
    rb"\xfd7zXZ": lzma.LZMAFile,
    rb"\x28\xb5\x2f\xfd|.\x2a\x4d\x18": lambda raw: zstd.ZstdFile(raw, options=_ANY_WINDOW),
}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip or Office file",
    rb"\xd0\xcf\x11\xe0": "an Office file",
    rb"%PDF-": "a PDF",
    rb"(?s).{257}ustar[ \0]": "a tar archive",
    rb"PAR1\x15": "a Parquet file whose name does not end in .parquet",
}
# No valid text holds a lone surrogate, so one can stand for bytes that do not decode.
_UNDECODABLE, _HALF = "\udfff", "\udffe"
_SURROGATE_IN_UTF8 = regex.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]")
_SURROGATE = regex.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = regex.compile(r"\\u[dD][89a-fA-F]")


def _mark(error: Any) -> tuple[str, int]:
    if error.encoding == "utf-8" and _SURROGATE_IN_UTF8.match(error.object, error.start):
        return _HALF, error.start + 3
    is_half = error.encoding.startswith("utf-16") and error.reason.startswith("illegal")
    return _HALF if is_half else _UNDECODABLE, error.end


codecs.register_error("pert_jax.mark", _mark)


def read_lines(
    name: storage.PathLike,
    encoding: str = "",
    longest: int = 0,
    part: ByteRange | None = None,
) -> Iterator[tuple[int, str]]:
    """Yields (line number, text), with every line end read as "\\n" and kept.

    A byte order mark decides the encoding, then `encoding`, then UTF-8. With `longest`, a
    longer line comes in several pieces that share a number.
    """
    number, length = 1, 0
    with _open_bytes(name) as raw:
        try:
            file = _as_text(raw, name, encoding, part)
            while line := file.readline(longest or LONGEST_LINE + 1):
                if _UNDECODABLE in line:
                    raise InputError(
                        f"{name}, line {number}: not valid {file.encoding}. Name the encoding "
                        "with --config.data.encoding (--encoding for predict): for example "
                        "gb18030, big5 or windows-1252. If the encoding is right, correct the line."
                    )
                if _HALF in line:
                    raise InputError(
                        f"{name}, line {number}: it holds half of an emoji or another rare "
                        "character, as left by a tool that counts UTF-16 units. Write the whole "
                        "character in its place, or remove each half."
                    )
                if length + len(line) > LONGEST_LINE:
                    raise InputError(
                        f"{name}, line {number}: it is longer than the limit of {LONGEST_LINE:,} "
                        "characters. Write one paragraph or one record per line."
                    )
                # Files joined with `cat` have a mark at each joint.
                yield number, line if length else line.removeprefix("\ufeff")
                number, length = (
                    (number + 1, 0) if line[-1] == "\n" else (number, length + len(line))
                )
        except UnicodeError:  # Only these two codecs raise in spite of the error handler.
            raise InputError(
                f"{name}, line 1: {encoding} needs a byte order mark, and the file has none. "
                f"Name the byte order: {encoding}-le or {encoding}-be."
            ) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if isinstance(error, OSError) and error.errno:  # The disk's fault, not the file's
                raise
            raise InputError(
                f"{name}, line {number}: the compressed data is damaged ({error}). Copy the file "
                "again."
            ) from None


def read_text(name: storage.PathLike, encoding: str = "") -> str:
    return "".join(line for _, line in read_lines(name, encoding))


def is_plain_utf8(name: storage.PathLike, encoding: str) -> bool:
    """Whether it can be read from the start of any line."""
    with _open_bytes(name) as raw:
        head = raw.read(4096)
    is_compressed = any(regex.match(magic, head) for magic in _DECOMPRESSORS)
    return not is_compressed and _choose_encoding(name, head, encoding) == "utf-8"


def parse_json(text: str, name: storage.PathLike, first_line: int = 1) -> Any:
    """Parses JSON that starts at `first_line` of the file `name`."""
    try:
        value = json.loads(text.rstrip(), strict=False)
        if text.count("[") + text.count("{") > DEEPEST_NESTING and _is_too_deep(value):
            raise RecursionError
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {first_line + error.lineno - 1}: not valid JSON "
            f"({error.msg}, column {error.colno}). Correct or remove the line."
        ) from None
    except RecursionError:
        raise InputError(
            f"{name}, line {first_line}: the JSON is nested deeper than the limit of "
            f"{DEEPEST_NESTING}. Remove that record."
        ) from None
    except ValueError:
        raise InputError(
            f"{name}, line {first_line}: a number has more digits than the limit of "
            f"{sys.get_int_max_str_digits():,}. Put it in quotes."
        ) from None
    if _ESCAPED_SURROGATE.search(text):
        # Half an emoji, as left by tools that cut UTF-16 strings, cannot be tokenised.
        return json.loads(well_formed(json.dumps(value, ensure_ascii=False)))
    return value


def well_formed(text: str) -> str:
    """Replaces lone surrogates with U+FFFD, keeping every offset."""
    return _SURROGATE.sub("\ufffd", text)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_NESTING + 1):
        nested = [each for each in level if isinstance(each, list | dict)]
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
    return bool(nested)


def _as_text(
    raw: Any, name: storage.PathLike, encoding: str, part: ByteRange | None
) -> io.TextIOWrapper:
    if part:
        raw = pyarrow.PythonFile(raw, mode="r").get_stream(part[0], part[1] - part[0])
        return io.TextIOWrapper(io.BufferedReader(raw, 1 << 20), "utf-8", errors="pert_jax.mark")
    stream = io.BufferedReader(raw, 1 << 20)
    if COMPRESSED.search(str(name)) and not stream.peek(1):
        raise EOFError("the file has 0 bytes")
    for magic, decompressor in _DECOMPRESSORS.items():
        if regex.match(magic, stream.peek(8)[:8]):
            stream = io.BufferedReader(decompressor(stream), 1 << 20)
            break
    chosen = _choose_encoding(name, stream.peek(4096)[:4096], encoding)
    try:
        return io.TextIOWrapper(stream, chosen, errors="pert_jax.mark")
    except LookupError:
        raise InputError(
            f"There is no text encoding called {encoding!r}. "
            "Use a name such as gb18030, big5 or windows-1252."
        ) from None


def _open_bytes(name: storage.PathLike) -> IO[bytes]:
    if name == STDIN:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        shutil.copyfileobj(sys.stdin.buffer, copy)  # A pipe may give too few bytes to peek at.
        copy.seek(0)
        return copy
    try:
        return cast(IO[bytes], storage.path(name).open("rb"))
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder. Name a file in it.") from None


def _choose_encoding(name: storage.PathLike, head: bytes, named: str) -> str:
    for magic, kind in _NOT_TEXT.items():
        if regex.match(magic, head):
            raise InputError(f"{name} is {kind}, not text. Unpack, convert or rename it.")
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if named:
        return named
    # Latin text in UTF-16 is also valid UTF-8, with a NUL beside every letter.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(4, len(head) / 4) and min(even, odd) < max(even, odd) / 8:
        guess = "utf-16-le" if odd > even else "utf-16-be"
        raise InputError(
            f"{name}, line 1: this looks like UTF-16 with no byte order mark. "
            f"Set --config.data.encoding={guess} (--encoding for predict)."
        )
    return "utf-8"
