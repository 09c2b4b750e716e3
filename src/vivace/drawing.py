"""What the reports share: their page, and figures as SVG that takes its text colour from it."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jinja2
import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ACTIVITIES = {
    "setup": "Setting up",
    "data": "Waiting for data",
    "compute": "Compute",
    "compile": "Compiling",
    "save": "Saving",
    "eval": "Evaluating (not counted)",
}
# Okabe and Ito's colours, which colour-blind readers can tell apart, and which show on white and on black.
COLOURS = ("#0f82c8", "#e07000", "#009e73", "#cc79a7", "#b8a000", "#56b4e9", "#8c8c8c")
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
def figure(inches: tuple[float, float], into: io.StringIO) -> Iterator[Axes]:
    with mpl.rc_context(STYLE):  # type: ignore[arg-type]
        drawn = Figure(inches, layout="constrained")
        yield drawn.subplots()
        drawn.savefig(
            into, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )


def inline(svg: io.StringIO) -> str:
    text = svg.getvalue()
    return text[text.index("<svg") :].replace(INK, "currentColor")


def breakdown(bars: Mapping[str, Mapping[str, float]]) -> str:
    """For each bar's name, the seconds of each activity."""
    with figure((5.6, 1.4 + 0.4 * len(bars)), svg := io.StringIO()) as axes:
        starts = [0.0] * len(bars)
        for index, (name, label) in zip((4, 3, 5, 2, 1, 6), ACTIVITIES.items(), strict=True):
            widths = [seconds.get(name, 0) for seconds in bars.values()]
            axes.barh(list(bars), widths, left=starts, color=colour(index), label=label.partition(" (")[0])
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
        axes.invert_yaxis()
        axes.set(xlabel="Seconds", xlim=(0, 1.02 * max(starts)))
        axes.figure.legend(loc="outside upper center", ncols=3, fontsize=10)
    return inline(svg)


def render(template: str, **values: Any) -> str:
    pages = jinja2.Environment(loader=jinja2.PackageLoader("vivace", "."), autoescape=True, trim_blocks=True)
    return pages.get_template(template).render(**values)
