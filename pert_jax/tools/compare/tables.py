"""Fine-tuning scores as a Markdown table and as a picture. A difference within noise is none."""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from pert_jax.finetuning import seed_noise
from pert_jax.runtime import storage
from pert_jax.runtime.run_layout import RESULTS_FILE
from pert_jax.tools.charts import as_svg, colour

Results = Mapping[str, Any]  # The `models` of results.json
Cells = Mapping[str, str]  # A row's cells, by model
_PANELS_IN_A_ROW, _AVERAGE = 3, "Average"
_SCORE_TITLES = {"f1": "F1", "spearman": "Spearman", "pearson": "Pearson", "matthews": "Matthews"}


def write(results: Results, folder: storage.Path, text: str) -> str:
    """Stores the results with their picture, and the tables in `text`, which it returns."""
    storage.write_json(folder / RESULTS_FILE, {"models": results})
    storage.write_text(folder / "scores.svg", picture(results))
    storage.write_text(folder / "tables.md", text)
    return text


def scores_table(results: Results, more_rows: Mapping[str, Cells] | None = None) -> str:
    """Has a column for each model. It ends with the notes that a reader needs."""
    rows = {title: _cells(values) for title, values in values_by_row(results).items()}
    for task, title in task_titles(results).items():
        for name, model in results.items():
            rows[title][name] += " †" * bool(model["tasks"][task].get("problems"))
    for key, title in (("parameters", "Parameters"), ("tokens_per_second", "Tokens a second")):
        if cells := {name: _rounded(x[key]) for name, x in results.items() if key in x}:
            rows[title] = cells
    seeds = len(next(iter(results.values()))["average_by_seed"])
    notes = [
        f"Scores are percentages on dev: the mean ± the standard deviation of {seeds} fine-tuning "
        "seeds. Bold is ahead of every other model by Welch's t-test, at p < "
        f"{seed_noise.SIGNIFICANCE}."
        if seeds > 1
        else "Scores are percentages on dev, from one fine-tuning seed, so their noise is unknown."
    ]
    if any("†" in cell for row in rows.values() for cell in row.values()):
        notes.append("† marks a task on which some seed learnt nothing, or diverged and scored 0.")
    if "Tokens a second" in rows:
        notes.append(
            "Speed is that of encoding 128 tokens in float32, on the machine that compared."
        )
    return f"{table(results, {**rows, **(more_rows or {})})}\n\n{' '.join(notes)}\n"


def task_titles(results: Results) -> dict[str, str]:
    tasks = next(iter(results.values()))["tasks"]
    return {
        task: f"{task} {_SCORE_TITLES.get(x['score'], x['score'])}" for task, x in tasks.items()
    }


def values_by_row(results: Results) -> dict[str, dict[str, Sequence[float]]]:
    """Returns each model's score with each seed, for every task and for their average."""
    rows = {
        title: {name: model["tasks"][task]["values"] for name, model in results.items()}
        for task, title in task_titles(results).items()
    }
    average = {name: model["average_by_seed"] for name, model in results.items()}
    return rows | {_AVERAGE: average} if len(rows) > 1 else rows


def _cells(values: Mapping[str, Sequence[float]]) -> dict[str, str]:
    def is_ahead(name: str) -> bool:
        gaps = [seed_noise.clear_gap(values[name], x) for k, x in values.items() if k != name]
        return bool(gaps) and all(gap and gap > 0 for gap in gaps)

    return {k: f"**{summary(x)}**" if is_ahead(k) else summary(x) for k, x in values.items()}


def _rounded(count: float) -> str:
    return f"{count / 1e6:,.2f}M" if count >= 1e6 else f"{float(f'{count:.3g}'):,.0f}"


def picture(results: Results) -> str:
    """Returns an SVG that has a panel for each task, with a dot for each seed."""
    by_row, names = values_by_row(results), [name[-40:] for name in results]
    columns, rows = min(len(by_row), _PANELS_IN_A_ROW), -(-len(by_row) // _PANELS_IN_A_ROW)
    size = 0.08 * max(map(len, names)) + 2.7 * columns, rows * (0.7 + 0.27 * len(names))
    figure = Figure(figsize=size, layout="constrained")
    panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for panel, (title, by_model) in zip(panels, by_row.items(), strict=False):
        for number, fractions in enumerate(by_model.values()):
            values = [100 * each for each in fractions]
            panel.plot(values, [number] * len(values), "o", color=colour(number), alpha=0.5, ms=5)
            panel.plot(statistics.mean(values), number, "|", color=colour(number), ms=14, mew=2)
        panel.set_title(f"{title} (%)", fontsize="medium", parse_math=False)
        panel.set_yticks(range(len(names)), names, parse_math=False)
        panel.set_ylim(len(names) - 0.5, -0.5)
        panel.grid(axis="x", alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    for unused in panels[len(by_row) :]:
        unused.set_visible(False)
    return as_svg(figure)


def summary(values: Sequence[float]) -> str:
    return seed_noise.summary([100 * each for each in values], ".1f")


def difference(values: Sequence[float], reference: Sequence[float]) -> str:
    gap = seed_noise.clear_gap(values, reference)
    return "no difference" if gap is None else f"{100 * gap:+.1f}"


def table(columns: Iterable[str], rows: Mapping[str, Cells]) -> str:
    """The titles of the rows and the columns may be the user's own text."""
    names = list(columns)
    lines = [["", *map(_as_text, names)]]
    lines += [[_as_text(title), *(x.get(name, "") for name in names)] for title, x in rows.items()]
    header, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([header, "|" + "---|" * len(lines[0]), *body])


def _as_text(name: str) -> str:
    return re.sub(r"[\\|<>\[\]*`&]", r"\\\g<0>", " ".join(name.split()))
