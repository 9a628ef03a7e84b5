import random

import pytest
from task_helpers import ENGLISH, every_tokenizer, predict_gold, predict_noise, read, task_for

from pert_jax.errors import InputError
from pert_jax.finetuning.tagging import Sentence
from pert_jax.finetuning.task import read_examples
from pert_jax.finetuning.tasks import TASKS
from pert_jax.finetuning.word_order import generate, swaps
from pert_jax.settings.finetuning import TaskOptions

WRONG, RIGHT = "我每天一個吃蘋果", "我每天吃一個蘋果"
CORPUS = "".join(
    f"Day {n}: {ENGLISH} I don't  like well-known cats {n}.\n"
    f"我在{n}年喜欢用iPhone吃苹果，他住在北京。\n\n"
    for n in range(40)
)


@every_tokenizer
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "".join(f"{c} {t}\n" for c, t in zip(WRONG, "OOOBIEOO", strict=True))),
        ("a.jsonl", [{"words": list(WRONG), "tags": list("OOOBIEOO")}]),
        ("a.jsonl", [{"source": WRONG, "target": RIGHT}]),
        ("a.csv", f"Wrong,Corrected\n{WRONG},{RIGHT}\n"),
        ("a.txt", f"{WRONG}\t{RIGHT}\n"),
    ],
)
def test_tags_and_pairs_repair_the_sentence(tmp_path, kind, name, content):
    examples = read(tmp_path, "word_order", name, content, "predict")
    task = task_for("word_order", [], kind, labels=("E", "I", "O", "B"))
    (prediction,) = predictions = predict_gold(task, examples)
    assert prediction["corrected"] == RIGHT
    assert [(s["first"], s["second"], s["start"]) for s in prediction["swaps"]] == [
        ("一個", "吃", 3)
    ]
    assert task.score(examples, predictions)["repaired"] == 1


@pytest.mark.parametrize(
    ("wrong", "tags", "right"),
    [
        ("I  red apples like\t!", "OBIEO", "I  like red apples\t!"),
        ("Apples I like.", "BEEO", "I like Apples."),
        ("He said, yes and left", "OOBEOO", "He said yes, and left"),
        ("He said yes, and left", "OOBEOO", "He said, yes and left"),
        ("我iPhone用拍照", "OBEOO", "我用iPhone拍照"),
        ("Apple的iPhone", "BEO", "的Apple iPhone"),
        ("b a d c", "BEBE", "a b c d"),
    ],
)
def test_swapping_leaves_sensible_spaces(wrong, tags, right):
    assert swaps.apply(Sentence.from_text(wrong), swaps.from_tags(tags)) == right


def test_any_swaps_are_explained():
    rng = random.Random(0)
    for _ in range(300):
        wrong = Sentence.from_text(" ".join(rng.choices("abcd", k=14)))
        edges = sorted(rng.sample(range(15), 6))
        right = swaps.apply(wrong, [edges[:3], edges[3:]])
        assert swaps.apply(wrong, swaps.explain(wrong, Sentence.from_text(right))) == right


def test_other_edits_are_reported_and_count_against_repair(tmp_path, capsys):
    content = "wrong,corrected\nB a,A b\na b,a c\nc b a,a b c\nfine now,fine now\n"
    examples = read(tmp_path, "word_order", "a.csv", content)
    assert "2 of 4 pairs differ by more than swaps" in capsys.readouterr().err
    task = task_for("word_order", examples)
    assert [each.example for each in task.training_features(examples)] == [0, 3]
    predictions = predict_gold(task, examples)
    predictions[3] = predictions[0]
    expected = {"precision": 0.5, "recall": 1, "f1": 2 / 3, "repaired": 1 / 3, "wrongly_changed": 1}
    assert task.score(examples, predictions) == expected | {"rightly_changed": 0.5}


def test_a_corpus_record_may_have_other_fields(tmp_path):
    records = [{"source": "the web", "tags": ["pets"], "text": "The cat sat."}]
    found = read(tmp_path, "word_order", "a.jsonl", records, "train")
    assert [example.text for example in found] == ["The cat sat."]


def test_invalid_tags_are_refused(tmp_path):
    with pytest.raises(InputError, match="line 4: O cannot follow B at word 2"):
        read(tmp_path, "word_order", "a.txt", "a B\nb E\n\nc B\nd O\n")


@every_tokenizer
@pytest.mark.parametrize("seq_len", [16, 128])
def test_generated_swaps_can_be_undone(tmp_path, kind, seq_len):
    examples = read(tmp_path, "word_order", "a.txt", CORPUS)
    again = read(tmp_path, "word_order", "a.txt", CORPUS)
    assert [e.sentence.text for e in examples] == [e.sentence.text for e in again]
    assert 0.1 < sum(not e.swaps for e in examples) / len(examples) < 0.35
    for example in examples:
        assert (example.sentence.text != example.corrected) == bool(example.swaps)
        for word in ("don't", "well-known", "喜欢", "苹果"):
            assert (word in example.sentence.text) == (word in example.corrected)
    task = task_for("word_order", examples, kind, seq_len)
    predictions = predict_gold(task, examples)
    assert [p["corrected"] for p in predictions] == [e.corrected for e in examples]
    assert task.score(examples, predictions)["f1"] == 1


@every_tokenizer
def test_natural_errors_have_each_kind_and_can_be_undone(tmp_path, kind):
    corpus = "".join(
        f"我们在{n}年研究、解决了问题。\n他不仅住在北京{n}年，而且喜欢上海。\n虽然他{n}年喜欢苹果，我不喜欢。\n\n"
        for n in range(60)
    )
    examples = read(tmp_path, "word_order", "a.txt", corpus, errors="natural")
    shown = "".join(example.sentence.text for example in examples)
    assert all(error in shown for error in ("解决、研究", "不仅喜欢上海，而且住在", "他虽然"))
    task = task_for("word_order", examples, kind)
    predictions = predict_gold(task, examples)
    assert [p["corrected"] for p in predictions] == [e.corrected for e in examples]
    assert task.score(examples, predictions)["f1"] == 1
    listed = {(s["first"], s["second"]) for each in predictions for s in each["swaps"]}
    assert ("解决", "研究") in listed
    pair = "wrong,corrected\nto solve and study it,to study and solve it\n"
    (example,) = read(tmp_path, "word_order", "a.csv", pair, errors="natural")
    assert example.swaps == ((1, 2, 3, 4),)


def test_a_higher_threshold_changes_less(tmp_path):
    examples = read(tmp_path, "word_order", "a.txt", CORPUS)
    tasks = (task_for("word_order", examples, threshold=each) for each in (0.1, 0.5, 0.9))
    counts = [sum(len(x["swaps"]) for x in predict_noise(task, examples)) for task in tasks]
    assert counts[0] > counts[1] > counts[2]


def test_identical_chunks_are_never_swapped():
    example, rng = generate.Correct("ha ha Ha ha ha ha", 0), random.Random(0)
    assert {example.shuffled(rng).swaps for _ in range(50)} == {()}


@every_tokenizer
@pytest.mark.parametrize("seq_len", [16, 128])
def test_each_epoch_has_fresh_swaps_and_as_many_features(tmp_path, kind, seq_len):
    examples = read(tmp_path, "word_order", "a.txt", CORPUS, "train")
    task = task_for("word_order", examples, kind, seq_len)
    first, second, repeat, other = (
        [each.input_ids.tolist() for each in task.epochs(examples)(seed, epoch)]
        for seed, epoch in [(0, 0), (0, 1), (0, 0), (1, 0)]
    )
    assert first == repeat and first != second and first != other
    assert len(first) == len(second) == len(examples)
    assert max(map(len, first)) <= seq_len


def test_long_sentences_are_cut_at_commas_and_nothing_is_lost():
    text = "".join(f"我在{n}年每天吃一個蘋果，" for n in range(30)) + "北京" * 20 + "上海" * 20
    pieces = [e.text for e in generate.sample_sentences([text], 100, "text")]
    assert "".join(pieces) == text
    assert all(piece.endswith("，") for piece in pieces[:-2])
    assert max(map(len, pieces)) < 64


def test_a_large_corpus_is_sampled_throughout(capsys):
    sample = generate.sample_sentences((f"line {n}" for n in range(1000)), 50, "big")
    assert len(sample) == 50 and sample[0].document < 200 and sample[-1].document > 800
    assert "big has 1,000 sentences" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.txt", "".join(f"{c} {t}\n" for c, t in zip(WRONG, "OOOBIEOO", strict=True))),
        ("b.jsonl", f'{{"text": "{WRONG}", "corrected": "{RIGHT}"}}\n'),
        ("b.csv", f"Wrong,Corrected\n{WRONG},{RIGHT}\n"),
        ("b.txt", f"{WRONG}\t{RIGHT}\n"),
    ],
)
def test_wrong_sentences_in_a_folder_are_not_taken_for_correct_text(tmp_path, name, content):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "{RIGHT}"}}\n', encoding="utf-8")
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=f"{name} is a table or holds tags"):
        read_examples(TASKS["word_order"], str(tmp_path), TaskOptions(), "train")


def test_a_folder_is_held_out_by_document(tmp_path):
    (tmp_path / "a.txt").write_text(CORPUS, encoding="utf-8")
    examples = read_examples(TASKS["word_order"], str(tmp_path), TaskOptions(), "train")
    train, held = TASKS["word_order"].hold_out(examples, stratify=False)
    document = {example.text: example.document for example in examples}
    assert len(held) == 12
    assert not {document[e.corrected] for e in held} & {e.document for e in train}


@every_tokenizer
def test_raw_text_is_corrected_as_it_is(tmp_path, kind):
    lines = [f"  {ENGLISH} " * 9, "", WRONG * 30]
    examples = read(tmp_path, "word_order", "a.txt", "\n".join(lines), "predict")
    task = task_for("word_order", examples, kind)
    predictions = predict_noise(task, examples)
    assert [p["text"] for p in predictions] == lines
    for prediction in predictions:
        texts = prediction["corrected"], prediction["text"]
        assert len({"".join(sorted(text.replace(" ", ""))) for text in texts}) == 1
    assert task.score(examples, predictions) == {}
