"""What the server of forking.py imports. None of these starts a thread until it is used."""

import gc
import importlib
import os

gc.set_threshold(100_000)
os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_USE_LEGACY_KERAS="1")
for name in ("jax", "flax.nnx", "optax", "orbax.checkpoint", "scipy.stats", "tensorflow"):
    importlib.import_module(name)
