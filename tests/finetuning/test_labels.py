"""Labels that are unbalanced, misspelt or another model's, and the advice about them."""

import collections
import dataclasses
import json
import math
import random

import datasets
import numpy as np
import pytest
import sklearn.metrics
import sklearn.utils.class_weight
import torch
import transformers
from published_models import edit_config, publish
from task_helpers import read, task_for
from toy_runs import INPUTS, metrics, run, sentence

import pert_jax
from pert_jax import api
from pert_jax.config import finetuning_config
from pert_jax.errors import InputError
from pert_jax.finetuning import holdout
from pert_jax.finetuning.task import read_examples
from pert_jax.finetuning.tasks import TASKS
from pert_jax.finetuning.text_files import Text
from pert_jax.formats.opening import open_model
from pert_jax.settings.finetuning import TaskOptions


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def texts(count):
    rng = random.Random(0)
    return [f"{sentence(rng)} {sentence(rng)}" for _ in range(count)]


def keys_for(toy, file, **more):
    keys = {"init_from": toy.run, "data.train": file, "data.seq_len": 32, "model.dropout": 0}
    return keys | {"train.steps": 1} | {k.replace("__", "."): v for k, v in more.items()}


@pytest.mark.parametrize(
    ("task", "rows"),
    [
        ("classify", [{"text": "a", "label": x} for x in ("fun", "Fun", "new")]),
        ("multilabel", [{"text": "a", "label": [x]} for x in ("fun", "Fun", "new")]),
        ("ner", [{"text": "a", "entities": [[0, 1, x]]} for x in ("fun", "Fun", "new")]),
    ],
)
def test_every_task_shows_its_labels_alike(tmp_path, capfd, task, rows):
    examples = read(tmp_path, task, "a.jsonl", rows)
    TASKS[task].describe_splits({"train": examples[:2], "dev": examples[1:]})
    said = capfd.readouterr().err
    assert "label  train  dev\nFun        1    1\n" in said
    assert "No training example has the dev labels 'new'" in said


@pytest.mark.parametrize("other", ["FUN FAIR", "fun  fair", "ｆｕｎ fair.", "fun fair\u200b"])
@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("classify", lambda x: {"text": "a", "label": x}),
        ("multilabel", lambda x: {"text": "a", "label": [x, "old"]}),
        ("ner", lambda x: {"text": "a", "entities": [[0, 1, x]]}),
    ],
)
def test_training_labels_take_their_commonest_spelling(tmp_path, task, row, other):
    given, meant = (["fun fair", x, "fun fair", "new"] for x in (other, "fun fair"))
    found, expected = (
        read(tmp_path, task, "a.jsonl", [*map(row, x)], "train") for x in (given, meant)
    )
    assert [*map(TASKS[task].labels_of, found)] == [*map(TASKS[task].labels_of, expected)]


def test_the_samples_have_two_classes_and_one_entity(tmp_path):
    file = str(INPUTS / "classify/label_case.tsv")
    examples = read_examples(TASKS["classify"], file, TaskOptions(), "train")
    assert TASKS["classify"].find_labels(examples, ()) == ("Negative", "Positive")
    (found,) = read(tmp_path, "ner", "a.conll", "Ann B-PER\nLee I-per\nran O\n", "train")
    assert found.entities == (("PER", 0, 2),)


def test_a_model_with_two_spellings_of_a_class_still_tells_them_apart(tmp_path):
    rows = [{"text": "a", "label": x} for x in ("Pos", "pos", "pos")]
    examples = read(tmp_path, "classify", "a.jsonl", rows)
    task = task_for("classify", examples, labels=("Pos", "pos"))
    assert task.score(examples, [{"label": "pos"}] * 3)["accuracy"] == pytest.approx(2 / 3)


def test_a_wrong_column_is_refused_before_the_model_is_looked_for(tmp_path):
    file = write(tmp_path / "a.jsonl", [{"text": x, "score": 2} for x in texts(20)])
    with pytest.raises(InputError, match="Every training score is 2"):
        pert_jax.run("regress", tmp_path / "run", {"data.train": file, "init_from": "/no/model"})


@pytest.mark.parametrize(
    ("gold", "head", "how"),
    [
        (["neg", "pos"], ("NEG", "POS"), "spelling"),
        (["0", "1"], ("LABEL_0", "LABEL_1"), "index"),
        (["0.0", "1.0"], ("bad", "good"), "index"),
        (datasets.ClassLabel(names=["z", "a"]), ("LABEL_0", "LABEL_1"), "index"),
    ],
)
def test_gold_labels_are_matched_to_a_heads(tmp_path, capfd, gold, head, how):
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [0, 1]})
    if isinstance(gold, list):
        rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": gold})
    else:
        rows = rows.cast_column("label", gold)
    rows.to_parquet(tmp_path / "a.parquet")
    examples = read_examples(TASKS["classify"], str(tmp_path / "a.parquet"), TaskOptions(), "eval")
    task = task_for("classify", examples, labels=head)
    assert task.score(examples, [{"label": x} for x in head])["accuracy"] == 1
    assert f"by {how}" in capfd.readouterr().err
    with pytest.raises(InputError, match="None of the file's labels"):
        task.score([Text("a", None, "other")], [{"label": head[0]}])


def test_unnamed_tags_take_the_names_that_the_message_asks_for(tmp_path):
    examples, head = read(tmp_path, "ner", "a.conll", "Ann B-PER\nran O\n"), ("LABEL_0", "LABEL_1")
    found = [{"entities": [{"type": "PER", "start": 0, "end": 3}]}]
    with pytest.raises(InputError, match="tag_names"):
        task_for("ner", examples, labels=head).score(examples, found)
    named = task_for("ner", examples, labels=head, tag_names="O,B-PER")
    assert named.score(examples, found)["f1"] == 1


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_a_run_lists_only_the_likeliest_of_very_many_labels(task):
    names, logits = tuple(f"c{n}" for n in range(5000)), [np.linspace(-9, 0.001, 5000)[None]]
    bound = task_for(task, [], labels=names)
    (whole,) = bound.decode([Text("a")], [], logits)
    bound = bound.with_facts(is_run=True)
    likeliest = {name: whole["scores"][name] for name in names[-20:]}
    assert bound.decode([Text("a")], [], logits) == [whole | {"scores": likeliest}]
    assert len(whole["scores"]) == 5000


def test_the_hold_out_has_its_share_of_each_class():
    labels = [
        (x,) for x, n in {"a": 900, "b": 70, "c": 10, "d": 10, "e": 2}.items() for _ in range(n)
    ]
    groups = list(map(str, range(len(labels))))
    train, dev = holdout.split(labels, groups, labels)
    assert collections.Counter(x for (x,) in dev) == {"a": 90, "b": 7, "c": 1, "d": 1}
    assert len(train) + len(dev) == len(labels)


def test_any_number_beats_nan():
    for score in (api.MainScore("x"), api.MainScore("x", False)):
        assert score.signed_score({"x": math.nan}) < min(
            score.signed_score({"x": y}) for y in (-1e9, 1e9)
        )


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_the_weighted_loss_is_pytorchs(toy, tmp_path, task):
    gold = np.array([0] * 9 + [1] * 2 + [2])
    rows = [{"text": x, "label": f"c{y}"} for x, y in zip(texts(12), gold, strict=True)]
    file = write(tmp_path / "a.jsonl", rows)
    keys = keys_for(toy, file, data__eval=file, data__class_weights=1, train__learning_rate=0)
    pert_jax.run(task, tmp_path / "run", keys)
    run("export", tmp_path / "run", tmp_path / "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    logits = model(**tokenizer(texts(12), padding=True, return_tensors="pt")).logits.double()
    if task == "classify":
        weights = sklearn.utils.class_weight.compute_class_weight(
            "balanced", classes=np.arange(3), y=gold
        )
        loss = torch.nn.CrossEntropyLoss(torch.tensor(weights))(logits, torch.tensor(gold))
    else:
        odds = torch.tensor([3 / 9, 10 / 2, 11 / 1])
        loss = torch.nn.BCEWithLogitsLoss(pos_weight=odds)(logits, torch.tensor(np.eye(3)[gold]))
    assert metrics(tmp_path / "run")[0]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_predictions_alone_give_the_scores_and_lead_back_to_their_rows(toy, tmp_path, capfd):
    rows = [
        {"id": f"<r{n}>", "text": f"{x} {n}", "label": "cat" if n % 9 else "<rare>"}
        for n, x in enumerate(texts(90), 1)
    ]
    file = write(tmp_path / "a.jsonl", rows)
    keys = keys_for(toy, file, data__test=file, train__steps=8, train__learning_rate=1e-2)
    keys["data.drop_shared_rows"] = False
    with pytest.raises(InputError, match="Use one of: accuracy, f1"):
        pert_jax.run("classify", tmp_path / "run", keys | {"best_score": "F"})
    results = pert_jax.run("classify", tmp_path / "run", keys | {"best_score": "f1"})
    for name, scores in (("predictions", results), ("test_predictions", results["test"])):
        lines = lines_of(tmp_path / "run" / f"{name}.jsonl")
        assert [(x["id"], x["text"], x["gold"]) for x in lines] == [
            tuple(rows[x["row"] - 1].values()) for x in lines
        ]
        sides = [[x[key] for x in lines] for key in ("gold", "label")]
        assert scores["f1"] == pytest.approx(sklearn.metrics.f1_score(*sides, average="macro"))
    said = capfd.readouterr().err
    assert "predicts 'cat' for all 9 dev examples" in said
    assert "\n<rare>         10     0.0000  0.0000  0.0000\n" in said
    run("report", tmp_path / "run", f"--out={tmp_path / 'page.html'}")
    mistakes = (tmp_path / "page.html").read_text().partition("most confident mistakes")[2]
    assert "<td>&lt;rare&gt;</td><td>cat</td>" in mistakes
    run("export", tmp_path / "run", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text().partition("Test score")[2]
    assert f"`accuracy` | {80 / 90:.4f}" in card


def test_the_chosen_score_picks_the_checkpoint(toy, tmp_path):
    rows = [{"text": x, "label": "cat" if n % 4 else "rare"} for n, x in enumerate(texts(16))]
    file = write(tmp_path / "a.jsonl", rows)
    keys = keys_for(toy, file, data__eval=file, train__steps=6, train__eval_every=1)

    @dataclasses.dataclass
    class Counting(api.Classify):
        name = "counting"

        def logits(self, model, batch, dropout):  # With no default, as the docs give it
            return super().logits(model, batch, dropout)

        def score(self, examples, predictions):
            sure = float(np.mean([x["scores"]["cat"] for x in predictions]))
            return {"accuracy": sure, "doubt": 1 - sure}

    keys |= {"best_score": "doubt", "train.learning_rate": 1e-3}
    results = pert_jax.run(finetuning_config(Counting()), tmp_path / "run", keys)
    logged = [row["eval/doubt"] for row in metrics(tmp_path / "run") if "eval/doubt" in row]
    assert results["doubt"] == pytest.approx(max(logged))
    assert max(logged) > min(logged) + 1e-3


def test_scores_of_any_size_are_learnt_alike(toy, tmp_path):
    found = []
    for factor, offset in ((1, 0), (1e5, 3e5)):
        rows = [{"text": x, "score": x.count("cat") * factor + offset} for x in texts(40)]
        file, home = write(tmp_path / f"{factor}.jsonl", rows), tmp_path / f"run{offset}"
        keys = keys_for(toy, file, data__eval=file, train__steps=6, train__learning_rate=3e-3)
        pert_jax.run("regress", home, keys)
        found.append([(x["score"] - offset) / factor for x in lines_of(home / "predictions.jsonl")])
    np.testing.assert_allclose(*found, atol=1e-3)
    run("export", home, tmp_path / "out")
    theirs = transformers.pipeline("text-classification", str(tmp_path / "out"))(texts(40))
    np.testing.assert_allclose(
        [(x["score"] - offset) / factor for x in theirs], found[0], atol=1e-3
    )
    # A second run starts from the same answers.
    pert_jax.run("regress", tmp_path / "on", keys | {"init_from": home, "train.learning_rate": 0})
    again = [x["score"] for x in lines_of(tmp_path / "on/predictions.jsonl")]
    np.testing.assert_allclose(again, [x["score"] for x in theirs], rtol=1e-4)


def test_lower_layers_learn_slower_or_not_at_all(toy, tmp_path):
    file = write(tmp_path / "a.jsonl", [{"text": x, "label": len(x) % 2} for x in texts(40)])
    before = open_model(str(toy.run)).params["encoder"]

    def moved(name, **more):
        keys = keys_for(toy, file, train__learning_rate=1e-2, train__clip_norm=0, **more)
        pert_jax.run("classify", tmp_path / name, keys)
        after = open_model(str(tmp_path / name)).params["encoder"]
        return [
            np.abs(weight(after) - weight(before)).sum()
            for weight in (
                lambda x: x["token_table"]["embedding"],
                lambda x: x["layers"]["0"]["value"]["kernel"],
                lambda x: x["layers"]["1"]["value"]["kernel"],
                lambda x: x["pooler"]["kernel"],
            )
        ]

    plain = np.array(moved("plain"))
    assert moved("slow", train__layer_decay=0.5) / plain == pytest.approx(
        [1 / 8, 1 / 4, 1 / 2, 1], rel=1e-2
    )
    frozen = moved("frozen", train__freeze_embeddings=True, train__freeze_layers=1)
    assert frozen / plain == pytest.approx([0, 0, 1, 1], rel=1e-3, abs=0)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    publish(folder, "distilbert", "ForSequenceClassification")
    return folder


def test_long_texts_are_counted_over_the_whole_file(classifier, tmp_path, capfd):
    long, short = {"text": "cat " * 9000, "label": 0}, {"text": "cat", "label": 1}
    run("evaluate", classifier, write(tmp_path / "a.jsonl", [long, *[short] * 2047, long, long]))
    assert "3 of 2,050 texts are longer" in capfd.readouterr().err


def test_a_long_text_can_keep_its_start_and_its_end(capfd):
    examples = [Text("a b c d e f g h", None, "x"), Text("a b c d e f", "g", "y")]
    task = task_for("classify", examples, seq_len=7, truncation="middle")
    pieces = [task.tokenizer.pieces(x.input_ids)[1:-1] for x in task.features(examples)]
    assert pieces == [list("abcgh"), ["a", "b", "f", "[SEP]", "g"]]
    task.say_truncated("", "")
    assert "lose their middles: 30.0% of all tokens" in capfd.readouterr().err


def test_text_that_the_vocabulary_lacks_stops_every_command(toy, classifier, tmp_path):
    rows = [{"text": "Ж " * 20 + str(n), "label": n % 2} for n in range(200)]
    file = write(tmp_path / "a.jsonl", rows)
    keys = [f"--config.{k}={v}" for k, v in keys_for(toy, file).items()]
    for command, flag in (
        (["finetune", "--config=classify", f"--workdir={tmp_path}/run", *keys], "--config.data."),
        (["evaluate", classifier, file], "--config.data."),
        (["predict", classifier, file], "--"),
    ):
        with pytest.raises(InputError, match=rf"\[UNK\].* {flag}max_unk_rate=1"):
            run(*command)
        assert json.loads(run(*command, f"{flag}max_unk_rate=1").splitlines()[0])


def test_an_odd_head_is_read_as_transformers_does_or_refused_by_name(tmp_path):
    publish(tmp_path, "distilbert", "ForSequenceClassification", num_labels=3)
    edit_config(tmp_path, num_labels=3, id2label={"0": "a", "1": "b"}, label2id=None)
    theirs = transformers.AutoConfig.from_pretrained(tmp_path).id2label
    assert list(pert_jax.load(tmp_path).predict(["cat"])[0]["scores"]) == list(theirs.values())
    for changes, cause in (
        ({"problem_type": "regression"}, "a regression with several outputs"),
        ({"architectures": ["DistilBertForMultipleChoice"]}, "class DistilBertForMultipleChoice"),
    ):
        edit_config(tmp_path, **changes)
        with pytest.raises(InputError, match=cause):
            pert_jax.load(tmp_path).predict(["cat"])


def test_a_config_with_no_variants_says_so(tmp_path):
    with pytest.raises(InputError, match="Leave :fast out"):
        pert_jax.run("adapt:fast", tmp_path, {})
