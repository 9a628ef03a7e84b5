"""A model in memory, whichever format it came from or is going to."""

import dataclasses
from typing import Any

from pert_jax.model.heads import Params
from pert_jax.model.initialisation import initial_params
from pert_jax.model.spec import ModelSpec
from pert_jax.text.tokenizer import Tokenizer

CONFIG_FILE = "config.json"
EXPORT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class SavedModel:
    name: str
    spec: ModelSpec
    tokenizer: Tokenizer
    params: Params  # NumPy arrays. A published model may lack the pooler.
    history: dict[str, Any]  # How it was made: "settings", "step" and "scores", or "source"

    def encoder_alone(self) -> "SavedModel":
        spec = dataclasses.replace(self.spec, task="", labels=())
        return dataclasses.replace(self, spec=spec, params={"encoder": self.params["encoder"]})

    def whole_params(self) -> Params:
        return initial_params(self.spec, 0, "bert", self.params)

    def manifest(self, export_format: str) -> dict[str, Any]:
        """Our own part of an export's config."""
        return {
            "format_version": EXPORT_VERSION,
            "format": export_format,
            "spec": dataclasses.asdict(self.spec),
            "history": self.history,
        }
