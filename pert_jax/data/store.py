"""A prepared corpus's format: blocks of int32, each a token's id with flags in its top byte."""

import dataclasses
from typing import Any

from pert_jax.data.blocks import Blocks
from pert_jax.errors import InputError
from pert_jax.runtime import storage
from pert_jax.tokenization.tokenizer import FOLDER, Tokenizer
from pert_jax.tokenization.tokenizer_files import load_tokenizer

FORMAT_VERSION = 2
MANIFEST = "corpus.json"  # Written last: a folder that has it is complete
UNFINISHED = "preparing.json"
TOKENS_FOLDER = "tokens"

ID_MASK = (1 << 24) - 1
WORD = 1 << 24  # Starts a word
SENTENCE = 1 << 25  # Starts a sentence
FIRST = 1 << 26  # Starts a document; in packed sequences, an example
TEXT = 1 << 27  # Not special and not padding
SPECIAL = 1 << 28  # Of the tokenizer's frame
SECOND = 1 << 29  # Has token type 1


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
        """Of the tokens, the boundaries and the split, wherever the text came from."""
        return self.manifest["fingerprint"]

    @property
    def tokens(self) -> Blocks:
        """Each block is whole documents."""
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
    is_whole = (folder / MANIFEST).exists() and (folder / FOLDER).is_dir()
    return is_whole or (folder / UNFINISHED).exists()
