"""Gathers the charts and tables, and fills the page's template."""

import collections
from collections.abc import Sequence
from typing import Any

import jinja2

from pert_jax.errors import InputError
from pert_jax.finetuning.results import scores_of
from pert_jax.pretraining.examples import Example
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.tools.report import pointers
from pert_jax.tools.report.charts import Line, chart, colour
from pert_jax.tools.report.runs import Run, differences, read_runs
from pert_jax.tools.showing import held_out_examples

_OPENING = "<!doctype html>\n<!-- pert_jax report -->"
_HELD_OUT_TOKENS = 32_768
_MOST_CLASSES = 30
_CURVES = (  # The title, the key, the key of its chance line, and the unit
    ("Training loss", "train/loss", "train/chance_loss", ""),
    ("Held-out loss", "eval/loss", "eval/chance_loss", ""),
    ("Moved tokens placed right", "eval/moved_accuracy", "eval/chance_accuracy", "share"),
    ("Kept tokens left in place", "eval/kept_accuracy", "eval/chance_accuracy", "share"),
    ("Accuracy", "eval/accuracy", "", "share"),
    ("F1", "eval/f1", "", "share"),
    ("Tokens per second", "tokens_per_second", "", "count"),
    ("Training length", "seq_len", "", "count"),
)


def write_report(
    folders: Sequence[storage.Path], out: storage.Path, plugins: Sequence[Any] = ()
) -> None:
    """`plugins` hold the code of the runs' objectives, if they are a user's own."""
    if out.exists() and (out.is_dir() or not out.read_bytes().startswith(_OPENING.encode())):
        raise InputError(f"{out} exists and is not a report. Name another --out.")
    groups: dict[str, list[Run]] = {}
    for run in sorted(read_runs(folders), key=lambda each: not each.is_pretraining):
        title = "Pretraining" if run.is_pretraining else f"Fine-tuning: {run.task}"
        groups.setdefault(title, []).append(run)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pert_jax.tools.report", "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    sections = {title: _section(runs, plugins) for title, runs in groups.items()}
    page = templates.get_template("page.html").render(sections=sections, colour=colour)
    storage.write_text(out, _OPENING + page)
    say(f"Wrote {out}.")


def _section(runs: list[Run], plugins: Sequence[Any]) -> dict[str, Any]:
    charts = {}
    for title, key, chance, unit in _curves(runs):
        shown = [(number, run) for number, run in enumerate(runs) if run.curve(key)[0]]
        lines = [Line(number, *run.curve(key)) for number, run in shown]
        lines += [Line(n, *run.curve(chance), True) for n, run in shown if run.curve(chance)[0]]
        if any(len(line.x) > 1 for line in lines):  # The table has a lone point.
            charts[title] = chart(lines, "step", unit)
    drawings, problems, answered = {}, {}, {}
    for number, run in enumerate(runs):
        if run.is_pretraining:
            try:
                tokenizer, examples = held_out_examples(run.folder, plugins, _HELD_OUT_TOKENS)
            except InputError as error:  # The rest of the page does without a model or a corpus.
                problems[run.name] = str(error)
                continue
            drawings[run.name] = pointers.drawings(examples, tokenizer)
            if drawings[run.name] and examples[0].targets is not None:
                answered[number] = examples
    scores = [_scores(run) for run in runs]
    names = dict.fromkeys(name for each in scores for name in each)
    return {
        "runs": runs,
        "scores": {name: [each.get(name, "") for each in scores] for name in names},
        "charts": charts | (_breakdowns(answered) if answered else {}),
        "drawings": drawings,
        "problems": problems,
        "confusions": {run.name: _matrix(run.confusion) for run in runs if run.confusion},
        "differences": differences(runs),
    }


def _curves(runs: list[Run]) -> list[tuple[str, str, str, str]]:
    """The usual ones, and under its own name each other score of an objective or an evaluator."""
    usual = {key for _, *keys, _ in _CURVES for key in keys}
    logged = {key: run for run in runs for line in run.metrics for key in line}
    others = (
        key
        for key, run in logged.items()
        if key.count("/") == 1 and key not in usual and not key.startswith("train/")
        if run.is_pretraining or not key.startswith("eval/")
    )
    chances = {x: x[:-4] + "chance_loss" if x.endswith("loss") else "" for x in others}
    return [*_CURVES, *((x, x, chances[x], "") for x in chances if not x.endswith("chance_loss"))]


def _breakdowns(answered: dict[int, list[Example]]) -> dict[str, str]:
    charts = {}
    for what, measure in (
        ("distance moved", pointers.accuracy_by_distance),
        ("example length", pointers.accuracy_by_length),
    ):
        found = {number: measure(examples) for number, examples in answered.items()}
        bins = sorted({power for each in found.values() for power in each})
        lines = [
            Line(n, list(map(bins.index, each)), list(each.values())) for n, each in found.items()
        ]
        names = list(map(pointers.bin_name, bins))
        charts[f"Moved tokens placed right, by {what}"] = chart(lines, "tokens", "share", names)
    return charts


def _matrix(counts: dict[str, dict[str, int]]) -> dict[str, list[tuple[int, float]]]:
    """For each of the commonest classes, its counts and their shares of the row."""
    totals = collections.Counter({label: sum(row.values()) for label, row in counts.items()})
    totals.update({label: 0 for row in counts.values() for label in row})
    labels = sorted(label for label, _ in totals.most_common(_MOST_CLASSES))
    rows = {gold: [counts.get(gold, {}).get(found, 0) for found in labels] for gold in labels}
    return {gold: [(n, n / max(totals[gold], 1)) for n in row] for gold, row in rows.items()}


def _choice_and_test(results: dict[str, Any]) -> dict[str, str]:
    cells = {f"test {name}": f"{value:.4f}" for name, value in results.get("test", {}).items()}
    if "learning_rate" in results:
        cells["best learning rate"] = f"{results['learning_rate']:g}"
    return cells


def _scores(run: Run) -> dict[str, str]:
    """A fine-tuning's results, or else the latest evaluation."""
    if "mean" in run.results:
        mean, spread = run.results["mean"], run.results["std"]
        cells = {name: f"{mean[name]:.4f} ± {spread[name]:.4f}" for name in mean}
        return cells | {"seeds": str(len(run.results["runs"]))} | _choice_and_test(run.results)
    if run.results:
        cells = {name: f"{value:.4f}" for name, value in scores_of(run.results).items()}
        return cells | _choice_and_test(run.results)
    evaluated = [row for row in run.metrics if any(key.startswith("eval/") for key in row)]
    last = evaluated[-1] if evaluated else {"step": 0}
    cells = {k.removeprefix("eval/"): f"{v:.4f}" for k, v in last.items() if k.startswith("eval/")}
    if len(run.schedule) > 1:
        cells |= {f"stage {number}": str(stage) for number, stage in enumerate(run.schedule, 1)}
    return {"step": f"{last['step']:,}", **cells}
