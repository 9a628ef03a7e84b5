"""`compare`: its figures, its resuming, and its suites."""

import io
import json
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from stand_in_hub import Repositories, serving
from toy_runs import flags, run, sentence

from pert_jax.errors import Diverged, InputError, Interrupted
from pert_jax.finetuning.splits import Splits
from pert_jax.finetuning.tasks import task_of
from pert_jax.tools.compare import fine_tunings, running, suites, tables

SHORT = flags(train__steps=6, train__batch_size=16)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("suite"), random.Random(0)
    texts = list(dict.fromkeys(sentence(rng) for _ in range(130)))
    labels = {"classify/pets": lambda x: "cat" in x or "dog" in x, "regress/size": len}
    for name, label in labels.items():
        (folder / name).mkdir(parents=True)
        for split, part in (("train", texts[30:]), ("dev", texts[:30])):
            rows = [f"{text}\t{label(text)}" for text in part]
            (folder / name / f"{split}.tsv").write_text("\n".join(["text\tlabel", *rows]))
    (folder / "suite.json").write_text('{"pets": {"best_score": "matthews"}}')
    return folder


def command(toy, suite, folder, *more):
    models = toy.run, f"{toy.run}@7"
    return "compare", *models, f"--suite={suite}", f"--workdir={folder}", "--seeds=2", *SHORT, *more


@pytest.fixture(scope="module")
def compared(toy, suite, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "_WIDENINGS", 0)
        return folder, run(*command(toy, suite, folder))


def results_in(folder):
    return json.loads((folder / "results.json").read_text())["models"]


def test_the_figures_equal_those_of_fine_tunings_run_one_by_one(toy, suite, compared, tmp_path):
    folder, printed = compared
    name = f"{toy.run}@7"
    model = results_in(folder)[name]
    for data_set, task, score in (
        ("pets", "classify", "matthews"),
        ("size", "regress", "spearman"),
    ):
        found, home = model["tasks"][data_set], suite / task / data_set
        keys = {"data__train": home / "train.tsv", "data__eval": home / "dev.tsv", "repeats": 2}
        keys |= {"init_from": name, "train__learning_rate": found["learning_rate"]}
        arguments = (
            f"--config={task}",
            f"--workdir={tmp_path / task}",
            f"--config.best_score={score}",
        )
        alone = json.loads(run("finetune", *arguments, *SHORT, *flags(**keys)))
        assert found["values"] == [each[score] for each in alone["runs"]]
        assert (found["mean"], found["std"]) == (alone["mean"][score], alone["std"][score])
        assert f"{100 * found['mean']:.1f} ± {100 * found['std']:.1f}" in printed
        tried = folder.glob(f"{found['run'].partition('/')[0]}/{data_set}-*/seed-0/results.json")
        scores = [json.loads(file.read_text())[score] for file in tried]
        assert len(scores) == 2 and found["values"][0] == max(scores)
    assert model["average"] == pytest.approx(np.mean([x["mean"] for x in model["tasks"].values()]))
    assert model["weights"] != results_in(folder)[str(toy.run)]["weights"]
    assert model["tokens_per_second"] > 0 and "Parameters" in printed
    assert "pets Matthews" in (folder / "scores.svg").read_text(encoding="utf-8")
    assert not list(folder.glob("**/checkpoints"))


def test_it_resumes_and_refuses_other_settings_or_data(toy, suite, compared, tmp_path):
    folder = shutil.copytree(compared[0], tmp_path / "compare")
    shutil.rmtree(folder / results_in(folder)[str(toy.run)]["tasks"]["size"]["run"] / "seed-1")
    logs = {file: file.stat().st_mtime_ns for file in folder.glob("**/metrics.jsonl")}
    assert run(*command(toy, shutil.copytree(suite, tmp_path / "moved"), folder)) == compared[1]
    assert logs == {file: file.stat().st_mtime_ns for file in logs}

    with pytest.raises(InputError, match="another train.warmup for"):
        run(*command(toy, suite, folder, "--config.train.warmup=0.5"))
    with open(tmp_path / "moved/regress/size/dev.tsv", "a") as file:
        file.write("\nOne more row.\t13")
    with pytest.raises(InputError, match="other examples for size"):
        run(*command(toy, tmp_path / "moved", folder))


def test_another_process_finds_the_same_tagged_examples(tmp_path):
    """Each process orders a set of strings in its own way."""
    home = tmp_path / "ner/names"
    home.mkdir(parents=True)
    for split, city in (("train", "York"), ("dev", "Delhi")):
        (home / f"{split}.conll").write_text(f"In O\nNew B-LOC\n{city} I-LOC\n")
    script = f"""
from pert_jax.tools.compare.running import _fingerprint, _read, _settings, read_suite
settings = _settings("names", read_suite({str(tmp_path)!r})["names"], 1, {{}})
splits = _read("names", settings)
print(_fingerprint(settings, splits), splits.train[0].letters, sep="\\n")
"""
    (first, order), (second, other_order) = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        ).splitlines()
        for seed in "35"
    )
    assert first == second and order != other_order


def test_a_model_that_diverges_scores_zero_and_the_rest_go_on(toy, suite, tmp_path, monkeypatch):
    finetune = fine_tunings.finetune

    def diverge_on_one(settings, folder, splits):
        if settings.init_from.endswith("@7") and settings.task == "classify":
            raise Diverged
        return finetune(settings, folder, splits=splits)

    monkeypatch.setattr(fine_tunings, "finetune", diverge_on_one)
    printed = run(*command(toy, suite, tmp_path, "--seeds=1", "--config.train.learning_rate=0.01"))
    tasks = results_in(tmp_path)[f"{toy.run}@7"]["tasks"]
    assert tasks["pets"]["values"] == [0] and "0.0 †" in printed
    assert tasks["size"]["learning_rate"] == 0.01 and tasks["size"]["mean"] != 0


def test_a_run_that_is_still_training_may_delete_its_checkpoint(toy, suite, tmp_path, monkeypatch):
    unfinished, finetune = toy.unfinished(tmp_path / "run"), fine_tunings.finetune

    def delete_and_finetune(*arguments, **named):
        shutil.rmtree(unfinished / "checkpoints", ignore_errors=True)
        return finetune(*arguments, **named)

    monkeypatch.setattr(fine_tunings, "finetune", delete_and_finetune)
    options = f"--suite={suite}", f"--workdir={tmp_path / 'out'}", "--seeds=1", *SHORT
    assert "Average" in run("compare", unfinished, *options, "--config.train.learning_rate=0.01")


def test_a_transformers_folder_with_its_own_checkpoints_is_not_taken_for_a_run(
    toy, suite, tmp_path
):
    run("export", toy.run, model := tmp_path / "model")
    (model / "checkpoints/checkpoint-500").mkdir(parents=True)
    options = f"--suite={suite}", f"--workdir={tmp_path / 'out'}", "--seeds=1", *SHORT
    assert "Average" in run("compare", model, *options, "--config.train.learning_rate=0.01")


def test_the_table_goes_on_the_card_of_those_weights_only(toy, compared, tmp_path):
    run("export", toy.run, tmp_path / "out", f"--comparison={compared[0]}")
    card = (tmp_path / "out/README.md").read_text(encoding="utf-8")
    assert "| This model | run@7 |" in card and "| Average |" in card
    assert str(toy.folder) not in card + (tmp_path / "out/config.json").read_text()
    with pytest.raises(InputError, match="no finished comparison of these weights"):
        run("export", f"{toy.run}@14", tmp_path / "other", f"--comparison={compared[0]}")


def test_only_a_clear_lead_is_bold_and_names_stay_text():
    def model(*values):
        return fine_tunings.with_average({"a": {"score": "f1", "values": values}})

    results = {"x|<b>": model(0.80, 0.81, 0.82), "y": model(0.50, 0.51, 0.52)}
    assert "| x\\|\\<b\\> | y |" in (text := tables.scores_table(results))
    assert "| a F1 | **81.0 ± 1.0** | 51.0 ± 1.0 |" in text
    assert "**" not in tables.scores_table(results | {"z": model(0.79, 0.80, 0.81)})


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("./absent", "does not exist"),
        ("--suite=squad", "is not a suite"),
        ("--config.data.train=a.tsv", "compare sets data.train itself"),
        ("--config.data.seq_len=600", "512 positions.*on pets"),
    ],
)
def test_a_mistake_stops_it_before_any_training(toy, suite, tmp_path, argument, message):
    with pytest.raises(InputError, match=message):
        run("compare", f"--suite={suite}", f"--workdir={tmp_path}", toy.run, argument)
    assert not list(tmp_path.glob("**/metrics.jsonl"))


PAIR = ("sentence1", "sentence2")
COLUMNS = {  # As the hub's copies name them
    **dict.fromkeys(("cola", "sst2", "tnews"), ("sentence",)),
    **dict.fromkeys(("mrpc", "stsb", "rte", "ocnli", "lcqmc", "bq"), PAIR),
    **dict.fromkeys(("mnli", "xnli"), ("premise", "hypothesis")),
    "qqp": ("question1", "question2"),
    "qnli": ("question", "sentence"),
    "chnsenticorp": ("text",),
}


def table_like(name, task, count, first):
    numbers, features = range(first, first + count), {}
    if task == "qa":
        answers = {"text": ["cat"], "answer_start": [4]}
        rows = [
            {"id": str(n), "context": f"The cat {n}.", "question": f"Who {n}?", "answers": answers}
            for n in numbers
        ]
    elif task == "ner":
        rows = [
            {"id": str(n), "tokens": ["北", "京", str(n)], "ner_tags": [1, 2, 0]} for n in numbers
        ]
        tags = {"names": ["O", "B-LOC", "I-LOC"], "_type": "ClassLabel"}
        features["ner_tags"] = {"feature": tags, "_type": "Sequence"}
    else:
        label = "score" if name in ("lcqmc", "bq") else "label"
        rows = [
            {x: f"{x} {n}" for x in COLUMNS[name]} | {label: n / 7 if name == "stsb" else n % 2}
            for n in numbers
        ]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(
        pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata), content := io.BytesIO()
    )
    return content.getvalue()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(Repositories, monkeypatch, tmp_path / "cache") as server:
        for name, each in (x for suite in suites.SHIPPED.values() for x in suite.items()):
            empty = {"files": {}, "private": False}
            files = server.repositories.setdefault(each.repository, empty)["files"]
            dev = (
                "validation_matched"
                if name == "mnli"
                else "test"
                if name == "msra"
                else "validation"
            )
            sizes = {"validation_mismatched": 3, "test": 4} | {"train": 8, dev: 6}
            ending = "-00000-of-00001.parquet" if each.revision == "main" else "/0000.parquet"
            for number, (split, size) in enumerate(sizes.items()):
                files[f"{each.folder}/{split}{ending}"] = table_like(
                    name, each.task, size, 10 * number
                )
        yield server


@pytest.mark.parametrize("name", suites.SHIPPED)
def test_a_shipped_suite_reads_the_right_splits_and_columns(hub, name):
    for title, data_set in suites.read_suite(name).items():
        settings = running._settings(title, data_set, 1, {})
        splits = Splits.read(task_of(settings.task), settings.data)
        assert (len(splits.train), len(splits.eval)) == (8, 6), title
        if title in COLUMNS:
            first = splits.train[0]
            assert tuple(x.split()[0] for x in (first.text, first.pair) if x) == COLUMNS[title]


def test_glue_runs_from_the_hub_and_a_failing_hub_is_named(toy, hub, tmp_path, monkeypatch):
    monkeypatch.setitem(suites.SHIPPED, "glue", {"cola": suites.SHIPPED["glue"]["cola"]})
    arguments = "compare", toy.run, "--suite=glue", "--seeds=1", f"--workdir={tmp_path / 'out'}"
    hub.fails = lambda *_: 503
    with pytest.raises(Interrupted, match="did not supply the data set nyu-mll/glue"):
        run(*arguments)
    hub.fails = lambda *_: 0
    assert "| cola Matthews |" in run(*arguments, *SHORT, "--config.train.learning_rate=0.01")
