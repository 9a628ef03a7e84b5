"""Packs features into sequences, so that short texts need no padding and shapes rarely change."""

import bisect
import itertools
from collections.abc import Callable, Generator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from pert_jax.finetuning.features import lengths_of
from pert_jax.finetuning.task import Feature, Features, Sampler
from pert_jax.runtime.console import Progress
from pert_jax.training.mesh import host_rows, is_cpu, padded_size, shard_batch

Row = list[Feature]  # The features of one packed sequence
_NARROWEST = 32
_STEPS_PLANNED = 10_000
_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 16_384  # In each device's batch, when predicting
_GLOBAL_TOKENS = 1 << 18  # Every device holds the outputs of all, so many devices take fewer each.
# On a CPU, rows that leave room are cut to a number of eighths, if enough repay a compilation.
_WIDTHS, _FEWEST_OF_A_WIDTH = 8, 8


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
            slots, own = sampler.slots(step), host_rows(shape[0], mesh)
            shared = sampler.shared_arrays(step, batch_size, padded_size(shape[0], mesh))
            batch = _collate(chosen, *shape, mesh, [slots[x] for x in rows] if len(slots) else ())
            yield batch | {name: each[own] for name, each in shared.items()}
        skip = 0


def _larger_shape(shape: tuple[int, int], batch_size: int, longest: int) -> tuple[int, int]:
    height, width = shape
    return min(height + height // 2 + 1, batch_size), min(width + width // 2, max(longest, width))


def outputs(
    features: Features,
    forward: Callable[[dict], jax.Array],
    mesh: Mesh,
    longest: int,
    first_only: bool = False,
) -> list[np.ndarray]:
    """Returns each feature's [tokens, outputs]. `forward` gives a whole batch's on every host.

    With `first_only`, only the first token's leave the devices.
    """
    if not features:
        return []
    lengths = lengths_of(features)
    needed = max(_NARROWEST, int(lengths.max()))
    width = min(1 << (needed - 1).bit_length(), longest)
    rows = pack(lengths, width)
    most_tokens = max(min(_ACCELERATOR_TOKENS, _GLOBAL_TOKENS // mesh.size), _CPU_TOKENS)
    tokens = _CPU_TOKENS if is_cpu(mesh) else most_tokens
    # Two heights and a few widths bound the number of compilations.
    height = mesh.size * (1 if len(rows) <= 2 * mesh.size else max(tokens // width, 1))
    fewest = _FEWEST_OF_A_WIDTH * height if is_cpu(mesh) else len(rows)
    parts = [
        (own[start : start + height], own_width)
        for own_width, own in by_width(rows, lengths, width, fewest).items()
        for start in range(0, len(own), height)
    ]
    most = 1 << (max(sum(map(len, part)) for part, _ in parts) - 1).bit_length()

    def start(part: list[list[int]], width: int) -> tuple[jax.Array, list[int]]:
        """Returns a result that is on its way, and the place in it of each feature."""
        batch = _collate([[features[n] for n in row] for row in part], height, width, mesh)
        del batch["targets"]
        result = forward(shard_batch(batch, mesh))
        firsts = [
            number * width + first
            for number, row in enumerate(part)
            for first in itertools.accumulate(lengths[row[:-1]].tolist(), initial=0)
        ]
        if first_only:
            result, firsts = _at_tokens(result, np.resize(firsts, most)), list(range(len(firsts)))
        result.copy_to_host_async()
        return result, firsts

    found: dict[int, np.ndarray] = {}
    upcoming = start(*parts[0])
    with Progress("encode", "batches", len(parts)) as progress:
        for done, (part, _) in enumerate(parts):
            result, firsts = upcoming
            if done + 1 < len(parts):  # The devices work on it while this one is fetched and split.
                upcoming = start(*parts[done + 1])
            values = np.asarray(result, np.float32).reshape(-1, *result.shape[2:])
            for number, first in zip(itertools.chain(*part), firsts, strict=True):
                found[number] = values[first : first + (1 if first_only else lengths[number])]
            progress.update(done + 1)
    return [found[number] for number in range(len(features))]


def by_width(
    rows: list[list[int]], lengths: np.ndarray, width: int, fewest: int
) -> dict[int, list[list[int]]]:
    """Groups rows by the width that they need. A group of `fewest` or less joins a wider one.

    Texts that are longer than half a row cannot share it, so a third of it may be padding.
    """
    unit = -(-width // _WIDTHS)
    needs = [min(-(-int(lengths[row].sum()) // unit) * unit, width) for row in rows]
    groups, waiting = dict[int, list[list[int]]](), list[list[int]]()
    for need in sorted(set(needs)):
        waiting += (row for row, own in zip(rows, needs, strict=True) if own == need)
        if len(waiting) > fewest:
            groups[need], waiting = waiting, []
    return groups | ({width: waiting} if waiting else {})


@jax.jit
def _at_tokens(values_bn: jax.Array, places_k: jax.Array) -> jax.Array:
    """Returns [1, k, ...]. The places count through all the rows."""
    return jax.lax.collapse(values_bn, 0, 2)[None, places_k]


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
    rows: list[Row], height: int, width: int, mesh: Mesh, slots: Sequence[np.ndarray] = ()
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
