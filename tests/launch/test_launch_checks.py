"""What is checked before anything is billed."""

import functools
import http.server
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
from stand_in_cloud import DEFAULT_ACCOUNT, JOB, wait_until

pytest_plugins = ["stand_in_cloud"]


def assert_refused(cloud, message, *arguments):
    result = cloud.train(job=[*JOB, *arguments])
    assert (result.returncode, cloud.count("create")) == (2, 0), result.stderr
    assert message in result.stderr and len(result.stderr.splitlines()) == 1


def assert_requested(cloud, *arguments):
    cloud.set(lives=[["FAILED"]], calls=[])
    result = cloud.train(job=[*JOB, *arguments])
    assert cloud.count("create") == 1, result.stderr
    return result.stderr


@pytest.fixture
def ssh_keys(cloud):
    """A real agent of our own, that holds another key. It gives a way to run the ssh tools."""
    (cloud.folder / ".ssh").mkdir()
    with tempfile.TemporaryDirectory() as short:  # A socket's path has a low limit.
        cloud.environment["SSH_AUTH_SOCK"] = socket = f"{short}/agent"
        tool = functools.partial(
            subprocess.run, cwd=cloud.folder / ".ssh", env=cloud.environment, check=True
        )
        agent = subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL)
        wait_until(Path(socket).exists)
        for name in ("other", "google_compute_engine"):
            tool(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name])
        tool(["ssh-add", "other"])
        yield tool
        agent.kill()
        agent.wait()


def test_an_agent_with_other_keys_does_not_cost_a_pod(cloud, ssh_keys):
    result = cloud.train()
    assert result.returncode == 0, result.stderr


def test_a_key_with_a_passphrase_must_be_in_the_agent(cloud, ssh_keys):
    ssh_keys(["cp", "google_compute_engine", "unlocked"])
    ssh_keys(["ssh-keygen", "-p", "-P", "", "-N", "secret words", "-f", "google_compute_engine"])
    assert_refused(cloud, "ssh-add")
    ssh_keys(["ssh-add", "unlocked"])
    assert cloud.train().returncode == 0


def test_an_old_gcloud_is_refused(cloud):
    cloud.set(version=466)
    assert_refused(cloud, "gcloud 466 is older than 467")


def test_a_slice_that_could_not_delete_itself_is_never_requested(cloud):
    others = [["roles/tpu.admin", "user:me@example.org"], ["roles/tpu.viewer", DEFAULT_ACCOUNT]]
    cloud.set(grants=others)
    assert_refused(cloud, "123-compute@developer.gserviceaccount.com, which may not delete TPUs")
    for grant in (["projects/p/roles/janitor", DEFAULT_ACCOUNT], ["roles/editor", "group:a@b.c"]):
        cloud.set(grants=[*others, grant])
        assert_requested(cloud)


@pytest.mark.parametrize("key", ["teacher", "mac.embeddings", "mac.synonyms"])
def test_what_an_objective_reads_must_be_there(cloud, key):
    assert_refused(cloud, f"{key} names gs://bucket/gone", f"--config.{key}=gs://bucket/gone")


def test_the_config_is_read_by_the_trainers_own_code(cloud):
    assert "only the config's paths were checked" in assert_requested(cloud)
    cloud.install_pert_jax()
    cloud.set(calls=[])
    assert_refused(cloud, "train.steps", "--config.train.stpes=5")
    assert_refused(cloud, "gs://bucket/b", "--config.data.mixture=(('gs://bucket/b', 1),)")
    assert "were checked" not in assert_requested(cloud, "--config=tiny:fast", "--debug")
    said = assert_requested(cloud, "--config.train.batch_size=20")
    assert "padding wastes 17% of a step. A train.batch_size of 24 wastes none" in said


def test_the_corpus_must_be_there_and_finished(cloud):
    cloud.set(objects=["half/preparing.json", "whole/corpus.json", "raw/a.txt"])
    source = "--config.data.source=gs://bucket/"
    assert_refused(cloud, "did not finish", f"{source}half")
    assert "raw text" not in assert_requested(cloud, f"{source}whole/")
    assert "raw text" in assert_requested(cloud, f"{source}raw/*.txt")


def test_init_from_in_a_bucket_must_load_without_pytorch(cloud):
    files = ["old/config.json", "old/pytorch_model.bin", "new/config.json", "new/model.safetensors"]
    cloud.set(objects=[*files, "text/a.txt"])
    start = "--config.init_from=gs://bucket/"
    assert_refused(cloud, "pert-jax export gs://bucket/old gs://BUCKET/model", f"{start}old")
    assert_refused(cloud, "no config.json", f"{start}text")
    assert_requested(cloud, f"{start}new")
    cloud.set(objects=["run/checkpoints/7/commit_success.txt"])
    assert_requested(cloud, f"{start}gone")


def test_init_from_on_the_hub_must_load_without_pytorch(cloud, tmp_path):
    for model, weights in (("old", "pytorch_model.bin"), ("new", "model.safetensors")):
        (folder := tmp_path / f"hub/lab/{model}/resolve/main").mkdir(parents=True)
        for name in ("config.json", weights):
            (folder / name).touch()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "hub")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        cloud.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        assert_refused(cloud, "the workers have no PyTorch", "--config.init_from=lab/old")
        assert_refused(cloud, "no config.json", "--config.init_from=lab/typo")
        assert "not be checked" not in assert_requested(cloud, "--config.init_from=lab/new")
        hub.shutdown()
    assert "lab/new could not be checked" in assert_requested(cloud, "--config.init_from=lab/new")
