"""A study's tables: the comparison's own, and then what only a study knows."""

import statistics
from collections.abc import Mapping
from typing import Any

from pert_jax.settings.study import PERLM, REFERENCE, START
from pert_jax.tools.compare import tables
from pert_jax.tools.compare.tables import Results, difference, summary, table
from pert_jax.tools.study.probes import SHUFFLED_SHARE

_PROBE = "Word boundary probe"
_NOTE = (
    "A difference is named only if it passes that test. Each model was pretrained once, so the "
    "noise of pretraining is not in the spread."
)


def without_ablations(results: Results) -> Results:
    return {name: each for name, each in results.items() if "=" not in name}


def markdown(results: Results) -> str:
    models, titles = without_ablations(results), tables.task_titles(results)
    baseline, first, *rivals = (name for name in models if name != REFERENCE)
    probed = {name: each for name, each in models.items() if "word_starts" in each}
    folds = {name: each["word_starts"]["accuracy"] for name, each in probed.items()}
    commoner = statistics.mean(results[first]["word_starts"]["commoner"])
    note = (
        f"The probe's spread is over folds. The commoner answer scores {100 * commoner:.1f} on it."
    )
    if START in models:
        note += f" The others continue {START}, which is {models[START]['name']}."
    if REFERENCE in models:
        note += f" The reference is {models[REFERENCE]['name']}."
    scores = tables.scores_table(models, {_PROBE: {k: summary(x) for k, x in folds.items()}})
    parts = ["## Scores", scores + note]

    rows = {
        title: {name: difference(row[first], values) for name, values in row.items()}
        for title, row in (tables.values_by_row(models) | {_PROBE: folds}).items()
    }
    parts += [f"## {first} against the others", table([*rivals, baseline], rows)]

    if ablations := {name: each for name, each in results.items() if name not in models}:
        parts += ["## Ablations", _ablations(ablations, results[PERLM], titles)]

    costs = {}
    for task, title in titles.items():
        changes = _by_model(probed, task, "shuffled")
        for half in changes.get(first, ()):
            costs[f"{title}, {half}"] = {name: summary(x[half]) for name, x in changes.items()}
    if costs:
        parts += [f"## Change when {SHUFFLED_SHARE:.0%} of the input is shuffled"]
        parts += [table(probed, costs)]

    pretrained = {name: each for name, each in models.items() if "tokens" in each}
    rows = {"Tokens": {name: f"{each['tokens']:,}" for name, each in pretrained.items()}}
    rows["pretraining"] = {name: f"{x['learning_rate']:.2g}" for name, x in pretrained.items()}
    for task in titles:
        rows[task] = {k: f"{x:g}" for k, x in _by_model(models, task, "learning_rate").items()}
    parts += ["## Budgets and learning rates", table(models, rows), _NOTE]
    return "\n\n".join(parts) + "\n"


def _ablations(ablations: Results, perlm: Results, titles: Mapping[str, str]) -> str:
    rows: dict[str, dict[str, str]] = {name: {} for name in (PERLM, *ablations)}
    for task in next(iter(ablations.values()))["tasks"]:
        usual = perlm["tasks"][task]["values"]
        for name, values in _by_model({PERLM: perlm, **ablations}, task, "values").items():
            rows[name][titles[task]] = summary(values)
            rows[name][f"{task} against {PERLM}"] = difference(values, usual) * (name != PERLM)
    return table(rows[PERLM], rows)


def _by_model(models: Results, task: str, key: str) -> dict[str, Any]:
    return {name: x["tasks"][task][key] for name, x in models.items() if key in x["tasks"][task]}
