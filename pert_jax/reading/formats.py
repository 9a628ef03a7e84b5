"""Which of a source's files hold data, and which format each has."""

import itertools
import re
from collections.abc import Iterable, Sequence

from pert_jax.errors import InputError
from pert_jax.reading import lines, splits
from pert_jax.reading.listing import find_files
from pert_jax.runtime import storage

BINARY = ("parquet", "arrow")
RECORDS = ("jsonl", "json", *BINARY)  # These name their fields without a header.
TABLES = ("csv", "tsv")
FORMAT_FLAG = "--config.data.format (--format for predict)"
_BY_SUFFIX = {
    **{name: name for name in (*TABLES, *BINARY)},
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("conll", "bio", "iob", "iob2", "bmes", "bioes"), "conll"),
    **dict.fromkeys(("xml", "html", "htm", "xhtml", "sgml"), "markup"),
}
# A file is also text if it has no suffix, or ends in a shard number or a language code.
_TEXT_SUFFIX = re.compile(
    r"te?xt|md|markdown|rst|raw|tokens|tok|seg|utf-?8|corpus|sents?|train|valid|dev|test|"
    r"|\d[\w-]*|(?!7z|db|js|py|pt|sh|so)[a-z]{2}([_-][a-z]+)?"
)
_FORMAT_BY_START = {  # A file that is named as text may hold one of these formats.
    r'(\[\s*)?\{\s*"[^"]*"\s*:': "json",
    r"<doc id=": "wikiextractor",
    r"(?i)<(\?xml|!doctype|html)": "markup",
    r"version https://git-lfs": "pointer",
}
_METADATA = re.compile(
    r"(?i)(readme|licen[cs]e)(\.\w+)?|_(success|metadata|common_metadata|started_\d+|committed_\d+)"
    r"|(dataset_infos?|dataset_dict|state)\.json"
)
_CACHE = re.compile(r"cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow")


def named_format(name: storage.PathLike) -> str:
    """Returns the format that the suffix implies, or "" if the suffix is unknown."""
    stem = str(name).rpartition("/")[2].lower()
    if lines.compression_of(stem):
        stem = stem.rpartition(".")[0]
    suffix = stem.rpartition(".")[2] if "." in stem else ""
    return _BY_SUFFIX.get(suffix, "text" if _TEXT_SUFFIX.fullmatch(suffix) else "")


def format_of(name: storage.PathLike, given: str, opening: str) -> str:
    """Returns the user's `given` format, or the one that the name and the `opening` text imply."""
    found, opening = given or named_format(name), opening.lstrip()
    seen = next((kind for start, kind in _FORMAT_BY_START.items() if re.match(start, opening)), "")
    if not given and seen and (found in ("text", "") or seen == "pointer"):
        found = seen
    if found == "pointer":
        raise InputError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if found == "markup":
        raise InputError(
            f"{name}, line 1: this is XML or HTML. Extract its text, or set {FORMAT_FLAG} to text "
            "to read its tags as words."
        )
    if found in ("json", "jsonl"):  # Either suffix is used for both.
        first, line_end, second = opening.partition("\n")
        is_cut_short = second.startswith("{") and not first.rstrip().endswith(("[", ",", ":"))
        is_record = first.startswith("{") and (
            first.rstrip().endswith("}") or is_cut_short or not line_end
        )
        return "jsonl" if is_record or not opening else "json"
    return found


def file_format(file: storage.PathLike, given: str, encoding: str) -> str:
    if (named := given or named_format(file)) in BINARY:
        return named
    pieces = (piece for _, piece in lines.read_lines(file, encoding, 4096))
    return format_of(file, given, opening_of(pieces))


def opening_of(pieces: Iterable[str]) -> str:
    """Returns the first two lines that are not blank, or the start of a long first line."""
    filled = list(itertools.islice(filter(str.strip, itertools.islice(pieces, 200)), 2))
    return filled[0] if filled and not filled[0].endswith("\n") else "".join(filled)


def data_files(
    source: str, given: str, split: splits.Wanted | None = None
) -> tuple[list[storage.Path], list[storage.Path]]:
    """Returns the files to read and the files to skip. A single named file is always read.

    If the files are named after splits, only the wanted `split` is read. A corpus has no `split`,
    so all of its files are read, except that a Hub data set gives only its training files.
    """
    files = list(find_files(source))
    if files == [storage.path(source)]:
        return files, []
    taken = readable(files, given)
    data = [file for file in taken if file.suffix != ".md"]
    if all(named_format(file) in RECORDS for file in data) and splits.files_of(data, "train"):
        taken, split = data, split or "train"
    if split and is_divided(taken):
        wanted, named = splits.files_of(taken, split), splits.named_files(taken)
        if not wanted and split == "train":  # For example, data.csv lies beside test.csv.
            wanted = [file for file in taken if file not in named]
        if not wanted and split != "predict":
            holds = listed(file.name for file in taken)
            raise splits.missing(source, split, holds, "Name the file to read.")
        taken = wanted or taken
    return taken, sorted(set(files) - set(taken), key=str)


def readable(files: Sequence[storage.Path], given: str) -> list[storage.Path]:
    """Returns a folder's files without its metadata, caches and unknown formats."""
    taken = [f for f in files if not _METADATA.fullmatch(f.name) and (given or named_format(f))]
    if all(file.suffix == ".md" for file in taken):
        taken = [file for file in files if file.suffix == ".md"]
    if not taken:
        raise unknown_format(files[0])
    # `datasets` leaves caches beside the files that it saved.
    return [file for file in taken if not _CACHE.fullmatch(file.name)] or taken


def is_divided(files: Sequence[storage.Path]) -> bool:
    """Returns whether the files are named after splits. One "turing-test.txt" of many is not."""
    named = splits.named_files(files)
    is_text = all(named_format(file) == "text" for file in files)
    return bool(named) and not (is_text and len(named) < len(files) / 4)


def unknown_format(name: storage.PathLike) -> InputError:
    return InputError(
        f"{name} has no suffix that names a format. Set {FORMAT_FLAG} to one of text, jsonl, json, "
        "csv, tsv, parquet, arrow or wikiextractor."
    )


def listed(names: Iterable[object], most: int = 8) -> str:
    """Joins names for a message, and counts those after the first `most`."""
    every = [str(name)[:60] for name in names]
    return ", ".join(every[:most]) + (f" and {len(every) - most:,} more" if every[most:] else "")
