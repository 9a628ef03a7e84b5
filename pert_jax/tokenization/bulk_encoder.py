"""Tokenises a corpus several times as fast as the pipeline alone, to the same ids.

Text is cut wherever the pipeline would cut it anyway. Each distinct piece goes through the
pipeline once, and NumPy assembles the rest.
"""

import codecs
import collections
import itertools
import json
import re
import string
from collections.abc import Sequence

import numpy as np
import pyarrow
import tokenizers

from pert_jax.tokenization.boundaries import CodedText
from pert_jax.tokenization.tokenizer import Tokenizer, encode_with_offsets

_PUNCTUATION = string.punctuation + "，。、；：？！“”（）《》"
_COMMON_HAN = range(0x4E00, 0xA000)
_MOST_CACHED_TOKENS = 600_000
_PIECES_PER_CALL, _PIECES_PER_TEXT = 2048, 64
_GAP = " \n"  # It joins pieces. The line end keeps a combining mark off the space.


class BulkEncoder:
    """Unlike `Tokenizer.encode`, it reads "[SEP]" and its kind as plain text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        serialised = tokenizer.pipeline.to_str()
        layout = json.loads(serialised)
        self._pipeline = tokenizers.Tokenizer.from_str(serialised)
        self._pipeline.encode_special_tokens = True
        self._tokenizer, self._unk_id = tokenizer, tokenizer.unk_id
        specials = [token for token in layout["added_tokens"] if token["special"]]
        self._special_ids = [token["id"] for token in specials]
        openings = re.escape("".join({token["content"][0] for token in specials}))
        self._not_in_bulk = re.compile(rf"[{openings}\n\ud800-\udfff]")

        normalizer, splitter = layout["normalizer"] or {}, layout["pre_tokenizer"] or {}
        first_split = splitter.get("pretokenizers", [splitter])[0].get("type")
        if not all(token["special"] for token in layout["added_tokens"]):
            first_split = None  # An added word may hold any character.
        self._splits_at_spaces = first_split in ("BertPreTokenizer", "WhitespaceSplit")
        # BERT makes one token of each of these characters, wherever it stands.
        self._id_of_character = np.full(0x110000, -1, np.int32)
        if first_split == "BertPreTokenizer" and normalizer.get("handle_chinese_chars"):
            codes = [*map(ord, _PUNCTUATION), *_COMMON_HAN]
            alone = self._pipeline.encode("".join(map(chr, codes)), add_special_tokens=False)
            self._id_of_character[codes] = alone.ids
        self._clear_cache()

    def _clear_cache(self) -> None:
        # A piece that it lacks gets the next number.
        self._entry_of: dict[bytes, int] = collections.defaultdict(itertools.count().__next__)
        self._bounds: np.ndarray = np.zeros(1, np.int64)  # Each entry's tokens start here.
        self._ids: np.ndarray = np.zeros(0, np.int32)
        self._offsets: np.ndarray = np.zeros(0, np.int32)

    def encode(self, text: CodedText) -> tuple[np.ndarray, np.ndarray]:
        """Returns each token's id and the offset at which it starts. Lines are tokenised apart."""
        codes = text.codes
        character_ids = self._id_of_character[codes]
        is_cut = (character_ids >= 0) | (codes == ord("\n"))
        if self._splits_at_spaces:
            is_cut |= codes == ord(" ")
        piece_starts, piece_ends = np.flatnonzero(np.diff(is_cut, prepend=True)).reshape(-1, 2).T
        distinct, numbers = _distinct(codes[~is_cut], piece_ends - piece_starts)
        entries = self._entries(distinct)[numbers]

        first, counts = self._bounds[entries], np.diff(self._bounds)[entries]
        cached = np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        alone = np.flatnonzero(character_ids >= 0)
        ids = np.concatenate([self._ids[cached], character_ids[alone]])
        starts = np.concatenate([self._offsets[cached] + np.repeat(piece_starts, counts), alone])
        order = np.argsort(starts, kind="stable")
        return ids[order], starts[order]

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns each text's ids as `Tokenizer.tokenize` gives them, special tokens included."""
        apart = [number for number, text in enumerate(texts) if self._not_in_bulk.search(text)]
        lines = list(texts)
        for number in apart:
            lines[number] = ""
        ids, starts = self.encode(CodedText("\n".join(lines)))
        ends = starts.searchsorted(np.cumsum([len(line) + 1 for line in lines])).tolist()
        each = [ids[start:end] for start, end in itertools.pairwise([0, *ends])]
        tokens = self._tokenizer.tokenize([texts[number] for number in apart])
        for number, found in zip(apart, tokens, strict=True):
            each[number] = found.ids
        return each

    def _entries(self, pieces: list[bytes]) -> np.ndarray:
        """Returns each piece's place in the cache, after adding those that it lacks."""
        if len(self._ids) > _MOST_CACHED_TOKENS:
            self._clear_cache()
        entries = np.fromiter(map(self._entry_of.__getitem__, pieces), np.int64, len(pieces))
        new = np.flatnonzero(entries >= len(self._bounds) - 1).tolist()
        ids, offsets, counts = self._tokenize([codecs.utf_32_le_decode(pieces[n])[0] for n in new])
        self._bounds = np.concatenate([self._bounds, len(self._ids) + np.cumsum(counts)])
        self._ids = np.concatenate([self._ids, ids])
        self._offsets = np.concatenate([self._offsets, offsets])
        return entries

    def _tokenize(self, pieces: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns [tokens] ids, [tokens] offsets in their pieces, and [pieces] token counts."""
        # The pipeline spends longer on starting a text than on a word, so words share a text.
        size = _PIECES_PER_TEXT if self._splits_at_spaces else 1
        texts = [_GAP.join(pieces[n : n + size]) for n in range(0, len(pieces), size)]
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces)) + len(_GAP)
        piece_starts = np.cumsum(lengths) - lengths
        found: list[int] = []
        starts: list[int] = []
        texts_per_call = _PIECES_PER_CALL // size
        for first in range(0, len(texts), texts_per_call):
            encodings = encode_with_offsets(self._pipeline, texts[first : first + texts_per_call])
            for number, (encoding, skip) in enumerate(encodings, first):
                text_start = int(piece_starts[number * size]) + skip
                found += encoding.ids
                # A byte-level token of trailing spaces says that it starts at the text's end.
                last = len(texts[number]) - 1 - skip
                starts += [text_start + min(start, last) for start, _ in encoding.offsets]
        ids = np.array(found, np.int32)
        ids[np.isin(ids, self._special_ids)] = self._unk_id
        owners = np.searchsorted(piece_starts - len(_GAP), starts, side="right") - 1
        offsets = np.maximum(starts - piece_starts[owners], 0).astype(np.int32)
        return ids, offsets, np.bincount(owners, minlength=len(pieces))


def _distinct(codes: np.ndarray, lengths: np.ndarray) -> tuple[list[bytes], np.ndarray]:
    """Cuts `codes` into runs of these lengths. Returns the distinct runs, and each run's index."""
    bounds = np.concatenate([[0], np.cumsum(lengths * codes.itemsize)])
    buffers = [None, pyarrow.py_buffer(bounds), pyarrow.py_buffer(codes)]
    runs = pyarrow.Array.from_buffers(pyarrow.large_binary(), len(lengths), buffers)
    coded = runs.dictionary_encode()
    # to_numpy() would import pandas if it is installed.
    return coded.dictionary.to_pylist(), np.from_dlpack(coded.indices)
