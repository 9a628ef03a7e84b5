"""Line charts as inline SVG. Names stay out of them, in the page's own legend."""

import dataclasses
import io
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

# Okabe and Ito's colours, which most colour-blind readers can tell apart, and three more.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
_COLOURS += ["#882255", "#999933", "#332288"]


@dataclasses.dataclass(frozen=True)
class Line:
    run: int
    x: Sequence[float]
    y: Sequence[float]
    is_chance: bool = False


def colour(run: int) -> str:
    return _COLOURS[run % len(_COLOURS)]


def chart(lines: Sequence[Line], x_label: str, unit: str, x_names: Sequence[str] = ()) -> str:
    """`unit` is "share" for fractions, or "count" for large numbers. Both start from zero."""
    figure = Figure(figsize=(4.6, 2.9), layout="constrained")
    axes = figure.subplots()
    for line in lines:
        style = (":" if line.is_chance else "-") + ("o" if len(line.x) < 15 else "")
        size = 1.5 if line.is_chance else 3.5
        axes.plot(line.x, line.y, style, color=colour(line.run), linewidth=1.4, markersize=size)
    if unit:
        axes.set_ylim(0, 1.08 * max(max(line.y) for line in lines) or 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1) if unit == "share" else EngFormatter())
    if x_names:
        rotation = 40 if len(x_names) > 7 else 0  # More names would overlap.
        axes.set_xticks(range(len(x_names)), x_names, fontsize="small", rotation=rotation)
    else:
        axes.xaxis.set(major_locator=MaxNLocator(6, integer=True), major_formatter=EngFormatter())
    axes.set_xlabel(x_label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return as_svg(figure)


def as_svg(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pert_jax"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return "<svg" + text.getvalue().partition("<svg")[2]
