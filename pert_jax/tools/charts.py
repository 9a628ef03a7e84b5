"""Charts as inline SVG, in the same colours everywhere."""

import io
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

Points = dict[int, float]  # A line of a chart: its height at each x
# Most colour-blind readers can tell the first seven apart. They are Okabe and Ito's.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
_COLOURS += ["#882255", "#999933", "#332288"]


def line_chart(
    lines: list[Points],
    chances: list[Points],
    unit: str,
    ticks: dict[int, str] | None = None,
    bounds: Sequence[Sequence[int]] = (),
) -> str:
    """Each run has a line, and `bounds` between its phases.

    `unit` is "share" for fractions, or "count" for another axis that starts at zero.
    """
    figure = Figure(figsize=(4.6, 2.9), layout="constrained")
    axes = figure.subplots()
    for every, style, size in ((lines, "-", 3.5), (chances, ":", 1.5)):
        for run, line in enumerate(every):
            marks = style + ("o" if len(line) < 15 else "")
            axes.plot(list(line), list(line.values()), marks, color=colour(run), lw=1.4, ms=size)
    for run, steps in enumerate(bounds):
        for step in steps:
            axes.axvline(step, color=colour(run), lw=0.8, ls="--", alpha=0.6)
    if unit:
        axes.set_ylim(0, 1.08 * max(y for line in lines + chances for y in line.values()) or 1)
        if unit == "share" or axes.get_ylim()[1] > 1:
            axes.yaxis.set(
                major_formatter=PercentFormatter(1) if unit == "share" else EngFormatter()
            )
    if ticks:
        rotation = 40 if len(ticks) > 7 else 0  # More names would overlap.
        axes.set_xticks(list(ticks), list(ticks.values()), fontsize="small", rotation=rotation)
    else:
        axes.xaxis.set(major_locator=MaxNLocator(6, integer=True), major_formatter=EngFormatter())
    axes.set_xlabel("tokens" if ticks else "step")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return as_svg(figure)


def colour(run: int) -> str:
    return _COLOURS[run % len(_COLOURS)]


def as_svg(figure: Figure) -> str:
    text, no_metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pert_jax"}):
        figure.savefig(text, format="svg", metadata=no_metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]
