"""Quantises an ONNX graph to int8, but for the layers that would spoil its hidden states.

Dynamic quantisation gives all of a layer's input one scale. In some layers a few values are
thousands of times the rest, which then round to zero. Shapes: n tokens, d width.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from pert_jax.errors import InputError
from pert_jax.formats.onnx_running import HIDDEN_STATES, Inputs, session_of
from pert_jax.runtime import storage

# Cosines of tokens' hidden states with float32's. The worst token is no guide: in ModernBERT a
# stray comma or "the" changes its state wholly, even with three quarters of the model in float.
_LEAST_MEAN, _LEAST_FIRST_PERCENTILE = 0.99, 0.98
# Tried in turn. Outliers tend to reach the same matrix of every layer, so finer steps gain little.
_FLOAT_SHARES = (0, 1 / 4, 1 / 2, 3 / 4)


@dataclasses.dataclass(frozen=True)
class Quantized:
    file: storage.Path
    layers: int
    float_layers: int
    cosines_n: np.ndarray

    @property
    def first_percentile(self) -> float:
        return float(np.percentile(self.cosines_n, 1))

    def __str__(self) -> str:
        return (
            f"has {self.layers - self.float_layers} of {self.layers} matrices in int8. On sample "
            f"text, its hidden states have a mean cosine of {self.cosines_n.mean():.3f} with "
            f"float32's: {self.first_percentile:.3f} or more for 99% of the tokens, and "
            f"{self.cosines_n.min():.3f} at worst"
        )


def quantize(source: storage.Path, texts: Sequence[Inputs]) -> Quantized:
    """Writes beside `source`, which must give its hidden states. Each of `texts` is unpadded."""
    from onnxruntime import quantization

    ranked = _most_sensitive_first(source, texts)
    expected_nd, file = _unit_states(source, texts), source.with_name("int8.onnx")
    for count in sorted({math.ceil(share * len(ranked)) for share in _FLOAT_SHARES}):
        file.with_name(f"{file.name}.data").unlink(missing_ok=True)  # onnx would append to it.
        quantization.quantize_dynamic(
            str(source),
            str(file),
            nodes_to_quantize=ranked[count:],
            per_channel=True,
            reduce_range=True,  # Without VNNI, a CPU's sums of eight-bit products can saturate.
            use_external_data_format=True,
        )
        cosines_n = (_unit_states(file, texts) * expected_nd).sum(-1)
        result = Quantized(file, len(ranked), count, cosines_n)
        if cosines_n.mean() >= _LEAST_MEAN and result.first_percentile >= _LEAST_FIRST_PERCENTILE:
            return result
    raise InputError(
        f"This model does not survive int8, so nothing was exported: the last attempt {result}. "
        "Leave --int8 out."
    )


def _unit_states(file: storage.Path, texts: Sequence[Inputs]) -> np.ndarray:
    """[n, d] for the tokens of every text, each of length 1."""
    session = session_of(file)
    states_nd = np.concatenate([session.run([HIDDEN_STATES], dict(x))[0][0] for x in texts])
    return states_nd / np.linalg.norm(states_nd, axis=1, keepdims=True)


def _most_sensitive_first(source: storage.Path, texts: Sequence[Inputs]) -> list[str]:
    """The nodes of the encoder's linear layers and its token table. A head is small, and stays."""
    import onnx

    proto = onnx.load(str(source), load_external_data=False)
    nodes, weights = list(proto.graph.node), {x.name: x for x in proto.graph.initializer}
    last = next(number for number, node in enumerate(nodes) if HIDDEN_STATES in node.output)
    linear = [x for x in nodes[:last] if x.op_type == "MatMul" and x.input[1] in weights]
    inputs = list(dict.fromkeys(node.input[0] for node in linear))
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inputs))
    onnx.save(proto, str(probe := source.with_name("probe.onnx")))
    session = session_of(probe)
    by_text = [list(map(_coarseness, session.run(inputs, dict(text)))) for text in texts]
    by_input = dict(zip(inputs, np.mean(by_text, 0), strict=True))
    by_node = {node.name: by_input[node.input[0]] for node in linear}

    lookup = next(x for x in nodes if x.op_type == "Gather" and x.input[1] == "input_ids")
    table_vd = onnx.numpy_helper.to_array(weights[lookup.input[0]], str(source.parent))
    by_node[lookup.name] = _coarseness(table_vd)
    return sorted(by_node, key=lambda name: -by_node[name])


def _coarseness(values_nd: np.ndarray) -> float:
    """The range that the 256 levels must cover, over the size of a usual token's values."""
    return float(np.ptp(values_nd) / (np.median(values_nd.std(-1)) + 1e-30))
