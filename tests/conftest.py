"""Fixtures for every test, and the switches that keep tests off the network."""

import os
from pathlib import Path

import pytest

os.environ.update(
    JAX_PLATFORMS="cpu",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
)


@pytest.fixture(scope="session")
def shared_data():
    """The public corpora and task sets, kept beside the checkout and not in it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder
