"""The parts that every family's layers and heads are made of.

Each weight declares its initial value and its role in the optimiser where it is created.
Shapes: b batch, n tokens, d hidden, h heads, e head size.
"""

import enum
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.model import devices
from pert_jax.model.architecture import Architecture

INITIAL_SCALE = 0.02  # The standard deviation of a new matrix
TRUNCATED_NORMAL = "truncated_normal"  # BERT's initialiser for matrices


class Role(enum.Enum):
    """How the optimiser treats a weight. Declare one as `nnx.Param(value, role=...)`."""

    LAYER_MATRIX = enum.auto()  # Has weight decay, and Muon updates it if the run uses Muon.
    MATRIX = enum.auto()  # Has weight decay. This is the default for a matrix.
    NO_DECAY = enum.auto()  # This is the default for a vector.
    POSITION_TABLE = enum.auto()  # Has weight decay, and `train.position_rate_factor`.
    POSITION_BIAS = enum.auto()  # Has `train.position_rate_factor`, and no weight decay.


def declare(weight: Any, initial: float | str, role: Role = Role.NO_DECAY) -> Any:
    """`initial` is a constant or TRUNCATED_NORMAL. model/initialisation.py makes the values."""
    weight.set_metadata(initial=initial, role=role)
    return weight


def linear(
    inputs: int,
    outputs: int,
    dtype: DTypeLike | None,
    rngs: nnx.Rngs,
    role: Role = Role.MATRIX,
    use_bias: bool = True,
) -> nnx.Linear:
    layer = nnx.Linear(
        inputs, outputs, use_bias=use_bias, dtype=dtype, dot_general=_product, rngs=rngs
    )
    declare(layer.kernel, TRUNCATED_NORMAL, role)
    if use_bias:
        declare(layer.bias, 0.0)
    return layer


def _product(x_bnd: jax.Array, kernel_dw: jax.Array, *_: Any, **__: Any) -> jax.Array:
    return _cpu_product(x_bnd, kernel_dw) if devices.platform() == "cpu" else x_bnd @ kernel_dw


@jax.custom_vjp
def _cpu_product(x_bnd: jax.Array, kernel_dw: jax.Array) -> jax.Array:
    return x_bnd @ kernel_dw


def _cpu_gradients(inputs: tuple[jax.Array, ...], dy_bnw: jax.Array) -> tuple[jax.Array, ...]:
    """A CPU must transpose one operand for the kernel's gradient, and this makes it the input.

    Several kernels share an input. Without the barrier, XLA transposes each cotangent instead, and
    fuses that with the work before it, which then reads memory out of order.
    """
    x_bnd, kernel_dw = inputs
    rows_d, rows_w = (jax.lax.collapse(each, 0, -1) for each in (x_bnd, dy_bnw))
    return dy_bnw @ kernel_dw.T, jax.lax.optimization_barrier(rows_d.T) @ rows_w


_cpu_product.defvjp(lambda *inputs: (_cpu_product(*inputs), inputs), _cpu_gradients)


def embedding(rows: int, width: int, rngs: nnx.Rngs, role: Role = Role.MATRIX) -> nnx.Embed:
    table = nnx.Embed(rows, width, rngs=rngs)
    declare(table.embedding, TRUNCATED_NORMAL, role)
    return table


def gelu(x: jax.Array) -> jax.Array:
    """The exact form. `jax.nn.gelu` computes it through erfc, which costs more."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def layer_norm(
    config: Architecture,
    dtype: DTypeLike,
    rngs: nnx.Rngs,
    use_bias: bool = True,
    gain: float = 1.0,
    width: int = 0,
) -> nnx.LayerNorm:
    # The one-pass variance loses a few digits, which bfloat16 inputs never had.
    norm = nnx.LayerNorm(
        width or config.hidden,
        epsilon=config.layer_norm_eps,
        use_bias=use_bias,
        use_fast_variance=dtype == jnp.bfloat16,
        dtype=dtype,
        promote_dtype=_no_promotion,  # Only the output is rounded.
        rngs=rngs,
    )
    declare(norm.scale, gain)
    if use_bias:
        declare(norm.bias, 0.0)
    return norm


def _no_promotion(arrays: Any, /, **_: Any) -> Any:
    return arrays


def to_heads(layer: nnx.Linear, x_bnd: jax.Array, heads: int, use_bias: bool = True) -> jax.Array:
    """Projects to [b, h, n, e], the layout that the next matmul reads, so a TPU copies little."""
    kernel_dd, (batch, length, width) = layer.kernel[...].astype(x_bnd.dtype), x_bnd.shape
    if devices.platform() == "cpu":
        output_bhne = (
            _cpu_product(x_bnd, kernel_dd).reshape(batch, length, heads, -1).swapaxes(1, 2)
        )
    else:
        output_bhne = jnp.einsum("bnd,dhe->bhne", x_bnd, kernel_dd.reshape(width, heads, -1))
    if layer.bias is None or not use_bias:
        return output_bhne
    return output_bhne + layer.bias[...].astype(x_bnd.dtype).reshape(heads, 1, -1)


def to_last_head(layer: nnx.Linear, x_bnd: jax.Array, heads: int) -> jax.Array:
    """Projects to [b, n, e], without the work of the other heads."""
    width = x_bnd.shape[-1] // heads
    output_bne = x_bnd @ layer.kernel[...][:, -width:].astype(x_bnd.dtype)
    if layer.bias is None:
        return output_bne
    return output_bne + layer.bias[...][-width:].astype(x_bnd.dtype)


def from_heads(layer: nnx.Linear, x_bhne: jax.Array) -> jax.Array:
    """Projects back to [b, n, d]."""
    kernel_dd, (_, heads, _, width) = layer.kernel[...].astype(x_bhne.dtype), x_bhne.shape
    if devices.platform() == "cpu":
        output_bnd = _cpu_product(jax.lax.collapse(x_bhne.swapaxes(1, 2), 2), kernel_dd)
    else:
        output_bnd = jnp.einsum("bhne,hed->bnd", x_bhne, kernel_dd.reshape(heads, width, -1))
    return output_bnd if layer.bias is None else output_bnd + layer.bias[...].astype(x_bhne.dtype)


@jax.vmap
def segment_sums(values_n: jax.Array, segments_n: jax.Array) -> jax.Array:
    """Returns [b, n, ...]: at each token, the sum over its segment."""
    return jax.ops.segment_sum(values_n, segments_n, len(segments_n) + 1)[segments_n]


def segment_means(values_bnd: jax.Array, segments_bn: jax.Array) -> jax.Array:
    """Mean pooling. Returns float32 [b, n, d]: at each token, the mean over its segment."""
    lengths_bn1 = segment_sums(jnp.ones_like(segments_bn), segments_bn)[..., None]
    return segment_sums(values_bnd.astype(jnp.float32), segments_bn) / lengths_bn1


@jax.vmap
def segment_maxima(values_n: jax.Array, segments_n: jax.Array) -> jax.Array:
    """Returns [b, n, ...]: at each token, the maximum over its segment."""
    return jax.ops.segment_max(values_n, segments_n, len(segments_n) + 1)[segments_n]
