"""Each task from files to predictions, here and in transformers."""

import functools
import json
import random
import re
import statistics

import numpy as np
import pytest
import torch
import transformers
from toy_runs import CHOICES, flags, metrics, run, sentence

import pert_jax
from pert_jax.errors import InputError
from pert_jax.finetuning import batches, predicting
from pert_jax.finetuning.task import Feature, Sampler
from pert_jax.runtime import spool
from pert_jax.training.mesh import make_mesh

ANIMALS = CHOICES[2]
WRONG, RIGHT = "我每天一個吃蘋果", "我每天吃一個蘋果"


def task_file(task, count, seed):
    rng = random.Random(seed)
    texts = [sentence(rng) for _ in range(count)]
    if task == "classify":
        return "Label\tText\n" + "".join(f"{text.split()[2]}\t{text}\n" for text in texts)
    if task == "ner":
        rows = [[f"{w} {'B-ANIMAL' if w in ANIMALS else 'O'}\n" for w in t.split()] for t in texts]
        return "\n".join("".join(row) for row in rows)
    if task == "qa":
        records = ({"question": "who?", "context": t, "answer": t.split()[2]} for t in texts)
    else:
        swapped = [(t.split()[0], t.split()[2], t.split()[1], *t.split()[3:]) for t in texts]
        pairs = [(" ".join(words), text) for words, text in zip(swapped, texts, strict=True)]
        pairs += [(WRONG, RIGHT), (texts[0], texts[0])] * (count // 8)
        records = ({"wrong": wrong, "corrected": right} for wrong, right in pairs)
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(scope="module")
def finetuned(toy, tmp_path_factory):
    @functools.cache
    def finetune(task, **changes):
        folder = tmp_path_factory.mktemp(task)
        for name, count in (("train", 96), ("dev", 17)):
            (folder / name).write_text(task_file(task, count, name), encoding="utf-8")
        keys = {"init_from": toy.run, "data__train": folder / "train", "data__eval": folder / "dev"}
        keys |= {"train__epochs": 8, "train__batch_size": 8, "train__learning_rate": 0.01}
        keys["data__drop_shared_rows"] = task != "word_order"  # Its one Chinese pair is in both.
        printed = run(
            "finetune", f"--config={task}", f"--workdir={folder}/run", *flags(**keys | changes)
        )
        assert json.loads(printed) == json.loads((folder / "run/results.json").read_text())
        return folder, json.loads(printed)

    return finetune


@pytest.mark.parametrize(
    ("task", "score", "text", "key", "expected"),
    [
        ("classify", "accuracy", "One red dog likes my river.", "label", "dog"),
        ("ner", "f1", "One  red Dog likes my river.", "entities", [("Dog", 9, 12)]),
        ("qa", "exact_match", ("who?", "One  red Dog likes my river."), "answer", "Dog"),
        ("word_order", "f1", WRONG, "corrected", RIGHT),
    ],
)
def test_a_task_is_learnt_scored_predicted_and_exported(
    finetuned, capsys, task, score, text, key, expected
):
    folder, results = finetuned(task)
    assert results[score] > 0.9
    main = "accuracy" if task == "classify" else "f1"
    by_step = {
        row["step"]: row[f"eval/{main}"] for row in metrics(folder / "run") if f"eval/{main}" in row
    }
    assert by_step[results["step"]] == max(by_step.values())

    printed = run("predict", folder / "run", folder / "dev").splitlines()
    assert f"{score} {results[score]:.4f}" in capsys.readouterr().err.splitlines()[-1]
    assert len(printed) == len((folder / "run/predictions.jsonl").read_text().splitlines())

    run("export", folder / "run", folder / "hf")
    (found,) = pert_jax.load(folder / "hf").predict([text])
    if task == "ner":
        found[key] = [(each["text"], each["start"], each["end"]) for each in found[key]]
    assert found[key] == expected

    kind = {"classify": "SequenceClassification", "qa": "QuestionAnswering"}.get(
        task, "TokenClassification"
    )
    model, notes = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        folder / "hf", output_loading_info=True
    )
    assert not any(notes.values())
    parts = text if task == "qa" else [text]
    inputs = transformers.AutoTokenizer.from_pretrained(folder / "hf")(*parts, return_tensors="pt")
    theirs = model(**inputs)
    ours = pert_jax.load(folder / "run")._predictor(None).runner
    ids, types = (inputs[name][0].numpy() for name in ("input_ids", "token_type_ids"))
    (logits,) = predicting.outputs(ours, [Feature(0, ids, types, ids)])
    if task == "qa":
        theirs.logits = torch.stack([theirs.start_logits, theirs.end_logits], -1)
    np.testing.assert_allclose(
        logits[0] if task == "classify" else logits, theirs.logits[0].detach(), atol=1e-4
    )
    if task == "classify":
        assert model.config.id2label[int(theirs.logits.argmax())] == expected

    model.save_pretrained(folder / "hf")  # And back again, as transformers saves it
    assert len(pert_jax.load(folder / "hf").predict([text])[0][key]) == len(expected)


@pytest.mark.slow
def test_several_seeds_from_scratch_report_best_mean_and_spread(finetuned):
    small = {"init_from": "", "model__layers": 2, "model__hidden": 16, "model__heads": 2}
    folder, results = finetuned("classify", repeats=2, train__epochs=1, **small)
    scores = [each["accuracy"] for each in results["runs"]]
    assert [each["seed"] for each in results["runs"]] == [0, 1]
    assert (results["accuracy"], results["mean"]["accuracy"]) == (
        max(scores),
        statistics.mean(scores),
    )
    assert results["std"]["accuracy"] == statistics.stdev(scores)
    assert pert_jax.load(folder / "run").predict(["A cat."])[0]["label"] in ANIMALS


def test_a_finished_run_does_not_answer_for_another_rate(finetuned, toy):
    folder, _ = finetuned("classify")
    keys = {"init_from": toy.run, "data__train": folder / "train", "data__eval": folder / "dev"}
    keys |= {"train__epochs": 8, "train__batch_size": 8, "train__learning_rate": 0.02}
    with pytest.raises(InputError, match=r"learning_rate \(0.01, now 0.02\), and it has already"):
        run("finetune", "--config=classify", f"--workdir={folder}/run", *flags(**keys))


def test_predict_takes_the_options_for_answers(finetuned):
    folder, _ = finetuned("qa")
    printed = run("predict", folder / "run", folder / "dev", "--n_best=2", "--scoring=cmrc")
    assert {len(json.loads(line)["n_best"]) for line in printed.splitlines()} == {2}


def test_any_number_of_examples_gets_its_own_predictions_in_order(finetuned):
    model, rng = pert_jax.load(finetuned("classify")[0] / "run"), random.Random(0)
    texts = [sentence(rng) * rng.randint(1, 3) for _ in range(17)]
    alone = [model.predict([text])[0]["scores"] for text in texts]
    for count in (1, 13, 17):
        for found, expected in zip(model.predict(texts[:count]), alone[:count], strict=True):
            assert found["scores"] == pytest.approx(expected, abs=1e-5)


def test_an_epoch_holds_each_feature_once_packed_and_resumes_anywhere():
    features = [Feature(i, *[np.full(3 + i % 9 if i else 40, i + 1)] * 3) for i in range(100)]
    stream = batches.training_batches(
        lambda _: features, Sampler(len(features)), 32, 0, make_mesh(), 40, 9, 0
    )
    steps = [next(stream)["input_ids"] for _ in range(9)]
    assert len({step.shape for step in steps}) == 1 and steps[0].size < 32 * 40 / 4
    for epoch in (steps[:4], steps[4:8]):
        assert np.bincount(np.ravel(epoch))[1:].tolist() == [len(f.input_ids) for f in features]
    resumed = batches.training_batches(
        lambda _: features, Sampler(len(features)), 32, 0, make_mesh(), 40, 9, 6
    )
    assert all(np.array_equal(next(resumed)["input_ids"], step) for step in steps[6:])


def test_a_published_tagger_gives_transformers_tags(hub_model):
    name = hub_model("dslim/bert-base-NER")
    texts = [
        "Ada Lovelace met Charles Babbage in London .",
        "The European Space Agency opened a Wolfenbüttel office before the Tokyo Olympics .",
    ]
    sentences = [text.split() for text in texts]
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for words, found in zip(sentences, pert_jax.load(name).predict(sentences), strict=True):
        inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best = model(**inputs).logits[0].argmax(-1).tolist()
        firsts = [inputs.word_ids().index(word) for word in range(len(words))]
        assert found["tags"] == [model.config.id2label[best[first]] for first in firsts]
        assert found["entities"]


def test_rates_and_stopping_follow_dev_and_the_test_split_changes_nothing(toy, tmp_path, capsys):
    files = {
        name: task_file("classify", 96 if name == "train" else 17, name)
        for name in ("train", "dev", "test")
    }
    files["false"] = files["test"].replace("\ncat\t", "\n<b>\t").replace("\ndog\t", "\ncat\t")
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    keys = {"init_from": toy.run, "data__train": tmp_path / "train", "data__eval": tmp_path / "dev"}
    keys |= {"train__epochs": 8, "train__batch_size": 8, "patience": 3}

    def finetune(test, rates="(1e-9, 0.01)"):
        own = flags(data__test=tmp_path / test, learning_rates=rates, **keys)
        return json.loads(run("finetune", "--config=classify", f"--workdir={tmp_path}/run", *own))

    false, true = finetune("false"), finetune("test")
    assert "already finished, at step 48" in capsys.readouterr().err
    assert metrics(tmp_path / "run/rate-1e-09")[-1]["step"] == 4 * 12
    assert false.pop("test")["accuracy"] < 0.8 < true["test"]["accuracy"]
    assert json.loads(run("evaluate", tmp_path / "run", tmp_path / "test")) == true.pop("test")
    assert false == true and true["learning_rate"] == 0.01
    assert (
        true["accuracy"]
        == max(true["by_learning_rate"].values())
        > true["by_learning_rate"]["1e-09"]
    )
    with pytest.raises(InputError, match="number of learning rates"):
        finetune("test", "()")

    run("report", tmp_path / "run", f"--out={tmp_path}/report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    cells = re.findall(r'/ [\d.]+\)">(\d+)</td>', page)
    assert len(cells) == 16 and sum(map(int, cells)) == 17 and "Accuracy on test" in page


@pytest.mark.parametrize("task", ["classify", "ner", "qa", "word_order"])
def test_a_file_of_many_parts_gives_the_same_output(finetuned, monkeypatch, capsys, task):
    folder, _ = finetuned(task)

    def predict():
        lines = run("predict", folder / "run", folder / "dev").splitlines()
        rounded = [
            json.loads(line, parse_float=lambda x: pytest.approx(float(x), abs=1e-4))
            for line in lines
        ]
        return lines, rounded, capsys.readouterr().err.splitlines()[-1]

    _, whole, scores = predict()
    for module in (spool, predicting):
        monkeypatch.setattr(module, "CHUNK_SIZE", 6)
    lines, _, scores_in_parts = predict()
    assert list(map(json.loads, lines)) == whole and scores_in_parts == scores


def test_a_whole_run_has_one_shape_and_new_features_at_most_one_more():
    def features(epoch):
        lengths = np.random.default_rng(epoch).integers(3, 40 + 8 * (epoch > 0), 64)
        return [Feature(i, *[np.full(length, 1)] * 3) for i, length in enumerate(lengths)]

    def shapes(features_of):
        stream = batches.training_batches(
            features_of, Sampler(len(features_of(0))), 16, 0, make_mesh(), 64, 200, 0
        )
        return {next(stream)["input_ids"].shape for _ in range(200)}

    assert (len(shapes(lambda _: features(0))), len(shapes(features))) == (1, 2)
