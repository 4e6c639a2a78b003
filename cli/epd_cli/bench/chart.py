"""Draws the headline figures: a panel for each, with a bar for each server."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from epd_cli.bench.results import Row, Run, rows

_COLOURS = ("#9aa0a6", "#1a66cc", "#e08a1e", "#2a9d6f", "#9b59b6", "#c0392b")


def draw(runs: Sequence[Run], path: Path) -> None:
    headlines = [row for row in rows(runs) if row.figure.headline]
    panels = [row for row in headlines if None not in row.values] or headlines or rows(runs)
    lines = -(-len(panels) // 2)
    with matplotlib.rc_context({"font.size": 9, "text.parse_math": False}):
        canvas = Figure((10, 0.7 + lines * (0.55 + 0.27 * len(runs))), layout="constrained")
        for index, row in enumerate(panels):
            _panel(canvas.add_subplot(lines, 2, index + 1), row, [run.name for run in runs])
        models = ", ".join(dict.fromkeys(run.model for run in runs))
        machines = "; ".join(dict.fromkeys(run.client_machine for run in runs))
        canvas.suptitle(f"{models}\nmeasured from {machines}")
        if len(runs) > 1:
            canvas.supxlabel(f"In brackets: how many times better than {runs[0].name}", size=8)
        canvas.savefig(path, dpi=150)


def _panel(axes: Axes, row: Row, names: Sequence[str]) -> None:
    places, values = range(len(names)), [value or 0 for value in row.values]
    colours = [_COLOURS[place % len(_COLOURS)] for place in places]
    bars = axes.barh(places, values, color=colours, height=0.72)
    axes.bar_label(bars, [row.text(place) for place in places], padding=4)
    axes.set_title(row.figure.name, loc="left", size=9, weight="bold")
    if row.figure.better:
        axes.set_title(f"{row.figure.better} is better", loc="right", size=7, color="grey")
    axes.set_yticks(places, names)
    axes.set_xlim(0, 1.6 * max(values) or 1)
    axes.set_xticks([])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
