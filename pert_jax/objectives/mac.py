"""MacBERT's objective (Cui et al. 2020): correct similar words, and tell the texts' order.

Shapes: b batch, n tokens, k selected slots, v vocabulary, w words with synonyms, d hidden.
"""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.data.layout import Layout, Noise, Tensor, runs
from pert_jax.errors import InputError
from pert_jax.formats.opening import open_model
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import Dropout
from pert_jax.model.heads import LinearHead, at_slots
from pert_jax.model.model import Batch, Heads, Model
from pert_jax.objectives.mlm import Mlm
from pert_jax.objectives.objective import Shapes
from pert_jax.reading import lines
from pert_jax.runtime import tensorflow as tf
from pert_jax.runtime.console import say, with_progress
from pert_jax.tokenization import spelling
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training.criterion import Totals, checksum, cross_entropy, total
from pert_jax.transfer.vocabulary_transfer import transferred

_NEIGHBOURS, _PIECES_AT_ONCE = 10, 512
_SEPARATOR = re.compile("[\t,，、;；]|=>")  # Solr's and Elasticsearch's files have the arrow.
# A line of the Cilin thesaurus starts with a code. Its words are only related if "#" follows that.
_CILIN_CODE = re.compile(r'[\s"]*[A-Z][a-z]\d\d[A-Z]\d\d([=#@]?)"?')
# A word's key is the sum of id * base^place, in 64 bits that overflow.
_POWERS = np.cumprod(np.full(1 << 13, 0x9E3779B97F4A7C15, np.uint64)).view(np.int64)


@dataclasses.dataclass(frozen=True)
class SimilarWords:
    """The replacements of a word are as long as it is, and lie one after another in `ids`."""

    keys_w: np.ndarray  # Ascending
    starts_w: np.ndarray
    counts_w: np.ndarray
    ids: np.ndarray
    fingerprint: str
    is_by_piece: bool  # Each piece is then replaced alone, as if it were a word.

    @classmethod
    def of(
        cls, similar: Mapping[Any, Sequence[tuple[int, ...]]], fingerprint: str, by_piece: bool
    ) -> "SimilarWords":
        keys = {word: int((np.add(word, 1) * _POWERS[: len(word)]).sum()) for word in similar}
        words = sorted(keys, key=keys.__getitem__)
        ids = [np.ravel(similar[word]) for word in words]
        starts = np.cumsum([0, *map(len, ids)])[:-1].astype(np.int32)
        counts = np.array([len(similar[word]) for word in words], np.int32)
        flat = np.concatenate(ids).astype(np.int32)
        return cls(np.array([keys[x] for x in words]), starts, counts, flat, fingerprint, by_piece)


@dataclasses.dataclass(frozen=True)
class Mac(Mlm):
    name, own_keys = "mac", ("mlm", "mac")
    synonyms: str = ""
    embeddings: str = ""
    encoding: str = ""

    def __post_init__(self) -> None:
        if not (self.synonyms or self.embeddings):
            raise InputError(
                "mac needs similar words. Give a table of synonyms as --config.mac.synonyms=FILE, "
                "or a model whose embeddings have neighbours as --config.mac.embeddings=MODEL."
            )

    def fingerprints(self, tokenizer: Tokenizer) -> dict[str, str]:
        return {"source of similar words": _similar_words(self, tokenizer).fingerprint}

    def corrupt(self, layout: Layout, noise: Noise, tokenizer: Tokenizer) -> dict[str, Tensor]:
        """Of the selected words, 80% become a similar one, 10% a random one, and 10% stay."""
        layout, texts = _with_texts_swapped(layout, noise)
        similar, length = _similar_words(self, tokenizer), layout.ids.shape[1]
        is_selected, positions, is_target = self.select_slots(layout, noise)
        mask_draw, choice, other = tf.unstack(noise(3, length), axis=1)
        word, word_starts = runs(layout.starts_word)
        firsts = tf.gather(word_starts, word)
        mask_draw, word_choice = (
            tf.gather(tf.reshape(x, [-1]), firsts) for x in (mask_draw, choice)
        )
        by_piece = dataclasses.replace(layout, starts_word=layout.is_text)
        replacements, has_similar = (
            _replaced(similar, by_piece, choice)
            if similar.is_by_piece
            else _replaced(similar, layout, word_choice)
        )
        ordinary = np.setdiff1d(np.arange(tokenizer.size, dtype=np.int32), tokenizer.special_ids)
        random_ids = tf.gather(ordinary, tf.cast(other * len(ordinary), tf.int32))
        replacements = tf.where((mask_draw < 0.8) & has_similar, replacements, random_ids)
        return {
            "input_ids": tf.where(is_selected & (mask_draw < 0.9), replacements, layout.ids),
            "is_selected": is_selected,
            "positions": positions,
            "is_target": is_target,
            "original_ids": layout.ids,
            **{name: getattr(layout, name) for name in ("type_ids", "is_text", "starts_word")},
            **{name: tf.gather(each, positions, batch_dims=1) for name, each in texts.items()},
        }

    def batch_shapes(self, seq_len: int) -> Shapes:
        shapes = super().batch_shapes(seq_len)
        flags = dict.fromkeys(("is_pair", "is_swapped"), shapes["is_target"])
        return shapes | flags | {"example_starts": shapes["positions"]}

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        return super().heads(size, dtype, rngs) | {"order_head": LinearHead(size, 2, rngs)}

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        """Each slot also bears its example's order loss, so the two losses weigh the same."""
        hidden_bnd, positions_bk = model.encode(batch, dropout), batch["positions"]
        tokens = self.totals(model, hidden_bnd, batch, positions_bk, batch["is_target"], dropout)
        pooled_bnd = model.encoder.pool(hidden_bnd, batch["segment_ids"])
        logits_bk2 = model.order_head(at_slots(pooled_bnd, batch["example_starts"]))
        is_counted_bk = batch["is_target"] & batch["is_pair"]
        order = total(cross_entropy(logits_bk2, batch["is_swapped"].astype(int)), is_counted_bk)
        return tokens | {
            "loss": (tokens["loss"][0] + order[0], tokens["loss"][1]),
            "chance_loss": (tokens["chance_loss"][0] + math.log(2) * order[1], tokens["loss"][1]),
            "order_loss": order,
            "order_accuracy": total(logits_bk2.argmax(-1) == batch["is_swapped"], is_counted_bk),
        }


def _with_texts_swapped(layout: Layout, noise: Noise) -> tuple[Layout, dict[str, Tensor]]:
    """Swaps the two texts of half the pairs. Also returns [b, n] facts about each example."""
    place, length = layout.position_ids, layout.ids.shape[1]
    starts = tf.range(length) - place
    example, _ = runs(place == 0)  # Each token of padding is one of its own.

    def sums(values: Tensor) -> Tensor:
        each = tf.math.unsorted_segment_sum(tf.cast(values, tf.int32), example, tf.size(place) + 1)
        return tf.gather(each, example)

    specials = tf.cumsum(tf.cast(~layout.is_text, tf.int32), 1)
    is_second = layout.is_text & (specials > tf.gather(specials, starts, batch_dims=1))
    first, second = sums(layout.is_text & ~is_second), sums(is_second)
    between = sums(~layout.is_text) - 2
    is_swapped = (second > 0) & (tf.gather(noise(1, length)[:, 0], starts, batch_dims=1) < 0.5)
    moves = is_swapped & (place > 0) & (place <= first + between + second)
    is_now_first, is_now_second = moves & (place <= second), moves & (place > second + between)
    shifts = tf.where(is_now_second, -second - between, first - second)
    shifts = tf.where(is_now_first, first + between, shifts)
    sources = tf.range(length) + tf.where(moves, shifts, 0)
    names = "ids", "is_text", "starts_word", "starts_sentence"
    moved = {name: tf.gather(getattr(layout, name), sources, batch_dims=1) for name in names}
    second_type = tf.minimum(sums(layout.type_ids), 1)
    moved["type_ids"] = tf.where(moves, tf.where(is_now_second, second_type, 0), layout.type_ids)
    facts = {"example_starts": starts, "is_pair": second > 0, "is_swapped": is_swapped}
    return dataclasses.replace(layout, **moved), facts


def _replaced(similar: SimilarWords, layout: Layout, choice: Tensor) -> tuple[Tensor, Tensor]:
    """Returns [b, n] ids with every word replaced, and which tokens have a replacement."""
    word, starts = runs(layout.starts_word | ~layout.is_text | (layout.position_ids == 0))
    first = tf.gather(starts, word)
    place = tf.reshape(tf.range(tf.size(word)), tf.shape(word)) - first
    terms = tf.cast(layout.ids + 1, tf.int64) * tf.gather(_POWERS, place)
    keys = tf.gather(tf.math.unsorted_segment_sum(terms, word, tf.size(starts)), word)
    entry = tf.reshape(tf.searchsorted(similar.keys_w[:-1], tf.reshape(keys, [-1])), tf.shape(keys))
    is_found = tf.gather(similar.keys_w, entry) == keys
    number = tf.cast(choice * tf.cast(tf.gather(similar.counts_w, entry), tf.float32), tf.int32)
    at = tf.gather(similar.starts_w, entry) + number * (tf.gather(starts, word + 1) - first) + place
    return tf.gather(similar.ids, tf.where(is_found, at, 0)), is_found


def _similar_words(mac: Mac, tokenizer: Tokenizer) -> SimilarWords:
    found = vars(mac).setdefault("_by_tokenizer", {})
    if (key := tokenizer.fingerprint) not in found:
        found[key] = (
            _synonyms(mac.synonyms, mac.encoding, tokenizer)
            if mac.synonyms
            else _neighbours(mac.embeddings, tokenizer)
        )
    return found[key]


def _group_in(line: str) -> list[str]:
    """Returns the synonyms on a line of their file."""
    if code := _CILIN_CODE.match(line):
        line = "" if code[1] in ("#", "@") else line[code.end() :].strip()
    if re.match(r"\s*#+\s", line):  # A comment
        return []
    cells = _SEPARATOR.split(line) if _SEPARATOR.search(line) else line.split()
    return [word for cell in cells if (word := cell.strip().strip('"'))]


def _synonyms(file: str, encoding: str, tokenizer: Tokenizer) -> SimilarWords:
    """The words of a line can replace each other, where they have as many tokens."""

    @functools.cache
    def ids_of(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text)[1:-1])

    similar = collections.defaultdict[tuple[int, ...], set[tuple[int, ...]]](set)
    for _, line in lines.read_lines(file, encoding):
        words = _group_in(line)
        for space in ("", " "):  # In some vocabularies a word's ids depend on it.
            group = {x for word in words if tokenizer.unk_id not in (x := ids_of(space + word))}
            for ids in filter(lambda each: 0 < len(each) <= len(_POWERS), group):
                similar[ids] |= {other for other in group if len(other) == len(ids)} - {ids}
    usable = {word: sorted(others) for word, others in similar.items() if others}
    if not usable:
        raise InputError(
            f"No line of {file} has two words with the same number of tokens. Put each group of "
            "synonyms on a line, with tabs, commas or spaces between its words."
        )
    say(f"{len(usable):,} of the {len(similar):,} words in {file} have a synonym of their length.")
    words_and_ids = [np.ravel([word, *usable[word]]) for word in sorted(usable)]
    return SimilarWords.of(usable, checksum(words_and_ids), by_piece=False)


def _neighbours(name: str, tokenizer: Tokenizer) -> SimilarWords:
    """Finds each piece's nearest by cosine. A word's first piece gets only first pieces."""
    model = open_model(name)
    if model.tokenizer.fingerprint != tokenizer.fingerprint:
        model = transferred(model, tokenizer)
    table_vd = model.params["encoder"]["token_table"]["embedding"][: tokenizer.size]
    groups = collections.defaultdict(list)
    for number, piece in enumerate(tokenizer.pieces(range(tokenizer.size))):
        if number not in tokenizer.special_ids:
            groups[spelling.piece_kind(piece, tokenizer)].append(number)
    pairs = (pair for ids in groups.values() for pair in _nearest(table_vd, np.array(ids)))
    counted = with_progress(pairs, "neighbours", "pieces", sum(map(len, groups.values())))
    similar = {(piece,): [(x,) for x in nearest] for piece, nearest in counted if nearest}
    return SimilarWords.of(similar, checksum(table_vd), by_piece=True)


def _nearest(table_vd: np.ndarray, ids: np.ndarray) -> Iterable[tuple[int, list[int]]]:
    units_vd = table_vd[ids] - table_vd[ids].mean(0)
    units_vd /= np.linalg.norm(units_vd, axis=1, keepdims=True) + 1e-12
    count = min(_NEIGHBOURS, len(ids) - 1)
    for start in range(0, len(ids), _PIECES_AT_ONCE):
        distances = -units_vd[start : start + _PIECES_AT_ONCE] @ units_vd.T
        np.fill_diagonal(distances[:, start:], np.inf)
        nearest = np.sort(np.argpartition(distances, count)[:, :count])
        yield from zip(ids[start:].tolist(), ids[nearest].tolist(), strict=False)
