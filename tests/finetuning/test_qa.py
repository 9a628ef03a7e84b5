import json
import random
import re

import numpy as np
import pytest
from task_helpers import every_tokenizer, predict_gold, predict_noise, read, task_for

from pert_jax.errors import InputError
from pert_jax.finetuning.qa import rules
from pert_jax.finetuning.qa.files import Question
from pert_jax.finetuning.task import examples_from_inputs
from pert_jax.finetuning.tasks import TASKS

CONTEXT = "他 于1963年被任为 Hà Nội 主教𠮷。"


def squad(context, *answers):
    qas = [
        {"id": f"q{n}", "question": "何时？", "answers": [answer] if answer else []}
        for n, answer in enumerate(answers)
    ]
    return json.dumps({"data": [{"paragraphs": [{"context": context, "qas": qas}]}]}, indent=1)


def at(text, start):
    return {"text": text, "answer_start": start}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", squad(CONTEXT, at("1963年", 3))),
        (
            "a.json",
            json.dumps(
                [
                    {
                        "context_text": CONTEXT,
                        "qas": [{"query_id": "q0", "query_text": "何时？", "answers": ["1963年"]}],
                    }
                ]
            ),
        ),
        (
            "a.jsonl",
            [
                {
                    "id": "q0",
                    "question": "何时？",
                    "context": CONTEXT,
                    "answers": at(["1963年"], [3]),
                }
            ],
        ),
        ("a.csv", f"ID,Question,Context,Answer\nq0,何时？,{CONTEXT},1963年\n"),
    ],
)
def test_layouts_read_alike(tmp_path, name, content):
    expected = Question("q0", "何时？", CONTEXT, ("1963年",), (3, 8))
    assert read(tmp_path, "qa", name, content) == [expected]


@every_tokenizer
@pytest.mark.parametrize("place", ["Hà Nội", "Ha\u0300 No\u0323i\u0301"])
def test_gold_spans_decode_to_slices_of_the_text(tmp_path, kind, place):
    context, texts = CONTEXT.replace("Hà Nội", place), ["1963年", place, "𠮷", "他"]
    examples = read(
        tmp_path, "qa", "a.json", squad(context, *(at(t, context.find(t)) for t in texts))
    )
    task = task_for("qa", examples, kind)
    predictions = predict_gold(task, examples)
    assert [context[p["start"] : p["end"]] for p in predictions] == texts
    assert task.score(examples, predictions) == {"exact_match": 1, "f1": 1}
    assert TASKS["qa"].official_predictions(examples, predictions)["q1"] == place


def test_an_answer_is_found_across_other_spaces_and_case(tmp_path):
    (example,) = read(tmp_path, "qa", "a.json", squad("in New\xa0 York.", at("new york", 3)))
    assert example.span == (3, 12)


def test_bad_answers_are_repaired_or_counted(tmp_path, capsys):
    answers = at("a", 5), at("b", -1), at(1963, 8), at(1963.0, 8), at("absent", 0)
    examples = read(tmp_path, "qa", "a.json", squad("a b c a 1963", *answers))
    assert [e.span for e in examples] == [(6, 7), (2, 3), (8, 12), (8, 12), None]
    said = capsys.readouterr().err
    for count, cause in [(1, "wrong answer_start"), (2, "JSON number"), (1, "not trained on")]:
        assert re.search(f"{count} of 5 questions .*{cause}", said)
    task = task_for("qa", examples)
    assert task.labels == ()
    assert {f.example for f in task.training_features(examples)} == {0, 1, 2, 3}
    assert task.score(examples, predict_gold(task, examples))["exact_match"] == 0.8


@every_tokenizer
@pytest.mark.parametrize("seq_len", [16, 64, 384])
def test_an_answer_at_the_end_of_a_long_context(tmp_path, kind, seq_len):
    context = "他住在上海。" * (seq_len // 2) + "北京"
    examples = read(tmp_path, "qa", "a.json", squad(context, at("北京", len(context) - 2)))
    task = task_for("qa", examples, kind, seq_len)
    features = task.training_features(examples)
    assert features[0].targets[0].tolist() == [1, 1]
    assert all(f.targets.sum(0).tolist() == [1, 1] for f in features)
    assert predict_gold(task, examples)[0]["answer"] == "北京"


def test_an_answer_that_fits_no_window_is_not_taught_as_absent(tmp_path, capsys):
    examples = read(tmp_path, "qa", "a.json", squad("北京" * 20, at("北京" * 10, 0)))
    assert task_for("qa", examples, seq_len=16).training_features(examples) == []
    assert "1 of 1 answers fit in no window" in capsys.readouterr().err


def test_only_a_model_trained_to_decline_declines(tmp_path):
    examples = read(tmp_path, "qa", "a.json", squad(CONTEXT, at("1963年", 3), None))
    assert TASKS["qa"].find_labels(examples, ()) == ("no_answer",)
    task = task_for("qa", examples)
    assert [p["answer"] for p in predict_gold(task, examples)] == ["1963年", ""]
    assert task.score(examples, predict_gold(task, examples)) == {"exact_match": 1, "f1": 1}
    assert predict_gold(task_for("qa", [], labels=("LABEL_0", "LABEL_1")), examples)[1]["answer"]


def test_a_test_set_is_not_read_as_unanswerable(tmp_path):
    assert read(tmp_path, "qa", "a.json", squad(CONTEXT, None))[0].answers is None
    with pytest.raises(InputError, match="has no answers"):
        read(tmp_path, "qa", "a.json", squad(CONTEXT, None), "train")


def test_a_malformed_question_is_located(tmp_path):
    content = squad(CONTEXT, None).replace('"question"', '"ask"')
    with pytest.raises(InputError, match=r"a.json, data\[0\], paragraphs\[0\], qas\[0\]: no col"):
        read(tmp_path, "qa", "a.json", content)


def test_the_best_span_is_the_best_allowed_one():
    examples = examples_from_inputs(TASKS["qa"], [("何时", "北京上海" * 10)])
    task = task_for("qa", [], labels=(), max_answer_tokens=3, n_best=4)
    features = task.features(examples)
    for seed in range(20):
        logits = np.random.default_rng(seed).normal(size=(45, 2))
        spans = [(a, b) for a in range(40) for b in range(a + 1, min(a + 3, 40) + 1)]
        spans.sort(key=lambda span: -logits[4 + span[0], 0] - logits[3 + span[1], 1])
        (prediction,) = task.decode(examples, features, [logits])
        assert [(p["start"], p["end"]) for p in prediction["n_best"]] == spans[:4]


def test_the_rules_follow_the_language_unless_named(tmp_path, capsys):
    examples = read(tmp_path, "qa", "a.json", squad("他住在北京。", at("北京", 3)))
    assert task_for("qa", examples).score(examples, [{"answer": "北"}])["f1"] == 2 / 3
    assert "cmrc rules" in capsys.readouterr().err
    assert task_for("qa", examples, scoring="squad").score(examples, [{"answer": "北"}])["f1"] == 0


@every_tokenizer
def test_every_question_gets_an_answer(kind):
    examples = examples_from_inputs(TASKS["qa"], [("why " * 90, CONTEXT * 4), ("", CONTEXT)])
    assert all(p["answer"] for p in predict_noise(task_for("qa", [], kind, 16, ()), examples))


@pytest.mark.parametrize(
    ("ours", "gold", "expected"),
    [
        ("The  Cat!", "cat", (True, 1)),
        ("cat cat sat", "a cat", (False, 0.5)),
        ("", "cat", (False, 0)),
        ("the", "", (True, 1)),
    ],
)
def test_squad_rules(ours, gold, expected):
    assert rules.squad(ours, gold) == expected


def test_cmrc_rules_equal_a_plain_reference():
    words = pytest.importorskip("nltk.tokenize").NLTKWordTokenizer().tokenize
    dropped = "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』"

    def clean(text):
        return "".join(c for c in text.lower().strip() if c not in dropped)

    def units(text):
        runs = re.findall("[\u4e00-\u9fa5]|[^\u4e00-\u9fa5]+", clean(text))
        return [word for run in runs for word in words(run)]

    parts = [*"北京年𠮷  .,,%()[]\"'&$!?;‘—…，。《-/", "3.5", "1,000", "Ab", "U.S.", "...", "12"]
    parts += ["don't", "it's", "cannot", "gonna ", "we'll", "'Tis "]
    rng = random.Random(0)
    for _ in range(1500):
        pieces = rng.choices(parts, k=rng.randint(1, 9))
        gold, ours = "".join(pieces), "".join(pieces[rng.randint(0, 2) :] + rng.choices(parts))
        a, b = units(ours), units(gold)
        runs = (a[i:j] for i in range(len(a) + 1) for j in range(i, len(a) + 1))
        shared = max(len(r) for r in runs if any(b[k : k + len(r)] == r for k in range(len(b) + 1)))
        f1 = 2 * shared / (len(a) + len(b)) if shared else 0
        assert rules.cmrc(ours, gold) == (clean(ours) == clean(gold), f1), (ours, gold)


def test_many_answers_that_fit_in_no_window_are_refused(tmp_path):
    rows = [{"question": "who", "context": "cat " * 40, "answer": "cat " * 30}] * 5
    examples = read(tmp_path, "qa", "a.jsonl", rows, "train")
    with pytest.raises(InputError, match="5 of 5 answers fit in no window.*larger data.seq_len"):
        task_for("qa", examples, seq_len=16).training_features(examples)
    assert len(task_for("qa", examples, seq_len=64).training_features(examples)) == 5
