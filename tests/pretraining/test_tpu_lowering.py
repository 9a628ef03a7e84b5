"""The step as the TPU compiler would be given it. JAX alone can show that much."""

import re

import jax
import pytest
from toy_runs import flags, overrides

from pert_jax import pretrain
from pert_jax.model.families import new_architecture
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretraining import batches
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training.mesh import abstract_mesh

LAYERS = 2


def lowered(name, stage=-1, **keys):
    """For 16 chips. Returns the trainer and the program's text."""
    settings = load_settings(PretrainSettings, name, overrides(flags(model__layers=LAYERS, **keys)))
    objective, mesh = objective_of(settings), abstract_mesh(16)
    config = new_architecture(settings.model, 32_000, settings.data.seq_len)
    trainer = pretrain.make_trainer(settings, objective, config, 1000, mesh)
    stages = pretrain.curriculum(settings, objective).schedule(1000)
    batch = batches.abstract(objective, stages[stage], mesh)
    traced = trainer.jitted_step.trace(*trainer.abstract_arguments(batch))
    return trainer, traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.fixture(scope="module", params=[("base",), ("base:fast",), ("base:fast", 0)], ids=str)
def step(request):
    return lowered(*request.param)


def products(text):
    """Each matrix product's two inputs and its output, as in "416x512x768xbf16"."""
    pattern = r"dot_general.* : \(tensor<(\S+)>, tensor<(\S+)>\) -> tensor<(\S+)>"
    return re.findall(pattern, text)


def test_every_product_but_the_logits_takes_bfloat16(step):
    found = products(step[1])
    assert len(found) >= 3 * 8  # The layers share one function.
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
