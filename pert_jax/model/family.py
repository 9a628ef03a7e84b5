"""What a family of encoders supplies. Each is one file in `families/`."""

import abc
import dataclasses
import json
from collections.abc import Mapping
from typing import Any, ClassVar

from flax import nnx
from jax.typing import DTypeLike

from pert_jax.errors import InputError
from pert_jax.model.architecture import Architecture
from pert_jax.model.attention import uses_dense_attention
from pert_jax.model.encoder import Encoder
from pert_jax.model.layers import ACTIVATIONS, INITIAL_SCALE
from pert_jax.settings.common import ModelSettings

Path = tuple[str, ...]  # A weight's place in the tree that checkpoints store

# The kinds of model that transformers has a class for. In every family, a `transformers_class` and
# the stored formats name a kind by BERT's class.
ENCODER, MASKED_LM = "BertModel", "BertForMaskedLM"
SEQUENCES, TOKENS = "BertForSequenceClassification", "BertForTokenClassification"
SPANS = "BertForQuestionAnswering"
KINDS = (ENCODER, MASKED_LM, SEQUENCES, TOKENS, SPANS)

_LEAVES = {"kernel": "weight", "embedding": "weight", "scale": "weight", "bias": "bias"}


@dataclasses.dataclass(frozen=True)
class HeadLayout:
    """How the standard heads differ between families.

    The transform is the dense layer, activation and norm that the masked-token head starts with.
    """

    activation: str
    dense_bias: bool = True
    norm_bias: bool = True
    decoder_bias: bool = True
    shares_transform: bool = False  # Classifiers have it too, and start from a pretrained one.
    has_absolute_positions: bool = True  # If not, the pointer's bias is by offset.


class Family(abc.ABC):
    """An instance is one size of the family."""

    name: ClassVar[str]  # transformers' `model_type`
    title: ClassVar[str]
    architecture: ClassVar[type[Architecture]] = Architecture
    mlp_matrices: ClassVar[int] = 2
    drops_attention: ClassVar[bool] = True  # Whether dropout reaches the attention weights
    has_attention_bias: ClassVar[bool] = False

    class_prefix: ClassVar[str]  # Such as "Bert" in BertModel
    encoder_prefix: ClassVar[str]  # A class with a head puts it before the encoder's tensors.
    encoder_names: ClassVar[Mapping[str, str]]  # transformers' name for each part of a path
    head_names: ClassVar[Mapping[str, str]]  # transformers' name for a head module's whole path
    # The kinds whose encoder has no pooler, with the layer that takes its place if one does
    pooler_names: ClassVar[Mapping[str, str | None]] = {TOKENS: None, SPANS: None}
    classifier_names: ClassVar[Mapping[str, str]] = {SPANS: "qa_outputs"}  # Unless "classifier"
    fused: ClassVar[Path] = ()  # Modules that share a name are one tensor there, in this order.
    config_keys: ClassVar[Mapping[str, tuple[str, Any]]]  # Our field: their key, and its default
    # Options that change what a model computes, with the values that are implemented
    fixed_options: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "is_causal": (False,),
        "add_cross_attention": (False,),
        "pruned_heads": ({},),
        "quantization_config": (),
        "auto_map": (),
    }

    def __init__(self, config: Architecture) -> None:
        self.config = config

    def __str__(self) -> str:
        return f"{self.title}, {self.config}"

    @classmethod
    def from_settings(cls, model: ModelSettings, vocab_size: int, seq_len: int) -> Architecture:
        """Only the families that `model.family` can name have this, and `attend_to_neighbours`."""
        raise NotImplementedError

    def attend_to_neighbours(self, encoder: dict[str, Any], seq_len: int) -> None:
        """Starts the lower layers' heads looking at the tokens -1, +1, -2, +2, ... away."""
        raise NotImplementedError

    @abc.abstractmethod
    def encoder(self, dtype: DTypeLike, remat: bool, rngs: nnx.Rngs) -> Encoder: ...

    def lowest_layers(self, count: int) -> Architecture:
        return dataclasses.replace(self.config, layers=count)

    def padded_by(self, pad_id: int) -> Architecture:
        """Returns the architecture for a tokenizer with this padding id."""
        return self.config

    @property
    def head_layout(self) -> HeadLayout:
        return HeadLayout(self.config.activation)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Architecture:
        """Reads transformers' config.json. An option that is not implemented is refused."""
        for key, allowed in cls.fixed_options.items():
            if config.get(key) not in (None, *allowed):
                raise cls.refusal(source, key, config[key])
        fields = {ours: config.get(*theirs) for ours, theirs in cls.config_keys.items()}
        for ours, (theirs, default) in cls.config_keys.items():
            value, kind = fields[ours], int | float if type(default) is float else type(default)
            is_unknown = ours.endswith("activation") and str(value) not in ACTIVATIONS
            if is_unknown or not isinstance(value, kind):
                raise cls.refusal(source, theirs, value)
        return cls.architecture(**fields, family=cls.name)

    @classmethod
    def refusal(cls, source: str, key: str, value: Any) -> InputError:
        return InputError(
            f"{source} sets {key} to {json.dumps(value):.80} in its config.json, which pert_jax "
            f"does not implement. Name a standard {cls.title} encoder."
        )

    def to_config(self) -> dict[str, Any]:
        keys = {
            theirs: getattr(self.config, ours) for ours, (theirs, _) in self.config_keys.items()
        }
        return {"model_type": self.name, **keys, "initializer_range": INITIAL_SCALE}

    @classmethod
    def transformers_class(cls, kind: str) -> str:
        return cls.class_prefix + kind.removeprefix("Bert")

    def tensor_name(self, path: Path, kind: str) -> str | None:
        """Returns transformers' name for a weight, or None if this kind of class lacks it."""
        *module, leaf = path
        name: str | None
        if module == ["head", "classifier"]:
            name = self.classifier_names.get(kind, "classifier")
        elif module[0] != "encoder":
            name = self.head_names["/".join(module)]
        elif module[1] == "pooler" and kind in self.pooler_names:
            name = self.pooler_names[kind]
        else:
            prefix = "" if kind == ENCODER else self.encoder_prefix
            name = prefix + ".".join(self.encoder_names.get(part, part) for part in module[1:])
        return name and f"{name}.{_LEAVES[leaf]}"

    @property
    def windows(self) -> list[int | None]:
        """How far each layer's attention reaches. None is the whole sequence."""
        return [None] * self.config.layers

    def training_flops(self, batch_size: int, length: int) -> float:
        """Counts the encoder's matmuls, forward and backward, with nothing recomputed."""
        config = self.config
        weights = 4 * config.hidden**2 + self.mlp_matrices * config.hidden * config.intermediate
        keys = sum(length if x is None else min(2 * x + 1, length) for x in self.windows)
        return 6.0 * batch_size * length * (config.layers * weights + 2 * keys * config.hidden)

    def activations(self, length: int, is_fused: bool, remat: bool) -> int:
        """Counts the values that a token keeps for the backward pass, in all layers.

        A layer keeps its input, Q, K, V, attention's output, the two norms' inputs and the MLP's
        input; a vector for each of the MLP's matrices; and in plain, short attention, its weights.
        With `remat`, only one layer at a time has more than its input and its matmuls' outputs.
        """
        config = self.config
        vectors = 8 * config.hidden + self.mlp_matrices * config.intermediate
        is_dense = [uses_dense_attention(length, x) and not is_fused for x in self.windows]
        layers = [vectors + config.heads * length * each for each in is_dense]
        products = 6 * config.hidden + (self.mlp_matrices - 1) * config.intermediate
        return max(layers) + (config.layers - 1) * products if remat else sum(layers)


def neighbour_offset(head: int) -> int:
    """-1, +1, -2, +2, ..."""
    return (head // 2 + 1) * (1 if head % 2 else -1)


def lower_layers_passing_on(encoder: dict[str, Any], config: Architecture) -> list[dict[str, Any]]:
    """Scales the lower layers' values up, since at BERT's scale attention passes little on."""
    lower = [encoder["layers"][str(number)] for number in range(max(config.layers // 2, 1))]
    for layer in lower:
        layer["value"]["kernel"] *= config.hidden**-0.5 / INITIAL_SCALE
        layer["attention_out"]["kernel"] *= (config.hidden * len(lower)) ** -0.5 / INITIAL_SCALE
    return lower
