"""Quality against training time."""

import io

from matplotlib import ticker
from matplotlib.axes import Axes

from vivace.comparing.words import Summary
from vivace.drawing import colour, figure, inline

MARKERS = "osD^vP"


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
    with figure((5.6, 3.8), svg := io.StringIO()) as axes:
        draw_curves(axes, summary)
    return inline(svg)
