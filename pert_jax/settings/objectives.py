"""The keys of the built-in objectives. They are declared apart from JAX, so --help is instant."""

import dataclasses

from pert_jax.settings.common import FREE
from pert_jax.settings.keys import key


@dataclasses.dataclass(frozen=True)
class SelectionSettings:
    rate: float = key(0.15, "The selection rate: the share of tokens selected", low=0.01, high=1)
    span_weights: tuple[float, ...] = key(
        (0.4, 0.3, 0.2, 0.1), "The relative frequencies of spans of 1, 2, ... words"
    )

    @property
    def problem(self) -> str | None:
        if not sum(self.span_weights):
            return "span_weights has no weight above 0. Give one for each span length."
        return None


@dataclasses.dataclass(frozen=True)
class PerlmSettings(SelectionSettings):
    keep: float = key(0.1, "The share of selected tokens that stay in place", high=0.99)
    scope: str = key(
        "example",
        "The unit within which tokens are shuffled",
        one_of=("example", "sentence", "span", "word"),
    )
    predict: str = key(
        "position",
        "What is predicted about a slot's original token",
        one_of=("position", "token", "both"),
    )
    predict_at: str = key("selected", "The slots that are predicted", one_of=("selected", "all"))
    candidates: str = key("all", "The tokens that can be pointed at", one_of=("all", "selected"))

    @property
    def problem(self) -> str | None:
        if self.candidates == "selected" and self.predict_at == "all":
            return (
                "With perlm.predict_at=all, a token that is not selected must point at itself, "
                "which perlm.candidates=selected forbids. Leave one of the two out."
            )
        return super().problem


@dataclasses.dataclass(frozen=True)
class MlmSettings(SelectionSettings):
    selection: str = key("ngram", "The unit that is masked", one_of=("token", "word", "ngram"))
    sampled_tokens: int = key(
        0,
        "In training, a masked token competes with a sample of so many others, which is faster on "
        "a CPU. 0 means the whole vocabulary",
    )


@dataclasses.dataclass(frozen=True)
class PerlmMlmSettings:
    """The shuffling and the masking themselves follow `perlm` and `mlm`."""

    pointer_weight: float = key(1.0, "In `perlm+mlm`, the weight of the pointer's loss")
    mask_weight: float = key(1.0, "In `perlm+mlm`, the weight of the masked-token loss")

    @property
    def problem(self) -> str | None:
        if not self.pointer_weight + self.mask_weight:
            return "Both of perlm_mlm's weights are 0, so nothing would be learnt. Raise one."
        return None


@dataclasses.dataclass(frozen=True)
class MatchingSettings:
    weight: float = key(
        0.0,
        "In `mlm` and `perlm+mlm`, the weight of each token's matching loss, beside a predicted "
        "slot's 1. It teaches the encoder to compare two texts",
    )


@dataclasses.dataclass(frozen=True)
class MacSettings:
    """The selection follows `mlm`."""

    synonyms: str = key("", "For `mac`, a file with a group of synonyms on each line", resume=FREE)
    embeddings: str = key(
        "",
        "For `mac` without `mac.synonyms`, the model in whose embeddings near pieces are similar. "
        "If empty, `init_from`",
        resume=FREE,
    )

    @property
    def problem(self) -> str | None:
        if self.synonyms and self.embeddings:
            return "Set mac.synonyms or mac.embeddings, not both."
        return None
