"""Make the race's tables and plot from the results: python -m benchmarks.publish

Each table replaces what stands between <!-- NAME --> and <!-- /NAME --> in a page.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.rows import ROWS
from benchmarks.running import RESULTS, saved
from benchmarks.sources import ROOT
from model_cards.pages import code, table
from vivace import drawing
from vivace.comparing import plots

PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md", *sorted((ROOT / "model_cards").glob("*.md"))]
PLOT = ROOT / "docs" / "race.svg"
BLOCK = re.compile(
    r"^(<!-- (race|rivals|baselines|accuracies|ablation \w+) -->\n).*?^(<!-- /\2 -->)$", re.MULTILINE | re.DOTALL
)


def races() -> Iterator[tuple[str, dict[str, Any]]]:
    return ((name, summary) for name in ROWS if (summary := saved("race", name)))


def ratio_at(point: dict[str, Any], curve: list[dict[str, Any]]) -> str:
    if point["speedup"]:
        ratio = f"{point['speedup']:.1f}x"
    else:
        # Our shortest run may be past that score already, which gives a bound.
        ratio = f"over {point['seconds'][0] / curve[0]['seconds']:.1f}x" if point["reached"] else "not reached"
    return f"**{ratio}** to {point['quality']:.3f}"


def race_table() -> str:
    rows = []
    for name, summary in races():
        rival, *ours = summary["sides"]
        for side, match in zip(ours, summary["comparisons"], strict=True):
            short, long, *_ = [*(ratio_at(point, side["curve"]) for point in match["at_each_length"]), "no better"]
            interval = "{:.1f}x to {:.1f}x".format(*match["interval"]) if match["interval"] else "none"
            about = [ROWS[name].title, rival["name"], code(side["name"]), summary["metric"]]
            rows.append([*about, short, long, f"{interval} ({match['seeds']})", summary["hardware"]["cpu_capability"]])
    head = ["Work", "Rival", "Ours", "Score", "Rival's short run", "Rival's long run", "95% interval (seeds)", "CPU"]
    missing = [row.title for name, row in ROWS.items() if not saved("race", name)]
    return table(head, rows) + (f"\n\nNot raced yet: {'; '.join(missing)}." if missing else "")


def rivals_table() -> str:
    rows = []
    for name, row in ROWS.items():
        if found := saved("search", name):
            marks = {trial: "**" * (trial == found["best"]) for trial in found["scores"]}
            trials = [
                f"{code(trial)} {marks[trial]}{shown(score)}{marks[trial]}" for trial, score in found["scores"].items()
            ]
            rows.append([code(name), code(found["rival"]), ", ".join(row.lengths), "<br>".join(trials)])
    return table(["Row", "Rival", "Lengths", "Trials and their scores"], rows)


def baselines_table() -> str:
    rows = []
    for name, row in ROWS.items():
        if found := saved("baselines", name):
            times = [f"{1000 * found[side]:.0f}" for side in ("vivace", "composer")]
            rows.append([row.title, str(found["batch"]), *times])
    return table(["Work", "Batch", "Our baseline, ms a step", "Composer"], rows)


def accuracies_table() -> str:
    rows = []
    for path in sorted((RESULTS / "limits").glob("9*.json")):
        found = json.loads(path.read_text())
        for run in found["runs"]:
            figures = [f"{run['accuracy']:.2%}", f"{run['seconds'] / 60:.1f}", found["hardware"]["cpu_capability"]]
            rows.append([f"{path.stem.partition('-')[0]}%", code(run["command"]), *figures])
    return table(["Aim", "Variant", "Test accuracy", "Minutes", "CPU"], rows)


def shown(score: float | None) -> str:
    return "diverged" if score is None else f"{score:.3f}"


def ablation_table(name: str) -> str:
    if not (found := saved("ablation", name)):
        return f"The ablation has not been run: `python -m benchmarks.ablate {name}`."
    columns = {found["metric"]: found["scores"], "loss": found["losses"]}
    rows = [
        [code(change or "fast"), *(shown(column[change]) for column in columns.values())] for change in found["scores"]
    ]
    cores = "{cores} {cpu_capability} cores".format(**found["hardware"])
    method = (
        f"{ROWS[name].title}. Each version trained for {found['seconds']} s on {cores} "
        f"with one seed, and was scored on part of the training data: `python -m benchmarks.ablate {name}`."
    )
    return f"{method}\n\n{table(['Version', *columns], rows)}"


TABLES = {"race": race_table, "rivals": rivals_table, "baselines": baselines_table, "accuracies": accuracies_table}


def fresh(page: Path) -> str:
    def filled(match: re.Match[str]) -> str:
        kind, _, name = match[2].partition(" ")
        text = ablation_table(name) if name else TABLES[kind]()
        return f"{match[1]}{text}\n{match[3]}"

    return BLOCK.sub(filled, page.read_text(encoding="utf-8"))


def draw() -> None:
    found = list(races())[:4]
    with mpl.rc_context(drawing.STYLE | {"svg.fonttype": "path", "font.size": 10}):
        figure = Figure((9, 3.2 * -(-len(found) // 2)), layout="constrained")
        for index, (name, summary) in enumerate(found, start=1):
            axes = figure.add_subplot(-(-len(found) // 2), 2, index)
            axes.set_title(ROWS[name].title, pad=26)
            plots.draw_curves(axes, summary, names=True)
        figure.savefig(PLOT, metadata={"Date": None})


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(fresh(page), encoding="utf-8")
    draw()
