"""A job's machine: notebooks, TPU VMs, GPUs and schedulers. Chips are mocked."""

import http.server
import os
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from toy_runs import metrics, steps_in, weights

import pert_jax
from pert_jax.errors import InputError, Interrupted
from pert_jax.runtime import process
from pert_jax.training import cluster, hosts, mesh

SRUN = {"SLURM_JOB_ID": "9", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}
SRUN |= {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_NODES": "2"}
MPIRUN = {
    f"OMPI_COMM_WORLD_{k}": v for k, v in {"SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}.items()
}


@pytest.fixture
def metadata():
    """A stand-in for a Cloud TPU VM's metadata server, on loopback."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked += 1
            self.send_response(200 if self.path.endswith("/worker-network-endpoints") else 404)
            self.end_headers()
            self.wfile.write(server.workers.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.workers = 0, "a:b:10.0.0.1"
        server.variables = {"GCE_METADATA_IP": f"127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def options(monkeypatch, variables, has_tpu=False):
    monkeypatch.setattr(os, "environ", dict(variables))
    return cluster.join_options(has_tpu)


@pytest.mark.parametrize(
    ("variables", "is_pod"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local"}, False),  # Kaggle
        ({"TPU_SKIP_MDS_QUERY": "1"}, False),  # Colab
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_WORKER_HOSTNAMES": "worker-0,worker-1", "TPU_SKIP_MDS_QUERY": "1"}, True),  # GKE
    ],
)
def test_only_a_tpu_with_other_hosts_joins_a_cluster(monkeypatch, metadata, variables, is_pod):
    assert options(monkeypatch, variables | metadata.variables, True) == ({} if is_pod else None)
    assert not metadata.asked


def test_a_tpu_vm_counts_its_hosts_in_its_metadata(monkeypatch, metadata):
    assert options(monkeypatch, metadata.variables, has_tpu=True) is None
    metadata.workers = "a:b:10.0.0.1,a:c:10.0.0.2"
    assert options(monkeypatch, metadata.variables, has_tpu=True) == {}
    assert options(monkeypatch, metadata.variables) is None and metadata.asked == 2


def test_a_notebook_that_has_started_jax_trains_on_its_tpu(toy, tmp_path, monkeypatch):
    jax.devices()
    monkeypatch.setattr(process, "has_tpu", lambda: True)
    monkeypatch.setattr(hosts, "_has_libtpu", lambda: True)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setenv("TPU_PROCESS_ADDRESSES", "local")
    pert_jax.run("tiny", tmp_path, toy.keys(objective="perlm", train__platform="tpu"))
    assert metrics(tmp_path) == metrics(toy.run) and not jax.distributed.is_initialized()
    monkeypatch.setenv("TPU_PROCESS_ADDRESSES", "127.0.0.1:1,127.0.0.1:2")
    with pytest.raises(InputError, match="JAX started before they could join"):
        hosts.start("tpu")


def test_a_scheduler_gives_each_process_one_gpu(monkeypatch):
    by_jax = {"cluster_detection_method": "slurm", "local_device_ids": [1]}
    assert options(monkeypatch, SRUN) == by_jax
    assert options(monkeypatch, SRUN | {"CUDA_VISIBLE_DEVICES": "0,1"}) == by_jax
    assert options(monkeypatch, SRUN | {"CUDA_VISIBLE_DEVICES": "5"})["local_device_ids"] == [0]
    found = options(monkeypatch, SRUN | {"SLURM_STEP_NUM_NODES": "1"})
    assert found["coordinator_bind_address"].startswith("127.0.0.1:") and found["process_id"] == 3
    by_hand = {"JAX_COORDINATOR_ADDRESS": "a:1", "JAX_NUM_PROCESSES": "4", "JAX_PROCESS_ID": "3"}
    assert options(monkeypatch, SRUN | by_hand)["local_device_ids"] == [1]
    # In a batch script's own shell, or in a step of one task, a process is alone.
    assert options(monkeypatch, {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}) is None
    assert options(monkeypatch, SRUN | {"SLURM_STEP_NUM_TASKS": "1"}) is None


def test_slurms_tasks_leave_no_granted_gpu_idle(monkeypatch):
    def own(tasks, local_index, **others):
        variables = {"SLURM_STEP_NUM_TASKS": str(tasks), "SLURM_LOCALID": str(local_index)}
        variables |= {"CUDA_VISIBLE_DEVICES": "0,1,2,3"} | others
        return options(monkeypatch, SRUN | variables)["local_device_ids"]

    assert (own(2, 0), own(4, 1), own(8, 3)) == ([0, 1, 2, 3], [2, 3], [3])
    assert own(4, 1, SLURM_GPUS_ON_NODE="8") == [0, 1, 2, 3]  # With --gpus-per-task=4
    with pytest.raises(InputError, match="--ntasks-per-node=4"):
        own(6, 0)
    assert options(monkeypatch, SRUN | {"SLURM_PTY_PORT": "1234"}) is None


def test_xla_is_given_no_folder_in_a_bucket(monkeypatch):
    values = dict(jax.config.values)
    config = SimpleNamespace(values=values, update=values.__setitem__)
    monkeypatch.setattr(hosts, "jax", SimpleNamespace(config=config))
    monkeypatch.setattr(hosts, "compilation_cache", SimpleNamespace(reset_cache=lambda: None))
    for folder, is_off in (("/tmp/compiled", False), ("gs://bucket/run/compiled", True)):
        hosts._set_compile_cache(folder)
        assert (values["jax_persistent_cache_enable_xla_caches"] == "none") == is_off


def test_open_mpi_5_on_several_machines_is_told_how_to_name_the_first(monkeypatch):
    with pytest.raises(InputError, match="-x JAX_COORDINATOR_ADDRESS=HOST:PORT"):
        options(monkeypatch, MPIRUN)
    found = options(monkeypatch, MPIRUN | {"JAX_COORDINATOR_ADDRESS": "first:1234"})
    expected = {"coordinator_address": "first:1234", "num_processes": 4, "process_id": 3}
    assert found.items() >= expected.items() and found["local_device_ids"] == [1]


@pytest.mark.parametrize("chosen", [None, "cpu"])
def test_a_gpu_that_jax_cannot_use_is_named_with_the_fix(monkeypatch, capsys, chosen):
    monkeypatch.setattr(process, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(os, "environ", {"JAX_PLATFORMS": chosen} if chosen else {})
    process.skip_absent_tpu()
    config = SimpleNamespace(values={"jax_platforms": os.environ.get("JAX_PLATFORMS")})
    monkeypatch.setattr(hosts, "jax", SimpleNamespace(config=config, default_backend=lambda: "cpu"))
    hosts.warn_of_idle_gpu.__wrapped__()
    assert ("pip install 'jax[cuda13]'" in capsys.readouterr().err) == (not chosen)


@pytest.mark.parametrize(("capability", "has_it"), [("7.5", False), ("8.0", True), ("12.0", True)])
def test_a_card_without_bfloat16_gets_float32(capability, has_it, monkeypatch):
    card = SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(mesh, "Mesh", SimpleNamespace)
    assert mesh.has_bfloat16(SimpleNamespace(devices=np.array([card]))) == has_it


@pytest.mark.parametrize(
    "shape", [(2, 2, 1), (2, 4, 1), (4, 8, 1), (16, 16, 1), (2, 2, 2), (4, 4, 8)]
)
def test_the_mesh_is_a_ring_of_linked_chips_and_a_host_finds_its_rows(monkeypatch, shape):
    chips = [
        SimpleNamespace(
            platform="tpu", id=n, coords=(x, y, z), process_index=(x // 2, y // 2, z) != (0, 0, 0)
        )
        for n, (z, y, x) in enumerate(np.ndindex(shape[::-1]))
    ]
    monkeypatch.setattr(
        mesh, "Mesh", lambda grid, *_, **__: SimpleNamespace(devices=grid, size=len(grid))
    )
    made = mesh.make_mesh(chips)
    places = np.array([chip.coords for chip in made.devices])
    assert len(np.unique(places, axis=0)) == len(chips)
    assert (abs(places - np.roll(places, 1, 0)).sum(1) == 1).all()
    own = [row for row in range(2 * len(chips)) if made.devices[row // 2].process_index == 0]
    assert mesh.host_rows(2 * len(chips) - 1, made).tolist() == own and len(own) == 8


def test_several_hosts_of_accelerators_share_a_compile_cache_in_the_run(tmp_path, monkeypatch):
    chosen = []
    monkeypatch.setattr(hosts, "_set_compile_cache", chosen.append)
    hosts._share_compile_cache(tmp_path)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    hosts._share_compile_cache(tmp_path)  # The user's own choice stands.
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    hosts._share_compile_cache(tmp_path)
    assert chosen == [str(tmp_path / "compiled")]


def test_a_run_saves_and_stops_at_its_time_limit_and_the_next_call_goes_on(toy, tmp_path):
    with pytest.raises(Interrupted, match="Saved step"):
        pert_jax.run("tiny", tmp_path, toy.keys(objective="perlm", train__max_minutes=1e-6))
    assert 0 < steps_in(tmp_path)[-1] < 5
    pert_jax.run("tiny", tmp_path, toy.keys(objective="perlm", train__max_minutes=5))
    assert np.array_equal(weights(tmp_path), weights(toy.run))
