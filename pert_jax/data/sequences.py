"""A store's packed sequences at one length, and the order in which training reads them."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import Any

import numpy as np

from pert_jax.data import blocks, store
from pert_jax.data.blocks import SPLITS, Blocks
from pert_jax.data.packing import Packer
from pert_jax.data.store import Store
from pert_jax.data.workers import Workers
from pert_jax.runtime import storage
from pert_jax.runtime.console import Progress
from pert_jax.tokenization.spelling import token_kinds

_MANIFEST, _WORK_FOLDER = "rows.json", "unfinished"
_BLOCKS_PER_WINDOW = 32  # Sequences are shuffled among this many blocks, about 16M tokens
_READERS = 8
_FEWEST_BLOCKS_FOR_WORKERS = 64


@dataclasses.dataclass(frozen=True)
class PackedSequences:
    blocks: Blocks
    seq_len: int
    padding: float
    part: range | None = None  # Of each epoch's sequences, if this is one lane of a batch

    def __len__(self) -> int:
        return int(self._lengths.sum())

    def lane(self, start: int, end: int, batch_size: int) -> "PackedSequences":
        """For these rows of a batch: the same share of every epoch, read one block at a time."""
        first, last = (len(self) * row // batch_size for row in (start, end))
        return dataclasses.replace(self, part=range(first, max(last, first + 1)))

    def batches(self, seed: int, batch_size: int, first_step: int = 0) -> Iterator[np.ndarray]:
        """Endless [batch_size, seq_len] batches, each a pure function of the seed and its step."""
        reader = Reader(self.windows(seed, first_step * batch_size))
        while True:
            yield reader.take(batch_size)

    def windows(self, seed: int, first_sequence: int) -> Iterator[np.ndarray]:
        """The endless stream of sequences, in pieces."""
        # The next window loads while this one is used, which hides a bucket's latency.
        with futures.ThreadPoolExecutor(1) as loader:
            loads = (loader.submit(self._load, *plan) for plan in self._plans(seed, first_sequence))
            current = next(loads)
            for following in loads:
                window, current = current.result(), following
                yield window

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        return self.blocks.entries["size"].astype(np.int64) // self.seq_len

    def _plans(
        self, seed: int, first_sequence: int
    ) -> Iterator[tuple[np.ndarray, list[int], slice]]:
        """Each window's blocks, its seed, and the sequences to take from it."""
        part, count = self.part or range(len(self)), len(self.blocks)
        first_epoch, skip = divmod(first_sequence, len(part))
        windows = count if self.part else -(-count // _BLOCKS_PER_WINDOW)
        # The first windows take the blocks that are left over.
        numbers = np.arange(windows + 1)
        bounds = numbers * (count // windows) + np.minimum(numbers, count % windows)
        for epoch in itertools.count(first_epoch):
            # RandomState, because its streams are the same in every NumPy version.
            order = np.random.RandomState([seed, epoch]).permutation(count)
            starts = np.append(0, np.cumsum(self._lengths[order]))[bounds]
            first, skip = part.start + skip, 0
            for number in range(
                starts.searchsorted(first, "right") - 1, starts.searchsorted(part.stop)
            ):
                wanted = slice(max(first - starts[number], 0), part.stop - starts[number])
                yield order[bounds[number] : bounds[number + 1]], [seed, epoch, number], wanted

    def _load(self, group: np.ndarray, seed: list[int], wanted: slice) -> np.ndarray:
        ends = np.cumsum(self._lengths[group])
        places = np.split(np.random.RandomState(seed).permutation(ends[-1]), ends[:-1])
        window = np.empty((ends[-1], self.seq_len), np.int32)

        def place(block: int, indices: np.ndarray) -> None:
            window[indices] = self.blocks.read(block).reshape(-1, self.seq_len)

        with futures.ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(place, group, places))
        return window[wanted]


class Reader:
    """Takes any number of sequences from a stream of windows."""

    def __init__(self, windows: Iterator[np.ndarray]) -> None:
        self._windows, self._window = windows, next(windows)

    def take(self, count: int) -> np.ndarray:
        parts = []
        while count > len(self._window):
            parts.append(self._window.copy())  # A view would keep the whole window alive.
            count -= len(self._window)
            self._window = parts[-1][:0]  # Frees it before the one after the next loads.
            self._window = next(self._windows)
        parts.append(self._window[:count])
        self._window = self._window[count:]
        return np.concatenate(parts)


def open_sequences(
    corpus: Store,
    seq_len: int,
    spare: storage.Path,
    workers: Workers = Workers(),  # noqa: B008
    wanted: Sequence[str] = (*SPLITS, "all"),
) -> dict[str, PackedSequences]:
    """The `wanted` splits' sequences. Those that the store lacks are packed under `spare`."""
    for home in (corpus.folder, spare):
        folder = home / f"rows-{seq_len}"
        if (folder / _MANIFEST).exists():
            manifest = storage.read_versioned(folder / _MANIFEST, store.FORMAT_VERSION)
            if manifest["corpus"] == corpus.fingerprint:
                break
    else:
        manifest = _pack(corpus, seq_len, folder, workers)
    splits, every = manifest["splits"], Blocks.open(folder, manifest, seq_len)
    return {
        name: PackedSequences(
            every.of_split(name) if name in splits else every,
            seq_len,
            splits.get(name, splits["train"])["padding"],
        )
        for name in wanted
    }


def _pack(corpus: Store, seq_len: int, folder: storage.Path, workers: Workers) -> dict[str, Any]:
    (folder / _MANIFEST).unlink(missing_ok=True)
    tokenizer, tokens = corpus.tokenizer(), corpus.tokens
    continues = token_kinds(tokenizer).continues_character
    packer = Packer(seq_len, tokenizer.frame, tokenizer.pad_id, continues)
    files, job = tokens.by_file(), functools.partial(_pack_file, packer, folder)
    entries, padding = [], np.zeros(len(SPLITS))
    with Progress(f"pack at {seq_len}", "files", len(files)) as progress:
        workers = workers.unless_small(len(tokens) < _FEWEST_BLOCKS_FOR_WORKERS)
        for done, record in enumerate(workers.map(job, enumerate(files)), 1):
            entries += record["entries"]
            padding += record["padding"]
            progress.update(done)
    sizes = (Blocks.of(folder, entries).of_split(split).entries["size"].sum() for split in SPLITS)
    shares = zip(SPLITS, padding.tolist(), sizes, strict=True)
    manifest = {
        "format_version": store.FORMAT_VERSION,
        "corpus": corpus.fingerprint,
        "splits": {
            split: {"padding": padded / max(int(size), 1)} for split, padded, size in shares
        },
        "blocks": blocks.write_index(folder, entries),
    }
    storage.write_json(folder / _MANIFEST, manifest)
    storage.remove_folder(folder / _WORK_FOLDER)
    return manifest


def _pack_file(
    packer: Packer, folder: storage.Path, numbered: tuple[int, Blocks]
) -> dict[str, Any]:
    (number, tokens), padding = numbered, [0] * len(SPLITS)

    def packed() -> Iterator[tuple[int, np.ndarray]]:
        for block, split in enumerate(tokens.entries["split"].tolist()):
            sequences = packer.pack(tokens.read(block))
            padding[split] += int(np.count_nonzero(sequences == packer.pad_id))
            yield split, sequences

    def write() -> dict[str, Any]:
        return {"entries": blocks.write_file(folder, number, packed()), "padding": padding}

    made_from = tokens.entries["checksum"].tolist()
    return storage.remembered(folder / _WORK_FOLDER / f"{number:05}.json", write, made_from)
