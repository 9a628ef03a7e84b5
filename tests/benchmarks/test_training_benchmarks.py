"""The benchmarks that train for hours, with made-up runs: their settings must still load."""

import math

import pytest

from benchmarks import adapting, distilling, full_length, modern_recipe, training_runs
from benchmarks.measuring import Folders
from benchmarks.training_runs import shortest, tuned_rate
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretrain import curriculum


def distance_from(best):
    return lambda rate: math.log(rate / best) ** 2


def test_the_best_rate_is_found_from_either_side():
    assert [tuned_rate(distance_from(4), first) for first in (0.25, 4, 64)] == [4, 4, 4]


def test_the_shortest_run_is_found_from_either_side():
    found = [shortest(lambda steps: steps >= 3, [1, 2, 3, 4, 5], first) for first in (1, 3, 5)]
    assert found == [3, 3, 3] and shortest(lambda _: False, [1, 2], 1) is None


def made_up_pretraining(settings, _):
    loss = 1 + distance_from(1.5e-3)(settings.train.learning_rate or 1)
    return {"eval/loss": loss, "eval/moved_accuracy": 0.1 / loss, "eval/chance_accuracy": 0.01}


def made_up_finetuning(settings, _):
    best = 1 / (1 + distance_from(2e-3)(settings.train.learning_rate))
    runs = [dict.fromkeys(("f1", "accuracy", "spearman"), best - gap) for gap in (0, 0.01)]
    return {"runs": runs, "mean": runs[0], "std": runs[1]}


def made_up_step_seconds(recipes, _):
    return [[0.1] * len(curriculum(x, objective_of(x)).schedule(1000)) for x in recipes]


@pytest.mark.parametrize(
    ("benchmark", "count"),
    [
        (adapting.tiny_rows, 4),
        (adapting.six_layer_rows, 2),
        (distilling.equal_token_rows, 6),
        (full_length.english_rows, 2),
        (modern_recipe.chinese_rows, 3),
    ],
)
def test_a_benchmark_gives_its_rows_and_trains_only_once(benchmark, count, tmp_path, monkeypatch):
    monkeypatch.setattr(training_runs, "prepare_ahead", lambda *_: None)
    monkeypatch.setattr(training_runs, "open_corpus", lambda *_: None)
    monkeypatch.setattr(training_runs, "train", made_up_pretraining)
    monkeypatch.setattr(training_runs, "finetune", made_up_finetuning)
    monkeypatch.setattr(full_length, "step_seconds", made_up_step_seconds)
    monkeypatch.setattr(modern_recipe, "step_seconds", made_up_step_seconds)
    folders = Folders(tmp_path / "data", tmp_path / "work")
    rows = list(benchmark(folders))
    assert len(rows) == count

    for name in ("train", "finetune"):
        monkeypatch.setattr(training_runs, name, lambda *_: pytest.fail("It trained again."))
    assert list(benchmark(folders)) == rows
