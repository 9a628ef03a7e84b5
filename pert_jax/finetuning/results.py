"""What results.json holds, and how the best of several runs is chosen: by dev scores alone."""

import statistics
from typing import Any

from pert_jax.errors import LearntNothing
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import rate_name, seed_name
from pert_jax.training.best_weights import MainScore

Results = dict[str, Any]
_NOT_SCORES = (
    *("step", "seed", "before", "test", "best_run", "learning_rate", "by_learning_rate"),
    *("problem", "score_kind", "shared_with_training"),
    *("left_out_of_training", "left_out_of_dev", "left_out_of_test"),
)


def scores_of(results: Results) -> dict[str, float]:
    """Of one seed's results."""
    return {name: value for name, value in results.items() if name not in _NOT_SCORES}


def require_learning(results: Results) -> None:
    """For the user's own command. A study goes on with the low score."""
    if "problem" in results:
        raise LearntNothing(
            f"{results['problem']} Check the texts and labels shown above. If they are right, give "
            "more examples or a stronger init_from, or in a new --workdir try "
            "--config.learning_rates='(3e-5, 1e-4, 3e-4, 1e-3)'."
        )


def summarise(every: list[Results], main_score: MainScore) -> Results:
    """The best run's results, with the mean and the standard deviation over all."""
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


def mean_scores(results: Results) -> dict[str, float]:
    """Returns the mean over the seeds, if there are several."""
    return results.get("mean", results)


def of_best_rate(by_rate: dict[float, Results], best: float, score: str) -> Results:
    listed = {f"{rate:g}": mean_scores(each)[score] for rate, each in by_rate.items()}
    told = ", ".join(f"{value:.4f} at {rate}" for rate, value in listed.items())
    say(f"{score} by learning rate: {told}. The best is {best:g}.")
    chosen = {"best_run": rate_name(best), "learning_rate": best, "by_learning_rate": listed}
    return by_rate[best] | chosen
