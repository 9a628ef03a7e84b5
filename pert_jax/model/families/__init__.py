"""The families of encoders, by transformers' `model_type`. Nothing else names one."""

from collections.abc import Mapping
from typing import Any

from pert_jax.errors import InputError
from pert_jax.model.architecture import Architecture
from pert_jax.model.families.bert import Bert
from pert_jax.model.families.distilbert import DistilBert
from pert_jax.model.families.electra import Electra
from pert_jax.model.families.modernbert import ModernBert
from pert_jax.model.families.mpnet import Mpnet
from pert_jax.model.families.roberta import Roberta, XlmRoberta
from pert_jax.model.family import Family
from pert_jax.settings.common import ModelSettings

_EVERY: tuple[type[Family], ...] = (
    Bert,
    Roberta,
    XlmRoberta,
    DistilBert,
    ModernBert,
    Mpnet,
    Electra,
)
FAMILIES = {family.name: family for family in _EVERY}


def family_of(config: Architecture) -> Family:
    return FAMILIES[config.family](config)


def new_architecture(model: ModelSettings, vocab_size: int, seq_len: int) -> Architecture:
    """Returns the architecture of a model from scratch."""
    if model.hidden % model.heads:
        raise InputError(
            f"model.hidden ({model.hidden}) must be a multiple of model.heads ({model.heads})."
        )
    if model.init != "bert" and min(model.heads, model.hidden // model.heads) < 2:
        raise InputError(
            f'model.init="{model.init}" needs two heads or more, each at least two wide. '
            "Use model.init=bert."
        )
    return FAMILIES[model.family].from_settings(model, vocab_size, seq_len)


def stored_architecture(fields: Mapping[str, Any]) -> Architecture:
    """Reads the JSON of a run folder or an export."""
    values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
    return FAMILIES[fields["family"]].architecture(**values)


def published_architecture(config: Mapping[str, Any], source: str) -> Architecture:
    """Reads transformers' config.json. The oldest BERT configs name no type."""
    name = str(config.get("model_type", Bert.name if "hidden_size" in config else "unknown"))
    if name not in FAMILIES:
        titles = ", ".join(family.title for family in _EVERY)
        raise InputError(f"{source} is a model of type {name!r}. Name one of these: {titles}.")
    return FAMILIES[name].from_config(config, source)
