"""A study's results as Markdown tables and as a picture. A difference within noise is none."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from pert_jax.finetuning import seed_noise
from pert_jax.settings.study import PERLM, REFERENCE, START
from pert_jax.tools.report import as_svg, colour
from pert_jax.tools.study.probes import SHUFFLED_SHARE

Results = Mapping[str, Any]  # The `results` of study.json, by model
_PANELS_IN_A_ROW = 3
_NOTE = (
    "Scores are percentages: the mean ± the standard deviation over the fine-tuning seeds, or the "
    "probe's folds. A difference is named only if Welch's t-test gives p < "
    f"{seed_noise.SIGNIFICANCE}. Each model was pretrained once, so the noise of pretraining is "
    "not in the spread."
)


def markdown(results: Results) -> str:
    models, titles = _without_ablations(results), _task_titles(results)
    baseline, first, *rivals = (name for name in models if name != REFERENCE)
    probed = {name: each for name, each in models.items() if "word_starts" in each}
    scores = {title: _by_model(models, task, "values") for task, title in titles.items()}
    scores["Word boundary probe"] = {k: x["word_starts"]["accuracy"] for k, x in probed.items()}
    commoner = statistics.mean(results[first]["word_starts"]["commoner"])
    note = f"The commoner answer alone scores {100 * commoner:.1f} on the probe."
    if START in models:
        note += f" The others continue {START}, which is {models[START]['name']}."
    if REFERENCE in models:
        note += f" The reference is {models[REFERENCE]['name']}."
    rows = {title: {k: summary(x) for k, x in row.items()} for title, row in scores.items()}
    parts = ["## Scores", _table(models, rows), note]

    for title, row in scores.items():
        rows[title] = {name: difference(row[first], values) for name, values in row.items()}
    parts += [f"## {first} against the others", _table([*rivals, baseline], rows)]

    if ablations := {name: each for name, each in results.items() if name not in models}:
        parts += ["## Ablations", _ablations(ablations, results[PERLM], titles)]

    costs = {}
    for task, title in titles.items():
        for half in results[first]["tasks"][task].get("shuffled", ()):
            changes = _by_model(probed, task, "shuffled")
            costs[f"{title}, {half}"] = {name: summary(x[half]) for name, x in changes.items()}
    if costs:
        parts += [f"## Change when {SHUFFLED_SHARE:.0%} of the input is shuffled"]
        parts += [_table(probed, costs)]

    pretrained = {name: each for name, each in models.items() if "tokens" in each}
    rows = {"Tokens": {name: f"{each['tokens']:,}" for name, each in pretrained.items()}}
    rows["pretraining"] = {name: f"{x['learning_rate']:.2g}" for name, x in pretrained.items()}
    for task in titles:
        rows[task] = {k: f"{x:g}" for k, x in _by_model(models, task, "learning_rate").items()}
    parts += ["## Budgets and learning rates", _table(models, rows), _NOTE]
    return "\n\n".join(parts) + "\n"


def _ablations(ablations: Results, perlm: Results, titles: Mapping[str, str]) -> str:
    tasks = next(iter(ablations.values()))["tasks"]
    lines = [["", *(x for task in tasks for x in (titles[task], f"Against {PERLM}"))]]
    for name, model in {PERLM: perlm, **ablations}.items():
        lines.append([name])
        for task in tasks:
            values, usual = model["tasks"][task]["values"], perlm["tasks"][task]["values"]
            lines[-1] += [summary(values), "" if name == PERLM else difference(values, usual)]
    return _markdown_table(lines)


def picture(results: Results) -> str:
    """Returns an SVG that has a panel for each task, with a dot for each seed."""
    models, titles = _without_ablations(results), _task_titles(results)
    columns, rows = min(len(titles), _PANELS_IN_A_ROW), -(-len(titles) // _PANELS_IN_A_ROW)
    size = 1 + 2.6 * columns, rows * (0.7 + 0.27 * len(models))
    figure = Figure(figsize=size, layout="constrained")
    panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for panel, (task, title) in zip(panels, titles.items(), strict=False):
        for number, model in enumerate(models.values()):
            values = [100 * each for each in model["tasks"][task]["values"]]
            panel.plot(values, [number] * len(values), "o", color=colour(number), alpha=0.5, ms=5)
            panel.plot(statistics.mean(values), number, "|", color=colour(number), ms=14, mew=2)
        panel.set_title(f"{title} (%)", fontsize="medium")
        panel.set_yticks(range(len(models)), list(models), parse_math=False)
        panel.set_ylim(len(models) - 0.5, -0.5)
        panel.grid(axis="x", alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    for unused in panels[len(titles) :]:
        unused.set_visible(False)
    return as_svg(figure)


def summary(values: Sequence[float]) -> str:
    return seed_noise.summary([100 * each for each in values], ".1f")


def difference(values: Sequence[float], reference: Sequence[float]) -> str:
    gap = seed_noise.clear_gap(values, reference)
    return "no difference" if gap is None else f"{100 * gap:+.1f}"


def _without_ablations(results: Results) -> Results:
    return {name: each for name, each in results.items() if "=" not in name}


def _task_titles(results: Results) -> dict[str, str]:
    tasks = next(iter(results.values()))["tasks"]
    return {task: f"{task} {found['score'].replace('f1', 'F1')}" for task, found in tasks.items()}


def _by_model(models: Results, task: str, key: str) -> dict[str, Any]:
    return {name: each["tasks"][task][key] for name, each in models.items()}


def _table(models: Iterable[str], rows: Mapping[str, Mapping[str, str]]) -> str:
    lines = [[title, *(cells.get(name, "") for name in models)] for title, cells in rows.items()]
    return _markdown_table([["", *models], *lines])


def _markdown_table(lines: Sequence[Sequence[str]]) -> str:
    header, *rows = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([header, "|" + "---|" * len(lines[0]), *rows])
