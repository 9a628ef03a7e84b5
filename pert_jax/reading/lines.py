"""Reads a file as lines of text. Every reader decompresses and decodes through this module."""

import codecs
import contextlib
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import fsspec.compression
import pyarrow
import w3lib.encoding

from pert_jax.errors import InputError
from pert_jax.runtime import storage

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STDIN = "-"
LONGEST_LINE = 200_000_000  # In characters. It also limits a JSON value that spans lines.
# fsspec's own list of suffixes has .zip, of which it would silently read only the first member.
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_BUFFER_BYTES, _FIRST_LINES = 1 << 20, 10
_SURROGATE = re.compile("[\ud800-\udfff]")
_INVALID = "\udcff"  # No valid text has it.

# Invalid bytes are marked, and then refused. A strict decoder could not name the line.
codecs.register_error("pert_jax.mark", lambda error: (_INVALID, error.end))


def read_lines(
    name: storage.PathLike,
    encoding: str = "",
    longest: int = 0,
    part: tuple[int, int] | None = None,
) -> Iterator[tuple[int, str]]:
    """Yields (line number, text), with every line end read as "\\n" and kept.

    A byte order mark decides the encoding, then `encoding`, then UTF-8. A line that is longer than
    `longest` comes in several pieces that share a number. `part` is a range of bytes that holds
    whole lines, in a file for which `is_plain_utf8` is true.
    """
    number, length = 1, 0
    with _open_text(name, encoding, part) as file:
        while line := file.readline(longest or LONGEST_LINE + 1):
            # UTF-16 with no byte order mark may pass as UTF-8, but its first lines have NULs.
            if _INVALID in line or (number <= _FIRST_LINES and "\0" in line):
                raise _not_text(name, number, file.encoding)
            if length + len(line) > LONGEST_LINE:
                raise InputError(
                    f"{name}, line {number}: it is longer than the limit of {LONGEST_LINE:,} "
                    "characters. Write one paragraph or one record per line."
                )
            # Files joined with `cat` have a byte order mark at each joint.
            yield number, line if length else line.removeprefix("\ufeff")
            number, length = (number + 1, 0) if line[-1] == "\n" else (number, length + len(line))


def read_text(name: storage.PathLike, encoding: str = "") -> str:
    return "".join(line for _, line in read_lines(name, encoding))


def compression_of(name: storage.PathLike) -> str | None:
    """Returns fsspec's name for the compression that the file's suffix implies."""
    return _COMPRESSIONS.get(os.path.splitext(name)[1].lower())


def is_plain_utf8(name: storage.PathLike, encoding: str) -> bool:
    """Returns whether the file can be read from the start of any line."""
    if compression_of(name):
        return False
    with _open_text(name, encoding) as file:
        return file.encoding == "utf-8"


def well_formed(text: str) -> str:
    """Replaces lone surrogates with U+FFFD, keeping every offset."""
    return _SURROGATE.sub("\ufffd", text)


def open_binary(name: storage.PathLike) -> Any:
    try:
        if name == STDIN:
            return open(sys.stdin.fileno(), "rb", closefd=False)
        return storage.path(name).open("rb")
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder. Name a file in it.") from None


@contextlib.contextmanager
def _open_text(
    name: storage.PathLike, encoding: str, part: tuple[int, int] | None = None
) -> Iterator[io.TextIOWrapper]:
    compression = compression_of(name)
    with open_binary(name) as raw:
        if part:
            raw = pyarrow.PythonFile(raw, mode="r").get_stream(part[0], part[1] - part[0])
        stream = io.BufferedReader(raw, _BUFFER_BYTES)
        try:
            if compression and not stream.peek(1):  # gzip would read this as an empty text.
                raise EOFError("the file has 0 bytes")
            stream = fsspec.compression.compr[compression](stream, mode="rb")
            marked = "utf-8" if part else w3lib.encoding.read_bom(stream.peek(4))[0] or ""
            # Python's codecs consume the mark only if their name leaves out the byte order.
            encoding = re.sub("-[bl]e$", "", marked) or encoding or "utf-8"
            yield io.TextIOWrapper(stream, encoding, errors="pert_jax.mark")
        except LookupError:
            raise InputError(
                f"There is no text encoding called {encoding!r}. "
                "Use a name such as gb18030, big5 or windows-1252."
            ) from None
        except UnicodeError:  # The codecs utf-16 and utf-32 raise this if there is no mark.
            raise _not_text(name, 1, encoding) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if not compression or getattr(error, "errno", None):  # The storage failed.
                raise
            raise InputError(
                f"{name} cannot be decompressed as {compression} ({error}). If it is damaged, copy "
                "it again. Otherwise correct its suffix, or decompress it first."
            ) from None


def _not_text(name: storage.PathLike, number: int, encoding: str) -> InputError:
    return InputError(
        f"{name}, line {number}: not valid {encoding} text. Name the encoding with "
        "--config.data.encoding (--encoding for predict): for example gb18030, big5, windows-1252 "
        "or utf-16-le. If the encoding is right, remove the invalid bytes or NUL characters. A "
        "compressed file needs its suffix, such as .gz. Unpack an archive, and save an Office file "
        "or a PDF as text."
    )
