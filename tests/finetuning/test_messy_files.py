"""Task files as people really save them."""

import csv
import decimal
import json
import random
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
from task_helpers import read

from pert_jax.errors import InputError
from pert_jax.finetuning.splits import Splits
from pert_jax.finetuning.task import read_examples
from pert_jax.finetuning.task_files import TestSource as AsTest
from pert_jax.finetuning.tasks import TASKS
from pert_jax.settings.finetuning import TaskFiles, TaskOptions

INPUTS = Path(__file__).parents[1] / "inputs"
WORDS = ["sum", "total", "it's", 'said "no"', "a,b", "x;y", "北京", "NA", "1", "café", "|", "O"]


def sample(name, split="train", **options):
    task = TASKS[name.partition("/")[0]]
    return list(read_examples(task, str(INPUTS / name), TaskOptions(**options), split))


def labels(examples):
    return [example.label for example in examples]


def entities(examples):
    return [(x.sentence.words, list(x.entities)) for x in examples]


FOOD = [("food",), ("noise", "price"), (), ("food", "price"), ("noise",), ("food", "noise")]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("regress/category_and_score.csv", {}, [0.5, 4.5]),
        ("multilabel/chinese_comma.csv", {}, [("x", "y"), ("x",), ("y", "z"), ()]),
        ("multilabel/flag_columns.csv", {"label_column": "food, Noise,price"}, FOOD),
        ("multilabel/fasttext_labels.txt", {}, [FOOD[n] for n in (0, 1, 3, 4)]),
        ("classify/nan_label.jsonl", {}, ["1.0", "0.0", None]),
        ("classify/last_row_sum.csv", {}, ["0", "0", "1", "1"]),
    ],
)
def test_a_sample_gives_its_labels(name, options, expected):
    assert labels(sample(name, **options)) == expected


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("regress/decimal_commas.csv", {"text_column": "1", "label_column": "2"}, "'3,5' is not"),
        ("regress/all_blank.csv", {}, "every score is empty"),
        ("regress/scores_all_minus_one.jsonl", {}, "every score is empty"),
        ("multilabel/flags_no_commas.csv", {}, "flags"),
        ("multilabel/two_flags.jsonl", {}, "flags"),
        ("multilabel/flag_columns.csv", {}, "'food', 'noise'.*a column for each label"),
        ("multilabel/flag_columns.csv", {"label_column": "food"}, "flags"),
        ("ner/two_sentences.conllu", {}, "CoNLL-U"),
        ("word_order/keyed_by_id.json", {}, "Give it to `predict`"),
    ],
)
def test_a_sample_is_refused_with_its_cause(name, options, cause):
    with pytest.raises(InputError, match=cause):
        sample(name, **options)


def test_the_other_samples():
    stored = pandas.read_parquet(INPUTS / "regress/decimal_type.parquet").iloc[:, -1]
    assert isinstance(stored[0], decimal.Decimal)
    assert labels(sample("regress/decimal_type.parquet")) == list(map(float, stored))
    assert sample("multilabel/list_cells_no_commas.csv")[1].label == ("food", "price")
    assert sample("classify/query_passage.csv", "predict")[1].pair == "Rain fell all week."
    assert entities(sample("ner/empty_row.csv")) == [(["Mary", "Smith", "ran"], [("PER", 0, 2)])]
    assert entities(sample("ner/numbered_from_zero.conll"))[1] == (
        ["Oslo", "sleeps"],
        [("LOC", 0, 1)],
    )
    assert entities(sample("ner/list_cells.csv"))[1] == (["in", "rome"], [("LOC", 1, 2)])
    assert sample("ner/label_studio_full.json")[0].entities == (("PER", 0, 1),)
    assert [x.entities[0][0] for x in sample("ner/type_spellings.jsonl")] == ["PER"] * 3
    assert [x.span for x in sample("qa/mrqa_second_mention.jsonl")] == [(74, 78)]
    printed = sample("qa/answers_as_repr.csv")
    assert [x.context[slice(*x.span)] for x in printed] == [x.answers[0] for x in printed]
    assert sample("word_order/id_and_pair.txt")[0].corrected == "I like tea a lot"
    keyed = sample("word_order/keyed_by_id.json", "predict")
    assert [x.sentence.text for x in keyed[:2]] == ["他去学校明天。"] * 2
    with pytest.raises(InputError, match="CoNLL-U"):
        sample("ner/two_sentences.conllu", "predict")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Tagged in May,,\nsentence_id,word,tag\n1,in,O\n1,rome,B-LOC\n"),
        ("a.tsv", 'text_a\tlabel\n"in rome"\t"O B-LOC"\n'),
        ("a.csv", "text,entities\nin rome,\"[(3, 7, 'LOC')]\"\n"),
    ],
)
def test_an_entity_table_reads_as_the_clean_file(tmp_path, name, content):
    assert entities(read(tmp_path, "ner", name, content)) == [(["in", "rome"], [("LOC", 1, 2)])]


def test_the_summary_names_the_columns_below_a_document_mark(tmp_path, capfd):
    read(tmp_path, "ner", "a.txt", "-DOCSTART-\t\n\nAnn\tNN\tO\tB-PER\nran\tVB\tO\tO\n")
    assert "took '1', '4'; left '2', '3'" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *(
            (cell, ("a b", "c"))
            for cell in ("['a b', 'c']", "['a b'\n 'c']", '["a b","c"]', "('a b', 'c')", "a b|c")
        ),
        *((cell, ("a b", "c")) for cell in ("[a b, c]", '{"a b",c}', 'c("a b", "c")')),
        ("List(a b, c)", ("a b", "c")),
        ('["a, b", "it\'s"]', ("a, b", "it's")),
        ("[3 7]", ("3", "7")),
        ("set()", ()),
        *((cell, None) for cell in ("[a b]", "['a' ... 'z']", "['a', 'b'", "a, b|c")),
        ("[np.str_('a')]", None),
        ("array(['a'], dtype=object)", None),
    ],
)
def test_a_printed_list_is_parsed_or_refused(tmp_path, cell, expected):
    content = pandas.DataFrame({"text": ["x"], "labels": [cell]}).to_csv(index=False)
    if expected is None:
        with pytest.raises(InputError, match="as JSON"):
            read(tmp_path, "multilabel", "a.csv", content)
    else:
        assert labels(read(tmp_path, "multilabel", "a.csv", content)) == [expected]


def test_unusual_pair_columns_follow_the_advice(tmp_path):
    with pytest.raises(InputError, match=r"text_column.*pair_column"):
        read(tmp_path, "classify", "a.csv", "ask,hit,label\na,b,1\n")
    named = {"text_column": "ask", "pair_column": "hit"}
    assert read(tmp_path, "classify", "a.csv", "ask,hit,label\na,b,1\n", **named)[0].pair == "b"


def data_set(folder, *splits):
    for split in splits:
        rows = (json.dumps({"text": f"{split} {n}", "label": n}) for n in range(2))
        (folder / f"{split}.jsonl").write_text("\n".join(rows))
    return str(folder)


@pytest.mark.parametrize("dev", ["val", "validation", "dev"])
def test_each_key_takes_its_own_split_of_a_folder(tmp_path, dev):
    home = data_set(tmp_path, "train", dev, "test")
    found = Splits.read(TASKS["classify"], TaskFiles(train=home, eval=home), home)
    texts = [[x.text for x in each] for each in (found.train, found.eval, found.test)]
    assert texts == [[f"{split} 0", f"{split} 1"] for split in ("train", dev, "test")]


def test_a_missing_or_empty_split_is_named(tmp_path):
    home = AsTest(data_set(tmp_path, "train", "val"))
    with pytest.raises(InputError, match="has no test split"):
        read_examples(TASKS["classify"], home, TaskOptions(), "eval")
    empty = str(INPUTS / "folders/empty_validation")
    with pytest.raises(InputError, match=r"validation\.jsonl holds no examples"):
        read_examples(TASKS["classify"], empty, TaskOptions(), "eval")


def _spreadsheet(frame, file, delimiter, encoding):
    """With a title, an empty row, CRLF and a byte order mark."""
    with file.open("w", encoding=encoding, newline="") as out:
        blank = [""] * (len(frame.columns) - 1)
        rows = [["Labelled in May", *blank], ["", *blank], frame.columns]
        csv.writer(out, delimiter=delimiter).writerows([*rows, *frame.fillna("").to_numpy()])


def _data_set(frame):
    return datasets.Dataset.from_pandas(frame)


WRITERS = {
    "pandas.csv": lambda frame, file: frame.to_csv(file),
    "pandas.tsv": lambda frame, file: frame.to_csv(file, sep="\t", index=False),
    "pandas.json": lambda frame, file: frame.to_json(file),
    "split.json": lambda frame, file: frame.to_json(file, orient="split"),
    "records.json": lambda frame, file: frame.to_json(file, orient="records", indent=1),
    "pandas.jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "pandas.parquet": lambda frame, file: frame.to_parquet(file),
    "datasets.csv": lambda frame, file: _data_set(frame).to_csv(file),
    "datasets.jsonl": lambda frame, file: _data_set(frame).to_json(file),
    "datasets.parquet": lambda frame, file: _data_set(frame).to_parquet(file),
    "saved": lambda frame, file: _data_set(frame).save_to_disk(file),
    "sheet.csv": lambda frame, file: _spreadsheet(frame, file, ",", "utf-8-sig"),
    "semicolons.csv": lambda frame, file: _spreadsheet(frame, file, ";", "utf-8-sig"),
    "sheet.txt": lambda frame, file: _spreadsheet(frame, file, "\t", "utf-16"),
}


def _random_row(task, rng, layout):
    """Its fields, and what must be read back."""
    words = rng.choices(WORDS, k=rng.randint(1, 5))
    text, other = " ".join(words), f"so {rng.choice(WORDS)}"
    if task == "ner":
        tags = [rng.choice(["O", "B-PER", "B-LOC"]) for _ in words]
        found = [(tag[2:], n, n + 1) for n, tag in enumerate(tags) if tag != "O"]
        return {["tokens", "words"][layout]: words, "ner_tags": tags}, (words, found)
    if task == "qa":
        answer = [other, {"text": [other], "answer_start": [0]}][layout]
        fields = {"question": text, "context": f"{other} {text}", "answers": answer}
        return fields, (text, (0, len(other)))
    if task == "word_order":
        names = [("wrong", "corrected"), ("source", "target")][layout]
        return dict(zip(names, (f"b a {text}", f"a b {text}"), strict=True)), f"a b {text}"
    label = {
        "classify": rng.choice(["good", "so so", "NA", "差", None]),
        "regress": rng.choice([round(rng.uniform(-9, 9e4), 2), 3.0, None]),
        "multilabel": rng.sample(["food", "loud, room", "it's", "价格"], rng.randint(0, 3)),
    }[task]
    texts = {"sentence1": text, "sentence2": other} if layout else {"Text": text}
    expected = tuple(label) if task == "multilabel" else label
    return texts | {"label": label}, (text, other if layout else None, expected)


READ_BACK = {
    "ner": lambda x: (x.sentence.words, list(x.entities)),
    "qa": lambda x: (x.question, x.span),
    "word_order": lambda x: x.corrected,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("task", sorted(TASKS.keys() - {"embed", "rerank"}))
def test_random_rows_read_back_however_they_were_saved(tmp_path, task, name):
    datasets.disable_progress_bars()
    for seed in range(6):
        rng = random.Random(seed)
        rows, expected = zip(*(_random_row(task, rng, seed % 2) for _ in range(12)), strict=True)
        frame = pandas.DataFrame(rows).assign(id=np.arange(12), title="A, B", stars=np.nan)
        frame = frame[rng.sample(list(frame.columns), len(frame.columns))]
        file = tmp_path / f"{seed}-{name}"
        WRITERS[name](frame, file)
        found = read_examples(TASKS[task], str(file), TaskOptions(max_unusable_rate=1), "eval")
        read_back = READ_BACK.get(task, lambda x: (x.text, x.pair, x.label))
        assert list(map(read_back, found)) == list(expected), seed
