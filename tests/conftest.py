"""Fixtures for every test, and the switches that keep tests off the network."""

import gc
import os
import tempfile
from pathlib import Path

import pytest
from compiler_flags import QUICK_COMPILATION

os.environ.update(
    JAX_PLATFORMS="cpu",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    GCSFS_NO_TELEMETRY="1",  # On a Google VM it asks the metadata server.
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.2",
    XLA_FLAGS=QUICK_COMPILATION,
    JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0",
    OMP_NUM_THREADS="1",
)
gc.set_threshold(100_000)  # With so many libraries loaded, each full collection takes a second.
if "PYTEST_XDIST_WORKER" not in os.environ:  # Workers and subprocesses share their parent's.
    _compile_cache = tempfile.TemporaryDirectory(prefix="pert-jax-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _compile_cache.name


def pytest_addoption(parser):
    parser.addoption(
        "--whole-corpora", action="store_true", help="compare ids on every line, not on a sample"
    )


@pytest.fixture(scope="session", autouse=True)
def shared_programs():
    import sharing

    with pytest.MonkeyPatch.context() as patch:
        sharing.share(patch)
        yield


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled program keeps some memory maps, and Linux allows a process 65,530."""
    import jax
    import sharing

    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        sharing.STEPS.clear()
        sharing.FORWARDS.clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def unshared(monkeypatch):
    """For a test that counts compilations."""
    import sharing

    for name in ("STEPS", "FORWARDS"):
        monkeypatch.setattr(sharing, name, {})


@pytest.fixture(scope="session")
def shared_data():
    """The public corpora and task sets, kept beside the checkout and not in it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def hub_model():
    """Gives a model's name back once its files are at hand."""
    import huggingface_hub

    def fetch(name):
        try:
            for file in ("config.json", "model.safetensors"):
                huggingface_hub.hf_hub_download(name, file)
        except Exception as error:
            pytest.skip(f"the model hub did not supply {name} ({type(error).__name__})")
        return name

    return fetch


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    from toy_runs import Toy

    return Toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def bucket(monkeypatch):
    """gs://bucket, for this process. Its client is anonymous, so it seeks no credentials."""
    from gcsfs.credentials import GoogleCredentials
    from stand_in_bucket import Bucket

    from pert_jax.runtime import bucket

    with Bucket() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        server.login = GoogleCredentials("", "full_control", "anon")
        client = bucket._client(server.login, endpoint_url=address)
        monkeypatch.setattr(bucket, "_files", lambda: client)
        yield server
        server.shutdown()
