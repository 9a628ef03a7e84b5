"""Preparation, fine-tuning and transformers must all give the same ids."""

import io
import random
import string
import unicodedata
from pydoc_data.topics import topics

import numpy as np
import pytest
import regex
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from toy_runs import corpus_text, write_vocabulary
from transformers import AutoTokenizer

from pert_jax.errors import InputError
from pert_jax.runtime import storage
from pert_jax.tokenization import boundaries, sentencepiece_model
from pert_jax.tokenization.boundaries import CodedText
from pert_jax.tokenization.bulk_encoder import BulkEncoder
from pert_jax.tokenization.tokenizer_files import for_training, load_tokenizer

AWKWARD = [
    *("3.0,", "ｽﾅｯﾌﾟ　SC-40", "café", unicodedata.normalize("NFD", "café"), "𠮷", "🙂 👩‍👩‍👧"),
    *("two  spaces ", " ", "今天用iPhone13拍照", "a\u2028b\x00c\u200bd\x85e", "ΟΔΟΣ İß", "a" * 150),
]
BLOCKS = [(0x20, 0x7F)] * 4 + [(0, 0x530), (0x2000, 0x2200), (0x3000, 0x3100), (0x4E00, 0x5100)]
BLOCKS += [(0xAC00, 0xAD00), (0xF900, 0x10000), (0x1F300, 0x1F700), (0x20000, 0x20100)]


def generated_lines(count=1500):
    rng = random.Random(0)

    def character():
        return " " if rng.random() < 0.15 else chr(rng.randrange(*rng.choice(BLOCKS)))

    lines = ("".join(character() for _ in range(rng.randint(1, 40))) for _ in range(count))
    return [line.replace("\n", " ") for line in lines]


def assert_agrees_with_transformers(tokenizer, theirs, lines):
    expected = theirs(lines, add_special_tokens=False)["input_ids"]
    awkward = [*lines[:300], "", "a [SEP] b", "a\nb", "half \ud83d"]
    each = [ids.tolist() for ids in BulkEncoder(tokenizer).encode_each(awkward)]
    assert each == [tokens.ids.tolist() for tokens in tokenizer.tokenize(awkward)]
    bulk_ids, _ = BulkEncoder(tokenizer).encode(CodedText("\n".join(lines)))
    assert bulk_ids.tolist() == [token for ids in expected for token in ids]
    sample = slice(None, None, len(lines) // 2000 + 1)
    assert [each.ids.tolist() for each in tokenizer.tokenize(lines[sample])] == expected[sample]


def exported(tokenizer, folder):
    tokenizer.save(storage.path(folder))
    assert load_tokenizer(folder).fingerprint == tokenizer.fingerprint
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def trained():
    return sentencepiece_model.train([corpus_text(200), *AWKWARD, *generated_lines(50)], 900)


@pytest.mark.parametrize("kind", ["uncased", "cased", "sentencepiece"])
def test_ids_equal_autotokenizers_on_generated_text(kind, trained, tmp_path):
    vocabulary = write_vocabulary(tmp_path / "words.txt")
    ours = trained if kind == "sentencepiece" else load_tokenizer(vocabulary, kind == "uncased")
    theirs = exported(ours, tmp_path / "out")
    assert_agrees_with_transformers(ours, theirs, AWKWARD + generated_lines())
    for first, second in zip(AWKWARD, reversed(AWKWARD), strict=True):
        ids, types = ours.encode_with_types(first, second)
        pair = theirs(first, second)
        assert (ids.tolist(), types.tolist()) == (pair["input_ids"], pair["token_type_ids"])


@pytest.mark.parametrize("kind", ["wordpiece", "sentencepiece"])
@pytest.mark.parametrize(("language", "name"), [("zh", "chinese"), ("en", "uncased")])
def test_ids_equal_autotokenizers_on_wikipedia(
    shared_data, tmp_path, request, kind, language, name
):
    files = sorted((shared_data / "corpus" / language).iterdir())
    lines = [line for file in files for line in file.read_text("utf-8").split("\n") if line]
    lines = lines if request.config.getoption("whole_corpora") else lines[::25]
    if kind == "wordpiece":
        ours = load_tokenizer(shared_data / f"vocab/bert-base-{name}/vocab.txt")
    else:
        ours = sentencepiece_model.train(lines[:: len(lines) // 600], 5000)
    assert_agrees_with_transformers(ours, exported(ours, tmp_path), lines)


def test_the_chinese_vocabulary_keeps_its_line_numbers_and_casing(shared_data):
    file = shared_data / "vocab/bert-base-chinese/vocab.txt"
    assert load_tokenizer(file).encode("哦我") == [101, 1521, 2769, 102]
    assert load_tokenizer(file).size == 21128


def test_a_published_casing_is_followed_and_can_be_overridden(hub_model):
    name = hub_model("google-bert/bert-base-chinese")
    published, lowered = load_tokenizer(name), load_tokenizer(name, lowercase=True)
    assert published.pieces(published.encode("Hello")) == ["[CLS]", "[UNK]", "[SEP]"]
    assert lowered.pieces(lowered.encode("Hello")) == ["[CLS]", "hello", "[SEP]"]
    assert for_training(published, None).fingerprint == lowered.fingerprint
    lines = AWKWARD + generated_lines()
    assert_agrees_with_transformers(published, AutoTokenizer.from_pretrained(name), lines)


@pytest.mark.parametrize("has_capitals", [False, True])
def test_training_lower_cases_a_vocabulary_that_cannot_spell_capitals(tmp_path, has_capitals):
    file = write_vocabulary(tmp_path / "vocab.txt")
    with open(file, "a", encoding="utf-8") as entries:
        entries.writelines(f"{x}\n" for x in (string.ascii_uppercase if has_capitals else "Q"))
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    published = load_tokenizer(tmp_path)
    trained = for_training(published, None)
    assert trained.lowercases != has_capitals and trained.unk_id not in trained.encode("The Cat")
    assert exported(trained, tmp_path / "out")("The Cat").input_ids == trained.encode("The Cat")
    assert not published.lowercases and not for_training(published, False).lowercases


def test_training_leaves_other_kinds_of_tokenizer_alone(trained):
    assert for_training(trained, None) is trained


def test_a_vocabulary_is_split_on_line_feeds_only(tmp_path):
    (tmp_path / "v.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n\u2028\n\x0c\n我\n", "utf-8")
    assert load_tokenizer(tmp_path / "v.txt").encode("我") == [2, 6, 3]


def test_no_trained_piece_spans_two_han_characters(trained):
    pieces = trained.pieces(range(trained.size))
    assert "语" in pieces
    assert not [piece for piece in pieces if regex.search(r"\p{Han}.|[^▁]\p{Han}", piece)]


def test_common_words_are_whole_pieces():
    tokenizer = sentencepiece_model.train(list(topics.values()), 1500)
    words = ["This", "is", "more", "than", "that", "which", "they", "have"]
    assert tokenizer.pieces(tokenizer.encode(" ".join(words)))[1:-1] == [f"▁{w}" for w in words]


def test_sentencepiece_trains_on_long_lines_and_announces_a_small_vocabulary(capsys):
    line = corpus_text(100).replace("\n", " ")
    assert len(line.encode()) > 4192
    tokenizer = sentencepiece_model.train([line, line[5:]], 30_000)
    assert tokenizer.unk_id not in tokenizer.encode(line)
    assert (
        f"too small for 30,000 pieces: the vocabulary has {tokenizer.size}"
        in capsys.readouterr().err
    )


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_another_sentencepiece_model_keeps_its_ids(tmp_path, model_type):
    lines, model = [line for line in corpus_text(200).split("\n") if line], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=100,
        model_type=model_type,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    (tmp_path / "own.model").write_bytes(model.getvalue())
    ours = load_tokenizer(tmp_path / "own.model")
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(lines)
    assert [ours.encode(line)[1:-1] for line in lines] == expected
    assert_agrees_with_transformers(ours, exported(ours, tmp_path / "out"), lines)


@pytest.mark.parametrize("kind", ["wordpiece", "sentencepiece"])
def test_a_lines_tokens_do_not_depend_on_what_was_read_before(kind, trained, tmp_path):
    vocabulary = write_vocabulary(tmp_path / "words.txt")
    tokenizer = trained if kind == "sentencepiece" else load_tokenizer(vocabulary)
    lines = ["\x01\x02\x03the cat \u0301sat", *AWKWARD, *generated_lines(400)]
    encoder = BulkEncoder(tokenizer)
    encoder.encode(CodedText("\n".join(lines)))
    for line, expected in zip(lines, tokenizer.tokenize(lines), strict=True):
        assert encoder.encode(CodedText(line))[0].tolist() == expected.ids.tolist()
    plain = "a seldom seen phrase, unforeseeably"
    offsets = tokenizer.tokenize([plain])[0].offsets
    assert encoder.encode(CodedText(plain))[1].tolist() == offsets[:, 0].tolist()


def test_characters_that_a_precompiled_normaliser_drops_still_count_in_offsets():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus_text(200).split("\n")),
        model_writer=model,
        vocab_size=100,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    proto = ModelProto.FromString(model.getvalue())
    proto.normalizer_spec.name = "user_defined"  # Only then is its table used.
    tokenizer = sentencepiece_model.convert(proto.SerializeToString(), "own.model")
    clean, marked = tokenizer.tokenize(["The old cat", "\x01\x02The old cat"])
    assert marked.offsets.tolist() == (clean.offsets + 2).tolist()
    ids, starts = BulkEncoder(tokenizer).encode(CodedText("\x01\x02The old cat"))
    assert (ids.tolist(), starts.tolist()) == (clean.ids.tolist(), marked.offsets[:, 0].tolist())


def test_special_tokens_in_a_corpus_stay_text(trained, tmp_path):
    for tokenizer in (trained, load_tokenizer(write_vocabulary(tmp_path / "v.txt"))):
        ids, _ = BulkEncoder(tokenizer).encode(CodedText("a [SEP] b[MASK] [CLS] [PAD]"))
        assert not {"[SEP]", "[MASK]", "[CLS]", "[PAD]"} & set(tokenizer.pieces(ids))


def test_files_that_are_no_tokenizer_are_refused(tmp_path):
    for name, message in [("a.model", "not a SentencePiece"), ("a.txt", r"has no \[PAD\]")]:
        (tmp_path / name).write_text("just words\n")
        with pytest.raises(InputError, match=message):
            load_tokenizer(tmp_path / name)


def test_boundaries_of_mixed_text():
    text = "今天用iPhone13拍照。Dr. Smith's cat sat.\xa0It left."
    assert boundaries.sentence_starts(text).tolist() == [0, text.index("Dr."), text.index("It ")]
    assert boundaries.word_starts(CodedText(text)).nonzero()[0].tolist()[:6] == [
        0,
        2,
        3,
        11,
        13,
        14,
    ]


@pytest.mark.parametrize("lowercase", [False, True])
def test_a_trained_chinese_tokenizer_gives_back_full_width_punctuation(tmp_path, lowercase):
    import sentencepiece
    import transformers

    from pert_jax.tokenization import sentencepiece_model

    texts = ["我喜欢吃苹果，今天天气很好！", "语言模型（model）可以学习：词语的顺序。"] * 20
    trained = sentencepiece_model.train(texts, 100, lowercase)
    trained.save(tmp_path)
    text = "苹果，天气！（模型）：学习；很好？顺序……,!"
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "sentencepiece.model"))
    ids = exported(text, add_special_tokens=False).input_ids
    assert exported.decode(ids) == own.decode(ids) == text and own.encode(text) == ids
    assert load_tokenizer(tmp_path / "sentencepiece.model").fingerprint == trained.fingerprint
    assert np.array_equal(trained.encode("ｍｏｄｅｌ"), trained.encode("model"))
