"""However a step is split, it is the same step."""

import jax
import numpy as np
import optax
import pytest
from flax import traverse_util
from small_models import SIZE, assert_same_steps, random_params, take_steps, trainer, uneven_batch
from toy_runs import Process

from pert_jax.model.families import family_of
from pert_jax.settings.common import TrainSettings
from pert_jax.training.hardware import peak_flops
from pert_jax.training.mesh import make_mesh, shard_batch
from pert_jax.training.optimizer import Schedule, make_optimizer


@pytest.fixture(scope="module")
def plain():
    return trainer()


def test_accumulation_and_remat_give_the_full_batchs_gradient(plain):
    split = trainer(microbatch_size=3, remat=True)
    assert split.accumulation_steps(16, 32) == 6
    assert_same_steps(take_steps(split, uneven_batch()), take_steps(plain, uneven_batch()))


def test_eight_devices_equal_one_with_and_without_fsdp(tmp_path):
    script = """
from small_models import *
expected = take_steps(trainer(), uneven_batch())
for fsdp in (False, True):
    found = take_steps(trainer(8, fsdp=fsdp, microbatch_size=1 if fsdp else 2), uneven_batch())
    assert_same_steps(found, expected)
    table = found[1].params["encoder"]["token_table"]["embedding"]
    assert table.addressable_shards[7].data.shape == (75 if fsdp else 600, 32)
"""
    Process(tmp_path / "log", python=("-c", script), JAX_NUM_CPU_DEVICES="8").expect()


def test_the_step_compiles_once_donates_its_state_and_redraws_dropout(plain):
    state, batch = plain.initial_state(random_params()), shard_batch(uneven_batch(), plain.mesh)
    losses = []
    for step in (0, 0, 1):
        state = plain.initial_state(random_params())
        state = state._replace(step=state.step + step)
        after, outcome = plain.step(state, batch)
        losses.append(outcome.totals["loss"][0])
        assert all(x.is_deleted() for x in jax.tree.leaves(state.params))
    plain.step(after, batch)
    assert losses[0] == losses[1] != losses[2]
    assert plain.jitted_step._cache_size() == 1


def test_the_schedule_warms_up_in_proportion_and_decays():
    schedule = Schedule.of(TrainSettings(learning_rate=1, warmup=0.1), 100).rate_after
    rates = [schedule(step) for step in (0, 4, 9, 55, 99)]
    np.testing.assert_allclose(rates, [0.1, 0.5, 1, 0.5, 1 / 90], rtol=1e-5)
    assert Schedule.of(TrainSettings(learning_rate=1), 1).rate_after(0) == 1


def test_biases_and_norms_are_not_decayed():
    params = random_params()["head"]
    optimizer = make_optimizer(
        TrainSettings(learning_rate=1), family_of(SIZE), Schedule(1, 1, 1), make_mesh(), np.float32
    )
    updates, _ = optimizer.update(
        jax.tree.map(np.zeros_like, params), optimizer.init(params), params
    )
    np.testing.assert_allclose(updates["dense"].pop("kernel"), -0.01 * params["dense"]["kernel"])
    assert not any(x.any() for x in jax.tree.leaves(updates))


def test_muon_is_optaxs_on_the_layers_matrices_and_adamw_elsewhere():
    params = random_params()
    gradients = jax.tree.map(lambda x: x[::-1], params)

    def update(optimizer):
        return jax.jit(optimizer.update)(gradients, optimizer.init(params), params)[0]["encoder"]

    def ours(name):
        settings = TrainSettings(optimizer=name, learning_rate=1, weight_decay=0)
        return update(
            make_optimizer(settings, family_of(SIZE), Schedule(1, 1, 1), make_mesh(), np.float32)
        )

    # Optax scales by sqrt(longer side), and we by 10 sqrt(longer side / hidden).
    size = 10 / len(params["encoder"]["layers"]["0"]["query"]["kernel"]) ** 0.5
    theirs = optax.contrib.muon(1.0, ns_steps=3, preconditioning="schatten", consistent_rms=size)
    muon, expected = ours("muon"), update(theirs)
    for name in ("query", "expand", "contract"):
        found, wanted = (each["layers"]["0"][name]["kernel"] for each in (muon, expected))
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    tables = (each["token_table"]["embedding"] for each in (muon, ours("adamw")))
    np.testing.assert_allclose(*tables, atol=1e-6)


def test_the_position_rate_factor_scales_the_positions_updates_and_no_other():
    params = random_params()

    def updates(factor):
        settings = TrainSettings(learning_rate=1, position_rate_factor=factor)
        optimizer = make_optimizer(
            settings, family_of(SIZE), Schedule(1, 1, 1), make_mesh(), np.float32
        )
        found = jax.jit(optimizer.update)(params, optimizer.init(params), params)[0]
        return traverse_util.flatten_dict(found, sep="/")

    slowed, whole = updates(0.1), updates(1)
    for name in whole:
        is_position = name in ("encoder/position_table/embedding", "head/position_bias")
        np.testing.assert_allclose(slowed[name], whole[name] * (0.1 if is_position else 1), 1e-5)


def test_device_kinds_are_matched_whole():
    kinds = ("TPU v5", "TPU v5 lite", "NVIDIA H100 80GB HBM3", "cpu")
    assert [peak_flops(kind) for kind in kinds] == [459e12, 197e12, 989e12, None]
