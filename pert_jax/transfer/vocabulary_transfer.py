"""Moves a model to another tokenizer.

Shapes: v new pieces, u old ones, k new ones that the old can spell, d hidden, w context vector.
"""

import dataclasses
from typing import Any

import numpy as np
import scipy
from flax import traverse_util
from jax.experimental import multihost_utils

from pert_jax.data import counting
from pert_jax.data.sequences import Sequences
from pert_jax.formats.model import SavedModel
from pert_jax.model.architecture import Architecture
from pert_jax.model.families import family_of
from pert_jax.model.layers import INITIAL_SCALE
from pert_jax.model.model import shapes_of
from pert_jax.runtime.console import say, waiting
from pert_jax.tokenization.spelling import piece_bytes
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training import hosts

_VOCABULARY_AXES = {
    ("encoder", "token_table", "embedding"): 0,
    ("vocabulary_head", "bias"): 0,
    ("vocabulary_head", "decoder", "kernel"): 1,
}
_SPREAD = 0.5  # Unknown pieces' embeddings spread this far, as a share of the known ones' spread.


def counted_contexts(
    corpus: Sequences, config: Architecture, with_topics: bool
) -> counting.Contexts:
    """Every host gets the leader's, since another kind of CPU might give other axes."""
    say("Counting which tokens occur together, for their first embeddings.")
    sizes = config.vocab_size, config.embedding_width
    with waiting("Counting"):
        own = hosts.run_on_all_hosts(lambda: counting.contexts(corpus, *sizes, with_topics))
    return multihost_utils.broadcast_one_to_all(own)


def transferred_architecture(config: Architecture, tokenizer: Tokenizer) -> Architecture:
    types = config.type_vocab_size and max(config.type_vocab_size, tokenizer.frame.second_type + 1)
    config = dataclasses.replace(config, vocab_size=tokenizer.size, type_vocab_size=types)
    return family_of(config).padded_by(tokenizer.pad_id)


def transferred(
    model: SavedModel, tokenizer: Tokenizer, corpus: Sequences | None = None
) -> SavedModel:
    """A piece starts as the mean of the old ones that spell it, or from its use in `corpus`."""
    config = transferred_architecture(model.spec.architecture, tokenizer)
    spellings = _spellings(model.tokenizer, tokenizer)
    counts_v = np.array([len(each) for each in spellings])
    say(
        f"Of the {tokenizer.size:,} new pieces, {np.sum(counts_v == 1):,} are copied from "
        f"{model.name}, {np.sum(counts_v > 1):,} are a mean of its pieces, and "
        f"{np.sum(counts_v == 0):,} are unknown to it."
    )
    rows = np.repeat(np.arange(tokenizer.size), counts_v)
    means_vu = scipy.sparse.csr_array(
        (1 / counts_v[rows], (rows, np.concatenate(spellings).astype(int))),
        (tokenizer.size, model.spec.architecture.vocab_size),
    )
    is_known_v, contexts = counts_v > 0, (np.zeros(tokenizer.size), np.zeros((tokenizer.size, 1)))
    if corpus and not is_known_v.all():
        contexts = counted_contexts(corpus, config, with_topics=False)
    weights: dict[Any, np.ndarray] = traverse_util.flatten_dict(model.params)
    for path, axis in _VOCABULARY_AXES.items():
        if path in weights:
            values = means_vu @ weights[path].swapaxes(0, axis)
            values[~is_known_v] = _guessed(values[is_known_v], is_known_v, *contexts)
            weights[path] = np.ascontiguousarray(values.swapaxes(0, axis), np.float32)
    moved = dataclasses.replace(
        model, spec=dataclasses.replace(model.spec, architecture=config), tokenizer=tokenizer
    )
    shapes = shapes_of(moved.structure().shapes)
    for table in ("position_table", "type_table"):  # The rows in use are a table's last.
        if (path := ("encoder", table, "embedding")) in weights:
            weights[path] = weights[path].take(np.arange(-shapes[path][0], 0), 0, mode="wrap")
    return dataclasses.replace(moved, params=traverse_util.unflatten_dict(weights))


def _spellings(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """Returns the old ids of each new piece, or none if the old tokenizer cannot spell it."""
    old_ids, pieces = old.pipeline.get_vocab(), new.pieces(range(new.size))
    by_bytes: dict[bytes, int] = {}
    # WordPiece's 中 and ##中 are the same bytes, and only the first is ever trained.
    for piece in sorted(old_ids, key=lambda each: (len(each), old_ids[each])):
        by_bytes.setdefault(piece_bytes(piece, old), old_ids[piece])
    specials = {new.names[x]: old_ids[old.names[x]] for x in new.names.keys() & old.names.keys()}

    def spelling(piece: str) -> list[int]:
        if piece in specials:
            return [specials[piece]]
        if old.kind == new.kind and piece in old_ids:
            return [old_ids[piece]]
        if (content := piece_bytes(piece, new)) in by_bytes:
            return [by_bytes[content]]
        ids = old.pipeline.encode(content.decode(errors="ignore"), add_special_tokens=False).ids
        return [] if old.unk_id in ids else ids

    return list(map(spelling, pieces))


def _guessed(
    known: np.ndarray, is_known_v: np.ndarray, counts_v: np.ndarray, vectors_vw: np.ndarray
) -> np.ndarray:
    """Returns the unknown pieces' biases or embeddings, given the [k] or [k, d] `known` ones."""
    logs_v = np.log1p(counts_v)
    if known.ndim == 1:  # A bias is a log frequency, on the known pieces' scale.
        return logs_v[~is_known_v] + np.mean(known - logs_v[is_known_v])
    # Orthogonal Procrustes rotates the context vectors onto the known pieces' embeddings.
    centred_kd, weighted_kw = known - known.mean(0), (vectors_vw * logs_v[:, None])[is_known_v]
    left, _, right = np.linalg.svd(weighted_kw.T @ centred_kd, full_matrices=False)
    size = _SPREAD * np.linalg.norm(centred_kd, axis=1).mean()
    offsets = vectors_vw[~is_known_v] @ left @ right * size
    # Pieces with no context get noise, because the model could not tell equal rows apart.
    noise = np.random.default_rng(0).standard_normal(offsets.shape) * INITIAL_SCALE
    return known.mean(0) + np.where(offsets.any(1, keepdims=True), offsets, noise)
