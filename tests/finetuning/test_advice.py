"""Each test meets a message that names an option, and then does as it says."""

import json
import re

import pytest
import tokenizers
from task_helpers import read, task_for, tokenizer
from toy_runs import flags, run

import pert_jax
from pert_jax.errors import InputError
from pert_jax.finetuning.splits import Splits
from pert_jax.finetuning.task import read_examples
from pert_jax.finetuning.tasks import TASKS
from pert_jax.finetuning.text_files import Text
from pert_jax.settings.finetuning import TaskFiles, TaskOptions
from pert_jax.tokenization.tokenizer_files import load_tokenizer

TAGS = {"tag_names": "O,B-PER"}


@pytest.mark.parametrize(
    ("task", "name", "content", "options", "expected"),
    [
        ("classify", "a.csv", "body,label\nhi,x\n", {"text_column": "body"}, "'hi', labelled 'x'"),
        ("classify", "a.csv", "text,mood\nhi,x\n", {"label_column": "mood"}, "labelled 'x'"),
        ("classify", "a.tsv", "hi\tx\n", {"text_column": "1", "label_column": "2"}, "'x'"),
        ("classify", "a.csv", "text,label\né,x\n".encode("cp1252"), {"encoding": "cp1252"}, "'é'"),
        ("classify", "a.html", "text,label\nhi,x\n", {"format": "csv"}, "'hi'"),
        ("regress", "a.csv", "text,price\nhi,3\n", {"label_column": "price"}, "labelled 3.0"),
        ("multilabel", "a.csv", "text,a,b\nhi,0,1\n", {"label_column": "a,b"}, "('b',)"),
        ("ner", "a.conll", "Ann B-PER NN\nran O VB\n", {"label_column": "2"}, "PER 'Ann'"),
        ("ner", "a.conll", "Ann 1\nran 0\n", TAGS, "PER 'Ann'"),
        ("ner", "a.jsonl", [{"tokens": ["Ann"], "ner_tags": [1]}], TAGS, "PER 'Ann'"),
        ("ner", "a.csv", "tokens,ner_tags\n['Ann' 'ran'],[1 0]\n", TAGS, "PER 'Ann'"),
        ("ner", "a.jsonl", [{"tokens": ["Ann"], "y": ["B-PER"]}], {"label_column": "y"}, "PER"),
        ("qa", "a.csv", "question,story,answer\nWho?,Ann,Ann\n", {"pair_column": "story"}, "'Ann'"),
        ("word_order", "a.csv", "wrong,fixed\nb a,a b\n", {"pair_column": "fixed"}, "to 'a b'"),
        (
            "embed",
            "a.jsonl",
            [{"q": "a", "d": "b"}],
            {"text_column": "q", "pair_column": "d"},
            "'b'",
        ),
    ],
)
def test_a_refused_file_is_read_with_the_option_that_was_named(
    tmp_path, task, name, content, options, expected
):
    with pytest.raises(InputError, match=next(iter(options))):
        read(tmp_path, task, name, content, "train")
    assert expected in str(read(tmp_path, task, name, content, "train", **options)[0])


def test_a_file_for_another_config_is_read_by_that_one(tmp_path):
    scores = [{"text": "a", "label": n / 7} for n in range(12)]
    with pytest.raises(InputError, match="--config=regress"):
        task_for("classify", read(tmp_path, "classify", "a.jsonl", scores))
    assert read(tmp_path, "regress", "a.jsonl", scores)[7].label == 1
    several = [{"text": "a", "label": ["x", "y"]}]
    with pytest.raises(InputError, match="--config=multilabel"):
        read(tmp_path, "classify", "a.jsonl", several)
    assert read(tmp_path, "multilabel", "a.jsonl", several)[0].label == ("x", "y")


def test_a_row_taken_for_a_header_comes_back(tmp_path, capfd):
    content, columns = "a,none\nb,1\nc,2\n", {"text_column": "1", "label_column": "2"}
    assert len(read(tmp_path, "classify", "a.csv", content, **columns)) == 2
    assert "data.header" in capfd.readouterr().err
    assert len(read(tmp_path, "classify", "a.csv", content, header=False, **columns)) == 3


def test_too_few_texts_are_trained_on_with_a_dev_file(tmp_path):
    read(tmp_path, "classify", "a.csv", "text,label\na,x\na,y\n")
    file, task = str(tmp_path / "a.csv"), TASKS["classify"]
    with pytest.raises(InputError, match="data.eval"):
        Splits.read(task, TaskFiles(train=file))
    assert len(Splits.read(task, TaskFiles(train=file, eval=file)).train) == 2


def test_the_right_column_matches_a_models_labels(tmp_path):
    task = task_for("classify", [Text("a", None, "x"), Text("a", None, "y")])
    with pytest.raises(InputError, match="label_column"):
        task.matched_label_names(read(tmp_path, "classify", "a.csv", "text,label,y\na,news,x\n"))
    named = read_examples(task, str(tmp_path / "a.csv"), TaskOptions(label_column="y"), "eval")
    assert task.matched_label_names(named) == {"x": "x"}


def test_an_answer_that_fits_in_no_window_fits_in_a_longer_one(tmp_path, capfd):
    row = {"question": "a", "context": "the " + "cat " * 20, "answer": "cat " * 19 + "cat"}
    examples = read(tmp_path, "qa", "a.jsonl", [row])
    assert not task_for("qa", examples, seq_len=16).training_features(examples)
    assert "A larger data.seq_len" in capfd.readouterr().err
    assert task_for("qa", examples, seq_len=32).training_features(examples)


def test_each_command_names_its_own_way_to_keep_more_of_a_long_text(toy, tmp_path, capfd):
    file = tmp_path / "a.csv"
    file.write_text("text,label\n" + "".join(f"{'cat ' * 20}{n},{n % 2}\n" for n in range(20)))
    keys = {"probe__data__train": file, "probe__train__steps": 1, "train__steps": 1}
    run(
        *toy.train(
            tmp_path / "short", probe__data__seq_len=16, probe__train__learning_rate=0, **keys
        )
    )
    said = capfd.readouterr().err
    assert "A larger probe.data.seq_len" in said and "has learnt nothing yet" in said
    run(*toy.train(tmp_path / "long", **keys), *flags(probe__data__seq_len=32))
    assert "are longer" not in capfd.readouterr().err

    keys = {"init_from": toy.run, "data.train": file, "data.seq_len": 16, "train.steps": 1}
    pert_jax.run("classify", tmp_path / "run", keys)
    for command in ("predict", "evaluate"):
        capfd.readouterr()
        run(command, tmp_path / "run", file)
        flag = re.search(r"and (\S+=middle) keeps", capfd.readouterr().err)[1]
        assert json.loads(run(command, tmp_path / "run", file, flag).splitlines()[0])
        assert "lose their middles" in capfd.readouterr().err


def test_a_tokenizer_that_splits_otherwise_has_another_fingerprint(tmp_path):
    for name in ("same", "other"):
        tokenizer("sentencepiece").save(tmp_path / name)
    file = str(tmp_path / "other/tokenizer.json")
    other = tokenizers.Tokenizer.from_file(file)
    splitters = [other.pre_tokenizer, tokenizers.pre_tokenizers.Digits(individual_digits=True)]
    other.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(splitters)
    other.save(file)
    for model in (tmp_path / "other").glob("*.model"):
        model.unlink()
    same, other = (load_tokenizer(tmp_path / name) for name in ("same", "other"))
    assert same.vocabulary_fingerprint == other.vocabulary_fingerprint
    assert tokenizer("sentencepiece").fingerprint == same.fingerprint != other.fingerprint
