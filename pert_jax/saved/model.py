"""A model in memory, whichever format it came from or is going to."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from pert_jax.errors import InputError
from pert_jax.model.architecture import Architecture
from pert_jax.model.encoder import Graph
from pert_jax.model.families import stored_architecture
from pert_jax.model.family import ENCODER, MASKED_LM, SEQUENCES, SPANS, TOKENS
from pert_jax.model.model import MakeHeads, ModelDef, Params, no_heads
from pert_jax.runtime import storage
from pert_jax.settings.common import DTYPES
from pert_jax.tokenization.tokenizer import Tokenizer

EXPORT_VERSION = 4
MANIFEST_KEY = "pert_jax"  # In transformers' config.json
EMBEDDING_TASK = "embed"
_FORMAT_1_CLASSES = {  # That format stored only the task.
    "mlm": MASKED_LM,
    "classify": SEQUENCES,
    "ner": TOKENS,
    "word_order": TOKENS,
    "qa": SPANS,
}


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """What is stored with the weights."""

    architecture: Architecture
    task: str  # The objective or task that trained the heads; empty if it is not known
    seq_len: int  # The length that it was trained at, or that its publisher cuts inputs to
    labels: tuple[str, ...] = ()
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # The task's
    transformers_class: str = ENCODER  # The kind of model, whatever its family
    problem_type: str = ""  # transformers' name for regression, or for several labels per text
    trained_positions: int = 0  # Its longest input, in this run or an earlier one. 0 if unknown
    # In a regression's checkpoints, the head gives (score - mean) / deviation. These are the two.
    target_scale: tuple[float, ...] = ()

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ModelSpec":
        config, task = stored_architecture(fields["architecture"]), fields["task"]
        kind = fields.get("transformers_class") or _FORMAT_1_CLASSES.get(task, ENCODER)
        labels, options = tuple(fields["labels"]), fields["options"]
        return cls(
            config,
            task,
            fields["seq_len"],
            labels,
            options,
            kind,
            fields.get("problem_type", ""),
            fields.get("trained_positions", 0),
            tuple(fields.get("target_scale", ())),
        )

    def without_heads(self) -> "ModelSpec":
        return ModelSpec(
            self.architecture, "", self.seq_len, trained_positions=self.trained_positions
        )

    def in_own_scale(self, params: Params) -> tuple["ModelSpec", Params]:
        """The same model, with `target_scale` folded into its head."""
        if not self.target_scale:
            return self, params
        head = rescaled(params["head"], *self.target_scale)
        return dataclasses.replace(self, target_scale=()), params | {"head": head}

    def known_positions(self, settings: dict[str, Any]) -> int:
        """`trained_positions`, also for a published model and for formats 1 and 2."""
        is_from_scratch = settings and not settings.get("init_from")
        return self.trained_positions or (
            self.seq_len if is_from_scratch else self.architecture.max_positions
        )


def rescaled(head: Params, offset: float, factor: float) -> Params:
    """A `LinearHead`'s weights, so that it gives `offset + factor * output`."""
    kernel, bias = (np.asarray(head["classifier"][x], np.float64) for x in ("kernel", "bias"))
    weights = {"kernel": kernel * factor, "bias": bias * factor + offset}
    return head | {"classifier": {k: v.astype(np.float32) for k, v in weights.items()}}


@dataclasses.dataclass(frozen=True)
class SavedModel:
    name: str
    spec: ModelSpec
    tokenizer: Tokenizer
    params: Params  # NumPy arrays. A published model may lack the pooler.
    history: dict[str, Any]  # How it was made: "settings", "step" and "scores", or "source"
    dtype: str = "float32"  # What inference computes in
    graph: Graph | None = None  # An ONNX file, which inference then runs in the encoder's place

    def structure(self, make_heads: MakeHeads = no_heads) -> ModelDef:
        return ModelDef(self.spec.architecture, make_heads, jnp.dtype(self.dtype), graph=self.graph)

    def computing_in(self, dtype: str) -> "SavedModel":
        if dtype not in DTYPES:
            raise InputError(f"dtype is {dtype!r}. Use one of: {', '.join(DTYPES)}.")
        return dataclasses.replace(self, dtype=dtype)

    @property
    def trained_positions(self) -> int:
        return self.spec.known_positions(self.history.get("settings", {}))

    @property
    def is_embedder(self) -> bool:
        """A user's own task may have the same name, and then it has no pooling."""
        return self.spec.task == EMBEDDING_TASK and bool(self.spec.options.get("pooling"))

    def save_tokenizer(self, folder: storage.Path) -> None:
        """It cuts where fine-tuning or the publisher did, or where the trained positions end."""
        is_pretrained = "objective" in self.history.get("settings", {})
        length = self.trained_positions if is_pretrained else self.spec.seq_len
        self.tokenizer.save(folder, length, self.spec.architecture.type_vocab_size > 1)

    def manifest(self, export_format: str) -> dict[str, Any]:
        """Our own part of an export's config."""
        return {
            "format_version": EXPORT_VERSION,
            "format": export_format,
            "spec": dataclasses.asdict(self.spec),
            "history": self.history,
        }
