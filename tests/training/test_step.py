"""However a step is split, it is the same step."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
import sharing
from flax import traverse_util
from small_models import (
    PERLM,
    SIZE,
    assert_same_steps,
    random_params,
    take_steps,
    trainer,
    uneven_batch,
)
from toy_runs import Process

from pert_jax.model.model import ModelDef
from pert_jax.settings.common import TrainSettings
from pert_jax.training.hardware import peak_flops
from pert_jax.training.mesh import make_mesh, shard_batch
from pert_jax.training.optimizer import make_optimizer
from pert_jax.training.schedule import Schedule
from pert_jax.training.step import Trainer


def optimizer_of(**settings):
    model, settings = ModelDef(SIZE, PERLM.heads), TrainSettings(learning_rate=1, **settings)
    return make_optimizer(settings, model, Schedule(1, 1, 1, 2, 0, 1), make_mesh())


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
keys = {"freeze_embeddings": True, "freeze_layers": 1}
found = take_steps(trainer(8, fsdp=True, **keys), uneven_batch())
assert_same_steps(found, take_steps(trainer(**keys), uneven_batch()))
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
    assert len(plain._compiled) == 1


def test_another_rate_length_or_seed_gives_the_same_program(plain):
    """So a sweep compiles once, and tests may share their steps."""
    changes = dict.fromkeys(sharing.NOT_TRACED, 7) | {"warmup": 0.5, "profile_steps": (1, 2)}
    settings = dataclasses.replace(plain.settings, **changes)
    other = Trainer(SIZE, PERLM, settings, plain.mesh, steps=99, dropout=0.1, seed=5)
    batch = shard_batch(uneven_batch(), plain.mesh)
    first, second = (x.jitted_step.lower(*x.abstract_arguments(batch)) for x in (plain, other))
    assert first.as_text() == second.as_text()


def test_a_frozen_encoder_halves_the_flops_and_has_no_optimiser_state(plain):
    frozen, params = trainer(freeze_embeddings=True, freeze_layers=2), random_params()
    batch = shard_batch(uneven_batch(), plain.mesh)
    ours, whole = (x.compile(batch).result().cost_analysis()["flops"] for x in (frozen, plain))
    assert ours < whole / 2 and 1 / 3 < frozen.flops(batch) / plain.flops(batch) < 0.4

    _, state = take_steps(frozen, uneven_batch())
    moments = state.optimizer[1].mu
    assert set(moments) == {"encoder", "head"} and set(moments["encoder"]) == {"pooler"}
    assert jax.tree.all(jax.tree.map(np.array_equal, state.params["encoder"], params["encoder"]))
    assert not np.allclose(
        state.params["head"]["dense"]["kernel"], params["head"]["dense"]["kernel"]
    )


def test_the_schedule_warms_up_in_proportion_and_decays():
    schedule = Schedule.of(TrainSettings(learning_rate=1, warmup=0.1), 100).rate_after
    rates = [schedule(step) for step in (0, 4, 9, 55, 99)]
    np.testing.assert_allclose(rates, [0.1, 0.5, 1, 0.5, 1 / 90], rtol=1e-5)
    assert Schedule.of(TrainSettings(learning_rate=1), 1).rate_after(0) == 1


def test_biases_norms_and_the_pooler_are_not_decayed():
    params, optimizer = random_params(), optimizer_of()
    zeros = jax.tree.map(np.zeros_like, params)
    updates, _ = jax.jit(optimizer.update)(zeros, optimizer.init(params), params)
    weights = traverse_util.flatten_dict(params, sep="/")
    for name, update in traverse_util.flatten_dict(updates, sep="/").items():
        is_decayed = name.endswith(("kernel", "embedding")) and "pooler" not in name
        np.testing.assert_allclose(update, -0.01 * weights[name] * is_decayed, rtol=1e-6)


def test_muon_is_optaxs_on_the_layers_matrices_and_adamw_elsewhere():
    params = random_params()
    gradients = jax.tree.map(lambda x: x[::-1], params)

    def update(optimizer):
        return jax.jit(optimizer.update)(gradients, optimizer.init(params), params)[0]["encoder"]

    def ours(name):
        return update(optimizer_of(optimizer=name, weight_decay=0))

    # Optax scales by sqrt(longer side), and we by 10 sqrt(longer side / hidden).
    size = 10 / len(params["encoder"]["layers"]["0"]["query"]["kernel"]) ** 0.5
    theirs = optax.contrib.muon(1.0, ns_steps=3, preconditioning="schatten", consistent_rms=size)
    muon, expected = ours("muon"), update(theirs)
    for name in ("query", "expand", "contract"):
        found, wanted = (each["layers"]["0"][name]["kernel"] for each in (muon, expected))
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    tables = (each["token_table"]["embedding"] for each in (muon, ours("adamw")))
    np.testing.assert_allclose(*tables, atol=1e-6)


def test_a_rate_factor_scales_its_own_weights_updates_and_no_other():
    params = random_params()

    def updates(**factors):
        optimizer = optimizer_of(**factors)
        found = jax.jit(optimizer.update)(params, optimizer.init(params), params)[0]
        return traverse_util.flatten_dict(found, sep="/")

    scaled, whole = updates(position_rate_factor=0.1, vector_rate_factor=8), updates()
    for name in whole:
        is_position = name in ("encoder/position_table/embedding", "head/position_bias")
        factor = 0.1 if is_position else 8 if name.endswith(("/bias", "/scale")) else 1
        np.testing.assert_allclose(scaled[name], whole[name] * factor, 1e-5)


def test_device_kinds_are_matched_whole():
    kinds = ("TPU v5", "TPU v5 lite", "NVIDIA H100 80GB HBM3", "cpu")
    assert [peak_flops(kind) for kind in kinds] == [459e12, 197e12, 989e12, None]
    kinds = ("RTX A1000", "A100-SXM4-80GB", "L40S", "L4", "H100 PCIe", "RTX T400")
    assert [peak_flops(f"NVIDIA {x}") for x in kinds] == [
        None,
        312e12,
        362e12,
        121e12,
        756e12,
        None,
    ]
