"""The allocator's setting for CPU steps."""

import platform
import subprocess
import sys

import pytest

# Pages that are never touched cost nothing, so the block can be as large as base's scratch memory.
KEPT_MEGABYTES = """
import ctypes, numpy
from pert_jax.runtime.allocator import keep_freed_memory
from pert_jax.runtime import allocator
keep_freed_memory()
libc = ctypes.CDLL(None)
libc.sbrk.restype = ctypes.c_void_p
start = libc.sbrk(0)
blocks = [numpy.empty(1 << 30, "u1") for _ in range(3)]
del blocks
print((libc.sbrk(0) - start) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The setting is glibc's.")
def test_the_heap_keeps_more_than_two_freed_gigabytes():
    kept_megabytes = int(subprocess.check_output([sys.executable, "-c", KEPT_MEGABYTES]))
    assert kept_megabytes > 3000


@pytest.mark.skipif(platform.system() != "Linux", reason="It counts threads in /proc.")
def test_no_thread_starts_before_a_command_can_tune_the_allocator():
    """An earlier thread has an arena of its own, in which every step maps its memory anew."""
    commands = ("train", "finetune", "evaluate", "compare", "study")
    modules = ", ".join(["benchmarks.__main__", *(f"pert_jax.{name}" for name in commands)])
    code = f"import os, {modules}; print(len(os.listdir('/proc/self/task')))"
    assert int(subprocess.check_output([sys.executable, "-c", code])) == 1
