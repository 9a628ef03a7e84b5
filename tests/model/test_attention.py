"""Each attention kernel against the formula, and what long inputs cost."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from small_models import pretend_gpu

from pert_jax.model import attention, devices, splash
from pert_jax.model.attention import attend
from pert_jax.model.dropout import Dropout
from pert_jax.training.mesh import abstract_mesh, in_use


def inputs(length, width=16, batch=2, heads=2):
    """Each row holds three examples, and then padding."""
    rng = np.random.default_rng(length)
    cuts = np.sort(rng.integers(1, length, (batch, 3)))
    segments = (1 + (np.arange(length) >= cuts[..., None]).sum(1)) % 4
    return *rng.normal(size=(3, batch, heads, length, width)).astype("f4"), segments.astype("i4")


def formula(query, key, value, segments, window):
    places = np.arange(segments.shape[1])
    is_visible = segments[:, None, :, None] == segments[:, None, None, :]
    if window is not None:
        is_visible &= abs(places[:, None] - places) <= window
    logits = jnp.where(is_visible, query @ key.mT / query.shape[-1] ** 0.5, -jnp.inf)
    return jax.nn.softmax(logits) @ value


def assert_same_output_and_gradients(kernel, arrays, window):
    *vectors, segments = arrays

    def both(function):
        def work(*vectors):
            output, pull_back = jax.vjp(lambda *x: function(*x, segments, window), *vectors)
            return output, *pull_back(vectors[0][::-1])

        return jax.jit(work)(*vectors)

    np.testing.assert_allclose(both(kernel), both(formula), atol=2e-5)


SHAPES = [(41, None), (40, 12), (50, 4), (300, 64), (700, None), (600, 250)]


@pytest.mark.parametrize(("length", "window"), SHAPES)
def test_every_kernel_follows_the_formula(length, window):
    assert_same_output_and_gradients(attend, inputs(length), window)


def test_a_gpus_plain_blocks_follow_the_formula(monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    assert_same_output_and_gradients(attend, inputs(700), None)


@pytest.mark.parametrize(("length", "window"), SHAPES)
def test_cudnns_masks_follow_the_formula_in_the_portable_implementation(
    monkeypatch, length, window
):
    calls = pretend_gpu(monkeypatch)
    monkeypatch.setattr("pert_jax.model.cudnn.obstacle", lambda *_: "")
    assert_same_output_and_gradients(
        functools.partial(attend, is_fused=True), inputs(length), window
    )
    ((queries, keys),) = calls
    assert queries % 8 == keys % 8 == 0 and keys <= min(length + 7, 4 * (window or length) + 8)


def test_splash_has_large_blocks_at_every_length():
    blocks = [splash.block_size(length, None) for length in (256, 640, 896, 1024, 1152, 8192)]
    assert blocks == [256, 640, 896, 512, 384, 512]


@pytest.mark.parametrize(("length", "window"), [(256, None), (300, 64)])
def test_the_tpu_kernel_follows_the_formula_in_interpret_mode(length, window):
    def kernel(query, *others):
        return splash.attend(query / 8, *others, interpret=True)

    assert_same_output_and_gradients(kernel, inputs(length, width=64), window)


def test_blocks_drop_the_same_weights_as_the_whole_matrix(monkeypatch):
    arrays, dropout = inputs(600), Dropout(0.3, np.array([5, 6], np.uint32))
    in_blocks = attend(*arrays, None, dropout)
    monkeypatch.setattr(attention, "_LONGEST_DENSE", 600)
    np.testing.assert_allclose(in_blocks, attend(*arrays, None, dropout), atol=1e-5)
    assert np.abs(in_blocks - attend(*arrays)).max() > 0.1


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize(
    ("length", "window"), [(64, None), (512, None), (513, None), (256, 64), (257, 64)]
)
def test_large_logits_keep_their_digits_in_bfloat16_at_every_length(
    monkeypatch, platform, length, window
):
    monkeypatch.setattr(devices, "platform", lambda: platform)
    query, key, value, segments = inputs(length, width=64)
    query, key, value = (jnp.asarray(x, jnp.bfloat16) for x in (query + 3, key + 3, value))
    exact = formula(*(x.astype("f4") for x in (query, key, value)), segments, window)
    rough = jax.jit(
        lambda *x: attend(*x, window), compiler_options={"xla_allow_excess_precision": False}
    )
    error = rough(query, key, value, segments) - exact
    assert np.linalg.norm(error) < 0.004 * np.linalg.norm(exact)  # With logits of about 72


def gradient(length, window, sharding=None, dtype="f4"):
    vectors = jax.ShapeDtypeStruct((4, 2, length, 64), dtype, sharding=sharding)
    segments = jax.ShapeDtypeStruct((4, length), "i4", sharding=sharding)

    @functools.partial(jax.grad, argnums=(0, 1, 2))
    def summed(query, key, value, segments):
        return attend(query, key, value, segments, window, is_fused=True).sum(dtype="f4")

    return jax.jit(summed).trace(vectors, vectors, vectors, segments)


@pytest.mark.parametrize("window", [None, 64])
def test_memory_grows_with_the_length_and_so_does_a_local_layers_work(window):
    short, long = (gradient(length, window).lower().compile() for length in (2048, 8192))
    assert long.memory_analysis().temp_size_in_bytes < 4 * 8192**2 * 4 / 4
    assert (
        long.memory_analysis().temp_size_in_bytes < 5 * short.memory_analysis().temp_size_in_bytes
    )
    if window:
        assert long.cost_analysis()["flops"] < 4.1 * short.cost_analysis()["flops"]


@pytest.mark.parametrize("window", [None, 64])
def test_on_a_tpu_each_chip_runs_splash_on_its_own_sequences(window):
    mesh = abstract_mesh(4)
    with in_use(mesh):
        traced = gradient(8192, window, NamedSharding(mesh, PartitionSpec("data")), "bfloat16")
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    kernels = re.findall(r"@tpu_custom_call.*", text)
    assert len(kernels) == 3 and all("tensor<2x8192x64xbf16>" in each for each in kernels)
    assert "8192x8192" not in text
