"""Process-wide state: what the libraries need set, and putting it back for a Python caller."""

import contextlib
import glob
import importlib.metadata
import logging
import os
import pathlib
import signal
import time
from collections.abc import Iterator

from absl import logging as absl_logging

DEBUG_VARIABLE = "PERT_JAX_DEBUG"
# mpirun kills its processes a second after a SIGTERM, but passes SIGUSR1 on and waits.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_GOOGLE = "0x1ae0"  # Google's virtual disks and network cards have this PCI vendor too.
_TPUS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083")
_started = time.monotonic()  # A call from Python has its own start.


def minutes_running() -> float:
    return (time.monotonic() - _started) / 60


def is_debugging() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "") not in ("", "0")


def has_tpu() -> bool:
    """Looks at the PCI bus, so that JAX need not start."""
    for vendor in map(pathlib.Path, glob.glob("/sys/bus/pci/devices/*/vendor")):
        is_google = vendor.read_text().strip() == _GOOGLE
        if is_google and vendor.with_name("device").read_text().strip() in _TPUS:
            return True
    return False


def has_nvidia_gpu() -> bool:
    """A GPU that is hidden from this process does not count. WSL shows its GPU as /dev/dxg."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    in_wsl = glob.glob("/dev/dxg") and glob.glob("/usr/lib/wsl/lib/libcuda.so*")
    return bool(glob.glob("/dev/nvidia[0-9]*") or in_wsl) and not is_hidden


def skip_absent_tpu() -> None:
    """With libtpu installed, as for `plan`, JAX would ask a cloud metadata server for a TPU."""
    if has_tpu():
        return
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    if not importlib.metadata.entry_points(group="jax_plugins") and not has_nvidia_gpu():
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


def set_up_libraries() -> None:
    skip_absent_tpu()
    if is_debugging():
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0")
        os.environ.setdefault("JAX_TRACEBACK_FILTERING", "off")
        logging.basicConfig()
        absl_logging.get_absl_logger().setLevel(logging.INFO)
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    absl_logging.get_absl_logger().setLevel(logging.CRITICAL)  # Orbax logs what it then raises.


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Sets the libraries up for one call, and then restores the environment and the logging.

    TensorFlow and JAX set variables when they are imported, and absl adds a root handler.
    """
    global _started
    environment, root, absl = dict(os.environ), logging.root, absl_logging.get_absl_logger()
    handlers, absl_level = list(root.handlers), absl.level
    started, _started = _started, time.monotonic()
    set_up_libraries()
    try:
        yield
    finally:
        root.handlers[:], _started = handlers, started
        absl.setLevel(absl_level)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
