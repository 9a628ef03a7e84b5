import random
import sys

import pytest
import tokenizers
from task_helpers import every_tokenizer, predict_gold, read, task_for, tokenizer

from pert_jax.errors import InputError
from pert_jax.finetuning.task import read_examples
from pert_jax.finetuning.tasks import TASKS
from pert_jax.finetuning.text_files import Text
from pert_jax.settings.finetuning import TaskOptions

ROWS = [Text('He said "no", twice', None, "NA"), Text("café 好", None, "01")]
CSV = 'text,label\n"He said ""no"", twice",NA\ncafé 好,01\n'
TSV = 'text\tlabel\nHe said "no", twice\tNA\ncafé 好\t01\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.txt", CSV),
        ("a.csv", "Reviews, 2024\n\n" + CSV + ",\n"),
        ("a.csv", CSV.replace("\n", ",\r\n").encode("utf-8-sig")),
        ("a.csv", 'sep=;\nText;LABEL \n"He said ""no"", twice";NA\ncafé 好; 01\n'),
        ("a.csv", CSV.replace("café", "text,label\ncafé")),
        ("a.tsv", TSV),
        ("a.txt", TSV.encode("utf-16")),
        ("a.tsv", 'text\tlabel\n"He said ""no"", twice"\tNA\ncafé 好\t01'),
        ("a.jsonl", [{"Sentence": row.text, "label": row.label} for row in ROWS]),
        (
            "a.json",
            '[\n{"text": "He said \\"no\\", twice", "label": "NA"},\n'
            '{"text": "café 好", "label": "01"}]',
        ),
    ],
)
def test_every_way_of_saving_reads_alike(tmp_path, name, content):
    assert read(tmp_path, "classify", name, content) == ROWS


def test_bare_quotes_merge_no_rows(tmp_path):
    content = '\ufeffQuality\t#1 String\t#2 String\n1\ta\t"b\n0\tc\td"\n1\t"e" f\tg\n'
    expected = [Text("a", '"b', "1"), Text("c", 'd"', "0"), Text('"e" f', "g", "1")]
    assert read(tmp_path, "classify", "a.tsv", content) == expected


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_quoted_cell_may_span_lines(tmp_path, name):
    content = 'text,label\n"a\nb",x\nc,y\n'.replace(",", "," if name == "a.csv" else "\t")
    assert [e.text for e in read(tmp_path, "classify", name, content)] == ["a\nb", "c"]


def test_columns_by_name_or_number(tmp_path):
    options = {"text_column": "q", "pair_column": "r", "label_column": "y"}
    assert read(tmp_path, "classify", "a.csv", "y,r,q\n1,b,a", **options) == [Text("a", "b", "1")]
    options = {"text_column": "2", "label_column": "1"}
    assert read(tmp_path, "classify", "a.txt", "x\ta\ny\tb", **options)[0] == Text("a", None, "x")


def test_a_stored_column_name_does_not_bind_new_input(tmp_path):
    for name, content in [("a.csv", "text\nfine\n"), ("a.txt", "fine\n")]:
        found = read(tmp_path, "classify", name, content, "predict", text_column="body")
        assert found == [Text("fine")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "text\tlabel\na\t1\nb\n", "a.tsv, line 3: 1 cells"),
        ("a.csv", "text,label\na, b,1\n", "a.csv, line 2: 3 cells"),
        ("a.csv", 'text,label\na,1\n"b,0\nc,1\n', "a.csv, line 3: a quoted cell"),
        ("a.csv", "good,1\nbad,0\n", "a.csv, line 1: no known column"),
        ("a.csv", "text,stars\na,1\n", "line 2: no column.*data.label_column"),
        ("a.csv", "text,label,Label\na,1,2\n", "line 1: two columns"),
        ("a.csv", "", "a.csv is empty"),
        ("a.jsonl", [{"text": "a", "label": 1}, {"text": None}], "line 2: 'text' is null"),
        ("a.jsonl", [{"text": "a", "label": [1, 2]}], "line 1: it has 2 labels"),
        ("a.jsonl", '{"text": "a"\n{"text": "b"}\n', "line 1: not valid JSON"),
    ],
)
def test_malformed_files_name_the_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "classify", name, content, "train")


def test_unlabelled_rows_are_counted_and_predicted(tmp_path, capsys):
    rows = [{"sentence1": "a", "sentence2": "b", "label": label} for label in ("x", "-", 0, None)]
    examples = read(tmp_path, "classify", "a.json", rows)
    assert "2 of 4 rows have no label" in capsys.readouterr().err
    task = task_for("classify", examples)
    assert task.labels == ("x", "0")
    assert [each.example for each in task.training_features(examples)] == [0, 2]
    predictions = predict_gold(task, examples)
    assert len(predictions) == 4
    assert task.score(examples, predictions)["accuracy"] == 1
    assert task.score(examples[1:2], predictions[1:2]) == {}


def test_empty_texts_and_labels_spelt_alike_are_announced(tmp_path, capsys):
    examples = read(tmp_path, "classify", "a.csv", "text,label\n,pos\nb,Pos.\nc,neg\n", "train")
    assert TASKS["classify"].find_labels(examples, ()) == ("Pos.", "neg")
    said = capsys.readouterr().err
    assert "1 of 3 rows have an empty text" in said and "'pos' is 'Pos.'" in said


def test_minus_is_a_class_beside_plus(tmp_path):
    examples = read(tmp_path, "classify", "a.csv", "text,label\na,+\nb,-\n")
    assert TASKS["classify"].find_labels(examples, ()) == ("+", "-")


def test_raw_lines_from_stdin_stay_in_step(tmp_path, monkeypatch):
    lines = ["text, please", "", 'a "quote', "label"]
    (tmp_path / "piped").write_text("\n".join(lines))
    with open(tmp_path / "piped") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        examples = read_examples(TASKS["classify"], "-", TaskOptions(), "predict")
    assert list(examples) == [Text(line) for line in lines]


def test_a_data_set_is_read_from_the_split_that_fits(monkeypatch):
    def records(source, default_split):
        return [("record 1", {"idx": 0, "sentence": default_split, "label": "positive"})]

    monkeypatch.setattr("pert_jax.reading.tfds.records", records)
    for split, text in [("train", "train"), ("eval", "validation")]:
        found = read_examples(TASKS["classify"], "tfds:glue/sst2", TaskOptions(), split)
        assert found == [Text(text, None, "positive")]


@every_tokenizer
def test_truncation_matches_the_tokenizers_library(kind, capsys):
    reference = tokenizers.Tokenizer.from_str(tokenizer(kind).pipeline.to_str())
    reference.enable_truncation(16)
    sizes = [0, 2, 6, 7, 9, 13]
    examples = [Text("北" * a, "京" * b) for a in sizes for b in sizes] + [Text("北" * 30)]
    task = task_for("classify", [], kind, 16, ("a", "b"))
    features = task.features(examples)
    task.say_truncated("", "")
    for example, feature in zip(examples, features, strict=True):
        expected = reference.encode(example.text, example.pair)
        assert feature.input_ids.tolist() == expected.ids
        assert feature.type_ids.tolist() == expected.type_ids
    assert "texts are longer than 16 tokens" in capsys.readouterr().err


@every_tokenizer
def test_texts_that_are_all_empty_keep_their_frames(kind):
    features = task_for("classify", [], kind, 16, ("a", "b")).features([Text(""), Text("", "")])
    cls, sep = tokenizer(kind).cls_id, tokenizer(kind).sep_id
    pair = [cls, *[sep] * (3 if kind == "roberta" else 2)]
    assert [each.input_ids.tolist() for each in features] == [[cls, sep], pair]


@every_tokenizer
def test_spaces_around_a_text_stay_with_that_text(kind):
    texts = ["a cat ", "a", "  the cat", " ", "cat\t", "北京\u3000", "a  cat  ", "cat"]
    features = task_for("classify", [], kind, 32, ("a", "b")).features(list(map(Text, texts)))
    assert [x.input_ids.tolist() for x in features] == [
        list(tokenizer(kind).encode(x)) for x in texts
    ]


def test_foreign_and_unseen_labels(capsys):
    examples = [Text("a", None, "1"), Text("b", None, "new")]
    task = task_for("classify", [], labels=("LABEL_0", "LABEL_1"))
    predictions = [{"label": "LABEL_1"}] * 2
    assert task.score(examples, predictions)["accuracy"] == 0.5
    assert "['new']" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:A single label")
def test_scores_equal_scikit_learns():
    metrics = pytest.importorskip("sklearn.metrics")
    rng, task = random.Random(0), task_for("classify", [], labels=tuple("abcd"))
    for _ in range(50):
        count = rng.randint(1, 30)
        gold, ours = (rng.choices("abcde"[: rng.randint(1, most)], k=count) for most in (5, 4))
        scores = task.score([Text("", None, g) for g in gold], [{"label": p} for p in ours])
        expected = {
            "accuracy": metrics.accuracy_score(gold, ours),
            "f1": metrics.f1_score(gold, ours, average="macro", zero_division=0),
            "matthews": metrics.matthews_corrcoef(gold, ours),
        }
        labels = sorted({*gold, *ours})
        by_class = metrics.precision_recall_fscore_support(gold, ours, zero_division=0)
        for name, values in zip(("precision", "recall", "f1"), by_class, strict=False):
            expected |= {f"{name}/{k}": value for k, value in zip(labels, values, strict=True)}
        assert scores == pytest.approx(expected)
        counts = task.confusion([Text("", None, g) for g in gold], [{"label": p} for p in ours])
        matrix = [[counts.get(a, {}).get(b, 0) for b in labels] for a in labels]
        assert matrix == metrics.confusion_matrix(gold, ours).tolist()
