"""The order in which training reads packed sequences, from one source or a mixture.

The order depends only on the seed, and reading can start anywhere in it. So resuming is exact.

In a large corpus, a batch's rows are divided into lanes. A lane is a few neighbouring rows of every
batch, and reads its own part of each epoch, so a host reads only the blocks of its own lanes. Lanes
follow from the batch and the corpus alone, so the batches are the same on any number of hosts.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent import futures

import numpy as np

from pert_jax.data.store import Blocks

MOST_LANES = 64  # A slice of 256 chips has this many hosts.
_BLOCKS_PER_WINDOW = 32  # Sequences are shuffled within a window of about 16M tokens.
_READERS = 8
_RESOLUTION = 1 << 20  # A mixture's weights are rounded to fractions with this denominator.


@dataclasses.dataclass(frozen=True)
class PackedSequences:
    blocks: Blocks
    seq_len: int
    padding: float
    part: range | None = None  # A lane reads only these sequences of each epoch.
    already_read: int = 0  # Earlier phases have read so many sequences, over all lanes.

    def __len__(self) -> int:
        return int(self._lengths.sum())

    def lane(self, start: int, end: int, batch_size: int) -> "PackedSequences":
        """Returns the part of every epoch that these rows of a batch read."""
        first, last = (len(self) * row // batch_size for row in (start, end))
        return dataclasses.replace(self, part=range(first, max(last, first + 1)))

    def batches(self, seed: int, batch_size: int, first_step: int = 0) -> Iterator[np.ndarray]:
        """Yields [batch_size, seq_len] batches for ever."""
        return _batched(self.stream(seed, first_step * batch_size), batch_size)

    def stream(self, seed: int, first: int) -> Iterator[np.ndarray]:
        """Yields the [seq_len] sequences one by one, from number `first` on."""
        # The next window loads while this one is used, which hides a bucket's latency.
        with futures.ThreadPoolExecutor(1) as loader:
            loads = (loader.submit(self._load, *window) for window in self._windows(seed, first))
            for current, _ in itertools.pairwise(loads):
                yield from current.result()

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        return self.blocks.entries["size"].astype(np.int64) // self.seq_len

    def _windows(self, seed: int, first: int) -> Iterator[tuple[np.ndarray, list[int], slice]]:
        """Yields each shuffle window's blocks, its seed, and the sequences to take from it."""
        part, count = self.part or range(len(self)), len(self.blocks)
        first_epoch, skip = divmod(first + self.already_read * len(part) // len(self), len(part))
        windows = count if self.part else math.ceil(count / _BLOCKS_PER_WINDOW)
        # The first windows take the blocks that are left over.
        numbers = np.arange(windows + 1)
        bounds = numbers * (count // windows) + np.minimum(numbers, count % windows)
        for epoch in itertools.count(first_epoch):
            # RandomState gives the same numbers in every NumPy version, unlike Generator.
            order = np.random.RandomState([seed, epoch]).permutation(count)
            starts = np.append(0, np.cumsum(self._lengths[order]))[bounds]
            begin, skip = part.start + skip, 0
            first_window = starts.searchsorted(begin, "right") - 1
            for number in range(first_window, starts.searchsorted(part.stop)):
                wanted = slice(max(begin - starts[number], 0), part.stop - starts[number])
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


@dataclasses.dataclass(frozen=True)
class MixedSequences:
    """Interleaves several sources. A sequence's number alone decides which it comes from."""

    sources: Sequence[PackedSequences]
    shares: Sequence[float]  # Each source gives this share of the tokens that are not padding.
    phase: int = 0  # Lanes start at different places in the pattern, so that each batch is mixed.

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    @property
    def seq_len(self) -> int:
        return self.sources[0].seq_len

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """Returns each source's share of the sequences."""
        weights = np.divide(self.shares, [1 - each.padding for each in self.sources])
        return weights / weights.sum()

    @property
    def padding(self) -> float:
        return float(self.weights @ [each.padding for each in self.sources])

    def lane(self, start: int, end: int, batch_size: int) -> "MixedSequences":
        lanes = [each.lane(start, end, batch_size) for each in self.sources]
        return MixedSequences(lanes, self.shares, phase=start)

    def batches(self, seed: int, batch_size: int, first_step: int = 0) -> Iterator[np.ndarray]:
        return _batched(self._stream(seed, first_step * batch_size), batch_size)

    def _stream(self, seed: int, first: int) -> Iterator[np.ndarray]:
        taken = np.diff(self._counts(self.phase + np.array([0, first])))[:, 0].tolist()
        streams = [each.stream(seed, n) for each, n in zip(self.sources, taken, strict=True)]
        for start in itertools.count(self.phase + first, 1024):
            counts = self._counts(np.arange(start, start + 1024 + 1))
            for source in np.diff(counts).argmax(0).tolist():  # One count rises at each number.
                yield next(streams[source])

    def _counts(self, totals: np.ndarray) -> np.ndarray:
        """Returns [sources, totals]: how many of the first `total` sequences each source gives.

        Each takes its part, rounded down, of what the earlier ones leave. So no count ever falls.
        """
        counts, left = [], totals.astype(np.int64)
        for number, weight in enumerate(self.weights):
            part = max(round(_RESOLUTION * weight / self.weights[number:].sum()), 1)
            counts.append(left * part // _RESOLUTION)
            left = left - counts[-1]
        return np.array(counts)


Sequences = PackedSequences | MixedSequences


def mixed(sources: Sequence[PackedSequences], shares: Sequence[float]) -> Sequences:
    """Mixes the sources that have both text and a share."""
    kept = [(each, share) for each, share in zip(sources, shares, strict=True) if each and share]
    if len(kept) < 2:
        return kept[0][0] if kept else sources[0]
    return MixedSequences([each for each, _ in kept], [share for _, share in kept])


def _batched(sequences: Iterator[np.ndarray], batch_size: int) -> Iterator[np.ndarray]:
    while True:
        yield np.array(list(itertools.islice(sequences, batch_size)))


def lane_starts(count: int, batch_size: int, usual_size: int) -> list[int]:
    """Returns each lane's first row. A multiple of the usual batch is cut in the same ratios."""
    parts = 1 if batch_size % usual_size else batch_size // usual_size
    starts = (parts * (lane * (batch_size // parts) // count) for lane in range(count))
    return list(dict.fromkeys(starts))  # A batch may have fewer rows than there are lanes.


def rows_by_lane(
    sequences: Sequences,
    seed: int,
    batch_size: int,
    first_step: int,
    rows: np.ndarray,
    starts: Sequence[int],
) -> Iterator[np.ndarray]:
    """Yields [rows, seq_len] of each batch. A lane that has none of those rows is not read."""
    streams, picks = [], []
    for start, end in itertools.pairwise([*starts, batch_size]):
        if len(picked := rows[(start <= rows) & (rows < end)] - start):
            lane = sequences.lane(start, end, batch_size) if starts[1:] else sequences
            streams.append(lane.batches(seed, end - start, first_step))
            picks.append(picked)
    nothing = np.zeros((0, sequences.seq_len), np.int32)
    while True:
        parts = (next(stream)[picked] for stream, picked in zip(streams, picks, strict=True))
        yield np.concatenate([nothing, *parts])
