"""Starts TensorFlow and JAX without their noise, and without probes for absent hardware."""

import functools
import glob
import importlib.metadata
import os
import sys
from typing import Any


def skip_absent_tpu() -> None:
    """With libtpu installed, as for `plan`, JAX would ask a cloud metadata server for a TPU."""
    if glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"):
        return
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    if not importlib.metadata.entry_points(group="jax_plugins"):  # No GPU support either
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


@functools.cache
def import_tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Some lines are written from C++ before any log level applies.
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            import tensorflow as tf

            tf.config.set_visible_devices([], "GPU")
    finally:
        os.dup2(saved, 2)
        os.close(saved)
    return tf
