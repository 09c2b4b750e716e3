"""A run's metrics.jsonl as plots."""

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib import ticker

from vivace import drawing
from vivace.watching.trackers import numbers_in

MOST_POINTS = 300
GAUGES = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "samples_per_second": "Samples a second",
    "mfu": "Model FLOP utilisation",
    "memory_bytes": "Memory",
}
UNITS = {"Memory": ticker.EngFormatter("B"), "Model FLOP utilisation": ticker.PercentFormatter(1)}


def thinned(points: list[tuple[int, float]]) -> np.ndarray:
    """Neighbours are averaged, so that a long run's page stays small."""
    return np.array([part.mean(0) for part in np.array_split(np.array(points), min(len(points), MOST_POINTS))]).T


def curves(rows: Iterable[Mapping[str, Any]]) -> list[tuple[str, str]]:
    """The title and the SVG of each plot. A metric's training and validation values share one."""
    panels: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for key, value in numbers_in(row).items():
            kind, _, name = key.partition("/")
            if name or key in GAUGES:
                panels[name or GAUGES[key]][kind].append((row["step"], value))
    plots = []
    lines = [title for title, kinds in panels.items() if max(map(len, kinds.values())) > 1]  # a lone point says little
    for title in sorted(lines, key=lambda title: title in GAUGES.values()):
        with drawing.figure((3.7, 2.3), svg := io.StringIO()) as axes:
            for kind, points in panels[title].items():
                marker = "o" if len(points) == 1 or (kind == "val" and len(points) < 40) else ""
                axes.plot(*thinned(points), marker=marker, ms=4, label=kind, color=drawing.colour(kind == "val"))
            if title in GAUGES.values():
                axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
            elif "own" not in panels[title]:
                axes.legend(fontsize=9)
            if title in UNITS:
                axes.yaxis.set_major_formatter(UNITS[title])
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
            axes.set(xlabel="Step", xlim=(0, None))
            axes.grid(alpha=0.25, color="grey")
        plots.append((title, drawing.inline(svg)))
    return plots
