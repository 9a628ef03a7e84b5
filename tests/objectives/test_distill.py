"""A student that follows a frozen teacher."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from published_models import FAMILIES, TEXTS, publish, pytorch_outputs
from reference_losses import Case, linear
from test_hosts import assert_same_run, start_hosts
from toy_runs import flags, metrics, run, weights

import pert_jax
from pert_jax.errors import InputError
from pert_jax.formats.opening import open_model
from pert_jax.objectives.distill import _divergences


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("teacher"), "roberta")


def keys(toy, teacher, **changes):
    own = {"data__tokenizer": "", "model__hidden": 16, "train__optimizer": "adamw"}
    if "init_from" in changes:
        del own["model__hidden"]
    return toy.keys(**own | {"teacher": teacher, "train__learning_rate": 0.01} | changes)


def command(toy, teacher, folder, **changes):
    given = flags(**keys(toy, teacher, **changes))
    return ["train", "--config=distill", f"--workdir={folder}", *given]


@pytest.fixture(scope="module")
def student(toy, teacher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("student") / "run"
    run(*command(toy, teacher, folder))
    return folder


def test_only_a_few_heads_relations_are_held_at_once():
    vectors, segments = [jax.ShapeDtypeStruct((2, 512, 384), "f4")] * 3, np.ones((2, 512), int)
    gradient = jax.jit(jax.grad(lambda ours, theirs: _divergences(ours, theirs, segments).sum()))
    held = gradient.lower(vectors, vectors).compile().memory_analysis().temp_size_in_bytes
    assert held < 48 * 2 * 512**2 * 4  # The student's relations among its queries alone


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@torch.no_grad()
def test_the_loss_equals_a_pytorch_reference(toy, tmp_path, family):
    big = publish(tmp_path / "big", family)
    small = publish(tmp_path / "small", family, "", hidden_size=16)
    case = Case("distill", keys(toy, big, init_from=small), tmp_path)
    models, losses = [transformers.AutoModel.from_pretrained(x) for x in (big, small)], []

    def relations(model, inputs):
        """Both widths have two relation heads, since none may be narrower than 8."""
        found, inputs = [], inputs if family == "bert" else {"input_ids": inputs["input_ids"]}
        pattern = r"(layer|layers)\.2\.att.*(query|key|value|Wqkv)$"
        modules = [each for name, each in model.named_modules() if re.search(pattern, name)]
        hooks = [x.register_forward_hook(lambda *call: found.append(call[2][0])) for x in modules]
        hidden = model(**inputs).last_hidden_state[0]
        for hook in hooks:
            hook.remove()
        vectors = torch.cat(found, -1).unflatten(-1, (6, -1)).transpose(0, 1)
        return hidden, (vectors @ vectors.mT / vectors.shape[-1] ** 0.5).log_softmax(-1)

    if family == "modernbert":  # As in a short stage. Rotary attention does not change.
        case.batch["position_ids"] = case.batch["position_ids"] + 5
    ours, params = case.our_loss()
    for _, _, inputs in case.examples():
        (wanted, theirs), (hidden, own) = (relations(model, inputs) for model in models)
        wanted = torch.nn.functional.layer_norm(wanted, wanted.shape[-1:])
        wanted[0] = wanted.mean(0)
        errors = (linear(params["to_teacher"], hidden) - wanted).square().mean(-1)
        errors[0] *= len(errors) / 3
        divergences = torch.nn.functional.kl_div(own, theirs, reduction="none", log_target=True)
        losses.append(divergences.sum((0, 2)) / 2 + 7 * errors)
    assert ours == pytest.approx(float(torch.cat(losses).mean()), rel=1e-4)


def test_it_learns_and_resumes_on_one_host_and_on_two(toy, teacher, student, tmp_path):
    logged = metrics(student)
    assert logged[-1]["train/loss"] < 0.9 * logged[0]["train/loss"]
    one = shutil.copytree(student, tmp_path / "one", ignore=shutil.ignore_patterns("20"))
    two = shutil.copytree(one, tmp_path / "two")
    hosts = start_hosts(tmp_path, *[command(toy, teacher, two, train__fsdp=True)] * 2)
    with pytest.raises(InputError, match="another teacher"):
        run(*command(toy, publish(tmp_path / "other", "roberta", intermediate_size=8), one))
    run(*command(toy, shutil.copytree(teacher, tmp_path / "moved"), one))
    assert metrics(one) == logged and np.array_equal(weights(one), weights(student))
    assert ["Resuming from step 14" in host.expect() for host in hosts] == [True, False]
    assert_same_run(two, student)


def test_the_teacher_is_an_argument_and_in_no_checkpoint(toy, teacher, student, tmp_path):
    assert open_model(str(student)).params.keys() == {"encoder", "to_teacher"}
    case = Case("distill", keys(toy, teacher), tmp_path)
    trainer, (batch,) = (made := case.run()).trainer, made.phases.values()
    text = trainer.jitted_step.lower(*trainer.abstract_arguments(batch)).as_text()
    signature, _, body = text.partition("func.func public @main")[2].partition("\n")
    table = f"tensor<{case.tokenizer.size}x32xf32>"
    assert signature.count(table) == 1
    assert not [line for line in body.splitlines() if "constant" in line and table in line]


def test_the_student_is_an_ordinary_model(toy, teacher, student, tmp_path):
    run("export", student, tmp_path / "out")
    for text, ours in zip(TEXTS, pert_jax.load(student).encode(TEXTS), strict=True):
        expected = pytorch_outputs(tmp_path / "out", text)[1].last_hidden_state[0]
        np.testing.assert_allclose(ours, expected, atol=1e-4)
    assert f"`{teacher.name}`" in (tmp_path / "out/README.md").read_text()
    early, last = (json.loads(run("evaluate", student, toy.corpus, f"--step={n}")) for n in (7, 20))
    assert last["loss"] < early["loss"]
    assert "original:" in run("show", f"--workdir={student}")
    run("report", student, f"--out={tmp_path / 'report.html'}")
    planned = ["plan", "--config=distill", "--tpu=v4-8", "--json", *flags(**keys(toy, teacher))]
    layers = 3 * (4 * 32 * 32 + 2 * 32 * 48)
    assert json.loads(run(*planned))["flops_per_step"] > 2 * 8 * 32 * layers + 6 * 8 * 32 * 6144


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_student_of_the_teachers_width_starts_as_its_lowest_layers(toy, tmp_path, family):
    big = publish(tmp_path / "big", family)
    case = Case("distill", keys(toy, big, model__hidden=32), tmp_path, size=1)
    made = case.run()
    model, params = made.trainer.model, made.initial_params()
    theirs = transformers.AutoModel.from_pretrained(big)
    ids = case.tokenizer.encode(TEXTS[0])
    expected = theirs(torch.tensor([ids]), output_hidden_states=True).hidden_states[2]
    expected = theirs.final_norm(expected) if family == "modernbert" else expected
    np.testing.assert_allclose(model.bind(params).encoder(np.array([ids])), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__tokenizer": "VOCABULARY"}, "is not that of the teacher"),
        ({"init_from": "RUN"}, "is not that of the teacher"),
        ({"data__seq_len": 1024}, "the teacher has 512 positions"),
        ({"objective": "mlm"}, "Only the objective distill has a teacher"),
    ],
)
def test_a_student_that_cannot_follow_is_refused_at_once(toy, teacher, tmp_path, changes, message):
    paths = {"VOCABULARY": toy.vocabulary, "RUN": toy.run}
    changes = {name: paths.get(value, value) for name, value in changes.items()}
    with pytest.raises(InputError, match=message):
        run(*command(toy, teacher, tmp_path / "run", **changes))
    assert not (tmp_path / "run/corpus").exists()


def test_the_advice_moves_a_student_to_the_teachers_tokenizer(toy, teacher, tmp_path):
    changes = {"init_from": toy.run, "model__transfer_vocabulary": True, "train__steps": 2}
    run(*command(toy, teacher, tmp_path, **changes))
    assert (
        pert_jax.load(tmp_path).tokenizer.encode(TEXTS[0]) == pytorch_outputs(teacher, TEXTS[0])[0]
    )
