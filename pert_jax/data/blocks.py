"""Arrays of int32 with checksums, many to a file, and the index that finds any one of them."""

import dataclasses
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pert_jax import legacy
from pert_jax.errors import InputError
from pert_jax.runtime import storage

SPLITS = ("train", "eval")
INDEX_FILE = "blocks.bin"
# Offsets and sizes count int32s.
_ENTRY = np.dtype([(name, "<u4") for name in ("split", "file", "offset", "size", "checksum")])
Entries = list[list[int]]  # The same, for JSON


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    folder: storage.Path
    entries: np.ndarray  # [blocks] of _ENTRY
    names: Sequence[str] = ()  # If there are none, the files are numbered.

    @classmethod
    def open(
        cls, home: storage.Path, manifest: dict[str, Any], width: int, inner: str = ""
    ) -> "Blocks":
        """`manifest` describes the arrays of this `width` in the folder `inner` of `home`."""
        if listed := legacy.listed_blocks(manifest, width):
            return cls.of(home, *listed)
        file = (folder := home / inner) / INDEX_FILE
        content = _checked(file.read_bytes() if file.exists() else b"", manifest["blocks"], file)
        return cls(folder, np.frombuffer(content, _ENTRY))

    @classmethod
    def of(cls, folder: storage.Path, entries: Entries, names: Sequence[str] = ()) -> "Blocks":
        return cls(folder, np.array(list(map(tuple, entries)), _ENTRY), names)

    def __len__(self) -> int:
        return len(self.entries)

    def of_split(self, split: str) -> "Blocks":
        return self._with(self.entries.compress(self.entries["split"] == SPLITS.index(split)))

    def by_file(self) -> list["Blocks"]:
        starts = np.flatnonzero(np.diff(self.entries["file"])) + 1
        return list(map(self._with, np.split(self.entries, starts)))

    def read(self, number: int) -> np.ndarray:
        _, file_number, offset, size, checksum = self.entries[number].tolist()
        file = self.folder / (self.names[file_number] if self.names else _file_name(file_number))
        try:
            content = storage.read_range(file, 4 * offset, 4 * size)
        except FileNotFoundError:
            content = b""
        return np.frombuffer(_checked(content, checksum, file), "<i4")

    def _with(self, entries: np.ndarray) -> "Blocks":
        return Blocks(self.folder, entries, self.names)


def write_file(
    folder: storage.Path, number: int, blocks: Iterable[tuple[int, np.ndarray]]
) -> Entries:
    """`blocks` are (index in SPLITS, values). Empty ones are left out."""
    entries, offset = [], 0
    with storage.writing(folder / _file_name(number)) as file:
        for split, values in blocks:
            if values.size:
                content = values.astype("<i4").tobytes()
                file.write(content)
                entries.append([split, number, offset, values.size, zlib.crc32(content)])
                offset += values.size
    return entries


def write_index(folder: storage.Path, entries: Entries) -> int:
    """Returns its checksum, which also stands for all the blocks."""
    content = np.array(entries, "<u4").tobytes()
    storage.write_bytes(folder / INDEX_FILE, content)
    return zlib.crc32(content)


def _file_name(number: int) -> str:
    return f"{number:05}.bin"


def _checked(content: bytes, checksum: int, file: storage.Path) -> bytes:
    if zlib.crc32(content) != checksum:
        raise InputError(
            f"{file} is missing or damaged. Copy it again, or delete the prepared corpus so that "
            "it is made anew."
        )
    return content
