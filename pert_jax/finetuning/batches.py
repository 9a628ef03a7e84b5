"""Packs features into sequences, so that short texts need no padding and shapes rarely change."""

import bisect
import itertools
from collections.abc import Callable, Generator, Sequence

import numpy as np
from jax.sharding import Mesh

from pert_jax.finetuning.features import lengths_of
from pert_jax.finetuning.task import Feature, Features, Sampler
from pert_jax.runtime.console import Progress
from pert_jax.training.mesh import host_rows, shard_batch

Row = list[Feature]  # The features of one packed sequence
_NARROWEST = 32
_STEPS_PLANNED = 10_000
_TOKENS_PER_BATCH = 2048  # On each device, when predicting


def training_batches(
    features_of: Callable[[int], Features],
    sampler: Sampler,
    batch_size: int,
    seed: int,
    mesh: Mesh,
    longest: int,
    last_step: int,
    first_step: int,
) -> Generator[dict[str, np.ndarray], None, None]:
    """Yields this host's rows of each step, whose `batch_size` counts the sampler's items.

    Batches have one shape, so that the step compiles once. The rare step that outgrows it, late in
    a long run or where each epoch has new features, gets one that is far larger.
    """
    count, size, first_lengths = sampler.count, sampler.size, lengths_of(features_of(0))

    def steps_of(epoch: int) -> list[np.ndarray]:
        return sampler.steps(np.random.RandomState([seed, epoch]).permutation(count), batch_size)

    width = -(-int(first_lengths.max()) // 8) * 8
    every = itertools.chain.from_iterable(map(steps_of, itertools.count()))
    planned = itertools.islice(every, min(last_step, _STEPS_PLANNED))
    height = max(len(pack(first_lengths[step], width)) for step in planned)

    first_epoch, skip = divmod(first_step, -(-count // batch_size))
    for epoch in itertools.count(first_epoch):
        features = features_of(epoch)
        lengths = lengths_of(features)
        for step in steps_of(epoch)[skip:]:
            shape, rows = (height, width), pack(lengths[step], width)
            while len(rows) > shape[0] or lengths[step].max() > shape[1]:
                shape = _larger_shape(shape, batch_size * size, max(longest, int(lengths.max())))
                rows = pack(lengths[step], shape[1])
            chosen = [[features[n] for n in step[x].tolist()] for x in rows]
            yield _collate(chosen, *shape, mesh, slots=rows if sampler.numbers_features else ())
        skip = 0


def _larger_shape(shape: tuple[int, int], batch_size: int, longest: int) -> tuple[int, int]:
    height, width = shape
    return min(height + height // 2 + 1, batch_size), min(width + width // 2, max(longest, width))


def outputs(
    features: Features,
    forward: Callable[[dict], object],
    mesh: Mesh,
    longest: int,
    first_only: bool = False,
) -> list[np.ndarray]:
    """Returns each feature's [tokens, outputs]. `forward` gives a whole batch's on every host.

    With `first_only`, only the first token's are kept.
    """
    if not features:
        return []
    lengths = lengths_of(features)
    needed = max(_NARROWEST, int(lengths.max()))
    width = min(1 << (needed - 1).bit_length(), longest)
    rows = pack(lengths, width)
    # Two heights and a few widths bound the number of compilations.
    height = mesh.size * (1 if len(rows) <= 2 * mesh.size else max(_TOKENS_PER_BATCH // width, 1))
    found: dict[int, np.ndarray] = {}
    with Progress("encode", "sequences", len(rows)) as progress:
        for start in range(0, len(rows), height):
            some = rows[start : start + height]
            batch = _collate([[features[n] for n in row] for row in some], height, width, mesh)
            del batch["targets"]
            result = np.asarray(forward(shard_batch(batch, mesh)), np.float32)
            for row, values in zip(some, result, strict=False):
                parts = np.split(values, np.cumsum(lengths[row]))
                found |= zip(row, (x[:1].copy() if first_only else x for x in parts), strict=False)
            progress.update(start + len(some))
    return [found[number] for number in range(len(features))]


def pack(lengths: np.ndarray, width: int) -> list[list[int]]:
    """Returns the indices in each row, by best-fit decreasing bin packing."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for number, length in sorted(enumerate(lengths.tolist()), key=lambda each: -each[1]):
        best = bisect.bisect_left(rooms, (length, 0))
        if best == len(rooms):
            rows.append([])
            room, row = width, len(rows) - 1
        else:
            room, row = rooms.pop(best)
        rows[row].append(number)
        bisect.insort(rooms, (room - length, row))
    return rows


def _collate(
    rows: list[Row], height: int, width: int, mesh: Mesh, slots: Sequence[list[int]] = ()
) -> dict[str, np.ndarray]:
    """`slots` are the features' places in their step. Each is kept at a first token, from 1."""
    own = host_rows(height, mesh)
    shape = (len(own), width)
    names = ("input_ids", "type_ids", "position_ids", "segment_ids", *["slots"] * bool(slots))
    batch = {name: np.zeros(shape, np.int32) for name in names}
    like = rows[0][0].targets
    batch["targets"] = np.zeros(
        (*shape, *like.shape[1:]), np.float32 if like.dtype.kind == "f" else np.int32
    )
    for number, row in enumerate(n for n in own if n < len(rows)):
        end = 0
        for segment, feature in enumerate(rows[row], 1):
            start, end = end, end + len(feature.input_ids)
            batch["input_ids"][number, start:end] = feature.input_ids
            batch["type_ids"][number, start:end] = feature.type_ids
            batch["position_ids"][number, start:end] = np.arange(end - start)
            batch["segment_ids"][number, start:end] = segment
            batch["targets"][number, start:end] = feature.targets
            if slots:
                batch["slots"][number, start] = slots[row][segment - 1] + 1
    return batch
