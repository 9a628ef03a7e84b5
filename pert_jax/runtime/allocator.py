"""Tunes the C allocator for work that frees and allocates the same large arrays again and again."""

import ctypes
import os


def keep_freed_memory() -> None:
    """glibc would map such arrays anew each time, at a fifth of a CPU training step's time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        mallopt(trim_threshold, -1)  # Never trim: base's step frees more than any limit allows.
        mallopt(mmap_max, 0)
        mallopt(arena_max, 1)  # Only the first arena can grow without mapping.


def tune_for_cpu() -> None:
    """Commands that train call this. It cannot be undone, so `pert_jax.run` does not.

    It must come before any library starts a thread, and so before a config file runs.
    """
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        keep_freed_memory()
