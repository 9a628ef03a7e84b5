"""Model folders as other tools leave them."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import transformers
from toy_runs import corpus_text, run, weights

import pert_jax
from pert_jax.errors import InputError
from pert_jax.formats.opening import open_model
from pert_jax.tokenization.tokenizer_files import load_tokenizer


@pytest.fixture
def published(toy, tmp_path):
    def save(kind=transformers.BertModel):
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
        kind(transformers.BertConfig(vocab_size=300, num_hidden_layers=2, **sizes)).save_pretrained(
            tmp_path / "model"
        )
        shutil.copy(toy.vocabulary, tmp_path / "model/vocab.txt")
        return tmp_path / "model"

    return save


def test_added_tokens_stay_whole_and_survive_an_export(published, tmp_path):
    folder, text = published(), "the Covid19 cat, the covid19s"
    size = load_tokenizer(folder).size
    (folder / "added_tokens.json").write_text(json.dumps({"covid19": size}))
    run("export", folder, tmp_path / "out")
    ours = pert_jax.load(folder).tokenizer.encode(text)
    assert ours.count(size) == 2
    for each in (folder, tmp_path / "out"):
        assert transformers.AutoTokenizer.from_pretrained(each)(text).input_ids == ours


def test_a_tokenizer_with_its_own_word_splitter_is_refused_by_name(published):
    folder = published()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(InputError, match="has a BertJapaneseTokenizer"):
        pert_jax.load(folder)


def test_a_repeated_line_of_the_vocabulary_is_exported_as_it_was(published, tmp_path):
    folder = published()
    lines = (folder / "vocab.txt").read_bytes() + b"cat\nlast\n"
    (folder / "vocab.txt").write_bytes(lines)
    run("export", folder, tmp_path / "once")
    run("export", tmp_path / "once", tmp_path / "twice")
    assert (tmp_path / "twice/vocab.txt").read_bytes() == lines


def test_a_users_symbol_in_a_bpe_model_is_one_piece(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus_text(200).split("\n")),
        model_prefix=str(tmp_path / "own"),
        model_type="bpe",
        vocab_size=150,
        user_defined_symbols=["<sep>"],
        minloglevel=2,
    )
    tokenizer = load_tokenizer(tmp_path / "own.model")
    ids = tokenizer.encode("The cat<sep>")[1:-1]
    assert ids == sentencepiece.SentencePieceProcessor(str(tmp_path / "own.model")).encode(
        "The cat<sep>"
    )


def test_names_from_data_parallel_load(published):
    folder = published()
    expected, tensors = weights(folder), safetensors.numpy.load_file(folder / "model.safetensors")
    renamed = {f"module.bert.{name}": tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(renamed, folder / "model.safetensors")
    assert np.array_equal(weights(folder), expected)


def test_an_export_keeps_a_published_masked_token_head(published, tmp_path):
    folder = published(transformers.BertForPreTraining)
    run("export", folder, tmp_path / "out")
    before, after = (
        transformers.BertForMaskedLM.from_pretrained(x).state_dict()
        for x in (folder, tmp_path / "out")
    )
    assert all(np.array_equal(before[name], after[name]) for name in before)


@pytest.mark.slow
def test_a_span_head_is_kept_when_unanswerable_questions_come_in(published, tmp_path):
    folder, question = (
        published(transformers.BertForQuestionAnswering),
        {"question": "a", "context": "the cat"},
    )
    records = (json.dumps(question | {"answers": each}) for each in (["cat"], []))
    (tmp_path / "a.jsonl").write_text("\n".join(records))
    keys = {
        "data.train": tmp_path / "a.jsonl",
        "data.eval": tmp_path / "a.jsonl",
        "init_from": folder,
    }
    pert_jax.run("qa", tmp_path / "run", keys | {"train.steps": 1, "train.learning_rate": 0})
    before, after = (
        open_model(str(x)).params["head"]["classifier"] for x in (folder, tmp_path / "run")
    )
    assert np.array_equal(before["kernel"], after["kernel"])


@pytest.mark.parametrize("part", ["the module LSTM", "the class BertForMultipleChoice"])
def test_a_model_that_would_lose_a_part_is_not_exported(published, tmp_path, part):
    folder = published(
        transformers.BertModel if "LSTM" in part else transformers.BertForMultipleChoice
    )
    if "LSTM" in part:
        (folder / "modules.json").write_text(json.dumps([{"type": "LSTM", "path": "2_LSTM"}]))
    with pytest.raises(InputError, match=f"has {part}, which pert_jax lacks"):
        run("export", folder, tmp_path / "out")
    transformers.AutoModel.from_pretrained(folder).save_pretrained(tmp_path / "encoder")
    shutil.copy(folder / "vocab.txt", tmp_path / "encoder")
    run("export", tmp_path / "encoder", tmp_path / "out")
    assert np.array_equal(weights(tmp_path / "out"), weights(folder))
