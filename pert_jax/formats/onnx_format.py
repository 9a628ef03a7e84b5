"""Adds an ONNX graph to a transformers folder, and checks it against the JAX model.

PyTorch's exporter traces transformers' own class, so the graph is the one that its users expect.
"""

import contextlib
import io
import logging
import shutil
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from pert_jax.errors import PertError
from pert_jax.formats import quantizing
from pert_jax.formats.model import SavedModel
from pert_jax.formats.onnx_running import (
    HIDDEN_STATES,
    LOGITS,
    Inputs,
    OnnxGraph,
    inputs_of,
    output_names,
    require,
)
from pert_jax.formats.sample_text import sample_inputs
from pert_jax.model.family import SEQUENCES, SPANS
from pert_jax.model.heads import LinearHead
from pert_jax.model.model import Batch, Model
from pert_jax.runtime import folders, storage
from pert_jax.runtime.console import say
from pert_jax.training.inference import Runner

FLOAT_FILE, INT8_FILE = "onnx/model.onnx", "onnx/model_quantized.onnx"
_TOLERANCE = 1e-3  # Of the largest output. Rounding gives about 1e-6.
_LARGEST_FILE = 3 << 29  # Well inside Protobuf's 2 GiB. Beyond it, the weights get their own file.


def check_installed() -> None:
    require("onnx", "onnxruntime", "onnxscript", "torch", "transformers")


def add(model: SavedModel, folder: storage.Path, int8: bool) -> list[str]:
    """A model with no task head gives its hidden states. Returns what the checks found."""
    (folder / "onnx").mkdir()
    spec, texts = model.spec, sample_inputs(model)
    say("Tracing the model for ONNX.")
    with folders.scratch(folder.parent) as scratch:
        with _quietly():
            _trace(model, folder, scratch / "traced.onnx")
        _finish(model, scratch / "traced.onnx", folder / FLOAT_FILE)
        inputs = _padded(model, texts[:5])  # Not the shape that was traced
        expected, is_real = _jax_outputs(model, inputs), inputs["attention_mask"] > 0
        found = OnnxGraph(folder / FLOAT_FILE, spec).run(inputs)
        is_read = is_real[:, : found.shape[1]]
        gap = abs(found - expected)[is_read].max() / abs(expected[is_read]).max()
        findings = [f"{FLOAT_FILE} differs from the JAX model by {gap:.1e} of the largest output."]
        say(findings[0])
        if not gap < _TOLERANCE:
            raise PertError("The ONNX graph gives other outputs, so the export was discarded.")
        if int8:
            say("Quantising it.")
            alone = [_padded(model, [text]) for text in texts]
            with _quietly():
                result = quantizing.quantize(scratch / "traced.onnx", alone)
            _finish(model, result.file, folder / INT8_FILE)
            OnnxGraph(folder / INT8_FILE, spec)  # It runs the file as it was written.
            findings.append(f"{INT8_FILE} {result}.")
            say(findings[1])
    return findings


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """These libraries report every step."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)


def _padded(model: SavedModel, texts: list[tuple[np.ndarray, np.ndarray]]) -> Inputs:
    lengths = np.array([len(ids) for ids, _ in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids, types = np.full(mask.shape, model.tokenizer.pad_id), np.zeros(mask.shape, int)
    ids[mask], types[mask] = map(np.concatenate, zip(*texts, strict=True))
    return inputs_of(model.spec, ids, mask, types)


def _trace(model: SavedModel, folder: storage.Path, file: storage.Path) -> None:
    """The graph also gives the hidden states under a head, by which its int8 copy is judged."""
    import onnx
    import torch
    import transformers

    kind = model.spec.transformers_class
    head = "".join(kind.partition("For")[1:]) if kind in LOGITS else ""
    auto_class = getattr(transformers, f"AutoModel{head}")
    theirs = auto_class.from_pretrained(str(folder), attn_implementation="eager").eval()
    texts = [model.tokenizer.frame(np.full(count, model.tokenizer.unk_id)) for count in (10, 5)]
    inputs = {name: torch.from_numpy(x) for name, x in _padded(model, texts).items()}
    logits = LOGITS.get(kind, [])

    class Outputs(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = theirs

        def forward(self, *values: Any) -> Any:
            encoded = []
            with theirs.base_model.register_forward_hook(lambda *call: encoded.append(call[-1])):
                found = self.model(**dict(zip(inputs, values, strict=True)))
            return *(found[name] for name in logits), encoded[0][HIDDEN_STATES]

    axes = {0: "batch_size", 1: "sequence_length"}
    proto = torch.onnx.export(
        Outputs().eval(),
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=[*logits, HIDDEN_STATES],
        dynamic_shapes=((axes,) * len(inputs),),
        verbose=False,
    ).model_proto
    _clear_notes(proto)
    # The quantiser transposes weights, and would trip on their old shapes.
    del proto.graph.value_info[:]
    onnx.save(proto, str(file), save_as_external_data=True, location=f"{file.name}.data")


def _clear_notes(message: Any) -> None:
    """At any depth. The exporter's notes are stack traces, with this machine's paths in them."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type and field.is_repeated:
            for part in getattr(message, field.name):
                _clear_notes(part)
        elif field.message_type and message.HasField(field.name):
            _clear_notes(getattr(message, field.name))


def _finish(model: SavedModel, source: storage.Path, target: storage.Path) -> None:
    """With only the usual outputs, and under the names that servers fetch."""
    import onnx

    proto = onnx.load(str(source))
    del proto.graph.output[len(output_names(model.spec)) :]
    is_large = source.with_name(f"{source.name}.data").stat().length > _LARGEST_FILE
    onnx.save(proto, str(target), save_as_external_data=is_large, location=f"{target.name}_data")
    if is_large:  # onnx lets only the owner read it.
        shutil.copymode(target, f"{target}_data")


def _jax_outputs(model: SavedModel, inputs: Inputs) -> np.ndarray:
    kind = model.spec.transformers_class

    def forward(bound: Model, batch: Batch) -> Any:
        hidden_bnd = bound.encode(batch)
        if kind == SEQUENCES:
            return bound.head(bound.encoder.pool(hidden_bnd, batch["segment_ids"]))[:, :1]
        return bound.head(hidden_bnd) if kind in LOGITS else hidden_bnd

    count = 2 if kind == SPANS else len(model.spec.labels)
    structure = model.structure(
        lambda size, _, rngs: {"head": LinearHead(size, count, rngs)} if kind in LOGITS else {}
    )
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    batch = {"input_ids": ids, "segment_ids": mask, "position_ids": mask.cumsum(1) - 1}
    batch["type_ids"] = inputs.get("token_type_ids", 0 * ids)
    params = {name: model.params[name] for name in structure.shapes}
    return Runner(structure, params, forward)(batch)[: len(ids)]
