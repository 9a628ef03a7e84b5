"""What a fine-tuning reports: results.json, its tables of scores, and whether it learnt at all."""

import statistics
from typing import Any

from pert_jax.errors import LearntNothing
from pert_jax.finetuning.labels import counted
from pert_jax.finetuning.task import Examples, Predictions, Task
from pert_jax.runtime.console import say, table
from pert_jax.runtime.run_layout import rate_name, seed_name
from pert_jax.training.best_weights import MainScore
from pert_jax.training.metrics import Scores

Results = dict[str, Any]
_NOT_SCORES = (
    *("step", "seed", "before", "test", "best_run", "learning_rate", "by_learning_rate"),
    *("problem", "score_kind", "shared_with_training"),
    *("left_out_of_training", "left_out_of_dev", "left_out_of_test"),
)
_MOST_CLASSES = 30
_FEWEST_STEPS, _FEWEST_CASES = 100, 5  # A run with fewer is too small to judge.


def scores_of(results: Results) -> Scores:
    return {name: value for name, value in results.items() if name not in _NOT_SCORES}


def require_learning(results: Results) -> None:
    """Only the user's own command fails. A study goes on with the low score."""
    if "problem" in results:
        raise LearntNothing(
            f"{results['problem']} Check the texts and labels shown above. If they are right, give "
            "more examples or a stronger init_from, or in a new --workdir try "
            "--config.learning_rates='(3e-5, 1e-4, 3e-4, 1e-3)'."
        )


def summarise(every: list[Results], main_score: MainScore) -> Results:
    """Returns the best seed's results, with the mean and the standard deviation over all."""
    if len(every) == 1:
        return every[0]
    best = max(every, key=main_score.signed_score)
    name = main_score.name
    values = {name: [results.get(name, 0.0) for results in every] for name in scores_of(best)}
    mean = {name: statistics.mean(each) for name, each in values.items()}
    spread = {name: statistics.stdev(each) for name, each in values.items()}
    say(
        f"{name} over {len(every)} seeds: best {best[name]:.4f}, "
        f"mean {mean[name]:.4f}, standard deviation {spread[name]:.4f}."
    )
    return best | {"best_run": seed_name(best["seed"]), "mean": mean, "std": spread, "runs": every}


def mean_scores(results: Results) -> Scores:
    """Returns the mean over the seeds, if there are several."""
    return results.get("mean", results)


def of_best_rate(by_rate: dict[float, Results], best: float, score: str) -> Results:
    listed = {f"{rate:g}": mean_scores(each)[score] for rate, each in by_rate.items()}
    told = ", ".join(f"{value:.4f} at {rate}" for rate, value in listed.items())
    say(f"{score} by learning rate: {told}. The best is {best:g}.")
    chosen = {"best_run": rate_name(best), "learning_rate": best, "by_learning_rate": listed}
    return by_rate[best] | chosen


def say_tables(task: Task, results: Results, examples: Examples) -> None:
    """Shows the overall scores, and then those of each class in `examples`: test, or else dev."""
    title = results.get("score_kind", "dev")
    dev = {k: v for k, v in scores_of(results).items() if isinstance(v, int | float)}
    columns = {f"{title} before": results.get("before"), title: dev, "test": results.get("test")}
    by_column = {name: scores for name, scores in columns.items() if scores}

    def cell(scores: Scores, name: str) -> str:
        return f"{scores[name]:.4f}" if name in scores else ""

    overall = dict.fromkeys(name for each in by_column.values() for name in each if "/" not in name)
    rows = [[name, *(cell(each, name) for each in by_column.values())] for name in overall]
    say("\n" + table([["score", *by_column], *rows]) + "\n")
    split, scores = list(by_column.items())[-1]
    names = task.matched_label_names(examples)
    counts = counted([names[x] for x in task.labels_of(e) or ()] for e in examples)
    kinds = [x for x in ("precision", "recall", "f1") if any(f"{x}/{y}" in scores for y in counts)]
    rows = [
        [label, f"{count:,}", *(cell(scores, f"{kind}/{label}") for kind in kinds)]
        for label, count in counts.most_common(_MOST_CLASSES)
    ]
    if kinds:
        say(table([[f"{split} class", "count", *kinds], *rows]) + "\n")


def problem(task: Task, dev: Examples, predictions: Predictions, scores: Scores, steps: int) -> str:
    """Returns a sentence if a run learnt nothing. If it is too small to tell, it only says so."""
    if len(dev) < 2 or not (failure := task.failure(dev, predictions, scores)):
        return ""
    if steps < _FEWEST_STEPS:
        say(f"After only {steps:,} steps, the model has learnt nothing yet: {failure}.")
    elif _baseline_errors(task, dev) < _FEWEST_CASES:
        say(f"The dev set is too small to tell whether the model has learnt: {failure}.")
    else:
        return f"The model learnt nothing: {failure}."
    return ""


def _baseline_errors(task: Task, examples: Examples) -> int:
    """Counts the answers that always giving the commonest one, or none, would miss."""
    every = [each for each in map(task.labels_of, examples) if each is not None]
    counts = counted(every)
    is_one_each = len(counts) > 1 and all(len(each) == 1 for each in every)
    return counts.total() - is_one_each * max(counts.values()) if counts else len(examples)
