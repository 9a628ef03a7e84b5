"""Cuts a corpus into work items of about equal size, without reading its text."""

import itertools
from collections.abc import Iterator
from concurrent import futures

import regex

from pert_jax.reading import lines, records
from pert_jax.reading.documents import Corpus, Span
from pert_jax.runtime import storage
from pert_jax.runtime.console import with_progress

SMALLEST_ITEM, _LARGEST_ITEM = 2 << 20, 256 << 20  # These count bytes of text.
_WANTED_ITEMS, _READERS = 256, 16
_COMPRESSION_RATIO = 3  # This estimate only balances the work items.
_SEARCH_BYTES = 1 << 20
_SEPARATORS = {"text": regex.compile(rb"\n\r?\n"), "jsonl": regex.compile(rb"\n")}


def work_items(corpus: Corpus) -> list[list[Span]]:
    """Returns groups of spans that cover the corpus in order. A compressed file is never cut."""
    if not corpus.has_files:
        return [[Span(corpus.source)]]
    sizes = {name: corpus.stats[name].length for name in corpus.names}
    wanted = min(max(sum(sizes.values()) // _WANTED_ITEMS, SMALLEST_ITEM), _LARGEST_ITEM)
    items: list[list[Span]] = []
    filled = wanted
    # Finding where to cut a file in a bucket takes several requests, so threads share the files.
    with futures.ThreadPoolExecutor(_READERS) as readers:
        cut = readers.map(lambda name: list(_spans(corpus, name, sizes[name], wanted)), sizes)
        counted = with_progress(cut, "scan", "files", len(sizes))
        for span, text_bytes in itertools.chain.from_iterable(counted):
            if filled >= wanted:
                items.append([])
                filled = 0
            items[-1].append(span)
            filled += text_bytes
    return items


def _spans(corpus: Corpus, name: str, size: int, wanted: int) -> Iterator[tuple[Span, int]]:
    is_compressed = lines.compression_of(name) or name.endswith(".parquet")
    text_bytes = size * _COMPRESSION_RATIO if is_compressed else size
    kind = corpus.format_of(name) if text_bytes > wanted else ""
    if kind == "parquet":
        first, filled, groups = 0, 0, records.row_group_bytes(storage.path(name))
        for end, group_bytes in enumerate(groups, 1):
            filled += group_bytes
            if filled >= wanted or end == len(groups):
                yield Span(name, (first, end)), filled
                first, filled = end, 0
    elif kind in _SEPARATORS and lines.is_plain_utf8(name, corpus.encoding):
        start, count = 0, round(size / wanted)
        for guess in (size * number // count for number in range(1, count)):
            ahead = storage.read_range(storage.path(name), guess, _SEARCH_BYTES)
            if guess > start and (found := _SEPARATORS[kind].search(ahead)):
                yield Span(name, (start, guess + found.end())), wanted
                start = guess + found.end()
        if start < size:
            yield Span(name, (start, size)), wanted
    else:
        yield Span(name), text_bytes
