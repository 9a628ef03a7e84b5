"""Task files as other tools write them."""

import random

import corpus_formats
import pytest
from task_helpers import read, task_for
from toy_runs import INPUTS

from pert_jax.errors import InputError
from pert_jax.finetuning.task import read_examples
from pert_jax.finetuning.tasks import TASKS
from pert_jax.finetuning.text_files import Text
from pert_jax.settings.finetuning import TaskOptions

TAGS = ["O", "B-PER", "I-PER"]


def sample(name, split="train", **options):
    task = TASKS[name.partition("/")[0]]
    return read_examples(task, str(INPUTS / name), TaskOptions(**options), split)


def entities(examples):
    return [
        [
            (kind, each.sentence.text[slice(*each.sentence.characters(a, b))])
            for kind, a, b in each.entities
        ]
        for each in examples
    ]


def labels(examples):
    return [example.label for example in examples]


def test_minus_one_marks_no_label_unless_it_is_on_a_scale(tmp_path):
    marked = sample("classify/minus_one_train.jsonl", unlabelled="-1")
    assert labels(marked)[:4] == ["0", "1", "2", None]
    rare = [{"text": "a", "label": each} for each in [0, 1, 2] * 20 + [-1, -1]]
    assert labels(read(tmp_path, "classify", "a.jsonl", rare))[-3:] == ["2", None, None]
    assert labels(sample("classify/minus_one_test.jsonl", "predict")) == [None] * 3
    for scale in ([-1, 1], [-1, 0, 1], [-2, -1, 0, 1, 2]):
        records = [{"text": "a", "label": each} for each in scale]
        assert labels(read(tmp_path, "classify", "a.jsonl", records)) == list(map(str, scale))


def test_scores_are_refused_as_classes_and_stars_are_not():
    with pytest.raises(InputError, match="--config=regress"):
        task_for("classify", sample("classify/similarity.tsv"))
    assert len(task_for("classify", [Text("a", None, str(n / 2)) for n in range(11)]).labels) == 11


def test_a_list_of_one_label_is_that_label(tmp_path):
    assert labels(sample("classify/one_label_list.jsonl")) == ["pos", "neg"] * 2
    with pytest.raises(InputError, match="line 1: it has 2 labels.*--config=multilabel"):
        read(tmp_path, "classify", "a.jsonl", [{"text": "a", "label": ["x", "y"]}])


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("classify/two_label_columns.tsv", "tsv; took 'text', 'category'; left 'sentiment'."),
        ("classify/query_text.csv", "left 'query'. The first example is 'doc1', labelled '1'."),
        ("ner/char_position.conll", "first example is '林0小1禾2喜0欢1茶0', with PER '林0小1禾2'."),
    ],
)
def test_a_reader_says_what_it_understood(capsys, name, told):
    sample(name)
    assert told in capsys.readouterr().err


def test_a_header_above_numbered_columns_is_found_or_stated():
    def rows(name, text, label, **options):
        return labels(
            sample(f"classify/{name}.csv", text_column=text, label_column=label, **options)
        )

    assert rows("header_and_numbers", "1", "2") == ["5", "1"]
    assert rows("header_and_numbers", "1", "2", header=False) == ["stars", "5", "1"]
    assert rows("no_header", "2", "1") == ["comment", "spam", "comment"]
    assert rows("no_header", "2", "1", header=True) == ["spam", "comment"]


@pytest.mark.parametrize("total", ["Total,3", "合计,", "TOTAL"])
def test_a_total_row_is_not_an_example(tmp_path, total):
    assert labels(read(tmp_path, "classify", "a.csv", f"text,label\na,1\nb,2\n{total}\n")) == [
        "1",
        "2",
    ]
    assert len(read(tmp_path, "classify", "a.csv", "text,label\na,1\nb,2\ntotal,good\n")) == 3


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("numbered_tokens.tsv", [[("PER", "Mira Holt"), ("ORG", "North Mills")], [("PER", "Ivo")]]),
        ("numbered_tokens.iob2", [[("PER", "Mira Holt")], [("PER", "Ivo")]]),
        ("sentence_ids.csv", [[("PER", "John")], [("LOC", "Paris")]]),
        ("nested_label.json", [[("name", "林小禾"), ("address", "青川")], [("name", "周野")]]),
        ("sentence_rows.tsv", [[("PER", "林小禾")], []]),
        ("label_studio_min.json", [[("PER", "Mira Holt")]]),
    ],
)
@pytest.mark.parametrize("split", ["train", "predict"])
def test_entities_in_other_layouts(name, expected, split):
    assert entities(sample(f"ner/{name}", split)) == expected


def test_ernies_separator_and_integer_tags(tmp_path):
    joined = (INPUTS / "ner/sentence_rows.tsv").read_text(encoding="utf-8").replace(" ", "\x02")
    assert entities(read(tmp_path, "ner", "a.tsv", joined)) == [[("PER", "林小禾")], []]
    names, expected = ",".join(TAGS), [[("PER", "Mira Holt")]]
    assert entities(sample("ner/integer_tags.json", tag_names=names)) == expected
    assert (
        entities(read(tmp_path, "ner", "a.conll", "Mira 1\nHolt 2\nleft 0\n", tag_names=names))
        == expected
    )


@pytest.mark.parametrize(
    "layout", ["data/{}-00000-of-00001.parquet", "{}/data-00000-of-00001.arrow"]
)
def test_a_data_sets_folder_gives_the_split_and_names_its_tags(tmp_path, layout):
    features = {"ner_tags": {"feature": {"names": TAGS, "_type": "ClassLabel"}, "_type": "List"}}
    for split in ("train", "validation", "test"):
        records = [{"tokens": [split, "left"], "ner_tags": [1, 0]}]
        corpus_formats.write_records(tmp_path / layout.format(split), records, features)
    (tmp_path / "README.md").write_text("A card")
    for split, word in (("train", "train"), ("eval", "validation")):
        found = read_examples(TASKS["ner"], str(tmp_path), TaskOptions(), split)
        assert entities(found) == [[("PER", word)]]


def test_lines_that_end_in_o_are_plain_text():
    texts = [each.sentence.text for each in sample("ner/plain_text.txt", "predict")]
    assert texts == ["My blood type is O", "His blood type is O"]


def test_a_gold_answer_that_normalises_to_nothing_is_dropped():
    examples = sample("qa/empty_gold.jsonl", "eval")
    assert task_for("qa", examples).score(examples, [{"answer": ""}])["exact_match"] == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ner/space_in_word.conll", "line 2: it has 2 columns, and earlier lines have 3"),
        ("ner/integer_tags.json", "line 1: '1' is not a tag.*--config.data.tag_names"),
        ("ner/utf16_offsets.jsonl", "line 1: .*'Mira Holt' if they count UTF-16 units"),
        ("word_order/unknown_column.csv", "line 2: .*pair_column.* one of 'wrong', 'fixed'"),
        ("word_order/learner_errors.xml", "XML or HTML"),
    ],
)
def test_a_file_that_cannot_be_read_right_is_refused_briefly(name, message):
    with pytest.raises(InputError, match=message) as raised:
        sample(name)
    assert name in str(raised.value) and len(str(raised.value)) < 800


def test_the_advice_for_an_unknown_column_works_and_a_wide_record_is_refused_briefly(tmp_path):
    first, _ = sample("word_order/unknown_column.csv", pair_column="fixed")
    assert (first.corrected, first.swaps) == ("I like apples a lot", ((1, 2, 3),))
    with pytest.raises(InputError, match="and 1,992 more") as raised:
        read(tmp_path, "word_order", "a.json", [dict.fromkeys(f"id{n}" for n in range(2000))])
    assert len(str(raised.value)) < 500


@pytest.mark.parametrize("name", corpus_formats.RECORD_NAMES)
def test_random_records_come_back_from_every_format(tmp_path, name):
    rng, letters = random.Random(name), [*"ab,;|\"'\\語😀", " ", "\t", "\n", "label"]

    def text():
        return "x" + "".join(rng.choices(letters, k=rng.randint(0, 9)))

    expected = [Text(text(), text(), rng.choice(["01", "1", "NA", "a,b"])) for _ in range(60)]
    file = corpus_formats.write_records(tmp_path / name, list(map(vars, expected)))
    assert read_examples(TASKS["classify"], str(file), TaskOptions(), "train") == expected
