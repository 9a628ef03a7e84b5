"""What the workers need for `train.tracker`. Its secrets travel in a file, not in a command."""

from __future__ import annotations

import json
import os
from pathlib import Path

from launch.console import MISTAKE, Exit

# The prefixes of each tracker's variables, and the variables of which it needs one
_VARIABLES = {
    "wandb": (("WANDB_",), ("WANDB_API_KEY",)),
    "trackio": (("TRACKIO_", "HF_TOKEN"), ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL")),
    "mlflow": (("MLFLOW_", "DATABRICKS_"), ("MLFLOW_TRACKING_URI",)),
}


def check(tracker: str) -> None:
    if tracker in _VARIABLES and not any(map(os.environ.get, _VARIABLES[tracker][1])):
        raise Exit(
            MISTAKE,
            f"train.tracker is {tracker}, and its data would be lost with the slice. Set "
            f"{' or '.join(_VARIABLES[tracker][1])} here, and the workers get a copy.",
        )


def write_environment(tracker: str, file: Path) -> None:
    """Only its owner can read the file. A folder of this machine means nothing on a worker."""
    prefixes = _VARIABLES[tracker][0] if tracker in _VARIABLES else ()
    names = (x for x in os.environ if x.startswith(prefixes) and not x.endswith(("_DIR", "_PATH")))
    file.touch(0o600)
    file.write_text(json.dumps({name: os.environ[name] for name in names}))
