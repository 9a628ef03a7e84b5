"""The step as a TPU's or a GPU's compiler would be given it. JAX alone can show that much."""

import math
import re
from types import SimpleNamespace

import jax
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from toy_runs import FRESH, Process, flags, overrides

from pert_jax import pretrain
from pert_jax.model.families import new_architecture
from pert_jax.model.model import Model, ModelDef, Teacher
from pert_jax.objectives import distill
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretraining import batches
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training import inference
from pert_jax.training.mesh import abstract_mesh, make_mesh

LAYERS, H100 = 2, "NVIDIA H100 80GB HBM3"


def planned(name, stage=-1, kind="TPU v5 lite", chips=16, pieces=32_000, **keys):
    """Returns the trainer, and the shapes of a batch."""
    settings = load_settings(PretrainSettings, name, overrides(flags(model__layers=LAYERS, **keys)))
    objective = objective_of(settings)
    mesh = abstract_mesh(chips, kind) if chips else make_mesh()
    config = new_architecture(settings.model, pieces, settings.data.seq_len)
    stages = pretrain.curriculum(settings, objective).schedule(1000)
    trainer = pretrain.make_trainer(settings, objective, config, 1000, mesh)
    return trainer, batches.abstract(objective, stages[stage], mesh)


def text_of(traced, kind):
    return traced.lower(lowering_platforms=("cuda" if kind == H100 else "tpu",)).as_text()


def lowered(name, stage=-1, kind="TPU v5 lite", **keys):
    """Returns the trainer and the program's text."""
    trainer, batch = planned(name, stage, kind, **keys)
    return trainer, text_of(trainer.jitted_step.trace(*trainer.abstract_arguments(batch)), kind)


@pytest.fixture
def cudnn_installed(monkeypatch):
    """cuDNN's call lowers only for devices that exist, so a CPU poses as a GPU. Returns keys."""
    monkeypatch.setattr("pert_jax.model.devices.platform", lambda: "gpu")
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(fused_attention_stablehlo, "check_compute_capability", lambda _: True)
    return {
        "chips": 0,
        "train__dtype": "bfloat16",
        "model__attention": "fused",
        "train__batch_size": 2,
    }


@pytest.fixture(scope="module", params=[("base",), ("base:fast",), ("base:fast", 0)], ids=str)
def step(request):
    return lowered(*request.param)


def products(text):
    """Each matrix product's two inputs and its output, as in "416x512x768xbf16"."""
    pattern = r"dot_general.* : \(tensor<(\S+)>, tensor<(\S+)>\) -> tensor<(\S+)>"
    return re.findall(pattern, text)


def test_every_product_but_the_logits_takes_bfloat16(step):
    found = products(step[1])
    assert len(found) >= 3 * 6  # The layers share one function.
    # The pointer's logits are float32, so the two products of their gradient have such an input.
    # So are those of the masked tokens and of the matching, where there are any.
    heads = len(step[0].model.shapes) - 1 + ("matching" in step[0].criterion.own_keys)
    assert sum(not all(x.endswith("xbf16") for x in each[:2]) for each in found) == 2 * heads


def test_the_whole_state_is_donated_and_only_fsdp_splits_it(step):
    trainer, text = step
    arguments = re.search(r"@main\((.*?)\) ->", text)[1].split("%arg")[1:]
    arguments = [each for each in arguments if "jax.const" not in each]
    count = len(jax.tree.leaves(trainer.abstract_state))
    state, batch = arguments[:count], arguments[count:]
    assert all("tf.aliasing_output" in each or "jax.buffer_donor" in each for each in state)
    assert batch and all('[{"data"}' in each for each in batch)
    matrices = [each for each in state if re.search(r"tensor<\d{3,}x\d{3,}xf32>", each)]
    assert len(matrices) > 12 * LAYERS
    assert {'"data"' in each for each in matrices} == {trainer.settings.fsdp}


def test_nothing_branches_or_calls_the_host(step):
    assert not re.search(r"callback|stablehlo\.(case|if)\b", step[1])


def test_a_modernbert_step_with_fsdp_runs_splash_at_8192_tokens():
    text = lowered(
        "base:modern", data__seq_len=8192, train__batch_size=32, train__microbatch_size=1
    )[1]
    assert text.count("@tpu_custom_call") == 3 * LAYERS and "8192x8192" not in text


def executed(text, pattern, function="main"):
    """Counts the matches, with a function's once for each call to it."""
    body = re.search(rf"(?s)func\.func \w+ @{function}\(.*?\n  \}}", text)[0]
    called = re.findall(r"\bcall @(\w+)", body)
    return len(re.findall(pattern, body)) + sum(executed(text, pattern, name) for name in called)


@pytest.mark.parametrize(
    ("name", "stage"), [("base:fast", -1), ("base:fast", 0), ("base:modern", -1)]
)
def test_on_a_gpu_every_layer_holds_cudnns_call(cudnn_installed, name, stage):
    trainer, text = lowered(name, stage, H100, **cudnn_installed)
    assert executed(text, r"__cudnn\$fmha\w*Softmax\b") == LAYERS
    assert executed(text, r"__cudnn\$fmha\w*Backward") == LAYERS
    # The only arrays of queries by keys are the masks, which all heads share.
    masks = re.findall(r"__cudnn.*\(tensor.*x1x(\d+)x(\d+)xbf16", text)
    assert masks
    for queries, keys in masks:
        assert f"x{trainer.model.config.heads}x{queries}x{keys}x" not in text
    assert executed(text, "stablehlo.while") == 0
    assert not re.search(r"x(65|129)xbf16", text)


@pytest.mark.parametrize(
    "keys", [{"train__dtype": "float32"}, {"model__attention": "plain"}], ids=str
)
def test_a_gpus_plain_attention_takes_all_heads_at_once(keys):
    text = lowered("base:modern", -1, H100, train__batch_size=32, **keys)[1]
    assert "cudnn" not in text and not re.search(r"x65x|1024x1024", text)
    blocks = [
        shape for *_, shape in products(text) if sorted(shape.split("x")[-3:-1]) == ["1024", "256"]
    ]
    assert blocks and all("12" in shape.split("x") for shape in blocks)
    every = re.findall(r"dot_general.*", text)
    assert {"HIGHEST" in each for each in every} == {"train__dtype" in keys}


def assert_inference_is_fused(call, kind, **keys):
    trainer, batch = planned("base:modern", -1, kind, **keys)
    forward = inference.jit(trainer.model, Model.encode, trainer.mesh, True)
    traced = forward.trace(trainer.abstract_state.params, batch, None)
    assert "HIGHEST" not in str(traced.jaxpr).upper()  # A TPU's kernels refuse it on bfloat16.
    assert executed(text_of(traced, kind), rf'custom_call @"?{call}') == LAYERS


def test_bfloat16_inference_on_a_tpu_runs_splash():
    assert_inference_is_fused("tpu_custom_call", "TPU v5 lite")


def test_bfloat16_inference_on_a_gpu_runs_cudnn(cudnn_installed):
    assert_inference_is_fused("__cudnn", H100, **cudnn_installed)


@pytest.mark.slow
def test_all_that_holds_on_two_gpus(tmp_path):
    pytest_run = ("-m", "pytest", "-q", __file__, "-k", "cudnn", "-m", "not slow")
    job = Process(tmp_path / "log", python=pytest_run, launcher=FRESH, JAX_NUM_CPU_DEVICES="2")
    assert "4 passed" in job.expect()


def test_fsdp_gathers_the_weights_in_bfloat16_and_reduces_float32_gradients():
    trainer, text = lowered("base", train__fsdp=True)
    gathered = re.findall(r"all_gather.* -> tensor<([\dx]+)x(\w+)>", text)
    count = sum(math.prod(map(int, shape.split("x"))) for shape, _ in gathered)
    assert count > 0.98 * sum(x.size for x in jax.tree.leaves(trainer.model.shapes))
    assert {dtype for _, dtype in gathered} == {"bf16"}
    assert set(re.findall(r"(?s)reduce_scatter.*?-> tensor<[\dx]+x(\w+)>", text)) == {"f32"}


def test_the_vocabularys_matmul_is_padded_on_an_accelerator():
    shapes = sum(products(lowered("base", objective="mlm", pieces=30_522)[1]), ())
    assert any("30592" in each for each in shapes) and not any("30522" in each for each in shapes)


def test_remat_recomputes_no_product_with_a_weight():
    counts = [executed(lowered("base", train__remat=x)[1], "dot_general") for x in (False, True)]
    assert 0 < counts[1] - counts[0] <= 2 * LAYERS  # Attention's own two


@pytest.mark.parametrize(
    "keys",
    [
        *({"objective": name} for name in ("perlm", "mlm", "distill")),
        {"objective": "mac", "mac__synonyms": "never read"},
        {"objective": "perlm+mlm", "matching__weight": 0.3, "model__family": "modernbert"},
        {"perlm__predict": "both", "perlm__predict_at": "all"},
    ],
    ids=str,
)
def test_the_flops_are_within_5_percent_of_the_compilers_count(monkeypatch, keys):
    if keys.get("objective") == "distill":
        size = new_architecture(load_settings(PretrainSettings, "large", {}).model, 32_000, 128)
        size = ModelDef(size).family.lowest_layers(3)
        model = SimpleNamespace(spec=SimpleNamespace(architecture=size))
        monkeypatch.setattr(distill.Distill, "teacher_model", model)
        monkeypatch.setattr(
            distill.Distill, "teacher_weights", Teacher(size, ModelDef(size).shapes)
        )
        monkeypatch.setattr(distill, "_HEADS_AT_ONCE", 1000)  # The compiler counts a loop once.
        keys = keys | {"teacher": "large"}
    trainer, batch = planned("base", chips=1, data__seq_len=128, train__batch_size=26, **keys)
    traced = trainer.jitted_step.trace(*trainer.abstract_arguments(batch))
    counted = traced.lower(lowering_platforms=("cpu",)).cost_analysis()["flops"]
    assert counted / trainer.flops(batch) == pytest.approx(1, abs=0.05)
