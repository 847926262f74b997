"""Draws the learning curves: a panel for each env, and the same look for a variant in all of them."""

import math
import re
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from plainrl.benchmark.estimates import mean_curve, smooth
from plainrl.benchmark.formats import one_line
from plainrl.benchmark.runs import Cells, Run

# Okabe and Ito's palette, which the colour-blind can tell apart, with grey for its pale yellow.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888"]
DASHES = ["-", (0, (4, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (2, 1)), (0, (9, 2))]
MAX_VARIANTS = len(COLORS) * len(DASHES)
MAX_ENVS = 100
UNFINISHED: dict[str, Any] = {"linestyle": ":", "linewidth": 0.9, "marker": "x", "markersize": 4, "markevery": [-1]}
STYLE: Any = {
    "text.parse_math": False,  # A $ in a user's name is a dollar.
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.9",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.3,
    "legend.frameon": False,
}


def wrapped(name: str) -> str:
    return textwrap.fill(one_line(name), 32, max_lines=4)


def time_unit(runs: list[Run]) -> tuple[str, int]:
    longest = max((run.episodes[-1, 1] for run in runs if len(run.episodes)), default=0)
    return ("h", 3600) if longest > 3 * 3600 else ("min", 60) if longest > 3 * 60 else ("s", 1)


def draw_cell(axes: Axes, runs: list[Run], column: int, unit: int, look: dict[str, Any]) -> None:
    curves = []
    for run in (run for run in runs if len(run.episodes)):
        curve = smooth(run.episodes[:, column] / unit, run.episodes[:, 2])
        if run.status == "finished":
            curves.append(curve)
        else:
            axes.plot(*curve, color=look["color"], **UNFINISHED)
    if curves:
        positions, means, errors = mean_curve(curves)
        axes.fill_between(positions, means - errors, means + errors, color=look["color"], alpha=0.2, linewidth=0)
        axes.plot(positions, means, marker="." if positions[0] == positions[-1] else "", **look)


def draw_panel(axes: Axes, env: str, runs_of: dict[str, list[Run]], against: str, looks: dict[str, Any]) -> None:
    if against == "steps":
        column, unit, label = 0, 1, "Environment steps"
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        name, unit = time_unit([run for runs in runs_of.values() for run in runs])
        column, label = 1, f"Wall-clock time ({name})"
        axes.xaxis.set_major_formatter("{x:g}")
    for variant, runs in runs_of.items():
        draw_cell(axes, runs, column, unit, looks[variant])
    axes.set(title=wrapped(env), xlabel=label, xlim=(0, None), axisbelow=True)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if not axes.lines:
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, "No episode has ended", ha="center", transform=axes.transAxes)


def choose_looks(variants: list[str]) -> dict[str, Any]:
    """While there are colours enough, twins have one colour and differ in their dashes."""
    stems = [re.sub("_xla|_jax", "", variant) for variant in variants]
    colors = list(dict.fromkeys(stems))
    places = [(stems[:index].count(stem), colors.index(stem)) for index, stem in enumerate(stems)]
    if any(dash >= len(DASHES) or color >= len(COLORS) for dash, color in places):
        places = [divmod(index, len(COLORS)) for index in range(len(variants))]
    return {name: {"color": COLORS[color], "linestyle": DASHES[dash]} for name, (dash, color) in zip(variants, places)}


def draw(cells: Cells, against: str) -> Figure:
    envs = list(dict.fromkeys(env for env, _ in cells))
    looks = choose_looks(list(dict.fromkeys(variant for _, variant in cells)))
    columns = len(envs) if len(envs) <= 3 else math.ceil(math.sqrt(len(envs)))
    rows = math.ceil(len(envs) / columns)
    width = max(2.3 * columns, 3.3 * min(columns, 2))  # Inches: a column of a paper, or its page, up to 3 panels.
    figure = Figure((width, rows * (2.1 if columns > 2 else 2.4)), layout="constrained")
    for index, env in enumerate(envs):
        axes = figure.add_subplot(rows, columns, index + 1, ylabel="" if index % columns else "Training return")
        draw_panel(axes, env, {variant: runs for (own, variant), runs in cells.items() if own == env}, against, looks)

    handles, labels = [Line2D([], [], **look) for look in looks.values()], list(map(wrapped, looks))
    if any(run.status != "finished" and len(run.episodes) for runs in cells.values() for run in runs):
        handles.append(Line2D([], [], color="0.3", **UNFINISHED))
        labels.append("failed or unfinished run")
    longest = max(len(line) for label in labels for line in label.splitlines() or [""])
    legend_rows = math.ceil(len(labels) / max(1, int(width / (0.6 + 0.06 * longest))))
    place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "handlelength": 2.6}
    figure.legend(handles, labels, ncols=math.ceil(len(labels) / legend_rows), **place)
    return figure


def save_figures(cells: Cells, folder: Path) -> None:
    with matplotlib.rc_context(STYLE):
        for against in ("steps", "time"):
            figure = draw(cells, against)
            figure.savefig(folder / f"curves-{against}.png", dpi=200, bbox_inches="tight")
            figure.savefig(folder / f"curves-{against}.pdf", bbox_inches="tight", metadata={"CreationDate": None})
