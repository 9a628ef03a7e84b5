"""Pretraining a ModernBERT from scratch, and continuing a published model of any family."""

import json
import shutil

import jax
import numpy as np
import pytest
import transformers
from published_models import FAMILIES, TEXTS, publish, pytorch_outputs
from small_models import PERLM, collate, example
from toy_runs import flags, metrics, run, weights

import pert_jax
from pert_jax.errors import InputError
from pert_jax.model.dropout import Dropout
from pert_jax.model.families import modernbert, new_architecture
from pert_jax.model.initialisation import fresh_params
from pert_jax.model.model import ModelDef
from pert_jax.settings.common import ModelSettings
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings


def modern(**sizes):
    return new_architecture(ModelSettings(family="modernbert", **sizes), 600, 64)


@pytest.fixture(scope="module")
def staged(toy, tmp_path_factory):
    """Its last stage is long enough for the local layer to work in chunks."""
    folder = tmp_path_factory.mktemp("modern") / "run"
    keys = toy.keys(data__seq_len=288, stages="32:0.5", train__batch_size=2, train__log_every=1)
    command = ["train", "--config=tiny:modern", *flags(**keys)]
    run(*command, f"--workdir={folder}")
    return command, folder


def test_a_modernbert_resumes_exactly_across_a_stage(staged, tmp_path):
    command, folder = staged
    shutil.copytree(folder, tmp_path / "run", ignore=shutil.ignore_patterns("14", "20"))
    run(*command, f"--workdir={tmp_path / 'run'}")
    assert np.array_equal(weights(tmp_path / "run"), weights(folder))
    assert metrics(tmp_path / "run") == metrics(folder)
    with pytest.raises(InputError, match="another model.family"):
        run(*command, f"--workdir={folder}", "--config.model.family=bert")


def test_it_exports_as_transformers_own_class_and_keeps_its_pointer(staged, tmp_path):
    run("export", staged[1], tmp_path / "out")
    model, notes = transformers.AutoModelForMaskedLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert type(model).__name__ == "ModernBertForMaskedLM" and not any(notes.values())
    assert len(transformers.pipeline("fill-mask", str(tmp_path / "out"))("the [MASK] sees")) == 5
    for text, ours in zip(TEXTS, pert_jax.load(staged[1]).encode(TEXTS), strict=True):
        expected = pytorch_outputs(tmp_path / "out", text)[1].last_hidden_state[0]
        np.testing.assert_allclose(ours, expected, atol=1e-4)
    assert np.array_equal(weights(tmp_path / "out"), weights(staged[1]))


def test_a_model_says_how_many_positions_were_trained(staged, toy, tmp_path, capsys):
    assert [pert_jax.load(staged[1], step).trained_positions for step in (10, 14)] == [32, 288]
    run("export", toy.run, tmp_path / "short")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "short").model_max_length == 32
    assert "up to 32 tokens, and has room for 512" in (tmp_path / "short/README.md").read_text()
    model = pert_jax.load(tmp_path / "short")
    model.encode(["the " * 30])
    assert "Warning" not in capsys.readouterr().err
    model.encode(["the " * 31])
    assert "has 33 tokens, and the model was trained on up to 32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "objective"),
    [
        ("roberta", "perlm+mlm"),
        ("modernbert", "perlm+mlm"),
        *(
            pytest.param(family, objective, marks=pytest.mark.slow)
            for family in FAMILIES[1:]
            for objective in ("perlm", "mlm")
        ),
    ],
)
def test_every_command_takes_an_adapted_model(toy, tmp_path, family, objective, capsys):
    start, folder = publish(tmp_path / "model", family), tmp_path / "run"
    keys = flags(init_from=start, objective=objective, data__source=toy.corpus, data__seq_len=64)
    keys += flags(train__steps=2, train__batch_size=4, eval_rows=4, train__learning_rate=0)
    run("train", "--config=adapt", f"--workdir={folder}", *keys)
    assert pert_jax.load(folder).trained_positions == {"modernbert": 8192}.get(family, 512)
    assert "original: " in (shown := run("show", f"--workdir={folder}")) and "Ġ" not in shown
    assert "loss" in json.loads(run("evaluate", folder, toy.corpus, "--config.eval_rows=4"))
    assert json.loads(run("plan", "--config=adapt", "--tpu=v4-8", "--json", *keys))["fits"]
    if objective != "mlm":
        (found,) = pert_jax.load(folder).predict(["The cat old sees. 我欢喜吃苹果。 "], 0.0001)
        assert sorted(found["corrected"]) == sorted(found["text"]) and found["order_score"] < 0

    run("export", folder, tmp_path / "out")
    head = "" if objective == "perlm" else "ForMaskedLM"
    before, after = (pytorch_outputs(x, TEXTS[1], head)[1][0] for x in (start, tmp_path / "out"))
    np.testing.assert_array_equal(before, after)  # The rate was 0, so every head was kept.


def test_the_pointers_answers_are_the_same_anywhere_in_8192_positions():
    model = ModelDef(modern(layers=2, hidden=32, heads=2), PERLM.heads)
    rng, first, second = np.random.default_rng(0), example(14, 3), example(30, 4, seed=1)
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f4"), model.shapes)

    def logits(batch):
        bound = model.bind(params)
        return PERLM.point(bound, bound.encode(batch), batch, Dropout())[0]

    late = collate([[second, first]], 64)
    late["position_ids"] += 8100
    np.testing.assert_allclose(
        logits(late)[4:7, 30:44], logits(collate([[first]], 16))[:3, :14], atol=1e-3
    )


@pytest.mark.parametrize(("hidden", "heads"), [(128, 4), (768, 12)])
def test_the_neighbour_initialisation_looks_at_neighbours(hidden, heads, monkeypatch):
    model, logits = ModelDef(modern(layers=1, hidden=hidden, heads=heads)), []

    def attend(query, key, value, *_, is_fused):
        logits.append(np.asarray(query @ key.mT)[0, :, 8:-8])
        return value

    monkeypatch.setattr(modernbert, "attend", attend)
    with jax.disable_jit():
        model.bind(fresh_params(model, 0, "neighbour", 64)).encoder([np.arange(100, 300)])
    offsets = logits[0].argmax(-1) - np.arange(8, 192)
    expected = [sign * distance for distance in range(1, heads // 2 + 1) for sign in (-1, 1)]
    assert np.mean(offsets == np.array(expected)[:, None]) > 0.75


@pytest.mark.parametrize(("name", "millions"), [("base", 149), ("large", 395)])
def test_the_shipped_sizes_are_the_published_ones(name, millions):
    settings = load_settings(PretrainSettings, f"{name}:modern")
    size = new_architecture(settings.model, settings.data.vocab_size, settings.data.seq_len)
    count = sum(x.size for x in jax.tree.leaves(ModelDef(size).shapes))
    assert round(count / 1e6) == millions and settings.objective == "perlm+mlm"
