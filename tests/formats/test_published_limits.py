"""What a publisher's tokenizer and model do at the edges, beside transformers."""

import json

import numpy as np
import pytest
import sentence_transformers
import transformers
from published_models import publish, publish_tokenizer, pytorch_outputs
from toy_runs import INPUTS, run

import pert_jax
from pert_jax.runtime import storage
from pert_jax.tokenization.tokenizer_files import load_tokenizer


def with_limit(folder, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=length)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_cross_encoder_cuts_a_pair_where_its_publisher_does(tmp_path):
    folder = publish(tmp_path / "in", "modernbert", "ForSequenceClassification", num_labels=1)
    sentence_transformers.CrossEncoder(str(folder), max_length=24).save(str(tmp_path / "saved"))
    file = INPUTS / "models/long_pair.jsonl"
    pairs = [tuple(json.loads(line).values()) for line in file.read_text().splitlines()]
    run("export", with_limit(folder, 24), tmp_path / "out")

    def theirs(name, **options):
        model = sentence_transformers.CrossEncoder(str(name), **options)
        return model.predict(pairs, activation_fn=lambda logits: logits)

    expected = theirs(folder)
    assert abs(expected - theirs(folder, max_length=512))[1] > 1e-2
    np.testing.assert_allclose(theirs(tmp_path / "out"), expected, atol=1e-5)
    for name in ("in", "saved", "out"):
        ours = [each["score"] for each in pert_jax.load(tmp_path / name).predict(pairs)]
        np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "head", "published", "exported"),
    [
        ("bert", "ForMaskedLM", 24, 24),
        ("roberta", "ForTokenClassification", 40, 40),
        ("distilbert", "ForQuestionAnswering", 10**30, 512),  # transformers' word for no limit
    ],
)
def test_an_export_keeps_the_published_limit(tmp_path, family, head, published, exported):
    run("export", with_limit(publish(tmp_path / "in", family, head), published), tmp_path / "once")
    run("export", tmp_path / "once", tmp_path / "twice")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "twice")
    assert tokenizer.model_max_length == exported


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
def test_the_padding_id_in_a_text_takes_no_position(tmp_path, family):
    folder, line = publish(tmp_path, family), (INPUTS / "models/pad_in_text.txt").read_text()
    texts = [line.strip(), "<pad><pad>a cat<pad>", ("a <pad>", "b"), "The cat", "a"]
    model = pert_jax.load(folder)
    assert model.tokenizer.pad_id in model.tokenizer.encode(texts[0])
    for text, ours in zip(texts, model.encode(texts), strict=True):  # They are packed together.
        expected = pytorch_outputs(folder, text)[1].last_hidden_state[0]
        np.testing.assert_allclose(ours, expected, atol=1e-4)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    inputs = tokenizer(texts[:2], padding=True, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state.detach()
    ids, mask = inputs.input_ids.numpy(), inputs.attention_mask.numpy()
    np.testing.assert_allclose(model.module(ids, mask)[mask > 0], expected[mask > 0], atol=1e-4)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("asked", [{}, {"add_prefix_space": True}, {"add_prefix_space": False}])
def test_an_exported_roberta_tokenizer_obeys_add_prefix_space(tmp_path, stored, asked):
    publish_tokenizer(tmp_path / "in", "roberta")
    load = transformers.AutoTokenizer.from_pretrained
    load(tmp_path / "in", add_prefix_space=stored).save_pretrained(tmp_path / "in")
    load_tokenizer(tmp_path / "in").save(storage.path(tmp_path / "out"), has_types=False)
    published, exported = (load(tmp_path / name, **asked) for name in ("in", "out"))
    assert len(exported) == len(published)
    for line in (INPUTS / "models/ner_byte_level.jsonl").read_text(encoding="utf-8").splitlines():
        text = json.loads(line)["text"] + " <mask>"
        for given, is_split in ((text, False), (text.split(), True)):
            options = {"is_split_into_words": is_split, "return_offsets_mapping": True}
            assert dict(exported(given, **options)) == dict(published(given, **options))
