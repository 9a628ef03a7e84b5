"""One device's gradient over several microbatches.

Both functions return the gradient of the summed loss, with the totals of all devices. The caller
divides by the number of targets. `all_sum` adds a value up over the devices.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from pert_jax.model.model import Batch, Params
from pert_jax.training.criterion import Totals

AllSum = Callable[[Any], Any]
# Each width is compiled. Texts under half a row share one, so only an empty row is that short.
_EIGHTHS = (1, 5, 6, 7, 8)


def accumulated_gradients(
    loss: Callable[[Params, Batch], Totals],
    minimised: Callable[[Totals], jax.Array],
    params: Params,
    batch: Batch,
    count: int,
    all_sum: AllSum,
) -> tuple[Params, Totals]:
    """Gradient accumulation, for a loss that is a sum over sequences."""
    gradients, totals = _sum_over_microbatches(
        lambda x: _grad(loss, minimised)(params, x), params, batch, count
    )
    return gradients, all_sum(totals)


def cached_gradients(
    embed: Callable[[Params, Batch], Any],
    loss: Callable[[Any], Totals],
    params: Params,
    batch: Batch,
    count: int,
    all_sum: AllSum,
    cut: Sequence[str] = (),
) -> tuple[Params, Totals]:
    """Gradient caching (Gao et al. 2021), for a `loss` of the whole batch's embeddings.

    Each microbatch runs once for the loss, and again to take its cotangents back to the weights.
    Its [batch, tokens, ...] arrays that `cut` names lose the padding that all its rows end in.
    """

    def forward(microbatch: Batch) -> tuple[Any, Callable[[Any], tuple[Params]]]:
        return jax.vjp(lambda weights: embed(weights, microbatch), params)

    if count == 1:  # The activations fit, so one forward pass is enough.
        embeddings, backward = forward(batch)
        cotangents, totals = _grad(loss)(all_sum(embeddings))
        return backward(cotangents)[0], totals
    shapes = jax.eval_shape(embed, params, batch)
    if cut:  # Rows of like lengths then share a microbatch.
        order = jnp.argsort((batch["segment_ids"] > 0).sum(1), descending=True)
        batch = {name: x[order] for name, x in batch.items()}

    def summed(function: Callable[[Batch], Any], like: Any) -> Any:
        return _sum_over_microbatches(
            lambda x: (_without_padding(function, x, cut), {}), like, batch, count
        )[0]

    cotangents, totals = _grad(loss)(all_sum(summed(functools.partial(embed, params), shapes)))
    return summed(lambda x: forward(x)[1](cotangents)[0], params), totals


def _without_padding(function: Callable[[Batch], Any], batch: Batch, cut: Sequence[str]) -> Any:
    """Runs `function` at the least width that holds every row. Its dropout follows that width."""
    if not cut:
        return function(batch)

    def at_width(width: int) -> Any:
        return function({name: x[:, :width] if name in cut else x for name, x in batch.items()})

    is_used_n = (batch["segment_ids"] > 0).any(0)
    widths = [len(is_used_n) * eighths // 8 for eighths in _EIGHTHS]
    narrowest = sum(is_used_n[width:].any().astype(int) for width in widths)
    return jax.lax.switch(narrowest, [functools.partial(at_width, width) for width in widths])


def _grad(
    loss: Callable[..., Totals],
    minimised: Callable[[Totals], jax.Array] = lambda totals: totals["loss"][0],
) -> Callable[..., tuple[Any, Totals]]:
    def summed(*arguments: Any) -> tuple[jax.Array, Totals]:
        totals = loss(*arguments)
        return minimised(totals), totals

    return jax.grad(summed, has_aux=True)


def _sum_over_microbatches(
    function: Callable[[Batch], tuple[Any, Totals]], like: Any, batch: Batch, count: int
) -> tuple[Any, Totals]:
    """Sums both results of `function`. The first has the shapes of `like`."""
    if count == 1:
        return function(batch)

    def add(sums: Any, microbatch: Batch) -> tuple[Any, Totals]:
        values, totals = function(microbatch)
        return jax.tree.map(jnp.add, sums, values), totals

    microbatches = jax.tree.map(lambda x: _split(x, count), batch)
    sums, totals = jax.lax.scan(add, optax.tree.zeros_like(like), microbatches)
    return sums, jax.tree.map(jnp.sum, totals)


def _split(values: jax.Array, count: int) -> jax.Array:
    """Reshapes [batch, ...] to [count, microbatch, ...]. Zeros pad the last microbatch."""
    padded = jnp.pad(values, [(0, -len(values) % count), *[(0, 0)] * (values.ndim - 1)])
    return padded.reshape(count, -1, *values.shape[1:])
