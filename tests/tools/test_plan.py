"""`plan`, by arithmetic and with the real TPU compiler, on small steps."""

import json
import os

import pytest
from toy_runs import FRESH, Process, flags, run

from pert_jax.errors import InputError
from pert_jax.runtime import process
from pert_jax.tools.plan import tpu_compiler
from pert_jax.tools.plan.tpu_compiler import Estimate, count_cycles
from pert_jax.training.hardware import Slice
from pert_jax.training.mesh import abstract_mesh

needs_libtpu = pytest.mark.skipif(
    not tpu_compiler.is_installed(),
    reason="libtpu, the TPU compiler, is not installed: it is in requirements-tpu.txt",
)


@pytest.fixture
def by_arithmetic(monkeypatch):
    monkeypatch.setattr(tpu_compiler, "is_installed", lambda: False)
    return lambda name, tpu, *rest: run("plan", f"--config={name}", f"--tpu={tpu}", *rest)


@pytest.fixture(params=["arithmetic", pytest.param("compiler", marks=needs_libtpu)])
def plan(request, tmp_path, by_arithmetic):
    def planned(tpu, **keys):
        arguments = ["--json", *flags(**keys)]
        if request.param == "arithmetic":
            output = by_arithmetic("tiny", tpu, *arguments)
        else:
            command = ["plan", "--config=tiny", f"--tpu={tpu}", *arguments]
            output = Process(tmp_path / "log", *command, launcher=FRESH).expect()
        found = json.loads(output.splitlines()[-1])
        assert found["method"] == request.param
        return found

    return planned


def test_a_step_that_does_not_fit_gets_settings_that_do(plan):
    keys = {"data__seq_len": 512, "model__heads": 128, "train__batch_size": 320}
    keys |= {"train__microbatch_size": 320}
    found = plan("v5litepod-1", model__init="bert", **keys)
    assert not found["fits"] and found["hbm_bytes"] > found["hbm_capacity_bytes"]
    assert found["estimated_mfu"] is None and found["estimated_days"] is None
    assert found["settings_that_fit"]["train.microbatch_size"] < 320


def test_a_plan_covers_fsdp_accumulation_and_every_stage(plan):
    found = plan("v4-8", train__fsdp=True, train__microbatch_size=2, stages="32:0.6")
    assert found["fits"] and (found["chips"], found["accumulation_steps"]) == (4, 4)
    assert 0 < found["hbm_bytes"] < 2**30 and 0 < found["estimated_mfu"] < 1
    short, full = (stage["flops_per_step"] for stage in found["stages"])
    assert short < full == found["flops_per_step"]
    assert found["total_flops"] == 900 * short + 600 * full
    assert found["total_tokens"] == 1500 * 2048
    assert [(x["batch_size"], x["accumulation_steps"]) for x in found["stages"]] == [
        (64, 4),
        (32, 4),
    ]
    assert (found["estimated_cycles"] is None) == (found["method"] == "arithmetic")


def test_the_flops_count_the_heads(by_arithmetic):
    small, large = (
        json.loads(by_arithmetic("tiny", "v5litepod-1", "--json", *flags(data__vocab_size=size)))
        for size in (1024, 2048)
    )
    # A batch of 32 has 9 masked slots each, whose 128 values meet 1,024 more pieces three times.
    assert large["flops_per_step"] - small["flops_per_step"] == 6 * 32 * 9 * 128 * 1024


def test_a_gpu_has_only_the_memory_that_jax_takes():
    def fits(gpu, microbatch):
        keys = flags(
            train__microbatch_size=microbatch,
            train__batch_size=microbatch,
            model__layers=4,
            model__heads=192,
        )
        found = json.loads(run("plan", "--config=base", f"--gpu={gpu}-1", "--json", *keys))
        return found["fits"], found["hbm_bytes"] / found["hbm_capacity_bytes"]

    verdict, share = fits("h100", 160)
    assert 0.75 < share < 1 and not verdict
    assert fits("h200", 160)[0] and fits("t4", 4)[0]


@pytest.mark.parametrize(
    ("name", "chips"),
    [
        pytest.param(
            f"{size}{variant}", chips, marks=[pytest.mark.slow] * (size == "large" or chips < 256)
        )
        for size in ("base", "large")
        for variant in ("", ":fast", ":modern")
        for chips in (4, 8, 16, 32, 64, 128, 256)
    ],
)
def test_every_shipped_batch_fits_every_v5e_slice(by_arithmetic, name, chips):
    found = json.loads(by_arithmetic(name, f"v5litepod-{chips}", "--json"))
    assert found["fits"] and 0 < found["communication_seconds"] < found["estimated_step_seconds"]
    assert bool(found["padding_note"]) == bool(found["batch_size"] % chips)


def test_a_plan_for_gpus_counts_the_network_and_the_hosts_cores():
    one, eight, sixteen = (
        json.loads(run("plan", "--config=mini", f"--gpu={name}", "--json"))
        for name in ("a100-1", "h100-8", "h100-16")
    )
    assert (one["communication_seconds"], one["hbm_capacity_bytes"]) == (0, 40 << 30)
    assert 0 < eight["communication_seconds"] < sixteen["communication_seconds"]
    said = run("plan", "--config=tiny", "--gpu=h100-1")
    assert "CANNOT KEEP UP" in said and "has not been measured on a GPU" in said
    assert "they keep up" in run(
        "plan", "--config=base", "--gpu=a100-80gb-8", "--config.model.layers=4"
    )


def test_fast_base_needs_under_a_tenth_of_the_papers_flops(by_arithmetic):
    paper, fast = (json.loads(by_arithmetic(x, "v6e-8", "--json")) for x in ("base", "base:fast"))
    assert fast["total_flops"] <= paper["total_flops"] / 10


def test_a_plan_names_its_method_and_doubts_a_close_fit(by_arithmetic):
    roomy = by_arithmetic("base:fast", "v5litepod-16", *flags(train__epochs=1))
    assert "by arithmetic" in roomy and "per chip: fits\n" in roomy and "Whole run" not in roomy
    close = by_arithmetic("base", "v5litepod-4", *flags(train__microbatch_size=52))
    assert "fits, but it is too close to be sure" in close


def test_the_compilers_figures_are_summed_over_the_stages(monkeypatch):
    def compile_step(step, arguments, _):
        step.trace(*arguments)
        length = arguments[1]["input_ids"].shape[1]
        return Estimate(1000 * length, length / 10, length, {"sort": 1})

    monkeypatch.setattr(tpu_compiler, "is_installed", lambda: True)
    monkeypatch.setattr(tpu_compiler, "mesh_of", lambda chips: abstract_mesh(chips.chips))
    monkeypatch.setattr(tpu_compiler, "estimate", compile_step)
    found = json.loads(run("plan", "--config=tiny", "--tpu=v4-8", "--json", *flags(stages="32:.6")))
    assert (found["method"], found["hbm_bytes"], found["estimated_cycles"]) == (
        "compiler",
        64e3,
        64,
    )
    seconds = 900 * 3.2 + 600 * 6.4 + 1500 * found["communication_seconds"]
    assert found["estimated_days"] == pytest.approx(seconds / 86400)


@needs_libtpu
def test_a_loop_counts_once_for_each_trip(tmp_path):
    script = """
import jax
from pert_jax.tools.plan import tpu_compiler
from pert_jax.training import hardware, mesh
chip = hardware.Slice.named("v5e-1")
whole = mesh.replicated(tpu_compiler.mesh_of(chip))
x = jax.ShapeDtypeStruct((4096, 4096), "bfloat16", sharding=whole)
loop = jax.jit(lambda x: jax.lax.scan(lambda y, _: (y @ x, None), x, length=30)[0])
seconds = tpu_compiler.estimate(loop, (x,), chip).seconds
assert 0.7 < 30 * 2 * 4096**3 / seconds / chip.chip.peak_flops < 1, seconds
"""
    Process(tmp_path / "log", python=("-c", script), launcher=FRESH).expect()


def test_a_loop_that_counts_in_twos_makes_half_the_trips():
    program = """
%test (p: (f32[8], u32[])) -> pred[] {
  %limit = u32[]{:T(128)} constant(8)
  %i = u32[]{:T(128)} get-tuple-element(%p), index=1
  ROOT %less = pred[]{:T(512)} compare(%i, %limit), direction=LT
}
%body (p: (f32[8], u32[])) -> (f32[8], u32[]) {
  %j = u32[]{:T(128)} get-tuple-element(%p), index=1
  %one = u32[]{:T(128)} constant(1)
  %next = u32[]{:T(128)} add(%j, %one)
  %after = u32[]{:T(128)} add(%next, %one)
  %work = f32[8]{0} fusion(%p), backend_config={"estimated_cycles":"100"}
  %sum = f32[8]{0} all-reduce(%work)
  ROOT %both = (f32[8]{0}, u32[]{:T(128)}) tuple(%sum, /*index=1*/%after)
}
ENTRY %main (x: f32[8]) -> f32[8] {
  %first = f32[8]{0} fusion(%x), backend_config={"estimated_cycles":"7"}
  ROOT %loop = (f32[8]{0}, u32[]{:T(128)}) while(%start), condition=%test, body=%body
}
"""
    assert count_cycles(program) == (407, {"all-reduce": 4})


def test_a_branch_counts_as_its_costlier_side():
    program = """
%cheap (p: f32[8]) -> f32[8] {
  ROOT %work = f32[8]{0} fusion(%p), backend_config={"estimated_cycles":"10"}
}
%costly (p: f32[8]) -> f32[8] {
  ROOT %work = f32[8]{0} fusion(%p), backend_config={"estimated_cycles":"100"}
}
ENTRY %main (x: f32[8]) -> f32[8] {
  ROOT %either = f32[8]{0} conditional(%i, %x, %x), branch_computations={%cheap, %costly}
}
"""
    assert count_cycles(program) == (100, {})


def test_slice_names():
    names = ("v4-8", "v5litepod-16", "v5e-16", "v5p-8", "v6e-8")
    assert [Slice.named(name).chips for name in names] == [4, 16, 16, 4, 8]
    for name, message in (("v3-8", "no TPU type"), ("v6e-7", "one of 1, 4, 8, 16")):
        with pytest.raises(InputError, match=message):
            Slice.named(name)


@pytest.mark.parametrize("devices", [[], ["/dev/accel0"]])
def test_libtpu_may_ask_the_metadata_server_only_beside_a_tpu(monkeypatch, devices):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(process, "has_tpu", lambda: bool(devices))
    process.skip_absent_tpu()
    assert ("TPU_SKIP_MDS_QUERY" in os.environ) == (not devices)
