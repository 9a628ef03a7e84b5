"""The step on many devices: its losses, and what its compiled program sends and computes."""

import json

import pytest
from toy_runs import Process, flags, metrics, run

# It reads the compiled text on its own, and shares nothing with `bytes_sent`.
COMPILED = r"""
import json, math, re
from small_models import *
from pert_jax.tools.plan.tpu_compiler import bytes_sent
from pert_jax.training import mesh

def collectives(text):
    found = []
    for shapes, kind in re.findall(r"= (.*?) (all-[\w-]+|reduce-scatter|collective-\w+)\(", text):
        arrays = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", shapes)
        found.append((kind, sum(int(b) // 8 * math.prod(eval(f"[{s}]")) for b, s in arrays)))
    return found

def inside_loops(text):
    bodies = dict(re.findall(r"^%?([\w.-]+) \(.*\{\n((?:  .*\n)*)\}", text, re.MULTILINE))
    return [bodies[name] for name in re.findall(r"body=%?([\w.-]+)", text)]

mesh._SMALLEST_SHARDED = 512  # So that FSDP shards these small layers, as it does a real model's
used = random_params()
del used["encoder"]["pooler"]
results = {"weights": sum(x.nbytes for x in jax.tree.leaves(used))}
for fsdp in (False, True):
    for size in (4, 1):
        made = trainer(8, fsdp=fsdp, microbatch_size=size, optimizer="muon" if fsdp else "adamw")
        batch = shard_batch(uneven_batch(32), made.mesh)
        lowered = made.jitted_step.lower(*made.abstract_arguments(batch))
        text = lowered.compile().as_text()
        results[f"{fsdp} {made.accumulation_steps(32, 32)}"] = {
            "bytes": sum(size for _, size in collectives(text)),
            "looped": [len(collectives(body)) for body in inside_loops(text)],
            "planned": [bytes_sent(x, 8) for x in (text, lowered.as_text("hlo"))],
        }
print(json.dumps(results))
"""
MUON = """
import jax, numpy as np
from pert_jax.training.mesh import make_mesh
from pert_jax.training.muon import orthogonalise

rng = np.random.default_rng(0)
shapes = [(128, 128)] * 4 + [(128, 512), (512, 128), (30, 50)]
matrices = [rng.normal(size=shape).astype("f4") for shape in shapes]

def compiled(devices, fsdp):
    mesh = make_mesh(jax.devices()[:devices])
    return jax.jit(lambda x: orthogonalise(x, mesh, fsdp, "float32")).lower(matrices).compile()

alone = compiled(1, False)
for fsdp in (False, True):
    shared = compiled(16, fsdp)
    for ours, expected in zip(shared(matrices), alone(matrices)):
        np.testing.assert_allclose(ours, expected, atol=2e-4)
    # With whole matrices on each device, seven could not take less than a quarter of the work.
    share = shared.cost_analysis()["flops"] / alone.cost_analysis()["flops"]
    assert share < 1.5 / 16, share
"""


def on_devices(count, tmp_path, *arguments, **options):
    return Process(tmp_path / "log", *arguments, JAX_NUM_CPU_DEVICES=str(count), **options).expect()


def test_four_microbatches_send_the_same_bytes_as_one(tmp_path):
    found = json.loads(on_devices(8, tmp_path, python=("-c", COMPILED)).splitlines()[-1])
    for fsdp in (False, True):
        one, four = found[f"{fsdp} 1"], found[f"{fsdp} 4"]
        assert one["bytes"] == four["bytes"] > 0
        assert four["looped"] and not any(four["looped"])  # Or its bytes would count four times.
        # What `plan` reads before compiling is what the compiler is left with, but for the
        # unused pooler, which it does not send.
        assert four["planned"][1] == pytest.approx(four["planned"][0], rel=0.05)
    # Plain data parallelism reduces each weight once, and a ring sends 2 x 7/8 of that.
    assert found["False 1"]["bytes"] == pytest.approx(found["weights"], rel=0.01)
    assert found["False 1"]["planned"][0] == pytest.approx(1.75 * found["weights"], rel=0.01)


def test_muon_gives_every_device_an_equal_part_of_the_same_work(tmp_path):
    on_devices(16, tmp_path, python=("-c", MUON))


def assert_same_losses(folder, reference):
    for ours, theirs in zip(metrics(folder), metrics(reference), strict=True):
        losses = [name for name in theirs if name.endswith("loss")]
        assert [ours[x] for x in losses] == pytest.approx([theirs[x] for x in losses], abs=1e-4)


def test_a_batch_of_26_on_64_devices_gives_one_devices_losses(toy, tmp_path):
    keys = toy.keys(train__batch_size=26, train__steps=4, train__log_every=1)
    command = ["train", "--config=tiny:modern", *flags(**keys)]
    said = on_devices(64, tmp_path, *command, f"--workdir={tmp_path / 'many'}")
    assert "padding wastes 59% of a full-length step. A train.batch_size of 64 wastes none" in said
    run(*command, f"--workdir={tmp_path / 'one'}")
    assert_same_losses(tmp_path / "many", tmp_path / "one")


def test_a_run_resumes_and_is_scored_on_a_slice_that_does_not_divide_its_batch(toy, tmp_path):
    folder = toy.unfinished(tmp_path / "run")
    assert "of 6 or 9 wastes none" in on_devices(3, tmp_path, *toy.train(folder, train__fsdp=True))
    assert_same_losses(folder, toy.run)
    expected = json.loads(run("evaluate", toy.run, toy.corpus))
    shared = json.loads(on_devices(3, tmp_path, "evaluate", toy.run, toy.corpus).splitlines()[-1])
    rough = json.loads(run("evaluate", toy.run, toy.corpus, "--dtype=bfloat16"))
    assert shared == pytest.approx(expected, rel=1e-5)
    assert 0 < abs(rough["loss"] - expected["loss"]) < 0.02
