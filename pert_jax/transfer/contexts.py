"""Pieces described by their neighbours in a corpus. Shapes: v pieces, w the vectors' width."""

import dataclasses

import numpy as np
import scipy

from pert_jax.data import store
from pert_jax.data.sequences import Sequences

_MOST_TOKENS, _WIDEST = 10_000_000, 128
_SMOOTHING = 0.75  # Of the contexts' counts, as in Levy et al. 2015


@dataclasses.dataclass(frozen=True)
class Contexts:
    counts_v: np.ndarray
    vectors_vw: np.ndarray  # Of length 1, or 0 for a piece that has no neighbour

    @classmethod
    def of_no_text(cls, pieces: int) -> "Contexts":
        return cls(np.zeros(pieces), np.zeros((pieces, 1)))

    @classmethod
    def of(cls, corpus: Sequences, pieces: int, hidden: int) -> "Contexts":
        """The SVD of the positive PMI of each piece with the one before it, and the one after."""
        rows = next(corpus.batches(0, min(len(corpus), _MOST_TOKENS // corpus.seq_len)))
        ids, is_text = rows & store.ID_MASK, rows & store.TEXT > 0
        is_pair = is_text[:, :-1] & is_text[:, 1:]
        places = ids[:, :-1][is_pair], ids[:, 1:][is_pair]
        pairs = scipy.sparse.csr_array((np.ones(is_pair.sum()), places), (pieces, pieces))
        pmi = scipy.sparse.hstack([pairs, pairs.T]).tocoo()
        own_v, others = pmi.sum(1), pmi.sum(0) ** _SMOOTHING
        pmi.data = np.log(pmi.data * others.sum() / own_v[pmi.row] / others[pmi.col]).clip(0)
        if not pmi.data.any():
            return cls.of_no_text(pieces)
        width = min(hidden, _WIDEST, pieces - 1)
        axes_vw, sizes_w, _ = scipy.sparse.linalg.svds(pmi.tocsr(), width, random_state=0)
        vectors_vw, is_seen_v = axes_vw * np.sqrt(sizes_w), own_v > 0
        vectors_vw = (vectors_vw - vectors_vw[is_seen_v].mean(0)) * is_seen_v[:, None]
        vectors_vw /= np.linalg.norm(vectors_vw, axis=1, keepdims=True) + 1e-9
        return cls(np.bincount(ids[is_text], minlength=pieces), vectors_vw)
