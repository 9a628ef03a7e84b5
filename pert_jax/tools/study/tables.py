"""A study's results as Markdown. A difference within noise is called none."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from pert_jax.finetuning import seed_noise
from pert_jax.settings.study import PERLM, REFERENCE, START
from pert_jax.tools.study.probes import SHUFFLED_SHARE

_NOTE = (
    "Scores are percentages: the mean ± the standard deviation over the fine-tuning seeds, or the "
    "probe's folds. A difference is named only if Welch's t-test gives p < "
    f"{seed_noise.SIGNIFICANCE}. Each model was pretrained once, so the noise of pretraining is "
    "not in the spread."
)


def markdown(results: Mapping[str, Any]) -> str:
    """`results` are the `results` of study.json, by model."""
    main, titles = main_models(results), task_titles(results)
    own = {name: each for name, each in main.items() if name != REFERENCE}
    baseline, first, *rivals = own
    scores = {title: _values(main, task, "values") for task, title in titles.items()}
    own = {name: each for name, each in own.items() if "word_starts" in each}
    probe = {name: each["word_starts"]["accuracy"] for name, each in own.items()}
    scores["Word boundary probe"] = probe
    commoner = statistics.mean(results[first]["word_starts"]["commoner"])
    parts = ["## Scores", _scores_table(scores)]
    parts.append(f"The commoner answer alone scores {100 * commoner:.1f} on the probe.")
    if START in main:
        parts[-1] += f" The others continue {START}, which is {main[START]['name']}."
    if REFERENCE in main:
        parts[-1] += f" The reference is {main[REFERENCE]['name']}."

    rivals.append(baseline)
    rows = [
        [title, *(difference(values[first], values[x]) if x in values else "" for x in rivals)]
        for title, values in scores.items()
    ]
    parts += [f"## {first} against the others", _table(["", *rivals], rows)]

    if ablations := {name: each for name, each in results.items() if name not in main}:
        shared, tasks = list(next(iter(ablations.values()))["tasks"]), results[PERLM]["tasks"]
        rows = [[PERLM, *(x for t in shared for x in (summary(tasks[t]["values"]), ""))]]
        for name, each in ablations.items():
            pairs = [(each["tasks"][t]["values"], tasks[t]["values"]) for t in shared]
            rows.append([name, *(x for a, b in pairs for x in (summary(a), difference(a, b)))])
        columns = [x for task in shared for x in (titles[task], f"Against {PERLM}")]
        parts += ["## Ablations", _table(["", *columns], rows)]

    costs = {
        f"{title}, {half}": {
            name: each[half] for name, each in _values(own, task, "shuffled").items()
        }
        for task, title in titles.items()
        for half in results[first]["tasks"][task].get("shuffled", ())
    }
    if costs:
        parts += [f"## Change when {SHUFFLED_SHARE:.0%} of the input is shuffled"]
        parts += [_scores_table(costs)]
    return "\n\n".join([*parts, "## Budgets and learning rates", _budgets(main), _NOTE]) + "\n"


def main_models(results: Mapping[str, Any]) -> dict[str, Any]:
    """All but the ablations."""
    return {name: each for name, each in results.items() if "=" not in name}


def task_titles(results: Mapping[str, Any]) -> dict[str, str]:
    tasks = next(iter(results.values()))["tasks"]
    return {task: f"{task} {found['score'].replace('f1', 'F1')}" for task, found in tasks.items()}


def _values(models: Mapping[str, Any], task: str, key: str) -> dict[str, Any]:
    return {name: each["tasks"][task][key] for name, each in models.items()}


def _scores_table(scores: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    names = list(next(iter(scores.values())))
    rows = [
        [title, *(summary(values[name]) if name in values else "" for name in names)]
        for title, values in scores.items()
    ]
    return _table(["", *names], rows)


def _budgets(models: Mapping[str, Any]) -> str:
    def pretraining(title: str, key: str, layout: str) -> list[str]:
        return [
            title,
            *(format(each[key], layout) if key in each else "" for each in models.values()),
        ]

    rows = [
        pretraining("Tokens", "tokens", ","),
        pretraining("pretraining", "learning_rate", ".2g"),
    ]
    for task in task_titles(models):
        rows.append([task, *(f"{x:g}" for x in _values(models, task, "learning_rate").values())])
    return _table(["", *models], rows)


def summary(values: Sequence[float]) -> str:
    return seed_noise.summary([100 * each for each in values], ".1f")


def difference(values: Sequence[float], reference: Sequence[float]) -> str:
    gap = seed_noise.clear_gap(values, reference)
    return "no difference" if gap is None else f"{100 * gap:+.1f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
