"""Logits and cross-entropy over the vocabulary, which are a step's largest arrays.

Shapes: b batch, k predicted slots, d hidden, v vocabulary, c a chunk of it, s a sample of it.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from pert_jax.model import devices
from pert_jax.model.attention import MASKED

_TILE = 128  # An accelerator's matmul is fastest at multiples of this.
_LARGEST_WHOLE, _CHUNK = 65_536, 8192  # A larger vocabulary is scored a chunk at a time.
_FLATTENING = 0.75  # A token is sampled in proportion to this power of its count, as in word2vec.

Arrays = tuple[jax.Array, ...]


def logits(queries_bkd: jax.Array, matrix_vd: jax.Array, bias_v: jax.Array) -> jax.Array:
    """Returns float32 [b, k, v]."""
    size = len(matrix_vd)
    extra = 0 if devices.platform() == "cpu" else -size % _TILE
    padded_vd = jnp.pad(matrix_vd.astype(queries_bkd.dtype), [(0, extra), (0, 0)])
    padded_bkv = jnp.einsum(
        "bkd,vd->bkv", queries_bkd, padded_vd, preferred_element_type=jnp.float32
    )
    return padded_bkv[..., :size] + bias_v


def scores(
    queries_bkd: jax.Array, matrix_vd: jax.Array, bias_v: jax.Array, answers_bk: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the [b, k] cross-entropies, and whether each answer beats every other token."""
    if len(matrix_vd) > _LARGEST_WHOLE:
        total_bk, own_bk, rival_bk = _chunked_summary(queries_bkd, matrix_vd, bias_v, answers_bk)
    else:
        total_bk, own_bk, rival_bk = _summary(logits(queries_bkd, matrix_vd, bias_v), answers_bk)
    return total_bk - own_bk, own_bk > rival_bk


def sample(counts_v: np.ndarray, size: int, seeds_b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns [b, s] tokens for each sequence's random uint32, and each one's chance to be there.

    This is systematic sampling: the chances are laid end to end, and every whole step from a
    random start picks a token. So the commonest tokens are always there, and none is twice.
    """
    weights_v = (counts_v + 1.0) ** _FLATTENING
    gain = scipy.optimize.brentq(lambda x: np.minimum(x * weights_v, 1).sum() - size, 0, 1)
    chances_v = np.minimum(gain * weights_v, 1)
    points_bs = (seeds_b >> 8)[:, None] / 2**24 + jnp.arange(size)
    tokens_bs = jnp.searchsorted(np.cumsum(chances_v)[:-1], points_bs, side="right")
    return tokens_bs, jnp.asarray(chances_v)[tokens_bs]


def sampled_losses(
    queries_bkd: jax.Array,
    matrix_vd: jax.Array,
    bias_v: jax.Array,
    answers_bk: jax.Array,
    tokens_bs: jax.Array,
    chances_bs: jax.Array,
) -> jax.Array:
    """Sampled softmax (Jean et al. 2015). Returns [b, k] estimates of the cross-entropies.

    A sampled token stands for 1 / chance tokens, so the rivals' sum is right on average.
    """
    own_bk = (queries_bkd * matrix_vd[answers_bk]).sum(-1, jnp.float32) + bias_v[answers_bk]
    rivals_bsd = matrix_vd[tokens_bs].astype(queries_bkd.dtype)
    logits_bks = jnp.einsum(
        "bkd,bsd->bks", queries_bkd, rivals_bsd, preferred_element_type=jnp.float32
    )
    logits_bks += (bias_v[tokens_bs] - jnp.log(chances_bs))[:, None]
    logits_bks = jnp.where(answers_bk[..., None] == tokens_bs[:, None], MASKED, logits_bks)
    return jax.nn.softplus(jax.nn.logsumexp(logits_bks, -1) - own_bk)


def _summary(logits_bkc: jax.Array, answers_bk: jax.Array) -> Arrays:
    """Returns the log of the summed exponentials, the answer's logit, and the best other logit."""
    # Masks fuse with what reads them, where a gather, a scatter or an argmax is slow.
    is_answer_bkc = answers_bk[..., None] == jnp.arange(logits_bkc.shape[-1])
    rival_bk = jax.lax.stop_gradient(logits_bkc).max(-1, where=~is_answer_bkc, initial=-jnp.inf)
    return jax.nn.logsumexp(logits_bkc, -1), logits_bkc.sum(-1, where=is_answer_bkc), rival_bk


def _chunk(
    first: jax.Array, queries_bkd: jax.Array, matrix_vd: jax.Array, bias_v: jax.Array
) -> Arrays:
    """Returns where the chunk starts, its [c, d] rows, and its [b, k, c] logits.

    The last chunk starts early, so that the matrix needs no padded copy. It masks the overlap.
    """
    start = jnp.minimum(first, len(matrix_vd) - _CHUNK)
    rows_cd, bias_c = (jax.lax.dynamic_slice_in_dim(x, start, _CHUNK) for x in (matrix_vd, bias_v))
    bias_c = jnp.where(start + jnp.arange(_CHUNK) < first, -jnp.inf, bias_c)
    return start, rows_cd, logits(queries_bkd, rows_cd, bias_c)


def _in_chunk(answers_bk: jax.Array, first: jax.Array, start: jax.Array) -> jax.Array:
    """Returns each answer's place in the chunk. One in the overlap belongs to the chunk before."""
    return jnp.where(answers_bk < first, -1, answers_bk - start)


@jax.custom_vjp
def _chunked_summary(
    queries_bkd: jax.Array, matrix_vd: jax.Array, bias_v: jax.Array, answers_bk: jax.Array
) -> Arrays:
    def summarise(first: jax.Array) -> Arrays:
        start, _, logits_bkc = _chunk(first, queries_bkd, matrix_vd, bias_v)
        return _summary(logits_bkc, _in_chunk(answers_bk, first, start))

    totals, owns, rivals = jax.lax.map(summarise, jnp.arange(0, len(matrix_vd), _CHUNK))
    return jax.nn.logsumexp(totals, 0), owns.sum(0), rivals.max(0)


def _forward(*inputs: jax.Array) -> tuple[Arrays, Arrays]:
    summary = _chunked_summary(*inputs)
    return summary, (*inputs, summary[0])


def _backward(kept: Arrays, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
    """Recomputes each chunk's logits, and adds to its rows' gradient in place.

    JAX's own gradient of a slice would add up a whole [v, d] matrix for every chunk.
    """
    *weights, answers_bk, total_bk = kept
    queries_bkd, matrix_vd, _ = weights

    def add_chunk(gradients: Arrays, first: jax.Array) -> tuple[Arrays, None]:
        start, rows_cd, logits_bkc = _chunk(first, *weights)
        is_answer_bkc = _in_chunk(answers_bk, first, start)[..., None] == jnp.arange(_CHUNK)
        slopes_bkc = cotangents[0][..., None] * jnp.exp(logits_bkc - total_bk[..., None])
        slopes_bkc += jnp.where(is_answer_bkc, cotangents[1][..., None], 0)

        def product(axes: str, other: jax.Array) -> jax.Array:
            inputs = (x.astype(queries_bkd.dtype) for x in (slopes_bkc, other))
            return jnp.einsum(axes, *inputs, preferred_element_type=jnp.float32)

        def added(whole: jax.Array, part: jax.Array) -> jax.Array:
            part += jax.lax.dynamic_slice_in_dim(whole, start, _CHUNK)
            return jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0)

        return (
            gradients[0] + product("bkc,cd->bkd", rows_cd),
            added(gradients[1], product("bkc,bkd->cd", queries_bkd)),
            added(gradients[2], slopes_bkc.sum((0, 1))),
        ), None

    zeros = tuple(jnp.zeros(x.shape, jnp.float32) for x in weights)
    gradients, _ = jax.lax.scan(add_chunk, zeros, jnp.arange(0, len(matrix_vd), _CHUNK))
    return *(each.astype(x.dtype) for each, x in zip(gradients, weights, strict=True)), None


_chunked_summary.defvjp(_forward, _backward)
