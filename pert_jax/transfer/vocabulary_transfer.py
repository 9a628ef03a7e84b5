"""Moves a model to another tokenizer. Shapes: v new pieces, u old ones, k known ones, d hidden."""

import dataclasses
from typing import Any

import numpy as np
import scipy
from flax import traverse_util

from pert_jax.data.sequences import Sequences
from pert_jax.formats.model import SavedModel
from pert_jax.model.architecture import Architecture
from pert_jax.model.families import family_of
from pert_jax.model.layers import INITIAL_SCALE
from pert_jax.model.model import shapes_of
from pert_jax.runtime.console import say
from pert_jax.tokenization.spelling import piece_bytes
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.transfer.contexts import Contexts

_VOCABULARY_AXES = {
    ("encoder", "token_table", "embedding"): 0,
    ("vocabulary_head", "bias"): 0,
    ("vocabulary_head", "decoder", "kernel"): 1,
}
_SPREAD = 0.5  # Of the unknown pieces' embeddings, as a share of the known ones'
_POSITIONS = ("encoder", "position_table", "embedding")
_TYPES = ("encoder", "type_table", "embedding")


def transferred_architecture(config: Architecture, tokenizer: Tokenizer) -> Architecture:
    types = config.type_vocab_size and max(config.type_vocab_size, tokenizer.frame.second_type + 1)
    config = dataclasses.replace(config, vocab_size=tokenizer.size, type_vocab_size=types)
    return family_of(config).padded_by(tokenizer.pad_id)


def transferred(
    model: SavedModel, tokenizer: Tokenizer, corpus: Sequences | None = None
) -> SavedModel:
    """Each piece starts as the mean of the old ones that spell it, or else by its `corpus` use."""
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
    is_unknown_v, contexts = counts_v == 0, Contexts.of_no_text(tokenizer.size)
    if corpus and is_unknown_v.any():
        contexts = Contexts.of(corpus, tokenizer.size, config.hidden)
    weights: dict[Any, np.ndarray] = traverse_util.flatten_dict(model.params)
    for path, axis in _VOCABULARY_AXES.items():
        if path in weights:
            values = means_vu @ weights[path].swapaxes(0, axis)
            guess = _embeddings if values.ndim == 2 else _biases
            values[is_unknown_v] = guess(values[~is_unknown_v], ~is_unknown_v, contexts)
            weights[path] = np.ascontiguousarray(values.swapaxes(0, axis), np.float32)
    moved = dataclasses.replace(
        model, spec=dataclasses.replace(model.spec, architecture=config), tokenizer=tokenizer
    )
    shapes = shapes_of(moved.structure().shapes)
    for path in (_POSITIONS, _TYPES):  # The rows in use are a table's last.
        if path in weights:
            weights[path] = weights[path].take(np.arange(-shapes[path][0], 0), 0, mode="wrap")
    return dataclasses.replace(moved, params=traverse_util.unflatten_dict(weights))


def _spellings(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """The old ids of each new piece. There are none if the old tokenizer cannot spell it."""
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


def _embeddings(known_kd: np.ndarray, is_known_v: np.ndarray, contexts: Contexts) -> np.ndarray:
    """The other pieces' context vectors, under the rotation that best fits the known pieces'."""
    centred_kd = known_kd - known_kd.mean(0)
    weighted_kw = (contexts.vectors_vw * np.log1p(contexts.counts_v)[:, None])[is_known_v]
    left, _, right = np.linalg.svd(weighted_kw.T @ centred_kd, full_matrices=False)
    size = _SPREAD * np.linalg.norm(centred_kd, axis=1).mean()
    offsets = contexts.vectors_vw[~is_known_v] @ left @ right * size
    # Equal rows would leave the model unable to tell those with no context apart.
    noise = np.random.default_rng(0).standard_normal(offsets.shape) * INITIAL_SCALE
    return known_kd.mean(0) + np.where(offsets.any(1, keepdims=True), offsets, noise)


def _biases(known_k: np.ndarray, is_known_v: np.ndarray, contexts: Contexts) -> np.ndarray:
    """The other pieces' log frequencies, on the known pieces' scale."""
    logs_v = np.log1p(contexts.counts_v)
    return logs_v[~is_known_v] + np.mean(known_k - logs_v[is_known_v])
