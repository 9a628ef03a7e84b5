"""Copies and excluded passages, in a preparation."""

import json
import random
import string

import numpy as np
import pytest
from toy_runs import run

from pert_jax.data import preparation, store, tokenizing
from pert_jax.data.workers import Workers
from pert_jax.errors import InputError
from pert_jax.reading import spans
from pert_jax.runtime import storage
from pert_jax.settings.pretraining import CorpusSettings
from pert_jax.tokenization.tokenizer_files import load_tokenizer


def documents(count, seed=0, words=60):
    rng = random.Random(seed)

    def word():
        return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 6)))

    return [" ".join(word() for _ in range(words)) for _ in range(count)]


def near_copy(document, seed):
    words = document.split()
    words[random.Random(seed).randrange(len(words))] = f"edit{seed}"
    return " ".join(words)


@pytest.fixture
def prepare(toy, tmp_path):
    def prepare(texts, name="out", workers=1, **settings):
        file = tmp_path / f"{name}.txt"
        file.write_text("\n\n".join(texts), encoding="utf-8")
        settings = CorpusSettings(source=str(file), max_unk_rate=1, **settings)
        tokenizer, folder = load_tokenizer(toy.vocabulary), storage.path(tmp_path / name)
        return preparation.prepare(settings, tokenizer, folder, Workers(workers))

    return prepare


def texts_in(corpus, split=None):
    blocks = corpus.tokens.of_split(split) if split else corpus.tokens
    tokens = np.concatenate([np.zeros(0, int), *map(blocks.read, range(len(blocks)))])
    parts = np.split(tokens, np.flatnonzero(tokens & store.FIRST))[1:]
    return [corpus.tokenizer().pipeline.decode((x & store.ID_MASK).tolist()) for x in parts]


def test_exact_copies_go_by_default_and_leave_the_clean_corpus(prepare, monkeypatch, capsys):
    monkeypatch.setattr(spans, "SMALLEST_ITEM", 4000)
    monkeypatch.setattr(tokenizing, "BLOCK_TOKENS", 500)
    monkeypatch.setattr(tokenizing, "BLOCKS_PER_FILE", 4)
    distinct, rng, mixed = documents(50), random.Random(0), []
    for number, text in enumerate(distinct, 1):
        mixed += [text, *rng.choices(distinct[:number], k=19)]
    repeated = prepare(mixed, "repeated", eval_fraction=0.2)
    said = capsys.readouterr().err
    assert "950 of 1,000 documents are dropped, because they are exact copies" in said
    assert f"  '{distinct[0][:20]}" in said
    assert repeated.fingerprint == prepare(distinct, "clean", eval_fraction=0.2).fingerprint
    assert repeated.manifest["counts"]["documents"] == 50
    assert len(texts_in(prepare(mixed, "all", deduplicate="none"))) == 1000


def test_near_copies_go_on_request_and_never_straddle_the_hold_out(prepare):
    distinct = documents(200)
    copies = [near_copy(text, number) for number, text in enumerate(distinct[:100])]
    near = prepare([*distinct, *copies], "near", deduplicate="near", eval_fraction=0.3)
    assert sorted(texts_in(near)) == sorted(distinct)

    def straddling(corpus):
        held = set(texts_in(corpus, "eval"))
        assert len(held) > 20 and len(texts_in(corpus)) == 300
        return sum((a in held) != (b in held) for a, b in zip(distinct, copies, strict=False))

    assert straddling(prepare([*distinct, *copies], "usual", eval_fraction=0.3)) == 0
    assert straddling(prepare([*distinct, *copies], "off", eval_fraction=0.3, deduplicate="none"))


def test_chinese_near_copies_go_and_short_documents_stay(prepare):
    rng = random.Random(0)
    distinct = ["".join(rng.choices("我喜欢吃苹果今天气很好语言模型", k=120)) for _ in range(20)]
    copies = [text[:60] + "哈" + text[61:] for text in distinct]
    corpus = prepare([*distinct, *copies, "a", "b", "a b", "b a"], deduplicate="near")
    assert (corpus.manifest["counts"]["near_copy"], len(texts_in(corpus))) == (20, 24)


def test_any_number_of_workers_gives_the_same_bytes(prepare, monkeypatch):
    monkeypatch.setattr(spans, "SMALLEST_ITEM", 4000)
    distinct = documents(80)
    texts = [*distinct, *distinct[:20], *(near_copy(x, 0) for x in distinct[30:50])]
    one, two = (prepare(texts, f"by-{n}", n, deduplicate="near") for n in (1, 2))
    assert one.fingerprint == two.fingerprint and one.manifest["counts"] == two.manifest["counts"]


def as_conll(text):
    return "".join(f"{number}\t{word}\tO\n" for number, word in enumerate(text.split(), 1))


TASK_FILES = {
    "dev.tsv": lambda text: f"sentence\tlabel\n{text.upper().replace(' ', ' , ')}\t1\n",
    "dev.csv": lambda text: f'"{text}",other,0.5\n',
    "dev.jsonl": lambda text: json.dumps({"tokens": text.split(), "tags": ["O"]}) + "\n",
    "dev.json": lambda text: json.dumps({"data": [{"paragraphs": [{"context": text}]}]}, indent=1),
    "dev.conll": as_conll,
    "dev.txt": lambda text: "".join(f"{word} O\n" for word in text.split()),
}


@pytest.mark.parametrize("name", TASK_FILES)
def test_a_document_that_shares_a_passage_with_a_task_file_is_dropped(prepare, tmp_path, name):
    texts = documents(30)
    (tmp_path / name).write_text(TASK_FILES[name](" ".join(texts[7].split()[10:26])))
    (tmp_path / "short.txt").write_text(" ".join(texts[8].split()[:5]))
    corpus = prepare(texts, exclude=(str(tmp_path / name), str(tmp_path / "short.txt")))
    assert set(texts) - set(texts_in(corpus)) == {texts[7]}


def test_a_prepared_corpus_cannot_be_cleaned_by_a_key_of_train(toy, tmp_path):
    (tmp_path / "dev.tsv").write_text(TASK_FILES["dev.tsv"](documents(1)[0]))
    run("prepare", f"--out={tmp_path / 'prepared'}", *toy.config())
    for key, value in (("deduplicate", "near"), ("exclude", tmp_path / "dev.tsv")):
        keys = {f"data__{key}": value}
        with pytest.raises(InputError, match=f"was not prepared with this data.{key}"):
            run(*toy.train(tmp_path / "run", data__source=tmp_path / "prepared", **keys))
        with pytest.raises(InputError, match=f"was prepared with another data.{key}"):
            run("prepare", f"--out={tmp_path / 'prepared'}", *toy.config(**keys))
