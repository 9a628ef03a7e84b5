"""The masked language model, and PerLM's variants."""

import json

import numpy as np
import pytest
import torch
import transformers
from toy_runs import metrics, run, weights

from pert_jax.formats.opening import open_model
from pert_jax.runtime import storage
from pert_jax.tools.showing import held_out_examples


def test_mlm_exports_as_a_masked_lm_with_the_same_loss(toy, tmp_path):
    run(*toy.train(tmp_path / "run", objective="mlm"))
    run("export", tmp_path / "run", tmp_path / "hf")
    model, notes = transformers.BertForMaskedLM.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not notes["missing_keys"]
    tokenizer, examples = held_out_examples(storage.path(tmp_path / "run"), (), 10**6)
    losses, counts = [], []
    for example in (each for each in examples if len(each.positions)):
        ids = torch.tensor(example.input_ids).long()[None]
        labels = torch.full_like(ids, -100)
        labels[0, example.positions] = torch.tensor(example.original_ids[example.positions]).long()
        is_sep = torch.tensor(example.original_ids == tokenizer.sep_id).long()[None]
        losses.append(
            model(ids, token_type_ids=is_sep.cumsum(1) - is_sep, labels=labels).loss.item()
        )
        counts.append(len(example.positions))
    expected = np.average(losses, weights=counts)
    assert metrics(tmp_path / "run")[-1]["eval/loss"] == pytest.approx(expected, rel=1e-5)
    assert "masked: [CLS]" in run("show", f"--workdir={tmp_path}/run")

    # As a stranger's model, its head is read for MLM and for nothing else.
    config = json.loads((tmp_path / "hf/config.json").read_text())
    del config["pert_jax"]
    (tmp_path / "hf/config.json").write_text(json.dumps(config))
    assert set(open_model(str(tmp_path / "hf")).params) == {"encoder"}
    keys = {"objective": "mlm", "init_from": tmp_path / "hf", "train__learning_rate": 0}
    run(*toy.train(tmp_path / "next", **keys, train__steps=1))
    assert np.array_equal(weights(tmp_path / "next"), weights(tmp_path / "run"))


@pytest.mark.parametrize(
    ("keys", "heads"),
    [
        ({"perlm__predict": "token", "perlm__predict_at": "all"}, {"vocabulary_head"}),
        ({"perlm__predict": "both", "perlm__candidates": "selected"}, {"head", "vocabulary_head"}),
    ],
)
@pytest.mark.slow
def test_a_variant_trains_and_exports_as_a_plain_encoder(toy, tmp_path, keys, heads):
    run(*toy.train(tmp_path / "run", **keys))
    rows = metrics(tmp_path / "run")
    assert rows[-1]["train/loss"] < rows[0]["train/loss"] - 0.2
    run("export", tmp_path / "run", tmp_path / "hf")
    assert set(open_model(str(tmp_path / "hf")).params) == {"encoder", *heads}
    _, notes = transformers.AutoModel.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(notes.values())

    _, examples = held_out_examples(storage.path(tmp_path / "run"), (), 10**6)
    if "head" in heads:
        assert all(set(each.predictions) <= set(each.positions) for each in examples)
        verdicts = [(each.predictions == each.targets)[~each.is_kept] for each in examples]
    else:
        verdicts = [(e.predicted_ids == e.original_ids[e.positions])[~e.is_kept] for e in examples]
    assert rows[-1]["eval/moved_accuracy"] == pytest.approx(np.concatenate(verdicts).mean())
