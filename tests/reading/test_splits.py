"""Each key takes its own split of a table, a folder or a BEIR folder."""

import json
from pathlib import Path

import pandas
import pytest

from pert_jax.errors import InputError
from pert_jax.finetuning import task_files
from pert_jax.finetuning.splits import find_dev_split
from pert_jax.finetuning.task import read_examples
from pert_jax.finetuning.task_files import DevSource
from pert_jax.finetuning.tasks import TASKS
from pert_jax.reading.splits import NoSplit
from pert_jax.settings.finetuning import TaskOptions

INPUTS = Path(__file__).parents[1] / "inputs"
ROWS = {
    "classify": lambda word: {"text": word, "label": "a"},
    "regress": lambda word: {"sentence1": word, "sentence2": "b", "score": 1.5},
    "multilabel": lambda word: {"text": word, "labels": "a;b"},
    "ner": lambda word: {"tokens": [word, "b"], "tags": ["B-PER", "O"]},
    "qa": lambda word: {"question": "who", "context": word, "answer": word},
    "word_order": lambda word: {"wrong": f"{word} b a", "corrected": f"{word} a b"},
    "embed": lambda word: {"query": word, "document": "b"},
}
WRITERS = {
    "a.csv": lambda frame, file: frame.to_csv(file, index=False),
    "a.tsv": lambda frame, file: frame.to_csv(file, sep="\t", index=False),
    "a.jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "a.parquet": lambda frame, file: frame.to_parquet(file),
}


def words(task, source, split="eval", **options):
    examples = read_examples(TASKS[task], source, TaskOptions(**options), split)
    return [TASKS[task].text_of(each).split()[0] for each in examples]


def by_key(task, source):
    keys = ((str, "train"), (DevSource, "eval"), (task_files.TestSource, "eval"))
    return [words(task, mark(source), split) for mark, split in keys]


def dev_split(source):
    return find_dev_split(str(source), TaskOptions())


def table(folder, marks, task="classify", name="a.csv", column="split"):
    rows = [ROWS[task](f"w{n}") | {column: mark} for n, mark in enumerate(marks)]
    WRITERS[name](pandas.DataFrame(rows), folder / name)
    return str(folder / name)


def test_the_sample_has_four_training_rows():
    assert list(map(len, by_key("regress", INPUTS / "regress/split_column.tsv"))) == [4, 2, 2]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("task", ROWS)
def test_a_split_column_gives_each_key_its_rows(tmp_path, task, name):
    file = table(tmp_path, ["TEST", "train", "val", "Train", "test"], task, name, "Subset")
    assert by_key(task, file) == [["w1", "w3"], ["w2"], ["w0", "w4"]]
    assert dev_split(file) == "present"
    if task != "embed":
        assert len(words(task, file, "predict")) == 5


def test_a_column_of_nothing_but_splits_needs_no_usual_name(tmp_path):
    file = table(tmp_path, ["train", "dev", "test"], column="stage")
    assert by_key("classify", file) == [["w0"], ["w1"], ["w2"]] and dev_split(file) == "present"
    file = table(tmp_path, ["train", "bus", "test"], column="topic")
    assert len(words("classify", file, "train")) == 3
    (tmp_path / "a.tsv").write_text("train\tw0\ta\ndev\tw1\ta\n")
    numbered = {"text_column": "2", "label_column": "3"}
    assert words("classify", str(tmp_path / "a.tsv"), "train", **numbered) == ["w0"]


def test_a_table_of_words_has_a_split_column_too(tmp_path):
    rows = ["1,Ann,B-PER,train", "1,ran,O,train", "2,Bo,B-PER,dev", "3,Cy,B-PER,test"]
    (tmp_path / "a.csv").write_text("\n".join(["sentence_id,word,tag,split", *rows]))
    assert by_key("ner", tmp_path / "a.csv") == [["Ann"], ["Bo"], ["Cy"]]
    assert dev_split(tmp_path / "a.csv") == "present"


@pytest.mark.parametrize("marks", [["test", "test"], ["0", "1"], ["news", "web"]])
def test_a_column_that_divides_nothing_leaves_every_row(tmp_path, marks):
    file = table(tmp_path, marks)
    assert by_key("classify", file) == [["w0", "w1"]] * 3
    assert dev_split(file) == "undivided"


def test_an_unknown_split_is_refused_and_a_column_of_labels_is_not_one_of_splits(tmp_path):
    file = table(tmp_path, ["train", "test", "holdout"])
    with pytest.raises(InputError, match="line 4: .*'holdout' is not one"):
        words("classify", file, "train")
    assert words("classify", file, "train", label_column="split") == ["w0", "w1", "w2"]


def folder_of(folder, *names, task="classify"):
    for name in names:
        (folder / f"{name}.jsonl").write_text(json.dumps(ROWS[task](name)))
    return str(folder)


def beir(folder):
    (folder / "qrels").mkdir()
    for name in ("queries", "corpus"):
        rows = (json.dumps({"_id": x, "text": x}) for x in ("w0", "w1"))
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    for name, key in (("train", "w0"), ("test", "w1")):
        (folder / f"qrels/{name}.tsv").write_text(f"query-id\tcorpus-id\tscore\n{key}\t{key}\t1\n")
    return str(folder)


@pytest.mark.parametrize(
    ("task", "make", "scored"),
    [
        ("classify", lambda home: table(home, ["train", "test"]), "w1"),
        ("classify", lambda home: folder_of(home, "train", "test"), "test"),
        ("classify", lambda home: folder_of(home, "data", "test"), "test"),
        ("word_order", lambda home: folder_of(home, "train", "test", task="word_order"), "test"),
        ("embed", beir, "w1"),
    ],
)
def test_test_is_never_dev_but_can_be_scored(tmp_path, task, make, scored):
    source = make(tmp_path)
    with pytest.raises(NoSplit, match="has no dev split"):
        words(task, DevSource(source))
    assert dev_split(source) == "missing"
    assert words(task, source)[0] == scored and scored not in words(task, source, "train")


def test_a_folder_of_test_rows_is_not_trained_on(tmp_path):
    with pytest.raises(NoSplit, match="has no train split"):
        words("classify", folder_of(tmp_path, "test"), "train")


def test_a_folder_has_a_dev_split_and_one_of_its_files_has_none(tmp_path):
    assert dev_split(folder_of(tmp_path, "train", "dev")) == "present"
    assert dev_split(tmp_path / "dev.jsonl") == "undivided"


def test_word_order_keeps_the_splits_of_plain_text_apart(tmp_path):
    for name in ("train", "dev", "test"):
        (tmp_path / f"{name}.txt").write_text(f"{name}, and then some more words to swap.\n")
    found = by_key("word_order", tmp_path)
    assert found == [["train,"], ["dev,"], ["test,"]]
