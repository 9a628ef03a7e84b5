"""Starting weights. They are drawn on the host, so that they are the same on any hardware."""

import zlib

import numpy as np
from flax import traverse_util

from pert_jax.model.heads import Params, abstract_model
from pert_jax.model.spec import ModelSpec

_SCALE = 0.02
_WAVE_AMPLITUDE = 1.8 * _SCALE
_HIGHEST_FREQUENCY = 0.9 * np.pi
_ATTENTION_GAIN = 1.5


def initial_params(spec: ModelSpec, seed: int, init: str, given: Params | None = None) -> Params:
    """BERT's initialisation for every weight that `given` lacks."""
    known = traverse_util.flatten_dict(given or {}, sep="/")
    weights = {
        name: known[name] if name in known else _draw(name, shape.shape, seed)
        for name, shape in traverse_util.flatten_dict(abstract_model(spec)[1], sep="/").items()
    }
    params = traverse_util.unflatten_dict(weights, sep="/")
    if init == "neighbour" and not given:
        _attend_to_neighbours(params["encoder"], spec)
    return params


def _draw(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    if name == "head/norm/scale":
        # At gain 1 the pointer's first logits are so sharp that training can stay at chance.
        return np.full(shape, shape[0] ** -0.5, np.float32)
    if len(shape) == 1:
        return np.full(shape, name.endswith("scale"), np.float32)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    values = generator.standard_normal(shape, np.float32).reshape(-1)
    outside = np.flatnonzero(np.abs(values) > 2)
    while len(outside):
        values[outside] = generator.standard_normal(len(outside), np.float32)
        outside = outside[np.abs(values[outside]) > 2]
    return _SCALE * values.reshape(shape)


def _attend_to_neighbours(encoder: Params, spec: ModelSpec) -> None:
    """Starts the lower layers' heads looking at the tokens -1, +1, -2, +2, ... away.

    One head's width of the embedding holds the position alone, as waves. Rotating them shifts the
    position, so a query that is a rotation matches the key of one neighbour.
    """
    size = spec.architecture
    width = size.hidden // size.heads
    # The slowest wave must tell the ends of an example apart.
    lowest = _HIGHEST_FREQUENCY / 40 * min(1, 64 / spec.seq_len)
    frequencies = np.geomspace(_HIGHEST_FREQUENCY, lowest, width // 2)
    waves = 2 * len(frequencies)
    angles = np.arange(size.max_positions)[:, None] * frequencies
    positions = encoder["position_table"]["embedding"]
    positions[:] = 0
    positions[:, :waves] = _WAVE_AMPLITUDE * np.hstack([np.sin(angles), np.cos(angles)])
    for table in ("token_table", "type_table"):
        encoder[table]["embedding"][:, :waves] = 0

    lower = [encoder["layers"][str(number)] for number in range(max(size.layers // 2, 1))]
    for layer in lower:
        # At BERT's scale, next to nothing of what a head sees would reach the token.
        layer["value"]["kernel"] *= size.hidden**-0.5 / _SCALE
        layer["attention_out"]["kernel"] *= (size.hidden * len(lower)) ** -0.5 / _SCALE
    for head in range(size.heads):
        offset = (head // 2 + 1) * (1 if head % 2 else -1)
        cos, sin = np.diag(np.cos(offset * frequencies)), np.diag(np.sin(offset * frequencies))
        block = np.s_[:waves, head * width : head * width + waves]
        for layer in lower:
            layer["key"]["kernel"][block] += _ATTENTION_GAIN * np.eye(waves)
            layer["query"]["kernel"][block] += _ATTENTION_GAIN * np.block([[cos, -sin], [sin, cos]])
