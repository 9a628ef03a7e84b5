"""A fused kernel proves itself at start-up. JAX's portable attention stands in for cuDNN."""

import json

import jax
import pytest
from small_models import pretend_gpu
from toy_runs import metrics

import pert_jax
from pert_jax.errors import InputError, Interrupted
from pert_jax.model.architecture import Architecture
from pert_jax.model.model import ModelDef
from pert_jax.training import kernels
from pert_jax.training.mesh import make_mesh

MODEL = ModelDef(Architecture(50, 32, 1, 2, 32, 64), dtype=jax.numpy.bfloat16)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The seconds that the plain kernel and the fused one take."""
    seconds = [2, 1]
    monkeypatch.setattr(kernels, "alternate", lambda *_: seconds)
    monkeypatch.setattr(kernels, "_TOKENS", 256)
    kernels._result_of.cache_clear()
    kernels._tell.cache_clear()
    return seconds


def refuse(_):
    raise NotImplementedError("This card is too old.")


@pytest.mark.parametrize(
    ("spoil", "fused_seconds", "said"),
    [
        (lambda x: x, 1, "Attention is fused"),
        (lambda x: x, 4, "Attention is plain. The fused kernel gave the right results, at 0.50"),
        (lambda x: 1.1 * x, 1, "was off by 10%"),
        (lambda x: x * jax.numpy.nan, 1, "was off by nan"),
        (lambda x: 2 * x - jax.lax.stop_gradient(x), 1, "was off by 100%"),  # Only its gradient
        (refuse, 1, "This card is too old."),
    ],
)
def test_only_a_kernel_that_is_right_and_faster_is_taken(
    monkeypatch, capsys, clock, spoil, fused_seconds, said
):
    pretend_gpu(monkeypatch, spoil)
    clock[1] = fused_seconds
    assert kernels.use_fused("auto", 64, MODEL, make_mesh(), 0) == ("is fused" in said)
    assert said in capsys.readouterr().err


def test_the_key_overrides_the_trial_unless_the_kernel_cannot_serve(monkeypatch, capsys):
    assert not kernels.use_fused("fused", 64, MODEL, make_mesh(), 0)  # On a CPU
    calls = pretend_gpu(monkeypatch)
    assert [kernels.use_fused(x, 64, MODEL, make_mesh(), 0) for x in ("plain", "fused")] == [0, 1]
    assert not kernels.use_fused("auto", 64, MODEL, make_mesh(), 0.1) and not calls
    assert "plain, because the fused kernel has no dropout" in capsys.readouterr().err
    with pytest.raises(InputError, match="has no dropout"):
        kernels.use_fused("fused", 64, MODEL, make_mesh(), 0.1)


def test_a_resume_keeps_the_choice_and_other_hardware_makes_its_own(
    toy, tmp_path, monkeypatch, clock
):
    calls = pretend_gpu(monkeypatch)
    keys = toy.keys(train__dtype="bfloat16", model__dropout=0, objective="perlm", model__hidden=48)

    def chosen_after_a_start():
        kernels._result_of.cache_clear()
        with pytest.raises(Interrupted):
            pert_jax.run("tiny", tmp_path, keys | {"train.max_minutes": 1e-6})
        return list(json.loads((tmp_path / "config.json").read_text())["kernels"].values())

    assert chosen_after_a_start() == ["fused"] and len(calls) > 1
    assert metrics(tmp_path)[0]["train/loss"] < 4
    clock[1] = 9
    assert chosen_after_a_start() == ["fused"]
    monkeypatch.setattr(kernels, "hardware_key", lambda _: "another card")
    assert chosen_after_a_start() == ["plain"]
