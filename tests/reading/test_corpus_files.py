"""A corpus as people really save it reads the same as a clean one, or is refused with the cause."""

import gzip
import json
import random
import shlex
import tracemalloc

import corpus_formats
import pytest
from toy_runs import INPUTS, ROOT

from pert_jax.errors import InputError
from pert_jax.finetuning.task import read_examples
from pert_jax.finetuning.tasks import TASKS
from pert_jax.reading import lines, spans
from pert_jax.reading.documents import Corpus
from pert_jax.reading.tfds import records as tfds_records
from pert_jax.runtime import tensorflow
from pert_jax.settings.finetuning import TaskOptions

DOCUMENTS = ["今天天氣很好。\n他在北京工作。", "The cat sat.\nIt left."]
TEXT = "\n\n".join(DOCUMENTS) + "\n"
JSON_LINES = "".join(json.dumps({"text": each}) + "\n" for each in DOCUMENTS)


def read(folder, content, name="corpus.txt", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(Corpus(str(folder / name), **options))


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "plain.txt": TEXT,
        "mark.txt": TEXT.encode("utf-8-sig"),
        "windows.txt": TEXT.replace("\n", "\r\n"),
        "old-mac.txt": TEXT.replace("\n", "\r"),
        "notepad.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
        "no-line-end.txt": TEXT.rstrip(),
        "spaced.txt": TEXT.replace("\n\n", " \n \t\n\n"),
        "text.gz": gzip.compress(TEXT.encode()),
        "records.jsonl": JSON_LINES,
        "records.jsonl.gz": gzip.compress(JSON_LINES.encode("utf-8-sig")),
        "wiki_00": JSON_LINES,
    }.items(),
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_saved_forms_read_alike(tmp_path, name, content):
    assert read(tmp_path, content, name) == DOCUMENTS


def test_invisible_lines_are_dropped_and_counted(tmp_path):
    (tmp_path / "a.txt").write_text(
        "one\n\u200b\n\u200d\n\u3000\n\t\n\x7f\ntwo\n", encoding="utf-8"
    )
    corpus = Corpus(str(tmp_path / "a.txt"))
    assert "\n".join(corpus) == "one\ntwo"
    assert corpus.dropped_lines == 5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "holds no text"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: no field 'text'; it has body"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": 3}\n', "line 1: 'text' is not a string"),
        ("a.json", '["a"]', "item 1: expected an object"),
        ("a.csv", "id,body\n1,a\n", "line 1: no column 'text' in 'id,body'"),
        ("a.dat", "Some text", "no suffix that names a format. Set --config.data.format"),
        ("a.txt", "<!DOCTYPE html>\n<p>Text", "XML or HTML"),
        ("a.parquet", "version https://git-lfs", "not a whole Parquet file.*git lfs pull"),
        ("a.arrow", "Some text", "not a whole Arrow file"),
        ("wiki_00", '<doc id="1">\nText', "cut short"),
        (
            "a.jsonl",
            '{"text": "a"}\n{"x": ' + "[" * 101 + "]" * 101 + "}",
            "line 2: .*limit of 100",
        ),
        ("a.jsonl", '{"x": ' + "[" * 110_000 + "]" * 110_000 + "}", "line 1: .*limit of 100"),
        ("a.jsonl", '{"x": ' + "1" * 5000 + "}", "line 1: .*more digits than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_bad_files_name_their_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, name)


def test_folders_and_globs(tmp_path):
    for name in ("b/2.txt", "a [1].txt", ".hidden", "c.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert list(Corpus(str(tmp_path))) == ["a [1].txt", "b/2.txt", "c.md"]
    assert list(Corpus(f"{tmp_path}/**/*.txt")) == ["a [1].txt", "b/2.txt"]
    assert list(Corpus(f"{tmp_path}/a [1].txt")) == ["a [1].txt"]
    with pytest.raises(InputError, match="matches no file"):
        list(Corpus(f"{tmp_path}/*.jsonl"))


def test_the_shared_samples_are_read_or_refused():
    def documents(name, **options):
        return list(Corpus(str(INPUTS / "corpus" / name), **options))

    assert documents("wiki_00")[3:] == ["owl\nThe owl lives near the river.\nIt sleeps at noon."]
    assert documents("export.csv") == ["The river, north.", "It floods."]
    assert documents("array_corpus.json", text_field="content")[2:] == [
        "The hen lives near the river."
    ]
    assert documents("part-00000") == ["语言模型很有用。"] * 3
    for name, message in (("novel.xml", "XML or HTML"), ("lfs_pointer.txt", "git lfs pull")):
        with pytest.raises(InputError, match=message):
            documents(name)
        assert documents(name, format="text")


@pytest.mark.parametrize("name", ["a.txt.gz", "a.jsonl.gz", "a.csv.gz"])
def test_an_endless_line_is_refused_with_little_work_and_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(lines, "LONGEST_LINE", 3_000_000)
    (tmp_path / name).write_bytes(gzip.compress(b"{" + b"a" * 1_000_000) * 4000)
    seen = []
    tracemalloc.start()
    with pytest.raises(InputError, match="line 1: it is longer than the limit of 3,000,000"):
        seen.extend(map(len, Corpus(str(tmp_path / name))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(seen) <= 1_100_000 and peak < 20e6


@pytest.mark.parametrize("name", corpus_formats.NAMES)
def test_random_documents_come_back_from_every_format(tmp_path, monkeypatch, name):
    monkeypatch.setattr(spans, "SMALLEST_ITEM", 300)
    rng, letters = random.Random(name), [*"ab,;|\"'\\{[<語é😀", " ", "\t", "text", "\u2028"]

    def line():
        return "x" + "".join(rng.choices(letters, k=rng.randint(0, 12))) + rng.choice('x",')

    documents = ["\n".join(line() for _ in range(rng.randint(1, 3))) for _ in range(100)]
    corpus = Corpus(str(corpus_formats.write(tmp_path / name, documents)))
    assert list(corpus) == documents
    assert [each for item in spans.work_items(corpus) for each in corpus.read(item)] == documents


def test_a_fault_in_a_later_span_names_its_line_in_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "SMALLEST_ITEM", 100)
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 50 + "{\n")
    corpus = Corpus(str(tmp_path / "a.jsonl"))
    with pytest.raises(InputError, match="line 51: not valid JSON"):
        list(corpus.read(spans.work_items(corpus)[-1]))


def test_a_data_sets_folder_gives_its_training_files_and_lists_the_rest(tmp_path):
    for split in ("train", "test"):
        corpus_formats.write(tmp_path / f"data/{split}-00000-of-00001.parquet", [split])
    for name in ("README.md", "_SUCCESS", "dataset_info.json", "cover.jpg", ".gitattributes"):
        (tmp_path / name).write_bytes(b"\xff")
    corpus = Corpus(str(tmp_path))
    assert list(corpus) == list(Corpus(f"{tmp_path}/**")) == ["train"]
    assert corpus.understood("train").endswith(
        "is read as parquet; took 'text'; left 'id'; skipped README.md, _SUCCESS, cover.jpg, "
        "test-00000-of-00001.parquet, dataset_info.json. It starts with 'train'."
    )


def test_a_folder_of_markdown_is_a_corpus(tmp_path):
    for name in ("README.md", "guide.md"):
        (tmp_path / name).write_text(name)
    assert list(Corpus(str(tmp_path))) == ["README.md", "guide.md"]


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_a_real_tensorflow_data_set(tmp_path, monkeypatch, file_format):
    tensorflow.load()
    import tensorflow_datasets as tfds

    records = [
        {"text": text, "label": label, "tags": [1, 0]} for label, text in enumerate(DOCUMENTS)
    ]
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        name="two_texts",
        version="1.0.0",
        features=tfds.features.FeaturesDict(
            {
                "text": tfds.features.Text(),
                "label": tfds.features.ClassLabel(names=["zh", "en"]),
                "tags": tfds.features.Sequence(tfds.features.ClassLabel(names=["O", "B-X"])),
            }
        ),
        split_datasets={"train": list(enumerate(records)), "validation": [(0, records[1])]},
        data_dir=tmp_path,
        file_format=file_format,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
    )
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))  # Set by TFDS_DATA_DIR
    for source in ("tfds:two_texts", f"tfds:{builder.data_dir}"):
        assert sorted(Corpus(source)) == sorted(DOCUMENTS)
    (example,) = read_examples(TASKS["classify"], "tfds:two_texts", TaskOptions(), "eval")
    assert (example.text, example.label) == (DOCUMENTS[1], "en")
    assert next(tfds_records("tfds:two_texts"))[1]["tags"] == ["B-X", "O"]
    with pytest.raises(InputError, match="no split 'test'"):
        list(Corpus("tfds:two_texts@test"))
    with pytest.raises(InputError, match="cannot open 'no_such_set'"):
        list(Corpus("tfds:no_such_set"))


def test_the_documented_tfds_set_can_be_built(tmp_path, monkeypatch):
    page = (ROOT / "docs/corpus.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(page.split("```python")[1].partition("```")[0], {})
    assert sorted(Corpus("tfds:sets/notes/1.0.0")) == ["Another.", "One document."]


@pytest.mark.parametrize("above", ["A report,,", "sep=,", "# Exported today"])
def test_lines_above_a_tables_header_are_not_text(tmp_path, above):
    (tmp_path / "a.csv").write_text(f"{above}\nid,text,url\n1,One.,x\n2,Two.,y\n")
    assert list(Corpus(str(tmp_path / "a.csv"))) == ["One.", "Two."]


def advised(source):
    """The flag that a refusal gives, as a shell would pass it on."""
    with pytest.raises(InputError) as refusal:
        list(Corpus(str(source)))
    return shlex.split(str(refusal.value).rpartition(" ")[2].removesuffix("."))[0]


def test_the_advised_field_reads_the_paragraphs_of_mnbvc():
    file = INPUTS / "corpus/mnbvc_paragraphs.jsonl"
    assert list(Corpus(str(file), text_field=advised(file))) == [
        "渡船在清晨出发。\n港口下了一天的雨。",
        "市场里有热面包。\n花园在冬天关门。",
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {"hash": "f" * 64, "body": "It rained.\nWe left."},
        {"id": "a", "page": {"title": "Rain", "body": "It rained.\nWe left."}},
        {"text": ["It rained.", "We left."]},
        {"turns": [{"who": "a", "said": "It rained."}, {"who": "b", "said": "We left."}]},
    ],
)
def test_the_advised_field_reads_nested_text(tmp_path, name, record):
    file = corpus_formats.write_records(tmp_path / name, [record])
    assert list(Corpus(str(file), text_field=advised(file))) == ["It rained.\nWe left."]


def test_the_advised_folder_leaves_out_files_with_no_text(tmp_path):
    source = advised(INPUTS / "corpus/dolma_layout").removeprefix("--config.data.source=")
    assert list(Corpus(source)) == ["The ferry left at dawn.", "Rain fell on the harbour."]
    (tmp_path / "part.jsonl").write_text(JSON_LINES)
    (tmp_path / "stats.json").write_text('{"documents": 2}')
    with pytest.raises(InputError, match="part.jsonl does hold text.* a glob"):
        list(Corpus(str(tmp_path)))
