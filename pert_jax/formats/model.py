"""A model in memory, whichever format it came from or is going to."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.errors import InputError
from pert_jax.model.architecture import Architecture
from pert_jax.model.encoder import Graph
from pert_jax.model.families import stored_architecture
from pert_jax.model.family import ENCODER, SEQUENCES, SPANS
from pert_jax.model.heads import LinearHead
from pert_jax.model.model import Heads, MakeHeads, ModelDef, Params, no_heads, shapes_of
from pert_jax.runtime import storage
from pert_jax.runtime.run_layout import FORMAT_VERSION, PRETRAINING
from pert_jax.settings.common import DTYPES
from pert_jax.tokenization.tokenizer import Tokenizer

MANIFEST_KEY = "pert_jax"  # Our part of transformers' config.json has this key.
EMBEDDING_TASK, DENSE_HEAD = "embed", "dense_modules"


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """What is stored with the weights."""

    architecture: Architecture
    task: str  # The objective or task that trained the heads; empty if it is not known
    seq_len: int  # The length that it was trained at, or that its publisher cuts inputs to
    labels: tuple[str, ...] = ()
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # The task's options
    transformers_class: str = ENCODER  # The kind of model, whatever its family
    problem_type: str = ""  # transformers' name for regression, or for several labels per text
    trained_positions: int = 0  # Its longest input, in this run or an earlier one. 0 if unknown
    # A regression's checkpoints give (score - mean) / deviation. This is (mean, deviation).
    target_scale: tuple[float, ...] = ()
    # What a sentence-transformers model has beyond `options`, under that library's own keys:
    # other `prompts`, a `default_prompt_name`, a `truncate_dim`, and `dense` modules' configs.
    # A pretraining, whose `seq_len` is its own, also keeps the `max_seq_length` here.
    sentence_model: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        """`truncate_dim` differs from a width only if it cuts a vector that was normalised."""
        others, width = dict(self.sentence_model), self.options.get("width")
        if (width or self.options.get("normalize") is False) and (
            cut := others.pop("truncate_dim", 0)
        ):
            vars(self).update(sentence_model=others, options=self.options | {"width": width or cut})

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ModelSpec":
        tuples = {name: tuple(fields.get(name, ())) for name in ("labels", "target_scale")}
        values: dict[str, Any] = {**fields, **tuples}
        values["architecture"] = stored_architecture(fields["architecture"])
        return cls(**values)

    def in_own_scale(self, params: Params) -> tuple["ModelSpec", Params]:
        """Returns the same model, with `target_scale` folded into its head."""
        if not self.target_scale:
            return self, params
        head = rescaled(params["head"], *self.target_scale)
        return dataclasses.replace(self, target_scale=()), params | {"head": head}

    @property
    def known_positions(self) -> int:
        """If `trained_positions` was not recorded, every position counts as trained."""
        return self.trained_positions or self.architecture.max_positions

    @property
    def head_outputs(self) -> int:
        """The outputs of a classifier, a tagger or a span head."""
        return 2 if self.transformers_class == SPANS else len(self.labels)

    @property
    def full_width(self) -> int:
        """An embedding's, before any cut."""
        dense = self.sentence_model.get("dense")
        return dense[-1]["out_features"] if dense else self.architecture.hidden

    @property
    def embedding_width(self) -> int:
        cut = self.options.get("width") or self.sentence_model.get("truncate_dim")
        return min(cut or self.full_width, self.full_width)

    def linear_head(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        return {"head": LinearHead(size, self.head_outputs, rngs)}


def rescaled(head: Params, offset: float, factor: float) -> Params:
    """Changes a `LinearHead`'s weights, so that it gives `offset + factor * output`."""
    kernel, bias = (np.asarray(head["classifier"][x], np.float64) for x in ("kernel", "bias"))
    weights = {"kernel": kernel * factor, "bias": bias * factor + offset}
    return head | {"classifier": {k: v.astype(np.float32) for k, v in weights.items()}}


@dataclasses.dataclass(frozen=True)
class SavedModel:
    name: str
    spec: ModelSpec
    tokenizer: Tokenizer
    params: Params  # These are NumPy arrays. A published model may lack the pooler.
    history: dict[str, Any]  # How it was made: "kind", "settings", "step", "scores", or "source"
    dtype: str = "float32"  # What inference computes in
    graph: Graph | None = None  # An ONNX file, which inference then runs in the encoder's place

    def structure(self, make_heads: MakeHeads = no_heads) -> ModelDef:
        return ModelDef(self.spec.architecture, make_heads, jnp.dtype(self.dtype), graph=self.graph)

    def matching_heads(self, model: ModelDef) -> set[str]:
        """Returns the heads of `model` for which it has weights of the right shapes."""
        heads = model.shapes.keys() - {"encoder"}
        return {x for x in heads if shapes_of(self.params.get(x, {})) == shapes_of(model.shapes[x])}

    def computing_in(self, dtype: str) -> "SavedModel":
        if dtype not in DTYPES:
            raise InputError(f"dtype is {dtype!r}. Use one of: {', '.join(DTYPES)}.")
        return dataclasses.replace(self, dtype=dtype)

    @property
    def trained_positions(self) -> int:
        return self.spec.known_positions

    @property
    def is_pretraining(self) -> bool:
        return self.history.get("kind") == PRETRAINING

    @property
    def is_imported(self) -> bool:
        """It is true for a model that pert_jax did not train."""
        return "settings" not in self.history

    @property
    def is_embedder(self) -> bool:
        """A user's own task may have the same name, and then it has no pooling."""
        return self.spec.task == EMBEDDING_TASK and bool(self.spec.options.get("pooling"))

    @property
    def has_pooling(self) -> bool:
        """It is also true of an embedder that has since been adapted."""
        return self.is_embedder or (self.is_pretraining and bool(self.spec.options.get("pooling")))

    @property
    def is_cross_encoder(self) -> bool:
        return self.spec.transformers_class == SEQUENCES and len(self.spec.labels) == 1

    def as_embedder(self) -> "SavedModel":
        """Leaves its heads out. It keeps its pooling and prompts, if it has any."""
        if self.is_embedder:
            return self
        kept = (
            self.spec
            if self.has_pooling
            else ModelSpec(self.spec.architecture, "", self.spec.seq_len)
        )
        others = dict(kept.sentence_model)
        length = others.pop("max_seq_length", kept.seq_len)
        spec = dataclasses.replace(kept, task=EMBEDDING_TASK, transformers_class=ENCODER)
        spec = dataclasses.replace(spec, seq_len=length, sentence_model=others)
        return dataclasses.replace(self, spec=spec, history={})

    def save_tokenizer(self, folder: storage.Path) -> None:
        """It will truncate at the length that the model was trained or published with."""
        length = self.trained_positions if self.is_pretraining else self.spec.seq_len
        self.tokenizer.save(folder, length, self.spec.architecture.type_vocab_size > 1)

    def manifest(self, export_format: str) -> dict[str, Any]:
        """Returns our own part of an export's config."""
        return {
            "format_version": FORMAT_VERSION,
            "format": export_format,
            "spec": dataclasses.asdict(self.spec),
            "history": self.history,
        }
