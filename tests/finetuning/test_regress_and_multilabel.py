"""One number, or any number of labels, for a text."""

import json
import random

import numpy as np
import pytest
import sklearn.metrics
import torch
import transformers
from task_helpers import predict_noise, read, task_for
from toy_runs import CHOICES, metrics, run, sentence

import pert_jax
from pert_jax.errors import InputError
from pert_jax.finetuning.text_files import Text


@pytest.mark.parametrize(
    ("task", "problem_type"),
    [("regress", "regression"), ("multilabel", "multi_label_classification")],
)
def test_the_loss_and_the_predictions_equal_transformers(toy, tmp_path, task, problem_type):
    rng = random.Random(0)
    texts = [sentence(rng) for _ in range(8)]
    words = [sorted(set(text.split()) & {*CHOICES[1], "cat"}) for text in texts]
    labels = [n - 1.0 for n in range(8)] if task == "regress" else words
    records = (json.dumps({"text": x, "label": y}) for x, y in zip(texts, labels, strict=True))
    (tmp_path / "a.jsonl").write_text("\n".join(records))
    keys = {
        "data.train": tmp_path / "a.jsonl",
        "data.eval": tmp_path / "a.jsonl",
        "model.dropout": 0,
    }
    keys |= {"init_from": toy.run, "train.steps": 1, "train.learning_rate": 0}
    pert_jax.run(task, tmp_path / "run", keys)
    run("export", tmp_path / "run", tmp_path / "out")

    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    names = list(model.config.label2id)
    targets = labels if task == "regress" else [[float(x in each) for x in names] for each in words]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    theirs = model(
        **tokenizer(texts, padding=True, return_tensors="pt"), labels=torch.tensor(targets)
    )
    assert model.config.problem_type == problem_type
    loss = theirs.loss.item() / (np.var(labels) if task == "regress" else 1)
    assert metrics(tmp_path / "run")[0]["train/loss"] == pytest.approx(loss, rel=1e-5)

    del model.config.pert_jax  # As a model that transformers trained
    model.save_pretrained(tmp_path / "out")
    found = pert_jax.load(tmp_path / "out").predict(texts)
    ours = [[x["score"]] if task == "regress" else list(x["scores"].values()) for x in found]
    expected = theirs.logits if task == "regress" else theirs.logits.sigmoid()
    np.testing.assert_allclose(ours, expected.detach(), atol=1e-5)


def test_correlations_are_over_the_labelled_rows():
    examples = [Text("a", None, label) for label in (1.0, 2.0, None, 9.0, 3.0)]
    predictions = [{"score": score} for score in (0.5, 0.1, 7.0, 2.0, 1.0)]
    task = task_for("regress", examples)
    found = task.score(examples, predictions)
    assert found["pearson"] == pytest.approx(np.corrcoef([1, 2, 9, 3], [0.5, 0.1, 2, 1])[0, 1])
    assert found["spearman"] == pytest.approx(0.8)
    assert task.score(examples, [{"score": 1.0}] * 5)["spearman"] == 0


def test_f1_over_labels_equals_scikit_learns():
    rng = random.Random(0)
    examples = [Text("a", None, tuple(rng.sample("wxyz", rng.randint(0, 3)))) for _ in range(50)]
    task = task_for("multilabel", examples)
    predictions = predict_noise(task, examples)
    sides = [each.label for each in examples], [each["labels"] for each in predictions]
    gold, ours = ([[name in each for name in "wxyz"] for each in side] for side in sides)
    found = task.score(examples, predictions)
    for name, average in (("f1", "macro"), ("micro_f1", "micro")):
        assert found[name] == pytest.approx(sklearn.metrics.f1_score(gold, ours, average=average))


def test_labels_as_people_write_them(tmp_path):
    cells = "text,labels\na,\"x, y\"\nb,x|z\nc,\"['x', 'y']\"\nd,\n"
    found = [each.label for each in read(tmp_path, "multilabel", "a.csv", cells)]
    assert found == [("x", "y"), ("x", "z"), ("x", "y"), ()]
    with pytest.raises(InputError, match="a row of flags"):
        read(tmp_path, "multilabel", "a.jsonl", [{"text": "a", "labels": [0, 1, 0]}])
    with pytest.raises(InputError, match="line 2: '3,5' is not a number"):
        read(tmp_path, "regress", "a.tsv", "text\tscore\na\t3,5\n")
