"""TensorFlow, imported quietly when it is first used: `from pert_jax.runtime import tensorflow`.

The import takes seconds, and planning, exporting and loading a model never need it.
"""

import functools
import os
import sys
from typing import Any

from pert_jax.runtime.process import is_debugging

_KERAS_VARIABLE = "TF_USE_LEGACY_KERAS"


@functools.cache
def load() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Some lines are written from C++ before any log level applies.
    sys.stderr.flush()
    saved, keras = os.dup(2), os.environ.get(_KERAS_VARIABLE)
    # TensorFlow then leaves Keras 3 until it is used, which saves seconds of the import.
    os.environ.setdefault(_KERAS_VARIABLE, "1")
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(saved if is_debugging() else nowhere.fileno(), 2)
            import tensorflow as tf
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        if keras is None:
            del os.environ[_KERAS_VARIABLE]
    if tf.config.get_visible_devices("GPU"):  # They are JAX's.
        tf.config.set_visible_devices([], "GPU")
    return tf


def untuned_options() -> Any:
    """Every dataset needs these: closing an autotuned one can wait a minute for the tuner."""
    options = load().data.Options()
    options.autotune.enabled = False
    return options


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # Tools that inspect modules must not set the import off.
        raise AttributeError(name)
    return getattr(load(), name)
