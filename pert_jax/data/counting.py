"""What counting alone tells about a corpus's tokens: how often they occur, and near which others.

Shapes: v vocabulary, w the width of a vector, c contexts.
"""

from collections.abc import Iterator

import numpy as np
import scipy
from scipy.sparse import csr_array

from pert_jax.data import store
from pert_jax.data.sequences import Sequences

_CHUNK_TOKENS, _MOST_CHUNKS = 1 << 19, 128  # At most 67M tokens are counted.
_CHUNKS_AT_ONCE = 16  # Adding to a sparse matrix copies it, so that is done seldom.
_WIDEST = 192  # The SVD's time grows faster than its width.
_SMOOTHING = 0.75  # Context counts are raised to this power, as in Levy et al. 2015.
# As in word2vec, a token that is commoner than this is often dropped before a window is taken.
_COMMON, _WINDOW = 3e-5, 3

# [v] counts, and [v, w] vectors. A vector has length 1, or 0 if its token was never seen.
Contexts = tuple[np.ndarray, np.ndarray]


def sampled_counts(corpus: Sequences, pieces: int) -> np.ndarray:
    """Returns [v] counts in half a million tokens."""
    ids, is_text = next(_chunks(corpus, 1))
    return np.bincount(ids[is_text], minlength=pieces)


def contexts(corpus: Sequences, pieces: int, width: int, with_topics: bool) -> Contexts:
    """The vectors, at most `width` wide, are the SVD of each token's positive PMI with others.

    The tokens just before and just after it tell its syntax. `with_topics` adds the rarer tokens
    around it, which tell its subject.
    """
    counts_v, rng = np.zeros(pieces, int), np.random.RandomState(0)
    sample_v = sampled_counts(corpus, pieces)
    kept_v = np.sqrt(_COMMON * sample_v.sum() / np.maximum(sample_v, 1))
    adjacent_vv = nearby_vv = csr_array((pieces, pieces), dtype=np.float32)
    for ids, is_text in _chunks(corpus, _MOST_CHUNKS):
        is_pair, text = is_text[:, :-1] & is_text[:, 1:], ids[is_text]
        counts_v += np.bincount(text, minlength=pieces)
        adjacent_vv = adjacent_vv + _pairs(ids[:, :-1][is_pair], ids[:, 1:][is_pair], pieces)
        kept = text[rng.random_sample(len(text)) < kept_v[text]]
        for gap in range(1, _WINDOW + 1) if with_topics else ():
            nearby_vv = nearby_vv + _pairs(kept[:-gap], kept[gap:], pieces)
    kinds = scipy.sparse.hstack([adjacent_vv, adjacent_vv.T]), nearby_vv + nearby_vv.T
    pmi_vc = scipy.sparse.hstack([_positive_pmi(each) for each in kinds], "csr")
    return counts_v, _unit_components(pmi_vc, min(width, _WIDEST, pieces - 1))


def _chunks(corpus: Sequences, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields [rows, tokens] ids, and which of them are text. It reads at most one epoch."""
    rows = max(_CHUNK_TOKENS // corpus.seq_len, 1)
    left = min(len(corpus), most * rows)
    size = min(left, rows * _CHUNKS_AT_ONCE)
    for start, packed in zip(range(0, left, size), corpus.batches(0, size), strict=False):
        yield packed[: left - start] & store.ID_MASK, packed[: left - start] & store.TEXT > 0


def _pairs(firsts: np.ndarray, seconds: np.ndarray, pieces: int) -> csr_array:
    return csr_array((np.ones(len(firsts), np.float32), (firsts, seconds)), (pieces, pieces))


def _positive_pmi(counts_vc: csr_array) -> csr_array:
    """Its norm is 1, so that each kind of context weighs the same."""
    pmi = counts_vc.tocoo()
    own_v, others_c = pmi.sum(1), pmi.sum(0) ** _SMOOTHING
    pmi.data = np.log(pmi.data * others_c.sum() / own_v[pmi.row] / others_c[pmi.col]).clip(0)
    pmi.eliminate_zeros()
    return pmi.tocsr() / (float(np.linalg.norm(pmi.data)) or 1)


def _unit_components(pmi_vc: csr_array, width: int) -> np.ndarray:
    if not pmi_vc.nnz:
        return np.zeros((pmi_vc.shape[0], width))
    axes_vw, sizes_w, _ = scipy.sparse.linalg.svds(pmi_vc, width, random_state=0)
    vectors_vw, is_seen_v = axes_vw * np.sqrt(sizes_w), np.diff(pmi_vc.indptr) > 0
    vectors_vw = (vectors_vw - vectors_vw[is_seen_v].mean(0)) * is_seen_v[:, None]
    return vectors_vw / (np.linalg.norm(vectors_vw, axis=1, keepdims=True) + 1e-9)
