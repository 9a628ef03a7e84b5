"""An objective and a task that are not built in."""

import dataclasses
import json
import runpy
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from flax import nnx
from small_models import SIZE
from test_hosts import assert_same_run, start_hosts
from toy_runs import ROOT, corpus_text, flags, metrics, run, weights

import pert_jax
from pert_jax import api
from pert_jax.errors import InputError
from pert_jax.model.initialisation import initial_params
from pert_jax.model.model import ModelDef

OBJECTIVE, TASK = (ROOT / f"examples/{name}.py" for name in ("replaced_tokens", "text_length"))


def training(toy, folder, **changes):
    keys = toy.keys(objective__rate=0.3, train__optimizer="adamw", **changes)
    return ["train", f"--config={OBJECTIVE}", f"--workdir={folder}", *flags(**keys)]


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replaced") / "run"
    run(*training(toy, folder))
    return folder


def test_an_own_objective_learns_and_resumes_on_one_host_and_on_two(toy, trained, tmp_path):
    logged = metrics(trained)
    assert logged[-1]["train/loss"] < logged[0]["train/loss"] - 0.05 and "eval/recall" in logged[-1]
    one = shutil.copytree(trained, tmp_path / "one", ignore=shutil.ignore_patterns("20"))
    two = shutil.copytree(one, tmp_path / "two")
    hosts = start_hosts(tmp_path, *[training(toy, two)] * 2)
    with pytest.raises(InputError, match=r"objective.rate \(0.3, now 0.1\)"):
        run(*training(toy, one), "--config.objective.rate=0.1")
    run(*training(toy, one))
    assert metrics(one) == logged and np.array_equal(weights(one), weights(trained))
    assert ["Resuming from step 14" in host.expect() for host in hosts] == [True, False]
    assert_same_run(two, trained)


def test_its_run_exports_without_its_code_and_is_shown_with_it(trained, tmp_path):
    run("export", trained, tmp_path / "out")
    assert np.array_equal(weights(tmp_path / "out"), weights(trained))  # Its head too
    theirs, notes = transformers.AutoModel.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
        "a cat", return_tensors="pt"
    )
    expected = theirs(**inputs).last_hidden_state[0].detach()
    np.testing.assert_allclose(pert_jax.load(trained).encode(["a cat"])[0], expected, atol=1e-4)
    assert not any(notes.values())

    with pytest.raises(InputError, match="'replaced_tokens', which is not built in.*Add --config"):
        run("show", f"--workdir={trained}")
    shown = run("show", f"--workdir={trained}", f"--config={OBJECTIVE}", "--json", "--count=40")
    examples = list(map(json.loads, shown.splitlines()))
    selected, tokens = (
        sum(len(each[key]) for each in examples) for key in ("positions", "input_ids")
    )
    assert 0.16 < selected / tokens <= 0.3  # The run's own rate, and not the config's 0.15
    run("report", trained, f"--out={tmp_path}/report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "False alarms, held out" in page and "Add --config" in page


def test_a_folder_that_names_code_does_not_get_it_run(trained, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    folder = shutil.copytree(trained, tmp_path / "run")
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace("replaced_tokens", "planted"))
    run("export", folder, tmp_path / "out")
    with pytest.raises(InputError, match="'planted', which is not built in"):
        run("show", f"--workdir={folder}", f"--config={OBJECTIVE}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"name": "mlm"}, "is built in"),
        ({"transformers_class": "BertForMaskedLM"}, "needs a VocabularyHead"),
        ({"batch_shapes": lambda *_: {"is_replaced": ((3,), bool)}}, r"as \(3,\) of bool"),
        ({"batch_shapes": lambda *_: {"absent": ((), bool)}}, "'absent'.*it gives none"),
    ],
)
def test_a_faulty_objective_is_named_before_anything_is_recorded(toy, tmp_path, fault, message):
    faulty = dataclasses.dataclass(frozen=True)(
        type("Faulty", (runpy.run_path(str(OBJECTIVE))["ReplacedTokens"],), fault)
    )
    with pytest.raises(InputError, match=message):
        pert_jax.run("tiny", tmp_path, toy.keys(objective=faulty()))
    assert not (tmp_path / "config.json").exists()


@pytest.mark.slow
def test_an_own_task_keeps_its_lowest_error_and_predicts_with_its_config(trained, tmp_path):
    lines = tmp_path / "lines.txt"
    lines.write_text(corpus_text().replace("\n\n", "\n"), encoding="utf-8")
    keys = {
        "init_from": trained,
        "data.train": lines,
        "train.learning_rate": 0.02,
        "train.epochs": 6,
    }
    results = pert_jax.run(TASK, tmp_path / "run", keys)
    errors = [line["eval/error"] for line in metrics(tmp_path / "run")]
    assert results["error"] == pytest.approx(min(errors)) and min(errors) < errors[0] - 1

    run("export", tmp_path / "run", tmp_path / "out")
    with pytest.raises(InputError, match="Add --config"):
        run("predict", tmp_path / "out", lines)
    first = run("predict", tmp_path / "out", lines, f"--config={TASK}").splitlines()[0]
    text = lines.read_text(encoding="utf-8").splitlines()[0]
    (found,) = pert_jax.load(tmp_path / "run", config=TASK).predict([text])
    assert json.loads(first) == pytest.approx({"row": 1, "text": text} | found, abs=1e-4)


def test_a_users_head_starts_as_its_constructor_says_and_has_the_role_that_it_declares():
    class Own(nnx.Module):
        def __init__(self, size, rngs):
            self.gate = nnx.Linear(4, 4, kernel_init=nnx.initializers.constant(3), rngs=rngs)
            self.random = nnx.Linear(400, 50, kernel_init=nnx.initializers.normal(5), rngs=rngs)
            self.table = nnx.Param(jnp.eye(3), role=api.Role.NO_DECAY)
            self.ours = api.LinearHead(size, 50, rngs)

    model = ModelDef(SIZE, lambda size, _, rngs: {"own": Own(size, rngs)})
    first, again, other = (initial_params(model, seed)["own"] for seed in (0, 0, 1))
    assert (first["gate"]["kernel"] == 3).all() and np.array_equal(first["table"], np.eye(3))
    assert first["random"]["kernel"].std() == pytest.approx(5, rel=0.05)
    assert first["ours"]["classifier"]["kernel"].std() == pytest.approx(0.0176, rel=0.1)
    is_same = [
        np.array_equal(first["random"]["kernel"], x["random"]["kernel"]) for x in (again, other)
    ]
    assert is_same == [True, False]
    roles = [model.role(("own", *path), 2) for path in (("table",), ("gate", "kernel"))]
    assert roles == [api.Role.NO_DECAY, api.Role.MATRIX]


def test_the_example_of_phases_has_long_text_in_its_decay(toy, tmp_path, monkeypatch):
    config = f"--config={ROOT / 'examples/long_decay.py'}"
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("corpus", "books")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "text.txt").write_text(corpus_text(seed=seed), encoding="utf-8")
    small = {"model__layers": 2, "model__hidden": 16, "model__heads": 2, "train__steps": 20_000}
    plan = json.loads(run("plan", config, "--gpu=h100-8", "--json", *flags(**small)))
    shapes = [(x["steps"], x["batch_size"], x["seq_len"]) for x in plan["stages"]]
    assert shapes == [(2000, 16_384, 16), (15_000, 256, 1024), (3000, 32, 8192)]
    shown = run("show", config, "--json", "--count=1", *flags(data__tokenizer=toy.vocabulary))
    assert len(json.loads(shown)["input_ids"]) <= 16
