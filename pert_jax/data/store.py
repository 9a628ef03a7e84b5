"""The format of a prepared corpus: blocks of int32, each a token's id with flags in its top byte.

tokens/ holds whole documents, and rows-512/ holds the same tokens packed into sequences of 512.
Each has numbered files of many blocks, and an index with every block's place and checksum.
"""

import dataclasses
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pert_jax import legacy
from pert_jax.errors import InputError
from pert_jax.runtime import storage
from pert_jax.tokenization.tokenizer import FOLDER, Tokenizer
from pert_jax.tokenization.tokenizer_files import load_tokenizer

FORMAT_VERSION = 2
MANIFEST = "corpus.json"  # It is written last, so a folder that has it is complete.
UNFINISHED, TOKENS_FOLDER, _INDEX_FILE = "preparing.json", "tokens", "blocks.bin"
SPLITS = ("train", "eval")

ID_MASK = (1 << 24) - 1
WORD = 1 << 24  # The token starts a word.
SENTENCE = 1 << 25  # It starts a sentence.
FIRST = 1 << 26  # It starts a document, or in packed sequences an example.
TEXT = 1 << 27  # It is neither special nor padding.
SPECIAL = 1 << 28  # It is [CLS] or [SEP].
SECOND = 1 << 29  # It has token type 1.

# This is one entry of an index. Offsets and sizes count int32s.
_ENTRY = np.dtype([(name, "<u4") for name in ("split", "file", "offset", "size", "checksum")])
Entries = list[list[int]]
NewBlocks = Iterable[tuple[int, np.ndarray]]  # Each block comes with its index in SPLITS.


@dataclasses.dataclass(frozen=True)
class Store:
    folder: storage.Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: storage.Path) -> "Store":
        if not (folder / MANIFEST).exists():
            raise InputError(
                f"The preparation of {folder} did not finish. Run the same `prepare` command "
                "again: it keeps the finished work."
            )
        return cls(folder, storage.read_versioned(folder / MANIFEST, FORMAT_VERSION))

    @property
    def fingerprint(self) -> str:
        """Identifies the tokens, the boundaries and the split, wherever the text came from."""
        return self.manifest["fingerprint"]

    @property
    def tokens(self) -> "Blocks":
        return Blocks.open(self.folder, self.manifest, 1, TOKENS_FOLDER)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def summary(self) -> str:
        counts = self.manifest["counts"]
        dropped = counts["dropped_lines"]
        return (
            f"{counts['documents']:,} documents ({counts['eval_documents']:,} held out), "
            f"{counts['tokens']:,} tokens, {counts['unknown'] / counts['tokens']:.2%} [UNK], "
            f"{counts['tokens'] / counts['words']:.2f} tokens per word"
        ) + (f"; {dropped:,} lines with nothing visible dropped" if dropped else "")


def is_store(source: storage.PathLike) -> bool:
    folder = storage.path(source)
    if not folder.is_dir():
        return False
    # A folder of raw text may hold a corpus.json of its own.
    is_complete = (folder / MANIFEST).exists() and (folder / FOLDER).is_dir()
    return is_complete or (folder / UNFINISHED).exists()


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """An index of blocks. Any one of them can be read alone."""

    folder: storage.Path
    entries: np.ndarray  # [blocks] of _ENTRY
    names: Sequence[str] = ()  # Format 1 names its files. Later formats number them.

    @classmethod
    def open(
        cls, home: storage.Path, manifest: dict[str, Any], width: int, subfolder: str = ""
    ) -> "Blocks":
        """Opens the index that `manifest` describes. A row of a block has `width` tokens."""
        if listed := legacy.listed_blocks(manifest, width):
            return cls.of(home, *listed)
        file = home / subfolder / _INDEX_FILE
        content = _checked(file.read_bytes() if file.exists() else b"", manifest["blocks"], file)
        return cls(file.parent, np.frombuffer(content, _ENTRY))

    @classmethod
    def of(cls, folder: storage.Path, entries: Entries, names: Sequence[str] = ()) -> "Blocks":
        return cls(folder, np.array(list(map(tuple, entries)), _ENTRY), names)

    def __len__(self) -> int:
        return len(self.entries)

    def of_split(self, split: str) -> "Blocks":
        entries = self.entries.compress(self.entries["split"] == SPLITS.index(split))
        return Blocks(self.folder, entries, self.names)

    def by_file(self) -> list["Blocks"]:
        starts = np.flatnonzero(np.diff(self.entries["file"])) + 1
        return [Blocks(self.folder, each, self.names) for each in np.split(self.entries, starts)]

    def read(self, number: int) -> np.ndarray:
        _, file_number, offset, size, checksum = self.entries[number].tolist()
        file = self.folder / (self.names[file_number] if self.names else f"{file_number:05}.bin")
        try:
            content = storage.read_range(file, 4 * offset, 4 * size)
        except FileNotFoundError:
            content = b""
        return np.frombuffer(_checked(content, checksum, file), "<i4")

    def write_index(self) -> int:
        """Returns the index's checksum, which also covers all the blocks."""
        storage.write_bytes(self.folder / _INDEX_FILE, self.entries.tobytes())
        return zlib.crc32(self.entries.tobytes())


def write_file(folder: storage.Path, number: int, blocks: NewBlocks) -> Entries:
    """Writes the blocks that are not empty, and returns their entries for the index."""
    entries, offset = [], 0
    with storage.writing(folder / f"{number:05}.bin") as file:
        for split, values in blocks:
            if values.size:
                content = values.astype("<i4").tobytes()
                file.write(content)
                entries.append([split, number, offset, values.size, zlib.crc32(content)])
                offset += values.size
    return entries


def _checked(content: bytes, checksum: int, file: storage.Path) -> bytes:
    if zlib.crc32(content) != checksum:
        raise InputError(
            f"{file} is missing or damaged. Copy it again, or delete the prepared corpus so that "
            "it is made anew."
        )
    return content
