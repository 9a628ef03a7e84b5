"""Runs an export's ONNX file in ONNX Runtime. Shapes: b batch, n tokens, c outputs."""

import importlib.util
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pert_jax.errors import InputError
from pert_jax.formats.model import ModelSpec
from pert_jax.model.family import SEQUENCES, SPANS, TOKENS
from pert_jax.runtime import folders, storage

HIDDEN_STATES = "last_hidden_state"  # The output of every kind of model that is not in LOGITS
LOGITS = {SEQUENCES: ["logits"], TOKENS: ["logits"], SPANS: ["start_logits", "end_logits"]}
Inputs = Mapping[str, np.ndarray]  # By transformers' names, each [b, n] int64


def require(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise InputError(f"ONNX needs {', '.join(missing)}. Run `pip install 'pert-jax[onnx]'`.")


def output_names(spec: ModelSpec) -> list[str]:
    return LOGITS.get(spec.transformers_class, [HIDDEN_STATES])


def inputs_of(spec: ModelSpec, ids: np.ndarray, mask: np.ndarray, types: np.ndarray) -> Inputs:
    inputs = {"input_ids": ids, "attention_mask": mask}
    if spec.architecture.type_vocab_size > 1:
        inputs["token_type_ids"] = types
    return {name: each.astype(np.int64) for name, each in inputs.items()}


def session_of(file: storage.Path) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])


class OnnxGraph:
    """This is a `Graph`, so that tasks and objectives run it just as they run the JAX encoder."""

    def __init__(self, file: storage.Path, spec: ModelSpec) -> None:
        require("onnxruntime")
        self._spec, self._outputs = spec, output_names(spec)
        has_head = spec.transformers_class in LOGITS
        self._width = spec.head_outputs if has_head else spec.architecture.hidden
        parts = [file.name + suffix for suffix in ("", "_data", ".data")]
        with folders.on_disk(file.parent, parts) as local:
            try:
                self._session = session_of(local / file.name)
                # One token shows that the inputs and the outputs are this model's.
                found = self.run(inputs_of(spec, *np.array([[[0]], [[1]], [[0]]]))).shape[-1]
                problem = "" if found == self._width else f"it has {found} outputs"
            except Exception as error:  # The library's errors share no narrower class.
                problem = str(error).strip().splitlines()[0]
        if problem:
            raise InputError(
                f"{file} is damaged, or is not of the model that it lies with ({problem:.200}). "
                "Export the model again with --format=onnx."
            )

    def run(self, inputs: Inputs) -> np.ndarray:
        """Returns [b, n, c], or [b, 1, c] from a classifier of whole texts."""
        found = self._session.run(self._outputs, dict(inputs))
        if self._spec.transformers_class == SPANS:
            return np.stack(found, -1)
        return found[0][:, None] if self._spec.transformers_class == SEQUENCES else found[0]

    def __call__(self, ids_bn: jax.Array, segments_bn: jax.Array, types_bn: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct((*ids_bn.shape, self._width), np.float32)
        return jax.pure_callback(
            self._run_packed, result, ids_bn, segments_bn, types_bn, vmap_method="sequential"
        )

    def _run_packed(self, *arrays: jax.Array) -> np.ndarray:
        """Each text runs alone. int8 scales a whole batch at once, so neighbours would matter."""
        ids_bn, segments_bn, types_bn = map(np.asarray, arrays)
        outputs_bnc = np.zeros((*ids_bn.shape, self._width), np.float32)
        for row, segments_n in enumerate(segments_bn):
            edges = np.flatnonzero(np.diff(segments_n, prepend=-1, append=-1))
            for start, end in itertools.pairwise(edges):
                if segments_n[start]:
                    text = np.s_[row : row + 1, start:end]
                    ids, types = ids_bn[text], types_bn[text]
                    inputs = inputs_of(self._spec, ids, np.ones_like(ids), types)
                    outputs_bnc[text] = self.run(inputs)
        return outputs_bnc
