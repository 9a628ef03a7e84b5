"""From text to a store and its packed rows."""

import copy
import dataclasses
import json
import os
import random
import tracemalloc
from concurrent import futures
from pathlib import Path
from unittest import mock

import corpus_formats
import numpy as np
import pytest
import sentencepiece
from toy_runs import FRESH, Process, corpus_text, run, write_vocabulary

from pert_jax.data import packing, preparation, store, tokenizing
from pert_jax.data.corpus import open_corpus
from pert_jax.data.sampling import Sample
from pert_jax.data.store import SPLITS, Store
from pert_jax.data.workers import Workers, _finish_or_cancel
from pert_jax.errors import InputError
from pert_jax.reading import spans
from pert_jax.reading.documents import Corpus
from pert_jax.runtime import storage
from pert_jax.settings.pretraining import CorpusSettings
from pert_jax.tokenization.tokenizer_files import load_tokenizer


@pytest.fixture
def prepare(toy, tmp_path):
    def prepare(text, name="out", workers=1, **settings):
        (tmp_path / "text.txt").write_text(text, encoding="utf-8")
        settings = CorpusSettings(source=str(tmp_path / "text.txt"), **settings)
        tokenizer = load_tokenizer(toy.vocabulary)
        return preparation.prepare(
            settings, tokenizer, storage.path(tmp_path / name), Workers(workers)
        )

    return prepare


@pytest.fixture
def small_pieces(monkeypatch):
    """Only in this process: workers keep the real sizes."""
    monkeypatch.setattr(spans, "SMALLEST_ITEM", 4000)
    monkeypatch.setattr(tokenizing, "BLOCK_TOKENS", 500)
    monkeypatch.setattr(tokenizing, "BLOCKS_PER_FILE", 4)


def tokens(corpus, splits=SPLITS):
    chosen = [corpus.tokens.of_split(split) for split in splits]
    return np.concatenate([each.read(n) for each in chosen for n in range(len(each))])


def all_rows(corpus, seq_len):
    sequences = packing.open_sequences(corpus, seq_len, corpus.folder)
    return next(sequences.batches(0, len(sequences)))


def contents(folder):
    """Every file but the manifest, whose stamp has the source's name and date."""
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {
        file.relative_to(folder): file.read_bytes() for file in files if file.name != "corpus.json"
    }


def words(corpus):
    flagged = tokens(corpus)
    pieces = np.array(corpus.tokenizer().pieces(flagged & store.ID_MASK))
    parts = np.split(pieces, np.flatnonzero(flagged & store.WORD)[1:])
    return ["".join(part).replace("##", "") for part in parts]


def test_segmentation_marks_words_and_never_changes_ids(prepare):
    by_jieba = prepare("今天用iPhone13拍照", "a")
    assert words(by_jieba) == ["今天", "用", "iphone13", "拍照"]
    for number, separator in enumerate(" /"):
        text = separator.join(["今", "天用", "iPhone13", "拍", "照"])
        given = prepare(text, f"b{number}", word_separator=separator)
        assert words(given) == ["今", "天用", "iphone13", "拍", "照"]
        assert np.array_equal(tokens(given) & store.ID_MASK, tokens(by_jieba) & store.ID_MASK)


@pytest.mark.parametrize("add_dummy_prefix", [True, False])
def test_words_and_sentences_start_at_a_token_that_holds_their_space(tmp_path, add_dummy_prefix):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus_text(200).split("\n")),
        model_prefix=str(tmp_path / "own"),
        vocab_size=100,
        hard_vocab_limit=False,
        add_dummy_prefix=add_dummy_prefix,
        minloglevel=2,
    )
    (tmp_path / "text.txt").write_text("The old  cat sees. One dog paints.")
    settings = CorpusSettings(source=str(tmp_path / "text.txt"))
    tokenizer = load_tokenizer(tmp_path / "own.model")
    corpus = preparation.prepare(settings, tokenizer, storage.path(tmp_path / "out"))
    found = [word.strip("▁") for word in words(corpus)]
    assert found == ["The", "old", "cat", "sees", ".", "One", "dog", "paints", "."]
    flagged = tokens(corpus)
    assert np.flatnonzero(flagged[flagged & store.WORD > 0] & store.SENTENCE).tolist() == [0, 5]


def test_a_copied_corpus_is_compared_only_once(prepare, tmp_path, capsys):
    corpus = prepare(corpus_text())
    os.utime(tmp_path / "text.txt", (0, 0))
    for _ in range(2):
        settings = CorpusSettings(source=str(tmp_path / "text.txt"))
        again = preparation.prepare(settings, corpus.tokenizer(), corpus.folder)
        assert again.fingerprint == corpus.fingerprint
    assert capsys.readouterr().err.count("Comparing") == 1


def test_one_worker_and_many_write_the_same_bytes(prepare, monkeypatch):
    whole = prepare(corpus_text(300), "whole")
    monkeypatch.setattr(spans, "SMALLEST_ITEM", 4000)
    for workers in (1, 2):
        assert contents(prepare(corpus_text(300), str(workers), workers).folder) == contents(
            whole.folder
        )


def test_blocks_and_files_hold_every_document_once_and_whole(prepare, request):
    whole = prepare(corpus_text(300), "whole")
    request.getfixturevalue("small_pieces")
    cut = prepare(corpus_text(300), "cut")
    assert len(cut.tokens.by_file()) > 2 and len(cut.tokens) > 3 * len(cut.tokens.by_file())
    assert np.array_equal(tokens(cut), tokens(whole))
    assert all(cut.tokens.read(n)[0] & store.FIRST for n in range(len(cut.tokens)))


def test_one_corpus_gives_the_same_store_in_every_format(toy, tmp_path, small_pieces):
    documents, found = corpus_text(300).strip().split("\n\n"), []
    for name in corpus_formats.NAMES:
        source = corpus_formats.write(tmp_path / name, documents)
        settings, out = CorpusSettings(source=str(source)), storage.path(tmp_path / f"{name}.out")
        prepared = preparation.prepare(settings, load_tokenizer(toy.vocabulary), out, Workers(1))
        all_rows(prepared, 32)
        found.append((contents(out), prepared.manifest["text"]))
    assert all(each == found[0] for each in found)
    for name in ("a.txt", "a.jsonl", "a.parquet"):
        assert len(spans.work_items(Corpus(str(tmp_path / name)))) > 4


def test_the_tokenizers_sample_does_not_depend_on_how_the_text_is_shared_out():
    rng = random.Random(0)
    for _ in range(50):
        texts = [str(rng.random())[: rng.randint(3, 18)] for _ in range(60)]
        merged, cut = Sample(200), rng.randint(0, 60)
        for part in (Sample(200).add(texts[cut:]), Sample(200).add(texts[:cut])):
            merged.add(part.texts, part.floor)
        best = sorted(set(texts), key=tokenizing.document_rank, reverse=True)
        fitting = np.searchsorted(np.cumsum(list(map(len, best))), 200, side="right")
        assert merged.texts == best[:fitting][::-1]


def test_an_interrupted_preparation_keeps_its_work(prepare, monkeypatch, tmp_path, small_pieces):
    (tmp_path / "text.txt").write_text(corpus_text(300), encoding="utf-8")
    settings, out = (
        CorpusSettings(source=str(tmp_path / "text.txt")),
        storage.path(tmp_path / "out"),
    )
    whole = preparation.prepare(settings, None, storage.path(tmp_path / "whole"), Workers(1))
    write, written = store.write_file, []

    def die_once_at_item_four(folder, number, parts):
        if folder.name == preparation.WORK_FOLDER:
            written.append(number)
            if written == [0, 1, 2, 3, 4]:
                raise KeyboardInterrupt
        return write(folder, number, parts)

    monkeypatch.setattr(store, "write_file", die_once_at_item_four)
    with pytest.raises(KeyboardInterrupt):
        preparation.prepare(settings, None, out, Workers(1))
    with pytest.raises(InputError, match="did not finish"):
        Store.open(out)
    assert contents(preparation.prepare(settings, None, out, Workers(1)).folder) == contents(
        whole.folder
    )
    assert written[:7] == [0, 1, 2, 3, 4, 4, 5]


def test_a_work_item_that_is_retried_does_no_harm(prepare, toy, tmp_path, small_pieces):
    def careless_cluster(job, items):
        """Backwards, each twice at once, and again after losing what it remembered."""
        with futures.ThreadPoolExecutor(2) as pool:
            list(
                pool.map(
                    lambda item: copy.deepcopy(job)(item), [x for x in items[::-1] for x in (x, x)]
                )
            )
        for record in tmp_path.glob("retried/**/*00001.json"):
            record.unlink()
        list(map(job, items))

    once = prepare(corpus_text(300))
    all_rows(once, 32)
    settings = CorpusSettings(source=str(tmp_path / "text.txt"), seq_len=32)
    out, workers = storage.path(tmp_path / "retried"), Workers(cluster=careless_cluster)
    open_corpus(settings, (), load_tokenizer(toy.vocabulary), out, workers=workers)
    assert contents(out) == contents(once.folder)


def test_beam_and_the_local_path_write_the_same_bytes(toy, tmp_path, monkeypatch, capsys):
    pytest.importorskip("apache_beam", reason="Apache Beam is not installed")
    monkeypatch.setattr(spans, "SMALLEST_ITEM", 4000)
    (tmp_path / "text.txt").write_text(corpus_text(300), encoding="utf-8")
    config = toy.config(data__source=tmp_path / "text.txt")
    with monkeypatch.context() as patch:  # So the work can only have been done in Beam's workers
        patch.setattr(store, "write_file", None)
        run("prepare", *config, f"--out={tmp_path}/beam", "--beam=--direct_num_workers=2")
    assert capsys.readouterr().err.count("work items on Beam") == 3
    monkeypatch.undo()
    run("prepare", *config, f"--out={tmp_path}/local")
    assert contents(tmp_path / "beam") == contents(tmp_path / "local")


def test_its_own_output_and_a_raw_corpus_json_do_not_confuse_it(toy, tmp_path, capsys):
    (tmp_path / "corpus.json").write_text(json.dumps([{"text": "The cat."}, {"text": "A dog."}]))
    for source, out in ((tmp_path, "a"), (tmp_path, "a"), (f"{tmp_path}/**", "b")):
        printed = run("prepare", *toy.config(data__source=source), f"--out={tmp_path / out}")
        assert printed.startswith("2 documents")
    assert "is read as json; took 'text'. It starts with 'The cat.'" in capsys.readouterr().err


def test_text_is_held_out_by_document(prepare):
    corpus = prepare(
        corpus_text(200) + "\n" + corpus_text(200), eval_fraction=0.2, deduplicate="none"
    )

    def documents(split):
        flagged = tokens(corpus, [split])
        return [part.tobytes() for part in np.split(flagged, np.flatnonzero(flagged & store.FIRST))]

    train, held_out = documents("train")[1:], documents("eval")[1:]
    assert len(train) + len(held_out) == 400
    assert 50 < len(held_out) < 110
    assert not set(train) & set(held_out)


@pytest.mark.parametrize("separator", ["\n", "\n\n"])
def test_no_text_is_lost_with_or_without_blank_lines(prepare, separator):
    lines = [line for line in corpus_text(100).split("\n") if line]
    corpus = prepare(separator.join(lines), deduplicate="none")
    expected = [token for line in lines for token in corpus.tokenizer().encode(line)[1:-1]]
    rows = all_rows(corpus, 16)
    assert sorted(rows[rows & store.TEXT > 0] & store.ID_MASK) == sorted(expected)


def test_examples_are_consecutive_sentences_of_one_document(prepare):
    text = corpus_text(60)
    corpus = prepare(text)
    tokenizer = corpus.tokenizer()
    documents = ["".join(tokenizer.pieces(tokenizer.encode(each))) for each in text.split("\n\n")]
    rows = all_rows(corpus, 48).ravel()
    rows = rows[rows != tokenizer.pad_id]
    pairs = 0
    for example in np.split(rows, np.flatnonzero(rows & store.FIRST)[1:]):
        spelt = "".join(tokenizer.pieces(example & store.ID_MASK))
        *parts, rest = spelt.removeprefix("[CLS]").split("[SEP]")
        assert not rest and len(parts) in (1, 2) and all(part[-1] in ".。" for part in parts)
        assert any("".join(parts) in document for document in documents)
        first_sep = np.argmax(example & store.ID_MASK == tokenizer.sep_id)
        assert np.array_equal(example & store.SECOND > 0, np.arange(len(example)) > first_sep)
        pairs += len(parts) == 2
    assert pairs > 20


@pytest.mark.parametrize("unit", ["语言模型", "a"])
def test_one_endless_line_takes_bounded_memory(toy, tmp_path, monkeypatch, unit):
    monkeypatch.setattr(tokenizing, "CHUNK_BYTES", 100_000)
    monkeypatch.setattr(tokenizing, "BLOCK_TOKENS", 30_000)
    tokenizer, peaks = load_tokenizer(toy.vocabulary), []
    for characters in (1000, 400_000, 1_600_000):  # The first fills the caches.
        (tmp_path / "line.txt").write_text(unit * (characters // len(unit)), encoding="utf-8")
        settings = CorpusSettings(
            source=str(tmp_path / "line.txt"), max_unk_rate=1, deduplicate="none"
        )
        tracemalloc.start()
        corpus = preparation.prepare(
            settings, tokenizer, storage.path(tmp_path / str(characters)), Workers(1)
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
    if unit != "a":
        assert np.count_nonzero(all_rows(corpus, 512) & store.TEXT) == characters


def test_many_unknown_tokens_stop_the_preparation(prepare):
    with pytest.raises(InputError, match=r"100.0% of the tokens are \[UNK\].*another language"):
        prepare("Это русский текст")
    assert "100.00% [UNK]" in prepare("Это русский текст", max_unk_rate=1).summary()


def test_a_store_refuses_another_tokenizer_text_or_version(prepare, tmp_path):
    corpus = prepare(corpus_text())
    other = load_tokenizer(write_vocabulary(tmp_path / "other.txt", reverse=True))
    assert other.size == corpus.tokenizer().size
    with pytest.raises(InputError, match=r"another tokenizer \(fingerprint"):
        open_corpus(
            CorpusSettings(source=str(corpus.folder)), (), other, storage.path(tmp_path / "x")
        )
    assert prepare(corpus_text()).fingerprint == corpus.fingerprint  # Written anew, but the same
    with pytest.raises(InputError, match="another corpus"):
        prepare(corpus_text(seed=1))
    storage.write_json(corpus.folder / store.MANIFEST, corpus.manifest | {"format_version": 99})
    with pytest.raises(InputError, match="Upgrade pert_jax"):
        Store.open(corpus.folder)


def test_a_damaged_block_is_noticed(prepare):
    corpus = prepare(corpus_text())
    os.truncate(corpus.folder / "tokens/00000.bin", 40)
    with pytest.raises(InputError, match="missing or damaged"):
        all_rows(corpus, 32)


def test_batches_are_a_function_of_seed_and_step(prepare, monkeypatch, small_pieces):
    monkeypatch.setattr("pert_jax.data.sequences._BLOCKS_PER_WINDOW", 3)
    corpus = prepare(corpus_text(100))
    rows = packing.open_sequences(corpus, 32, corpus.folder, "train")
    stream = next(rows.batches(5, 3 * len(rows)))
    epochs = [[row.tobytes() for row in epoch] for epoch in np.split(stream, 3)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
    for step in range(0, len(stream) // 7, 5):
        assert np.array_equal(next(rows.batches(5, 7, step)), stream[7 * step : 7 * step + 7])
    assert not np.array_equal(next(rows.batches(6, 7)), stream[:7])

    reads, read = [], store.Blocks.read
    monkeypatch.setattr(store.Blocks, "read", lambda *both: reads.append(1) or read(*both))
    next(rows.batches(5, 7, 1_000_000))
    assert len(reads) <= 9  # Resuming late reads no more than resuming early.


@pytest.mark.parametrize(("language", "name"), [("zh", "chinese"), ("en", "uncased")])
def test_wikipedia_packs_with_little_padding(shared_data, tmp_path, language, name):
    tokenizer = load_tokenizer(shared_data / f"vocab/bert-base-{name}/vocab.txt")
    first_file = min((shared_data / "corpus" / language).iterdir())
    settings = dataclasses.replace(CorpusSettings(), source=str(first_file))
    corpus = preparation.prepare(settings, tokenizer, storage.path(tmp_path), Workers(1))
    assert np.mean(all_rows(corpus, 512) == tokenizer.pad_id) < 0.03


def test_the_command_works_in_the_c_locale(toy, tmp_path):
    arguments = ["prepare", *toy.config(), f"--out={tmp_path / 'c'}"]
    output = Process(
        tmp_path / "log", *arguments, LC_ALL="C", PYTHONCOERCECLOCALE="0", launcher=FRESH
    ).expect()
    assert "40 documents" in output and "0.00% [UNK]" in output and "tokens per word" in output
    run("prepare", *toy.config(), f"--out={tmp_path / 'utf8'}")
    first, second = (json.loads((tmp_path / d / store.MANIFEST).read_text()) for d in ("c", "utf8"))
    assert first["fingerprint"] == second["fingerprint"]


def test_an_interrupted_beam_job_is_cancelled():
    pytest.importorskip("apache_beam", reason="Apache Beam is not installed")
    running = mock.Mock(state="RUNNING", **{"wait_until_finish.side_effect": KeyboardInterrupt})
    with pytest.raises(KeyboardInterrupt):
        _finish_or_cancel(running)
    running.cancel.assert_called_once()
