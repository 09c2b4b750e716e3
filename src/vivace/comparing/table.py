"""A side's runs as rows of seeds and columns of lengths, and the pairing of two sides."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vivace.comparing.fairness import Metric
from vivace.comparing.sides import Run, Side
from vivace.comparing.stats import Trials

Grid = list[list[Run]]


def grid_of(side: Side, metric: Metric) -> Grid:
    """Lengths at which most seeds failed are left out, and then each seed that lacks one of the others."""
    by_length: dict[str, dict[int, Run]] = {}
    for run in side.runs:
        if run.score(metric.name) is not None:
            by_length.setdefault(run.length, {})[run.seed] = run
    most = max(map(len, by_length.values()), default=0)
    columns = [runs for runs in by_length.values() if 2 * len(runs) >= most]
    # By samples, since a longer run may get a larger batch and so take fewer steps.
    columns.sort(key=lambda runs: np.mean([run.result.get("samples", run.result["steps"]) for run in runs.values()]))
    seeds = sorted(set.intersection(*map(set, columns))) if columns else []
    return [[column[seed] for column in columns] for seed in seeds]


def trials_of(grid: Grid, metric: Metric) -> Trials:
    seconds = [[run.result["train_seconds"] for run in row] for row in grid]
    return Trials(np.array(seconds), metric.sign * np.array([[run.score(metric.name) for run in row] for row in grid]))


class Pair(NamedTuple):
    first: Trials
    second: Trials
    same_work: bool  # the same steps gave the same scores, on every metric


def paired(sides: Sequence[Side], metric: Metric) -> Pair | None:
    """Seeds that both sides have are matched, and the others in their order. None if a side has no runs."""
    grids = [grid_of(side, metric) for side in sides]
    if not all(grids):
        return None
    common = set.intersection(*({row[0].seed for row in grid} for grid in grids))
    grids = [sorted(grid, key=lambda row: row[0].seed not in common)[: min(map(len, grids))] for grid in grids]
    work = [[(run.result["steps"], run.result["metrics"]) for run in grid[0]] for grid in grids]
    return Pair(trials_of(grids[0], metric), trials_of(grids[1], metric), work[0] == work[1])


def matches(sides: Sequence[Side]) -> list[tuple[Side, Side]]:
    """Each later side against the first, and then the ablated recipe against each of its ablations."""
    named = [side for side in sides if not side.ablates]
    return [(named[0], side) for side in named[1:]] + [(side, named[-1]) for side in sides if side.ablates]
