"""Chooses between fused and plain attention. A fused kernel must first prove right and faster.

Shapes: b batch, h heads, n tokens, e head size.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from pert_jax.errors import InputError
from pert_jax.model import attention, devices
from pert_jax.model.model import ModelDef
from pert_jax.runtime.console import say
from pert_jax.runtime.stopwatch import alternate
from pert_jax.training import hosts
from pert_jax.training import mesh as meshes

_TOKENS, _ROUNDS, _CALLS_PER_ROUND = 8192, 3, 4
_TOLERANCE = 0.03  # A share of the norm. bfloat16's rounding gives under 0.01.


@dataclasses.dataclass(frozen=True)
class _Trial:
    heads: int
    head_width: int
    length: int
    windows: tuple[int | None, ...]  # One for each layer
    dtype: str


def use_fused(
    asked: str, length: int, model: ModelDef, mesh: meshes.AnyMesh, dropout: float
) -> bool:
    """`asked` is `model.attention`. Every host of the mesh calls this, and all get one answer."""
    config, dtype = model.config, jnp.dtype(model.dtype)
    width, rate = config.hidden // config.heads, dropout * model.family.drops_attention
    with meshes.in_use(mesh):
        obstacle = attention.obstacle_to_fusing(dtype, width, length, rate)
        platform = devices.platform()
    if model.family.has_attention_bias:
        obstacle = f"{model.family.title} adds a bias to its logits"
    # A CPU takes any config, so that a trial run on a laptop needs no other command.
    if platform == "cpu" or asked == "plain":
        return False
    if obstacle and asked == "fused":
        raise InputError(f"model.attention is fused, and {obstacle}. Set it to auto.")
    if asked == "fused":
        return True
    # A plan cannot try the kernel. By the TPU compiler's estimate, dense attention is the faster.
    if not isinstance(mesh, Mesh) or mesh.devices.flat[0] not in jax.devices():
        is_dense = platform == "tpu" and attention.uses_dense_attention(length, None)
        return not (obstacle or is_dense)
    trial = _Trial(config.heads, width, length, tuple(model.family.windows), dtype.name)
    is_right, is_faster = (False, False) if obstacle else _result_of(trial)
    if obstacle:
        _tell(f"Attention is plain, because {obstacle}.")
    if mesh.is_multi_process:  # Only the leader's clock counts, or noise would favour plain.
        return hosts.all_true(is_right and (is_faster or not hosts.is_leader()))
    return is_right and is_faster


def hardware_key(dtype: str) -> str:
    """Names what a choice holds for. On other devices, the kernel must prove itself again."""
    return f"{jax.local_devices()[0].device_kind}, {dtype}"


_tell = functools.cache(say)  # A search for a rate makes many models that are alike.


@functools.cache
def _result_of(trial: _Trial) -> tuple[bool, bool]:
    """Returns whether the fused kernel is right and whether it is faster, and says so."""
    inputs, seconds = _packed_input(trial), np.zeros(2)
    for window in dict.fromkeys(trial.windows):
        plain, fused = (_with_gradients(window, is_fused) for is_fused in (False, True))
        expected = plain(*inputs)
        try:
            error = np.max(list(map(_relative_error, fused(*inputs), expected)))
        except Exception as failure:  # JAX and cuDNN refuse a card in many ways.
            cause = str(failure).strip().partition("\n")[0]
            say(f"Attention is plain, because the fused kernel failed here: {cause:.200}")
            return False, False
        if not error < _TOLERANCE:
            say(f"Attention is plain, because the fused kernel was off by {error:.0%} here.")
            return False, False
        timed = alternate(_ROUNDS, *(functools.partial(_run, x, inputs) for x in (plain, fused)))
        seconds += trial.windows.count(window) * np.array(timed)
    speedup = float(seconds[0] / seconds[1])
    say(
        f"Attention is {'fused' if speedup > 1 else 'plain'}. The fused kernel gave the right "
        f"results, at {speedup:.2f} times the plain one's speed."
    )
    return True, speedup > 1


def _packed_input(trial: _Trial) -> list[jax.Array]:
    """Returns [b, n] segment ids, and [b, h, n, e] queries, keys, values and cotangents."""
    rng, rows = np.random.default_rng(0), max(_TOKENS // trial.length, 1)
    cuts_b31 = rng.integers(1, trial.length, (rows, 3, 1))
    segments_bn = (1 + (np.arange(trial.length) >= cuts_b31).sum(1)) % 4  # Three texts and padding
    vectors = rng.standard_normal((4, rows, trial.heads, trial.length, trial.head_width), "f4")
    return [jnp.asarray(segments_bn, jnp.int32), *(jnp.asarray(x, trial.dtype) for x in vectors)]


def _with_gradients(window: int | None, is_fused: bool) -> Callable[..., Any]:
    @jax.jit
    def both(segments_bn: jax.Array, *vectors: jax.Array) -> tuple[jax.Array, ...]:
        attend = functools.partial(
            attention.attend, segment_ids=segments_bn, window=window, is_fused=is_fused
        )
        with meshes.precision(meshes.make_mesh(jax.local_devices()), vectors[0].dtype):
            output_bhne, backward = jax.vjp(attend, *vectors[:3])
            return output_bhne, *backward(vectors[3])

    return both


def _relative_error(found: jax.Array, expected: jax.Array) -> float:
    ours, theirs = (np.asarray(x, np.float32) for x in (found, expected))
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def _run(function: Callable[..., Any], inputs: list[jax.Array]) -> None:
    jax.block_until_ready([function(*inputs) for _ in range(_CALLS_PER_ROUND)])
