"""Starts JAX on one host or many, and lets hosts agree. Host 0 leads: it saves and speaks."""

import contextlib
import functools
import importlib.util
import os
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from pert_jax.errors import InputError, Interrupted, PertError
from pert_jax.runtime import console, locks, logs, process, storage
from pert_jax.settings.keys import to_json
from pert_jax.training import cluster
from pert_jax.training.mesh import make_mesh

Result = TypeVar("Result")
COMPILE_CACHE_FOLDER = "compiled"  # In the run folder of a job with several hosts
_INSTALLS = {"tpu": "pip install 'jax[tpu]'", "gpu": "pip install 'jax[cuda13]'"}
_LEADER = 0  # By `jax.process_index()`. On a pod, that need not be JAX's coordinator.
_WORKING, _MESSAGE_BYTES = -1, 2000


def start_job(settings: Any) -> Mesh:
    """Starts JAX for a run, checks that every host has the same settings, and returns the mesh."""
    start(settings.train.platform)
    require_same(to_json(settings), "the config")
    return make_mesh()


def start(platform: str) -> None:
    """Joins the other hosts, if any. With several, it comes before all other use of JAX."""
    has_tpu = process.has_tpu()
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif has_tpu and not platform and os.environ.get("JAX_PLATFORMS") != "cpu":
        platform = "tpu"
    if has_tpu and platform == "tpu" and not _has_libtpu():
        raise InputError(
            "This machine has a TPU, and JAX cannot use it without libtpu. Run "
            f"`{_INSTALLS['tpu']}`, or set --config.train.platform=cpu."
        )
    cluster.join(has_tpu and platform == "tpu")
    try:
        found = jax.default_backend()
    except RuntimeError as error:
        raise InputError(f"JAX could not start: {str(error).splitlines()[0]}") from None
    if platform and found != platform:
        raise InputError(
            f"This job is meant for a {platform.upper()}, and JAX found only the {found.upper()}. "
            f"Run `{_INSTALLS[platform]}` and check that no other process holds the device, or set "
            "--config.train.platform=cpu."
        )
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise InputError(
            f"This slice has {jax.process_count()} hosts, and they could not be listed. Set "
            "TPU_WORKER_HOSTNAMES, or call jax.distributed.initialize() first."
        )
    if not is_leader():
        console.mute()
    warn_of_idle_gpu()
    _use_compile_cache()


@functools.cache
def warn_of_idle_gpu() -> None:
    is_by_choice = jax.config.values["jax_platforms"] == "cpu"
    if process.has_nvidia_gpu() and jax.default_backend() == "cpu" and not is_by_choice:
        console.say(
            "Warning: this machine has an NVIDIA GPU, and JAX is using the CPU. Run "
            f"`{_INSTALLS['gpu']}` (cuda12 for a V100, or a driver older than 580), and check "
            "that `nvidia-smi` works. To choose the CPU, set JAX_PLATFORMS=cpu."
        )


def _has_libtpu() -> bool:
    return bool(os.environ.get("TPU_LIBRARY_PATH") or importlib.util.find_spec("libtpu"))


def _use_compile_cache() -> None:
    is_chosen = jax.config.values["jax_compilation_cache_dir"] is not None
    _keep_xla_out_of_buckets()
    if jax.process_count() > 1:
        if jax.default_backend() == "cpu":  # Its cached programs can deadlock between hosts.
            _set_compile_cache(None)
    elif not is_chosen:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        _set_compile_cache(str(home / "pert_jax" / "xla"))


def _share_compile_cache(folder: storage.Path) -> None:
    """Only one host writes JAX's cache. Unless it is shared, only that host skips compiling."""
    if jax.default_backend() != "cpu" and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        _set_compile_cache(str(folder / COMPILE_CACHE_FOLDER))


def _set_compile_cache(folder: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    _keep_xla_out_of_buckets()
    compilation_cache.reset_cache()  # JAX chooses its cache at the first compilation.


def _keep_xla_out_of_buckets() -> None:
    """JAX hands XLA a folder for autotuning under its own cache, and XLA opens only local ones."""
    if storage.is_remote(jax.config.values["jax_compilation_cache_dir"] or ""):
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def is_leader() -> bool:
    return jax.process_index() == _LEADER


def describe() -> str:
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{hosts}"


def agree(value: object) -> bool:
    return len(set(_gather(zlib.crc32(repr(value).encode()) >> 1))) == 1


def all_true(own: bool) -> bool:
    return all(_gather(int(own)))


def require_same(value: object, what: str) -> None:
    if not agree(value):
        raise InputError(f"The hosts disagree on {what}. Run the same command on each.")


def on_leader(work: Callable[[], Result]) -> Result | None:
    """Runs `work` on the leader while the others wait."""
    return run_on_all_hosts(lambda: work() if is_leader() else None)


def run_on_all_hosts(work: Callable[[], Result]) -> Result:
    """Runs `work` on every host, and waits for all, however long. One's failure is everyone's.

    The work must not communicate with other hosts.
    """
    if jax.process_count() == 1:
        return work()
    status, message, first_failure = _WORKING, "", futures.Future[PertError | None]()

    def wait() -> None:
        try:
            # Many short exchanges, because one long one would time out.
            while _WORKING in (codes := _gather(status)):
                time.sleep(0.02)
            first_failure.set_result(_relayed(codes, message) if any(codes) else None)
        except Exception as error:
            first_failure.set_exception(error)

    threading.Thread(target=wait, daemon=True).start()
    try:
        result = work()
    except BaseException as error:
        message = str(error) if isinstance(error, PertError) else repr(error)
        is_interrupt = isinstance(error, KeyboardInterrupt)
        status = Interrupted.exit_code if is_interrupt else getattr(error, "exit_code", 1)
        vars(error)["is_relayed"] = not first_failure.exception()  # On any kind of exception
        raise
    status = 0
    if failure := first_failure.result():
        raise failure
    return result


def _relayed(codes: list[int], own_message: str) -> PertError:
    host, code = next((host, code) for host, code in enumerate(codes) if code)
    own = own_message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    every = multihost_utils.process_allgather(np.frombuffer(own, np.uint8))
    message = every[host].tobytes().decode(errors="ignore").rstrip()
    kind = {each.exit_code: each for each in (InputError, Interrupted)}.get(code, PertError)
    error = kind(f"Host {host} stopped the job: {message}")
    error.is_relayed = True
    return error


@contextlib.contextmanager
def claim(folder: storage.Path) -> Iterator[None]:
    """Locks `folder` for this job, checks that every host sees it, and keeps their logs."""
    with contextlib.ExitStack() as stack:
        on_leader(lambda: stack.enter_context(locks.exclusive(folder)))
        if jax.process_count() > 1:
            _require_shared(folder)
            _share_compile_cache(folder)
        with logs.host_log(folder, jax.process_index()):
            yield


def _require_shared(folder: storage.Path) -> None:
    probe = folder / f".probe-{_gather(uuid.uuid4().int >> 97)[0]}"
    on_leader(lambda: storage.write_text(probe, "seen by every host?"))

    def look() -> bool:
        deadline = time.monotonic() + 5  # A network file system may lag.
        while not (is_seen := probe.exists()) and time.monotonic() < deadline:
            time.sleep(0.5)
        return is_seen

    seen = _gather(int(run_on_all_hosts(look)))
    on_leader(probe.unlink)
    if not all(seen):
        raise InputError(
            f"Host {seen.index(0)} cannot see what host 0 writes in {folder}. Give every host "
            "the same --workdir on shared storage, such as gs://BUCKET/run."
        )


def _gather(number: int) -> list[int]:
    if jax.process_count() == 1:
        return [number]
    return np.ravel(multihost_utils.process_allgather(np.int32(number))).tolist()
