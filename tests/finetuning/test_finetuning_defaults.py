"""What a fine-tuning works out, which checkpoint it keeps, and when it has learnt nothing."""

import json
import shutil

import numpy as np
import pytest
from toy_runs import CHOICES, INPUTS, flags, metrics, run, weights

import pert_jax
from pert_jax.errors import InputError, LearntNothing
from pert_jax.finetuning.defaults import completed, evaluation_period
from pert_jax.finetuning.tasks import TASKS
from pert_jax.finetuning.text_files import Text
from pert_jax.model.architecture import Architecture
from pert_jax.settings.common import TrainSettings

TEXTS = [f"{a} {b} {c}" for a in CHOICES[0] for b in CHOICES[1] for c in CHOICES[2]]
PETS = [{"text": text, "label": text.split()[-1]} for text in TEXTS]


def worked_out(task, layers, hidden, examples, **given):
    size = Architecture(100, hidden, layers, 2, 4 * hidden, 512)
    return completed(TrainSettings(**given), TASKS[task], size, examples, is_published=True)


def keys_for(toy, folder, records, **more):
    (folder / "train.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    file = folder / "train.jsonl"
    return {"init_from": toy.run, "data.train": file} | {
        name.replace("__", "."): value for name, value in more.items()
    }


@pytest.mark.parametrize(
    ("task", "rate", "epochs"),
    [("classify", 5e-5, 3), ("regress", 2e-5, 3), ("ner", 3e-5, 5), ("qa", 3e-5, 2)],
)
def test_a_base_model_keeps_the_published_recipe_and_a_small_one_gets_more(task, rate, epochs):
    base = worked_out(task, 12, 768, 32_000)
    assert (base.learning_rate, base.steps) == (rate, 1000 * epochs)
    sizes = (24, 1024), (12, 768), (6, 384), (2, 128)
    few = [worked_out(task, *size, 64) for size in sizes]
    assert np.all(np.diff([each.learning_rate for each in few]) > 0)
    assert 100 <= few[1].steps < few[3].steps
    assert worked_out(task, 12, 768, 32_000, batch_size=8).learning_rate == rate / 2
    own = worked_out(task, 2, 128, 64, learning_rate=0.0, epochs=1.5)
    assert (own.learning_rate, own.steps, own.epochs) == (0, 0, 1.5)


def test_a_six_layer_classifier_takes_more_epochs_only_on_a_small_set():
    assert [worked_out("classify", 6, 384, x).steps for x in (5000, 32_000)] == [942, 3000]


def test_dev_is_scored_each_epoch_unless_it_would_outweigh_the_training():
    periods = [evaluation_period(600, 100, dev_epochs) for dev_epochs in (0.1, 1, 6)]
    assert periods == [100, 100, 400] and evaluation_period(600, 20, 0.1) == 60


def test_the_plain_command_learns_says_what_it_chose_and_keeps_it(toy, tmp_path, capsys):
    keys = keys_for(toy, tmp_path, PETS)
    results = pert_jax.run("classify", tmp_path / "run", keys)
    stored = json.loads((tmp_path / "run/config.json").read_text())
    assert results["accuracy"] == 1 and stored["data"]["seq_len"] == 32  # The toy's own length
    said = capsys.readouterr().err
    for name in ("steps", "learning_rate"):
        assert f"train.{name}={stored['train'][name]}" in said
    evaluated = [row for row in metrics(tmp_path / "run") if "eval/accuracy" in row]
    first_perfect = next(row["step"] for row in evaluated if row["eval/accuracy"] == 1)
    assert len(evaluated) <= 10 and first_perfect < results["step"]  # The loss settles the tie.
    assert pert_jax.run("classify", tmp_path / "run", keys) == results

    # The classifier can do the task already, so a ruinous rate must not replace it.
    keys |= {"init_from": tmp_path / "run", "train.learning_rate": 1.0, "train.steps": 4}
    again = pert_jax.run("classify", tmp_path / "again", keys)
    assert again["step"] == 0 and "Training did not help" in capsys.readouterr().err
    assert np.array_equal(weights(tmp_path / "again"), weights(tmp_path / "run"))


def test_unbalanced_classes_are_judged_by_macro_f1():
    def name(rare):
        examples = [Text("a", None, "x")] * 20 + [Text("b", None, "y")] * rare
        return TASKS["classify"].main_score_of(examples).name

    assert (name(19), name(3)) == ("accuracy", "f1")


@pytest.mark.parametrize("best_score", ["", "pearson"])
def test_a_correlation_does_not_keep_predictions_of_the_wrong_scale(toy, tmp_path, best_score):
    file = INPUTS / "regress/years.csv"
    keys = {"init_from": toy.run, "data.train": file, "data.eval": file, "best_score": best_score}
    keys |= {"train.steps": 60, "train.learning_rate": 3e-3, "train.eval_every": 2}
    keys["train.log_every"] = 2
    results = pert_jax.run("regress", tmp_path, keys)
    errors = [row["eval/mean_squared_error"] for row in metrics(tmp_path)]
    assert results["mean_squared_error"] < min(errors) + 0.01 * max(errors) < 0.1 * max(errors)


def test_a_kept_regression_head_is_fitted_to_labels_of_another_scale(toy, tmp_path):
    def scored(scale):
        return [{"text": x["text"], "label": scale * len(x["label"])} for x in PETS]

    keys = keys_for(toy, tmp_path, scored(1000), train__steps=40, train__learning_rate=3e-3)
    first = pert_jax.run("regress", tmp_path / "first", keys)
    keys = keys_for(toy, tmp_path, scored(0.1), init_from=tmp_path / "first", train__steps=2)
    second = pert_jax.run("regress", tmp_path / "second", keys)
    assert second["before"]["pearson"] == pytest.approx(first["pearson"], abs=1e-3)
    assert second["mean_squared_error"] < 0.5 * np.var([each["label"] for each in scored(0.1)])


def test_a_run_that_learnt_nothing_exits_1_and_its_records_say_so(toy, tmp_path):
    tagged = [{"tokens": x.split(), "ner_tags": ["O"] * 3} for x in TEXTS]
    keys = keys_for(toy, tmp_path, [*tagged * 4, {"tokens": ["z"], "ner_tags": ["B-X"]}])
    (tmp_path / "dev.jsonl").write_text(
        "".join(json.dumps({"tokens": [x], "ner_tags": ["B-X"]}) + "\n" for x in CHOICES[2] * 2)
    )
    keys |= {"data.eval": tmp_path / "dev.jsonl"}
    assert "problem" not in pert_jax.run("ner", tmp_path / "short", keys | {"train.steps": 20})
    command = ["finetune", "--config=ner", f"--workdir={tmp_path}/run", *flags(**keys)]
    with pytest.raises(LearntNothing, match="finds no entity"):
        run(*command, "--config.train.steps=100")
    with pytest.raises(LearntNothing):
        pert_jax.run("ner", tmp_path / "run", keys)
    run("report", tmp_path / "run", f"--out={tmp_path}/report.html")
    run("export", tmp_path / "run", tmp_path / "out")
    for file in ("run/results.json", "report.html", "out/README.md"):
        assert "learnt nothing" in (tmp_path / file).read_text(encoding="utf-8")


@pytest.mark.parametrize("kept_steps", [[], [2]])
def test_a_killed_runs_best_weights_do_not_pass_for_those_of_another_rate(
    toy, tmp_path, kept_steps
):
    keys = keys_for(toy, tmp_path, PETS, train__steps=30, train__eval_every=10)
    keys |= {"train.checkpoint_every": 2, "train.keep_checkpoints": 20, "train.learning_rate": 1e-2}
    killed = pert_jax.run("classify", folder := tmp_path / "run", keys)
    (folder / "results.json").unlink()
    for each in (folder / "checkpoints").glob("[0-9]*"):
        if int(each.name) not in kept_steps:
            shutil.rmtree(each)
    results = pert_jax.run("classify", folder, keys | {"train.learning_rate": 1e-9})
    own = max(row.get("eval/accuracy", 0) for row in metrics(folder))
    assert results["accuracy"] == own < killed["accuracy"]


def test_other_weights_at_init_from_are_refused_and_none_are_not(toy, tmp_path):
    start = toy.unfinished(tmp_path / "start")
    keys = keys_for(toy, tmp_path, PETS, init_from=start, train__steps=2)
    adapting = {"init_from": start, "data.source": toy.corpus, "train.steps": 1, "data.seq_len": 32}
    runs = ("classify", tmp_path / "tuned", keys), ("adapt", tmp_path / "adapted", adapting)
    before = [pert_jax.run(*each) for each in runs]
    run(*toy.train(start))
    for each in runs:
        with pytest.raises(InputError, match="another starting model"):
            pert_jax.run(*each)
    shutil.rmtree(start)
    assert [pert_jax.run(*each) for each in runs] == before
