"""The study, its probes and its tables."""

import json
import shutil

import numpy as np
import pytest
from toy_runs import ROOT, flags, metrics, overrides, run

from pert_jax.data import store
from pert_jax.errors import Diverged, InputError
from pert_jax.finetuning.task import Feature
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.study import StudySettings
from pert_jax.tokenization.tokenizer_files import load_tokenizer
from pert_jax.tools.compare import tables
from pert_jax.tools.study import probes, running
from pert_jax.tools.study.timing import step_seconds
from pert_jax.training.rate_search import best_rate

OWN_STUDY = f"""
import runpy

def get_config():
    config = runpy.run_path("{ROOT}/configs/study.py")["get_config"]()
    config.own_objective = runpy.run_path("{ROOT}/examples/replaced_tokens.py")["ReplacedTokens"]()
    return config
"""


def study_flags(toy, folder, **changes):
    reviews = folder / "reviews.tsv"
    rows = [f"{'the ' * (n % 9)}{pet}\t{pet}" for n in range(20) for pet in ("cat", "dog")]
    reviews.write_text("\n".join(["sentence\tlabel", *rows]))
    keys = {"data__source": toy.corpus, "data__tokenizer": toy.vocabulary, "data__seq_len": 32}
    keys |= {"model__layers": 2, "model__hidden": 32, "model__heads": 2, "data__eval_fraction": 0.2}
    keys |= {"train__steps": 4, "train__batch_size": 8, "train__optimizer": "adamw", "repeats": 2}
    keys |= {"rate_factors": "(1,)", "ablations": "scope=span", "ablation_tasks": "classify"}
    keys |= {"classify__data__train": reviews, "classify__data__eval": reviews}
    keys |= {"classify__train__steps": 4, "classify__train__batch_size": 40}
    keys |= {"classify__train__optimizer": "adamw", "classify__data__max_eval_examples": 30}
    keys |= {"objectives": "perlm,mlm", "equal_time": False, "classify__few_labels": 0}
    return ["study", f"--workdir={folder / 'study'}", *flags(**keys | changes)]


@pytest.mark.slow
def test_a_study_tabulates_its_runs_and_resumes(toy, tmp_path):
    printed, folder = run(*study_flags(toy, tmp_path)), tmp_path / "study"
    results = json.loads((folder / "study.json").read_text())["results"]
    assert list(results) == ["scratch", "perlm", "mlm", "scope=span"]
    assert printed == (folder / "tables.md").read_text(encoding="utf-8")
    assert "classify accuracy, short" in printed and "Word boundary probe" in printed
    assert "scope-span/pretraining" in (folder / "report.html").read_text(encoding="utf-8")

    stored = {}
    for name, model in results.items():
        tuned = folder / model["tasks"]["classify"]["run"]
        scores = [max(r["eval/accuracy"] for r in metrics(tuned / f"seed-{n}")) for n in (0, 1)]
        assert model["tasks"]["classify"]["values"] == scores
        assert f"{100 * np.mean(scores):.1f} ± {100 * np.std(scores, ddof=1):.1f}" in printed
        assert len((tuned / "seed-0/predictions.jsonl").read_text().splitlines()) == 30
        start = json.loads((tuned / "seed-1/config.json").read_text())["init_from"]
        assert start == ("" if name == "scratch" else str(folder / model["run"]))
        if start:
            stored[name] = json.loads((folder / model["run"] / "config.json").read_text())
    assert stored["mlm"]["objective"] == "mlm" and stored["scope=span"]["perlm"]["scope"] == "span"
    assert stored["mlm"]["train"] == stored["perlm"]["train"] == stored["scope=span"]["train"]

    logs = {file: file.stat().st_mtime_ns for file in folder.glob("*lm/**/metrics.jsonl")}
    unfinished = folder / results["scope=span"]["tasks"]["classify"]["run"]
    shutil.rmtree(unfinished / "seed-1")
    (unfinished / "results.json").unlink()
    assert run(*study_flags(toy, tmp_path, classify__train__log_every=7)) == printed
    assert len(logs) == 6 and logs == {file: file.stat().st_mtime_ns for file in logs}

    with pytest.raises(InputError, match=r"another classify.train.steps \(4, now 5\)"):
        run(*study_flags(toy, tmp_path, classify__train__steps=5))
    with pytest.raises(InputError, match="the task classify, which this command leaves out"):
        run(*study_flags(toy, tmp_path, classify__data__train="", ner__data__train="x"))
    (tmp_path / "other.tsv").write_text("sentence\tlabel\na cat\tcat\na dog\tdog\n")
    with pytest.raises(InputError, match="other data for classify"):
        run(*study_flags(toy, tmp_path, classify__data__eval=tmp_path / "other.tsv"))
    assert json.loads((folder / "study.json").read_text())["results"] == results


def test_each_objective_gets_its_own_best_rate_and_ablations_take_perlms(
    toy, tmp_path, monkeypatch
):
    keys = {"train__learning_rate": 1.0, "tuning_steps": 1, "length_exponent": -0.5}  # Of 4 steps
    arguments = study_flags(toy, tmp_path, rate_factors="(8, 1, 2, 4)", **keys)
    settings = load_settings(StudySettings, "study", overrides(arguments[2:]))
    rates = {}

    def pretrain(settings, folder):
        best = {"mlm": 4, "perlm": 2}[settings.objective]
        if settings.train.learning_rate == 8:
            raise Diverged
        rates[folder.parent.name, folder.name] = settings.train.learning_rate
        return {"eval/loss": abs(settings.train.learning_rate - best)}

    monkeypatch.setattr(running, "pretrain", pretrain)
    study = running.Study(settings, running.storage.path(tmp_path / "study"))
    for model in ("mlm", "perlm", "scope=span"):
        study.pretrained(model)
    assert [rates[name, "pretraining"] for name in ("mlm", "perlm", "scope-span")] == [2, 1, 1]
    assert len(rates) == 9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"objectives": "perlm,bert"}, "objective is 'bert'"),
        ({"objectives": ""}, "List the objectives"),
        ({"reference": "./absent"}, "does not exist"),
        ({"ablations": "word"}, "KEY=VALUE"),
        ({"ablations": "scope=line"}, "scope is 'line'"),
        ({"classify__data__seq_len": 768}, "512 positions.*--config.classify.data.KEY"),
        ({"model__heads": 1}, "two heads"),
        ({"ner__train__platform": "tpu"}, "one platform"),
        ({"ablation_tasks": "nre"}, "'nre'"),
        ({"classify__data__train": ""}, "at least one task"),
        ({"qa__data__train": "absent.json"}, "absent.json"),
        ({"classify__data__eval": "unlabelled.tsv"}, "label"),
    ],
)
def test_a_mistake_stops_a_study_before_any_training(toy, tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unlabelled.tsv").write_text("sentence\tlabel\nthe cat\t-\n")
    with pytest.raises(InputError, match=message):
        run(*study_flags(toy, tmp_path, **change))
    assert not list(tmp_path.glob("study/**/metrics.jsonl"))


@pytest.mark.parametrize(
    ("true", "widenings", "found", "trials"),
    [(8, 5, 8, 5), (0.25, 5, 0.25, 5), (64, 2, 8, 4), (8, 0, 2, 2)],
)
def test_a_best_rate_at_the_edge_widens_the_grid(true, widenings, found, trials):
    tried = []

    def loss(rate):
        tried.append(rate)
        return abs(np.log(rate / true))

    assert best_rate([1, 2], widenings, loss) == found and len(tried) == trials


def test_the_grid_widens_downwards_from_rates_that_diverge():
    def loss(rate):
        if rate > 0.5:
            raise Diverged
        return -rate

    assert best_rate([1, 2], 3, loss) == 0.5
    with pytest.raises(Diverged):
        best_rate([4, 8], 1, loss)


@pytest.mark.slow
def test_any_objectives_get_equal_time_beside_a_reference_and_with_few_labels(
    toy, tmp_path, monkeypatch
):
    def seconds(recipes, corpus):
        assert all(seconds > 0 for (seconds,) in step_seconds(recipes, corpus))
        return [[3.0], [2.0]]

    monkeypatch.setattr(running, "step_seconds", seconds)
    (tmp_path / "own.py").write_text(OWN_STUDY)
    keys = {"objectives": "perlm+mlm,replaced_tokens", "equal_time": True, "reference": toy.run}
    keys |= {"classify__few_labels": 40, "classify__few_steps": 4}
    printed = run(*study_flags(toy, tmp_path, **keys), f"--config={tmp_path}/own.py")
    folder = tmp_path / "study"
    steps = [
        metrics(folder / name / "pretraining")[-1]["step"] for name in keys["objectives"].split(",")
    ]
    assert steps == [4, 6]
    assert "| | scratch | perlm+mlm | replaced_tokens | reference |" in printed.replace(
        "|  |", "| |"
    )
    assert "perlm+mlm against the others" in printed and "classify-few accuracy" in printed
    assert "replaced_tokens" in (folder / "scores.svg").read_text(encoding="utf-8")
    with pytest.raises(InputError, match="you can only append"):
        run(
            *study_flags(toy, tmp_path, **keys | {"objectives": "mlm"}),
            f"--config={tmp_path}/own.py",
        )


def test_the_boundary_probe_finds_a_planted_signal_and_none_in_noise():
    rng = np.random.default_rng(0)
    marks = store.TEXT | store.WORD * (rng.random((60, 20)) < 0.7)
    examples = [Feature(0, row, row, row) for row in marks]
    noise = rng.normal(size=(60, 20, 64))
    planted = noise + 10 * (marks & store.WORD > 0)[..., None] * np.eye(64)[3]
    assert min(probes.word_start_accuracy(examples, lambda _: planted, 3)["accuracy"]) == 1
    blind = probes.word_start_accuracy(examples, lambda _: noise, 3)
    assert np.mean(blind["accuracy"]) < np.mean(blind["commoner"]) == pytest.approx(0.7, abs=0.03)


def test_shuffling_moves_a_share_of_each_text_and_outputs_follow_their_tokens(toy):
    tokenizer, seen = load_tokenizer(toy.vocabulary), []
    first, second = np.arange(100, 140), np.arange(200, 220)
    ids = np.r_[tokenizer.cls_id, first, tokenizer.sep_id, second, tokenizer.sep_id]
    types = np.repeat([0, 1], [42, 21])

    def echo(features):
        seen.extend(each.input_ids for each in features)
        return seen

    (restored,) = probes.shuffled_outputs([Feature(0, ids, types, ids)], echo, tokenizer, 0)
    assert (restored == ids).all() and (seen[0] // 100 == ids // 100).all()
    assert [(seen[0] != ids)[types == side].sum() for side in (0, 1)] == [6, 3]


def test_a_difference_within_noise_is_called_none():
    # Equal spreads of 0.01 and three seeds: Student's t passes 2.776 at a gap of 0.0227.
    scores = np.array([0.49, 0.50, 0.51])
    assert tables.difference(scores + 0.022, scores) == "no difference"
    assert tables.difference(scores - 0.023, scores) == "-2.3"
    assert tables.difference([0.0, 0.0], [0.0, 0.0]) == "no difference"


def test_a_study_compares_adapted_models_with_their_starting_point(toy, tmp_path):
    keys = {"init_from": toy.run, "objectives": "mac", "classify__train__learning_rate": 0.01}
    printed = run(*study_flags(toy, tmp_path, **keys), "--config=study:adapt")
    results = json.loads((tmp_path / "study/study.json").read_text())["results"]
    assert list(results) == ["init_from", "mac"] and str(toy.run) in printed
    assert "## mac against the others\n\n|  | init_from |" in printed
    for run_folder in (
        f"{results['init_from']['tasks']['classify']['run']}/seed-0",
        "mac/pretraining",
    ):
        config = json.loads((tmp_path / "study" / run_folder / "config.json").read_text())
        assert config["init_from"] == str(toy.run)
