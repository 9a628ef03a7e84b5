"""A study's scores as one SVG: a panel for each task, with a dot for each seed."""

import statistics
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from pert_jax.tools.report.charts import as_svg, colour
from pert_jax.tools.study.tables import main_models, task_titles

_COLUMNS = 3


def draw(results: Mapping[str, Any]) -> str:
    models, titles = main_models(results), task_titles(results)
    columns, rows = min(len(titles), _COLUMNS), -(-len(titles) // _COLUMNS)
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
