"""A task file that could be misread is read rightly, or refused with advice that works."""

import json

import pytest
from toy_runs import INPUTS

from pert_jax.errors import InputError
from pert_jax.finetuning.task import read_examples
from pert_jax.finetuning.tasks import TASKS
from pert_jax.settings.finetuning import TaskOptions


def read(task, file, split="train", **options):
    return list(read_examples(TASKS[task], str(file), TaskOptions(**options), split))


def saved(file, content):
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    file.write_text(content, "utf-8")
    return file


def mentions(examples):
    spans = ((x.sentence, a, b) for x in examples for _, a, b in x.entities)
    return [x.text[slice(*x.characters(a, b))] for x, a, b in spans]


def conll(folder, line, sentences=("Ada ran", "Oslo sleeps")):
    def lines(number, words):
        for place, word in enumerate(words.split(), 1):
            yield line.format(s=number, n=place, word=word, tag="O" if place > 1 else "B-X") + "\n"

    text = "\n".join("".join(lines(*each)) for each in enumerate(sentences, 1))
    return saved(folder / "a.conll", text)


def test_the_sample_gives_its_words_and_not_their_numbers():
    found = read("ner", INPUTS / "ner/numbered_words.conll")
    assert [x.sentence.words for x in found] == [["Ada", "ran"], ["Oslo", "sleeps"]]


@pytest.mark.parametrize(
    "ids", ["{s}.{n}", "w{s}{n}", "s{s}", "news", "{s}{n}", "{s}\t{n}", "{s}-{n}\t{n}0-{n}9"]
)
def test_columns_of_ids_are_passed_over(tmp_path, ids):
    assert mentions(read("ner", conll(tmp_path, ids + "\t{word}\t{tag}"))) == ["Ada", "Oslo"]


def test_a_column_of_words_that_is_in_doubt_must_be_named(tmp_path):
    file = conll(tmp_path, "{s}-{n}\t{word}s\t{word}\t{tag}")
    with pytest.raises(InputError, match="line 1: .*text_column"):
        read("ner", file)
    assert mentions(read("ner", file, text_column="3")) == ["Ada", "Oslo"]
    file = conll(tmp_path, "{tag}P {word} {tag}", [f"{x} {x}s" for x in "abcdefgh"])
    with pytest.raises(InputError, match="does not seem to hold the words"):
        read("ner", file)


def test_offsets_in_utf16_units_are_refused_until_they_are_named():
    file = INPUTS / "ner/utf16_two_scripts.jsonl"
    with pytest.raises(InputError, match="'大学工作' if .* '北京大学' if .*data.offsets"):
        read("ner", file)
    assert mentions(read("ner", file, offsets="utf16")) == ["北京大学", "Maria"] * 3


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("😀😀他在北京大学工作。", "北京大学"),
        ("Hi 👋🏽 Maria", "Maria"),
        ("𠮷田 met Ann Lee.", "𠮷田"),
    ],
)
def test_each_way_of_counting_gives_the_name(tmp_path, text, name):
    start = text.index(name)
    characters = start, start + len(name)
    units = [len(text[:x].encode("utf-16-le")) // 2 for x in characters]

    def file(span, **quote):
        entity = {"type": "X", "start": span[0], "end": span[1]} | quote
        return saved(tmp_path / "a.jsonl", [{"text": text, "entities": [entity]}])

    assert mentions(read("ner", file(characters), offsets="characters")) == [name]
    assert mentions(read("ner", file(units), offsets="utf16")) == [name]
    assert mentions(read("ner", file(units, text=name))) == [name]
    with pytest.raises(InputError, match="data.offsets"):
        read("ner", file(units))


def test_characters_need_no_key_where_they_alone_fit_the_words(tmp_path):
    rows = [{"text": "😀 Maria left", "entities": [[2, 7, "PER"]]}]
    assert mentions(read("ner", saved(tmp_path / "a.jsonl", rows))) == ["Maria"]


QUESTION = {"question": "who", "context": "Ann ran", "answer": "Ann"}
NAME = {"text": "Maria ran", "entities": [[0, 5, "PER"]]}
PAIR = {"wrong": "b a c d", "corrected": "a b c d"}
UNUSABLE = [
    ("qa", QUESTION, {"answer": "Bo"}, "no answer that is in the context"),
    ("qa", QUESTION, {"answer": None}, "no answers field"),
    ("qa", QUESTION, {"question": " "}, "are empty"),
    ("classify", {"text": "a", "label": "x"}, {"label": ""}, "no label"),
    ("classify", {"text": "a", "label": "x"}, {"text": ""}, "empty text"),
    ("regress", {"text": "a", "label": 1}, {"label": None}, "no label"),
    ("multilabel", {"text": "a", "label": ["x"]}, {"label": None}, "no label"),
    ("ner", NAME, {"entities": None}, "no tags"),
    ("ner", NAME, {"entities": [[0, 4, "PER"]]}, "inside a word"),
    ("word_order", PAIR, {"corrected": ""}, "no correction"),
    ("word_order", PAIR, {"corrected": "x y"}, "more than their order"),
    ("word_order", PAIR, {"corrected": "d c a b"}, "more than swaps"),
    ("embed", {"query": "a", "document": "b"}, {"document": ""}, "empty text"),
]


@pytest.mark.parametrize(("task", "good", "change", "fault"), UNUSABLE)
def test_many_unusable_rows_are_refused_and_a_few_counted(
    tmp_path, capfd, task, good, change, fault
):
    few = saved(tmp_path / "few.jsonl", [good] * 190 + [good | change] * 10)
    assert len(read(task, few)) == 200 and "10 of 200" in capfd.readouterr().err
    many = saved(tmp_path / "many.jsonl", [good] * 10 + [good | change] * 190)
    with pytest.raises(InputError, match=f"190 of 200 .*{fault}.*line 11.*max_unusable_rate=1"):
        read(task, many)
    assert len(read(task, many, max_unusable_rate=1)) == 200
    assert task == "embed" or len(read(task, many, "predict")) == 200


def test_a_frequent_minus_one_is_refused_until_it_is_settled():
    file = INPUTS / "classify/four_grades.csv"
    with pytest.raises(InputError, match="unlabelled=none .*unlabelled=-1"):
        read("classify", file)
    assert [x.label for x in read("classify", file, unlabelled="none")[:2]] == ["-1", "0"]
    assert [x.label for x in read("classify", file, unlabelled="-1")[:2]] == [None, "0"]


def test_any_label_can_be_the_mark_or_a_class(tmp_path):
    file = saved(tmp_path / "a.csv", "text,label\n" + "a,-\nb,0\nc,1\n" * 5)
    with pytest.raises(InputError, match="the label '-'"):
        read("classify", file)
    assert {x.label for x in read("classify", file, unlabelled="none")} == {"-", "0", "1"}
    file = saved(tmp_path / "a.csv", "text,label\n" + "a,-1.0\nb,0.5\n" * 5)
    assert {x.label for x in read("regress", file, unlabelled="-1")} == {None, 0.5}


@pytest.mark.parametrize("name", ["a.label", "a.txt", "a.tsv", "a.csv"])
@pytest.mark.parametrize("options", [{}, {"text_column": "2", "label_column": "1"}])
def test_a_file_with_no_separator_is_told_so(tmp_path, name, options):
    lines = (INPUTS / "classify/label_then_space.label").read_text().splitlines(keepends=True)
    with pytest.raises(InputError, match="line 1: no separator"):
        read("classify", saved(tmp_path / name, "".join(lines)), **options)
    mended = "label\ttext\n" + "".join(line.replace(" ", "\t", 1) for line in lines)
    found = read("classify", saved(tmp_path / name, mended), **options)
    assert [x.label for x in found] == ["LOC:city", "NUM:date"] * 2


def test_commas_in_a_file_of_text_need_its_format(tmp_path):
    file = saved(tmp_path / "a.txt", "good,1\nbad,0\n")
    with pytest.raises(InputError, match="data.format.* to csv"):
        read("classify", file, text_column="1", label_column="2")
    assert len(read("classify", file, text_column="1", label_column="2", format="csv")) == 2


def test_half_an_emoji_is_named_with_its_line():
    with pytest.raises(InputError, match="line 4: not valid utf-8 text.*remove the invalid bytes"):
        read("ner", INPUTS / "ner/split_emoji.conll")
