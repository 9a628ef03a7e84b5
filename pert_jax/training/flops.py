"""Finds the matmuls outside the encoder's layers in a traced loss, so any head is counted."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from pert_jax.model.encoder import encoder_layer


class Matmul(NamedTuple):
    output: Any  # Its shape and type
    flops: float  # Over all the trips of the loops that it is in


def head_matmuls(jaxpr: Any, trips: int = 1) -> Iterator[Matmul]:
    for equation in jaxpr.eqns:
        parameters = equation.params
        if equation.primitive.name == "dot_general":
            (summed, _), _ = parameters["dimension_numbers"]
            left, output = equation.invars[0].aval, equation.outvars[0].aval
            terms = math.prod(left.shape[axis] for axis in summed)
            yield Matmul(output, 2.0 * trips * terms * output.size)
        elif parameters.get("name") != encoder_layer.__name__:
            for inner in jaxprs_in_params(parameters):
                yield from head_matmuls(inner, trips * parameters.get("length", 1))
