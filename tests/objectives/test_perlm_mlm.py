"""Shuffling and masking in one example, and continuing a published model with it."""

import json
import shutil
import signal
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from toy_runs import corpus_text, flags, metrics, overrides, run, weights

import pert_jax
from pert_jax.data import store
from pert_jax.data.layout import Layout
from pert_jax.errors import InputError, Interrupted
from pert_jax.finetuning.tuning import Tuning
from pert_jax.objectives.built_in import objective_of
from pert_jax.runtime import storage
from pert_jax.runtime import tensorflow as tf
from pert_jax.settings.loading import load
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tools.showing import held_out_examples

NO_BYTES = SimpleNamespace(token_to_id=lambda piece: None)
MASK, WEIGHTS = 9999, {"perlm_mlm__pointer_weight": 0.5, "perlm_mlm__mask_weight": 2}


def corrupted(length=200, count=300, **keys):
    """Of examples whose ids are their positions, in words of one to three tokens."""
    rng = np.random.default_rng(0)
    starts = (rng.random((count, length)) < 0.5) | (np.arange(length) % 3 == 1)
    packed = np.arange(length) | store.TEXT | store.WORD * starts
    packed[:, 0], packed[:, -1] = store.SPECIAL | store.FIRST, store.SPECIAL | length - 1
    objective = objective_of(
        load(PretrainSettings, "tiny", overrides(flags(objective="perlm+mlm", **keys)))
    )
    found = objective.corrupt(
        Layout.of(tf.constant(packed, tf.int32)),
        lambda draws, width: tf.constant(rng.random((count, draws, width), np.float32)),
        mock.Mock(mask_id=MASK, size=5000, is_byte_level=False, pipeline=NO_BYTES),
    )
    for at, words in enumerate(np.cumsum(packed & (store.WORD | store.SPECIAL) > 0, 1)):
        one = {name: tensor.numpy()[at] for name, tensor in found.items()}
        positions, targets = (one[name][one["is_target"]] for name in ("positions", "targets"))
        masked = one["masked_positions"][one["masked_is_target"]]
        yield one["input_ids"], words, positions, targets, masked


@pytest.mark.parametrize("rates", [(0.15, 0.15), (0.3, 0.1)])
def test_no_target_leaks_and_both_selection_rates_hold(rates):
    keys = {"perlm__rate": rates[0], "mlm__rate": rates[1]}
    shown = []
    for ids, words, positions, targets, masked in corrupted(**keys):
        assert not set(masked) & {*positions, *targets} and sorted(targets) == list(positions)
        assert np.array_equal(ids[targets], positions)  # So no moved token is masked
        rest = np.setdiff1d(np.arange(200), [*positions, *masked])
        assert np.array_equal(ids[rest], rest) and {0, 199} <= set(rest)
        for chosen, rate in zip((positions, masked), rates, strict=True):
            assert np.array_equal(np.flatnonzero(np.isin(words, words[chosen])), chosen)
            assert 200 * rate - 3 < len(chosen) <= 200 * rate  # Short by less than a word
        shown += np.select([ids[masked] == MASK, ids[masked] == masked], [0, 1], 2).tolist()
    np.testing.assert_allclose(np.bincount(shown) / len(shown), [0.8, 0.1, 0.1], atol=0.015)


@pytest.fixture(scope="module")
def export(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("both")
    run(*toy.train(folder / "run", objective="perlm+mlm", **WEIGHTS))
    run("export", folder / "run", folder / "export")
    return folder / "export"


def test_each_loss_equals_pytorchs_on_the_export(export):
    model, notes = transformers.BertForMaskedLM.from_pretrained(export, output_loading_info=True)
    head = safetensors.torch.load_file(export / "pointer_head.safetensors")
    dense, norm = (
        [head[f"pointer.{x}.{y}"] for y in ("weight", "bias")] for x in ("dense", "LayerNorm")
    )
    tokenizer, examples = held_out_examples(storage.path(export.parent / "run"), (), 10**6)
    layers, pointer, masked, right = torch.nn.functional, [], [], []
    for example in examples:
        ids, original = (torch.tensor(x).long() for x in (example.input_ids, example.original_ids))
        is_sep = (original == tokenizer.sep_id).long()[None]
        output = model(
            ids[None], token_type_ids=is_sep.cumsum(1) - is_sep, output_hidden_states=True
        )
        hidden, at = output.hidden_states[-1][0], example.masked_positions
        queries = layers.gelu(layers.linear(hidden[example.positions], *dense))
        logits = layers.layer_norm(queries, [32], *norm, 1e-12) @ hidden.T
        logits += head["pointer.position_bias"][: len(ids)]
        targets = torch.tensor(example.targets).long()
        pointer += layers.cross_entropy(logits, targets, reduction="none").tolist()
        masked += layers.cross_entropy(
            output.logits[0, at], original[at], reduction="none"
        ).tolist()
        right += (output.logits[0, at].argmax(-1) == original[at]).tolist()
    expected = {"pointer_loss": np.mean(pointer), "masked_loss": np.mean(masked)}
    expected["loss"] = (0.5 * sum(pointer) + 2 * sum(masked)) / len(pointer + masked)
    expected["masked_accuracy"] = np.mean(right)
    last = metrics(export.parent / "run")[-1]
    assert {name: last[f"eval/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert not notes["missing_keys"] and np.array_equal(
        weights(export), weights(export.parent / "run")
    )


def test_show_report_and_plan_cover_both_kinds(export, tmp_path):
    folder = export.parent / "run"
    shown = run("show", f"--workdir={folder}")
    assert "[moved]" in shown and "([MASK])" in shown
    assert "([MASK])" not in shown.split("restored:")[1].split("\n")[0]
    run("report", folder, f"--out={tmp_path}/report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Masked tokens named right, held out" in page and "by distance moved" in page
    plans = (
        run("plan", "--config=tiny", "--tpu=v4-8", "--json", *flags(objective=name))
        for name in ("perlm", "perlm+mlm")
    )
    alone, both = (json.loads(each)["hbm_bytes"] for each in plans)
    assert both > alone


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"perlm__rate": 0.9}, "add up to more than 1"), ({"perlm__predict": "both"}, "Leave perlm")],
)
def test_settings_that_cannot_be_combined_are_refused(toy, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        run(*toy.train(tmp_path, objective="perlm+mlm", **keys))


@pytest.mark.slow
def test_adapt_keeps_the_published_head_and_logs_before_and_after(
    toy, export, tmp_path, monkeypatch, capsys
):
    published = tmp_path / "published"
    transformers.BertForMaskedLM.from_pretrained(export).save_pretrained(published)
    transformers.AutoTokenizer.from_pretrained(export).save_pretrained(published)
    lines = filter(None, corpus_text().splitlines())
    records = (json.dumps({"text": line, "label": line.isascii()}) for line in lines)
    (tmp_path / "labels.jsonl").write_text("\n".join(records))
    tuning = {
        "data.train": tmp_path / "labels.jsonl",
        "data.stratify": True,
        "train.steps": 3,
        "train.learning_rate": 1e-3,
    }
    keys = {"init_from": published, "data.source": toy.corpus, "data.seq_len": 32}
    keys |= {"data.eval_fraction": 0.2, "train.steps": 8, "train.batch_size": 8, "probe.every": 4}
    keys |= {f"probe.{name}": value for name, value in tuning.items()} | {"mlm.selection": "ngram"}
    keys["probe.repeats"] = 1
    pert_jax.run("adapt", tmp_path / "run", keys)
    said, logged = capsys.readouterr().err, metrics(tmp_path / "run")
    assert (
        "with a new pointer head and its own masked-token head" in said and "before   after" in said
    )
    assert [line["step"] for line in logged if "probe/accuracy" in line] == [0, 4, 8]
    trained = metrics(export.parent / "run")[-1]
    assert logged[0]["eval/masked_loss"] == pytest.approx(trained["eval/masked_loss"], rel=1e-5)
    tuned = pert_jax.run("classify", tmp_path / "tuned", tuning | {"init_from": tmp_path / "run"})
    assert logged[-1]["probe/accuracy"] == tuned["accuracy"]

    # A signal during the probe saves the pretraining, which the probe has left untouched.
    make_run, calls = Tuning.run, []

    def interrupted_run(self, initial_params):
        calls.append(None)
        inner = make_run(self, initial_params)

        def batches(*place):
            if len(calls) == 2:
                signal.raise_signal(signal.SIGINT)
            yield from inner.batches(*place)

        return type(inner)(inner.trainer, initial_params, batches)

    monkeypatch.setattr(Tuning, "run", interrupted_run)
    with pytest.raises(Interrupted, match="Saved step [56]"):
        pert_jax.run("adapt", tmp_path / "again", keys)
    shutil.rmtree(published)
    pert_jax.run("adapt", tmp_path / "again", keys | {"probe.data.train": ""})
    assert np.array_equal(weights(tmp_path / "again"), weights(tmp_path / "run"))
