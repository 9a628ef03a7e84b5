"""A study's results as Markdown. A difference within noise is called none."""

import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import scipy.stats

from pert_jax.studies.probes import SHUFFLED_SHARE
from pert_jax.studies.settings import MLM, MODELS, PERLM, SCRATCH

_SIGNIFICANCE = 0.05
_NAMES = {SCRATCH: "Scratch", MLM: "MLM", PERLM: "PerLM"}
_NOTE = (
    "Scores are percentages: the mean ± the standard deviation over the fine-tuning seeds, or the "
    f"probe's folds. A difference is named only if Welch's t-test gives p < {_SIGNIFICANCE}. Each "
    "model was pretrained once, so the noise of pretraining is not in the spread."
)


def markdown(results: Mapping[str, Any]) -> str:
    """`results` are the `results` of study.json, by model."""
    main, tasks = [results[name] for name in MODELS], results[PERLM]["tasks"]
    header = [*_NAMES.values(), "PerLM against MLM"]

    def compared(title: str, values: Sequence[Sequence[float]]) -> list[str]:
        return [title, *map(summary, values), difference(values[2], values[1])]

    titles = {task: f"{task} {found['score'].replace('f1', 'F1')}" for task, found in tasks.items()}
    rows = [compared(titles[t], [each["tasks"][t]["values"] for each in main]) for t in tasks]
    rows.append(compared("Word boundary probe", [each["word_starts"]["accuracy"] for each in main]))
    commoner = statistics.mean(main[0]["word_starts"]["commoner"])
    parts = ["## Objectives", _table(["", *header], rows)]
    parts.append(f"The commoner answer alone scores {100 * commoner:.1f} on the probe.")

    if ablations := {name: each for name, each in results.items() if name not in MODELS}:
        shared = list(next(iter(ablations.values()))["tasks"])
        rows = [["PerLM", *(x for t in shared for x in (summary(tasks[t]["values"]), ""))]]
        for name, each in ablations.items():
            pairs = [(each["tasks"][t]["values"], tasks[t]["values"]) for t in shared]
            rows.append([name, *(x for a, b in pairs for x in (summary(a), difference(a, b)))])
        columns = [x for task in shared for x in (titles[task], "Against PerLM")]
        parts += ["## Ablations", _table(["", *columns], rows)]

    rows = [
        compared(f"{titles[t]}, {half}", [each["tasks"][t]["shuffled"][half] for each in main])
        for t in tasks
        for half in tasks[t].get("shuffled", ())
    ]
    if rows:
        parts += [f"## Change when {SHUFFLED_SHARE:.0%} of the input is shuffled"]
        parts += [_table(["", *header], rows)]
    return "\n\n".join([*parts, _NOTE]) + "\n"


def summary(values: Sequence[float]) -> str:
    spread = f" ± {100 * statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * statistics.mean(values):.1f}{spread}"


def difference(values: Sequence[float], reference: Sequence[float]) -> str:
    with warnings.catch_warnings(action="ignore"):  # Equal scores have no spread, and p is NaN.
        chance = scipy.stats.ttest_ind(values, reference, equal_var=False).pvalue
    gap = 100 * (statistics.mean(values) - statistics.mean(reference))
    return f"{gap:+.1f}" if chance < _SIGNIFICANCE else "no difference"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
