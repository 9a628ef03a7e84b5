"""Finds the other processes of a job, if it has any, and joins them."""

import os
import pathlib
import signal
import urllib.request
import zlib
from typing import Any

import jax

from pert_jax.errors import InputError

_BY_HAND = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
# The number of processes, this one's number, and its number on its own machine.
_OPEN_MPI = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
# A batch script's own shell has SLURM_NTASKS too, but only `srun` starts that many.
_SLURM = ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID")
_HEARTBEAT_TIMEOUT_SECONDS = 60
_METADATA_SECONDS = 10


def join(has_tpu: bool) -> None:
    """A job of one process joins nothing, so JAX may have started already."""
    options = None if jax.distributed.is_initialized() else join_options(has_tpu)
    if options is None:
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        jax.distributed.initialize(**options, heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS)
    except RuntimeError as error:
        if "before any JAX" not in str(error):
            raise
        raise InputError(
            "This job has several processes, and JAX started before they could join. Call "
            "jax.distributed.initialize() before any other use of JAX."
        ) from None
    # JAX took SIGTERM for itself. Our own handler treats one host and many alike.
    signal.signal(signal.SIGTERM, on_sigterm)


def join_options(has_tpu: bool) -> dict[str, Any] | None:
    """Returns the arguments of `jax.distributed.initialize`, or None for a job of one process."""
    address, count, index = (os.environ.get(name, "") for name in _BY_HAND)
    # mpirun comes first, because inside a Slurm job it is the one that starts the processes.
    scheduler = next((x for x in (_OPEN_MPI, _SLURM) if os.environ.get(x[0], "1") != "1"), None)
    if scheduler is _SLURM and _is_in_interactive_shell():
        scheduler = None
    if count or index or (address and not has_tpu and not scheduler):
        if not (":" in address and count.isdigit() and index.isdigit() and int(index) < int(count)):
            raise InputError(
                "To join hosts by hand, set all of JAX_COORDINATOR_ADDRESS (HOST:PORT of "
                "process 0), JAX_NUM_PROCESSES, and JAX_PROCESS_ID (from 0)."
            )
        options = _explicit(address, count, index)
    elif has_tpu:
        return {} if _tpu_hosts() > 1 else None
    elif scheduler is None:
        return None
    elif address := address or _address_on_one_machine(scheduler):
        options = _explicit(address, os.environ[scheduler[0]], os.environ[scheduler[1]])
    elif scheduler is _OPEN_MPI and "OMPI_MCA_orte_hnp_uri" not in os.environ:
        raise InputError(
            "Open MPI 5 does not tell its processes where the first one is. Add "
            "`-x JAX_COORDINATOR_ADDRESS=HOST:PORT` to mpirun, with the first machine's name."
        )
    else:
        options = {"cluster_detection_method": "ompi" if scheduler is _OPEN_MPI else "slurm"}
    if scheduler and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        options["local_device_ids"] = _own_gpus(scheduler)
    return options


def _is_in_interactive_shell() -> bool:
    """A command in the shell of `srun --pty` runs in one task only.

    The tasks of an `srun` that is typed there inherit the variable, but have no terminal.
    """
    task = os.environ.get("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or task == str(os.getpid()):
        return False
    return not task or os.path.realpath(f"/proc/{task}/fd/0").startswith("/dev/pts/")


def _own_gpus(scheduler: tuple[str, ...]) -> list[int]:
    """Slurm's tasks share out all the GPUs that were granted. mpirun's take one each."""
    environment, local_index = os.environ, int(os.environ[scheduler[2]])
    visible = len(list(filter(None, environment.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    if scheduler is _OPEN_MPI or visible < 2:
        return [0 if visible == 1 else local_index]
    if visible < int(environment.get("SLURM_GPUS_ON_NODE", 0)):  # Each task sees only its own.
        return list(range(visible))
    tasks = -(-int(environment[_SLURM[0]]) // int(environment["SLURM_STEP_NUM_NODES"]))
    if visible % tasks:
        raise InputError(
            f"{tasks} tasks on a node cannot share its {visible} GPUs evenly. Submit the job with "
            f"--ntasks-per-node={visible}, or with 1."
        )
    share = visible // tasks
    return list(range(local_index * share, (local_index + 1) * share))


def _explicit(address: str, count: str, index: str) -> dict[str, Any]:
    is_loopback = address.startswith(("127.", "localhost:", "[::1]"))
    return {
        "coordinator_address": address,
        "num_processes": int(count),
        "process_id": int(index),
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": address if is_loopback else None,
    }


def _address_on_one_machine(scheduler: tuple[str, ...]) -> str:
    """Returns a loopback address whose port follows from the job's name, on one machine."""
    environment = os.environ
    if scheduler is _OPEN_MPI:
        is_alone = environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == environment[_OPEN_MPI[0]]
        job = environment.get("PMIX_NAMESPACE", "")
    else:
        is_alone = environment.get("SLURM_STEP_NUM_NODES") == "1"
        job = f"{environment.get('SLURM_JOB_ID')}.{environment.get('SLURM_STEP_ID')}"
    # Linux hands out no port above 60,999 by itself.
    return f"127.0.0.1:{61_000 + zlib.crc32(job.encode()) % 4500}" if is_alone else ""


def _tpu_hosts() -> int:
    """Counts them. GKE, Kaggle and Colab list them in the environment, and a VM in metadata."""
    environment = os.environ
    if file := environment.get("TPU_PROCESS_ADDRESSES_PATH"):
        listed = pathlib.Path(file).read_text()
    else:
        listed = environment.get("TPU_PROCESS_ADDRESSES") or environment.get(
            "TPU_WORKER_HOSTNAMES", ""
        )
    if not listed and "TPU_SKIP_MDS_QUERY" not in environment:
        server = environment.get("GCE_METADATA_IP", "metadata.google.internal")
        request = urllib.request.Request(
            f"http://{server}/computeMetadata/v1/instance/attributes/worker-network-endpoints",
            headers={"Metadata-Flavor": "Google"},
        )
        try:
            with urllib.request.urlopen(request, timeout=_METADATA_SECONDS) as answer:
                listed = answer.read().decode()
        except OSError:  # If this is a pod after all, `hosts.start` sees that, and stops.
            return 1
    return listed.count(",") + 1
