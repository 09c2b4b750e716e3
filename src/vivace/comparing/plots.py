"""The report's figures, as SVG that takes its text colour from the page."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib as mpl
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vivace.comparing.words import ACTIVITIES, Summary

# Okabe and Ito's colours, which colour-blind readers can tell apart, and which show on white and on black.
COLOURS = ("#0f82c8", "#e07000", "#009e73", "#cc79a7", "#b8a000", "#56b4e9", "#8c8c8c")
MARKERS = "osD^vP"
INK = "#010203"  # stands for the page's text colour
STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "vivace",
    "text.parse_math": False,
    "font.size": 11,
}


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


@contextmanager
def drawing(height: float, into: io.StringIO) -> Iterator[Axes]:
    with mpl.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure((5.6, height), layout="constrained")
        yield figure.subplots()
        figure.savefig(
            into, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )


def inline(svg: io.StringIO) -> str:
    text = svg.getvalue()
    return text[text.index("<svg") :].replace(INK, "currentColor")


def draw_curves(axes: Axes, summary: Summary, names: bool = False) -> None:
    """Quality against time. Each band runs from the lowest seed to the highest."""
    for index, side in enumerate(summary["sides"]):
        if points := side["curve"]:
            seconds, ink = [point["seconds"] for point in points], colour(index)
            label, marker = side["name" if names else "letter"], MARKERS[index % len(MARKERS)]
            axes.plot(seconds, [point["quality"] for point in points], marker=marker, label=label, color=ink)
            low, high = zip(*(point["range"] for point in points), strict=True)
            axes.fill_between(seconds, low, high, alpha=0.22, linewidth=0, color=ink)
    for match in summary["comparisons"]:
        if match["speedup"] and not match["ablates"]:
            axes.plot(match["seconds_to_target"], [match["target"]] * 2, ":|", color=axes.xaxis.label.get_color())
    axes.set(xscale="log", xlabel="Training time, seconds", ylabel=summary["metric"])
    left, right = axes.get_xlim()
    wide = ticker.LogLocator(subs=(1, 2, 5) if right < 200 * left else (1,))
    axes.xaxis.set_major_locator(wide if right > 5 * left else ticker.MaxNLocator(5))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.grid(alpha=0.25, color="grey")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=7, columnspacing=1)


def curves(summary: Summary) -> str:
    with drawing(3.8, svg := io.StringIO()) as axes:
        draw_curves(axes, summary)
    return inline(svg)


def breakdown(summary: Summary) -> str:
    sides = [side for side in summary["sides"] if side["seconds"]]
    with drawing(1.4 + 0.4 * len(sides), svg := io.StringIO()) as axes:
        starts = [0.0] * len(sides)
        for index, (name, label) in zip((4, 3, 5, 2, 1, 6), ACTIVITIES.items(), strict=True):
            widths = [side["seconds"].get(name, 0) for side in sides]
            label = label.partition(" (")[0]
            axes.barh([side["letter"] for side in sides], widths, left=starts, color=colour(index), label=label)
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
        axes.invert_yaxis()
        axes.set(xlabel="Seconds", xlim=(0, 1.02 * max(starts)))
        axes.figure.legend(loc="outside upper center", ncols=3, fontsize=10)
    return inline(svg)
