"""Adds an ONNX graph and its int8 copy to a transformers folder, and checks both.

PyTorch's exporter traces transformers' own class, so the graph is the one that its users expect.
Shapes: b batch, n tokens, d width, v vocabulary.
"""

import contextlib
import io
import logging
import math
import shutil
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from pert_jax.errors import InputError, PertError
from pert_jax.formats import onnx_running
from pert_jax.formats.model import SavedModel
from pert_jax.formats.onnx_running import HIDDEN_STATES, LOGITS, Inputs, OnnxGraph, session_of
from pert_jax.model.families import family_of
from pert_jax.model.family import SEQUENCES
from pert_jax.model.model import Batch, Model, no_heads
from pert_jax.runtime import folders, storage
from pert_jax.runtime.console import say
from pert_jax.training.inference import Runner

FLOAT_FILE, INT8_FILE = "onnx/model.onnx", "onnx/model_quantized.onnx"
_TOLERANCE = 1e-3  # This is a share of the largest output. Rounding gives about 1e-6.
_LARGEST_FILE = 3 << 29  # Protobuf's limit is 2 GiB, so larger weights get a file of their own.
# int8 is judged by the cosines of tokens' hidden states with float32's. The worst token is no
# guide: in ModernBERT a stray comma changes wholly, even with most of the model in float.
_LEAST_MEAN, _LEAST_FIRST_PERCENTILE = 0.99, 0.98
_FLOAT_SHARES = (0, 1 / 4, 1 / 2, 3 / 4)  # Of the matrices, in each attempt to pass that check
_SHORTEST_PASSAGE = 192  # Tokens
_MOST_UNKNOWN = 0.1  # With a larger share of [UNK], a language is not the model's.
# The checks need real text, because random ids would not bring out a model's outliers.
_ENGLISH = (
    "The ferry left Oslo at 7:45, twenty minutes late, and Maria found a seat by the window.",
    "What a dull, overlong film!",
    "She had read the report twice, but she still could not see why sales had fallen by 12% in a "
    "year when every other shop on the street was doing well.",
    "Where did the money go?",
    "Her brother, who teaches chemistry at the university, thought that the answer was simple.",
    '"People don\'t want to wait," he said, "and your parcels take three weeks to arrive."',
    "Patients who took the drug (5 mg a day) slept longer than those who did not, although the "
    "difference was small and two of them complained of headaches.",
    "I love this phone: the battery lasts for days, and the screen is bright even in the sun.",
    "In 1963 the council voted to rebuild the old stone bridge, which a flood had swept away.",
    "If the file is missing, the program prints an error and stops.",
    "By evening the wind had dropped, the lights of Copenhagen were in sight, and she had filled "
    "eleven pages of her notebook with plans for the spring.",
)
_CHINESE = (
    "早上七点半，李明坐火车从北京出发，去上海参加一个为期三天的会议。",
    "这部电影太长了，一点也不好看！",
    "他把报告看了两遍，还是不明白为什么今年的收入比去年少了百分之十二。",
    "钱都花到哪里去了？",
    "他的姐姐在大学教化学，她认为原因很简单：顾客不愿意等那么久。",
    "这家酒店的房间很干净，服务也好，只是早餐的品种有点少。",
    "一九六三年，当地政府决定重新修建那座被洪水冲走的石桥。",
    "到了晚上，风停了，他已经在本子上写满了明年春天的计划。",
)


def check_installed() -> None:
    onnx_running.require("onnx", "onnxruntime", "onnxscript", "torch", "transformers")


def add(model: SavedModel, folder: storage.Path, int8: bool) -> list[str]:
    """A model with no task head gives its hidden states. Returns what the checks found."""
    (folder / "onnx").mkdir()
    spec, texts = model.spec, _sample_texts(model)
    say("Tracing the model for ONNX.")
    with folders.scratch(folder.parent) as scratch:
        _trace(model, folder, scratch / "traced.onnx")
        _publish(model, scratch / "traced.onnx", folder / FLOAT_FILE)
        inputs = _padded(model, texts[:5])  # This is not the shape that was traced.
        expected = _jax_outputs(model, inputs)
        found = OnnxGraph(folder / FLOAT_FILE, spec).run(inputs)
        is_read = inputs["attention_mask"][:, : found.shape[1]] > 0
        gap = abs(found - expected)[is_read].max() / abs(expected[is_read]).max()
        findings = [f"{FLOAT_FILE} differs from the JAX model by {gap:.1e} of the largest output."]
        say(findings[0])
        if not gap < _TOLERANCE:
            raise PertError("The ONNX graph gives other outputs, so the export was discarded.")
        if int8:
            say("Quantising it.")
            alone = [_padded(model, [text]) for text in texts]
            finding = _quantize(scratch / "traced.onnx", scratch / "int8.onnx", alone)
            _publish(model, scratch / "int8.onnx", folder / INT8_FILE)
            OnnxGraph(folder / INT8_FILE, spec)  # This runs the file as it was written.
            findings.append(f"{INT8_FILE} {finding}.")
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


def _sample_texts(model: SavedModel) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns [n] ids and types of sentences, pairs and passages longer than any local window."""
    tokenizer, config = model.tokenizer, model.spec.architecture
    reach = max((each for each in family_of(config).windows if each), default=0)
    room = config.max_positions - tokenizer.frame.added(is_pair=True)
    length = min(max(_SHORTEST_PASSAGE, 3 * reach), room)
    every = [[each.ids for each in tokenizer.tokenize(texts)] for texts in (_ENGLISH, _CHINESE)]

    def is_spelt(sentences: list[np.ndarray]) -> bool:
        return bool(np.mean(np.concatenate(sentences) == tokenizer.unk_id) < _MOST_UNKNOWN)

    inputs = []
    for sentences in list(filter(is_spelt, every)) or every:
        short = [each[: room // 2] for each in sentences]
        inputs.append(tokenizer.frame(np.resize(np.concatenate(sentences), length)))
        inputs += [*map(tokenizer.frame, short[:3]), tokenizer.frame(short[3], short[4])]
    return inputs


def _padded(model: SavedModel, texts: list[tuple[np.ndarray, np.ndarray]]) -> Inputs:
    lengths = np.array([len(ids) for ids, _ in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids, types = np.full(mask.shape, model.tokenizer.pad_id), np.zeros(mask.shape, int)
    ids[mask], types[mask] = map(np.concatenate, zip(*texts, strict=True))
    return onnx_running.inputs_of(model.spec, ids, mask, types)


@_quietly()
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
    """The exporter leaves stack traces at every depth, with this machine's paths in them."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type and field.is_repeated:
            for part in getattr(message, field.name):
                _clear_notes(part)
        elif field.message_type and message.HasField(field.name):
            _clear_notes(getattr(message, field.name))


def _publish(model: SavedModel, source: storage.Path, target: storage.Path) -> None:
    """Copies a graph, with only the usual outputs, to the name that servers fetch."""
    import onnx

    proto = onnx.load(str(source))
    del proto.graph.output[len(onnx_running.output_names(model.spec)) :]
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

    structure = model.structure(model.spec.linear_head if kind in LOGITS else no_heads)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    batch = {"input_ids": ids, "segment_ids": mask, "position_ids": mask.cumsum(1) - 1}
    batch["type_ids"] = inputs.get("token_type_ids", 0 * ids)
    params = {name: model.params[name] for name in structure.shapes}
    return Runner(structure, params, forward)(batch)[: len(ids)]


@_quietly()
def _quantize(source: storage.Path, target: storage.Path, texts: list[Inputs]) -> str:
    """Quantises all but the layers that would spoil the hidden states. Returns what it measured.

    Dynamic quantisation gives all of a layer's input one scale. In some layers a few values are
    thousands of times the rest, which then round to zero. Each of `texts` is unpadded.
    """
    from onnxruntime import quantization

    ranked, expected_nd = _most_sensitive_first(source, texts), _unit_states(source, texts)
    for count in sorted({math.ceil(share * len(ranked)) for share in _FLOAT_SHARES}):
        target.with_name(f"{target.name}.data").unlink(missing_ok=True)  # onnx would append to it.
        quantization.quantize_dynamic(
            str(source),
            str(target),
            nodes_to_quantize=ranked[count:],
            per_channel=True,
            reduce_range=True,  # Without VNNI, a CPU's sums of eight-bit products can saturate.
            use_external_data_format=True,
        )
        cosines_n = (_unit_states(target, texts) * expected_nd).sum(-1)
        mean, first_percentile = cosines_n.mean(), np.percentile(cosines_n, 1)
        finding = (
            f"has {len(ranked) - count} of {len(ranked)} matrices in int8. On sample text, its "
            f"hidden states have a mean cosine of {mean:.3f} with float32's: {first_percentile:.3f}"
            f" or more for 99% of the tokens, and {cosines_n.min():.3f} at worst"
        )
        if mean >= _LEAST_MEAN and first_percentile >= _LEAST_FIRST_PERCENTILE:
            return finding
    raise InputError(
        f"This model does not survive int8, so nothing was exported: the last attempt {finding}. "
        "Leave --int8 out."
    )


def _unit_states(file: storage.Path, texts: list[Inputs]) -> np.ndarray:
    """Returns the [n, d] hidden states of all the texts' tokens, normalised to length 1."""
    session = session_of(file)
    states_nd = np.concatenate([session.run([HIDDEN_STATES], dict(x))[0][0] for x in texts])
    return states_nd / np.linalg.norm(states_nd, axis=1, keepdims=True)


def _most_sensitive_first(source: storage.Path, texts: list[Inputs]) -> list[str]:
    """Ranks the nodes of the token table and the encoder's linear layers. A head stays float."""
    import onnx

    proto = onnx.load(str(source), load_external_data=False)
    nodes, weights = list(proto.graph.node), {x.name: x for x in proto.graph.initializer}
    last = next(number for number, node in enumerate(nodes) if HIDDEN_STATES in node.output)
    linear = [x for x in nodes[:last] if x.op_type == "MatMul" and x.input[1] in weights]
    inputs = list(dict.fromkeys(node.input[0] for node in linear))
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inputs))
    onnx.save(proto, str(probe := source.with_name("probe.onnx")))
    session = session_of(probe)
    by_text = [list(map(_outlier_ratio, session.run(inputs, dict(text)))) for text in texts]
    by_input = dict(zip(inputs, np.mean(by_text, 0), strict=True))
    by_node = {node.name: by_input[node.input[0]] for node in linear}

    lookup = next(x for x in nodes if x.op_type == "Gather" and x.input[1] == "input_ids")
    table_vd = onnx.numpy_helper.to_array(weights[lookup.input[0]], str(source.parent))
    by_node[lookup.name] = _outlier_ratio(table_vd)
    return sorted(by_node, key=lambda name: -by_node[name])


def _outlier_ratio(values_nd: np.ndarray) -> float:
    """Returns the range that the 256 levels must cover, over the spread of a typical token."""
    return float(np.ptp(values_nd) / (np.median(values_nd.std(-1)) + 1e-30))
