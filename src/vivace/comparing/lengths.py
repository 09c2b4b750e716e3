"""Which lengths to train at."""

from collections.abc import Iterator, Sequence

from vivace.comparing import stats
from vivace.comparing.fairness import Metric
from vivace.comparing.sides import Side
from vivace.comparing.table import matches, paired
from vivace.duration import parse

SHORTEST, LONGEST = 1 / 64, 4  # as shares of the full length
FEWEST_STEPS = 2


def scaled(duration: str, share: float) -> str:
    amount, unit = parse(duration)
    return f"{amount * share:.12g}{unit}"


def wanted(sides: Sequence[Side], metric: Metric, target: float | None) -> Iterator[tuple[Side, float]]:
    """The sides whose curves stop short of where they must be read, each with 0.5 for shorter or 2 for longer."""
    for match in matches(sides):
        if not (pair := paired(match, metric)):
            continue
        goal = None if target is None else metric.sign * target
        both, seeds = (pair.first, pair.second), len(pair.first.seconds)
        # The interval leaves out each seed in turn, so those curves must meet too.
        for trials in [both, *([side.without(seed) for side in both] for seed in range(seeds) if seeds > 1)]:
            reading = stats.read(trials[0], trials[1], goal, pair.same_work)
            for side, own, seconds in zip(match, trials, reading.seconds, strict=True):
                steps = min(run.result["steps"] for run in side.finished())
                if seconds is None and stats.Curve.of(own).quality[0] >= reading.target and steps > FEWEST_STEPS:
                    yield side, 0.5
        # A side that scores lower in much less time may get there, given as long as the other had.
        for side, own, other in zip(match, both, both[::-1], strict=True):
            bar = other.quality.mean(0).max() if goal is None else goal
            is_behind = side is match[1] and own.quality.mean(0).max() < bar
            if is_behind and 1.5 * own.seconds.mean(0).max() < other.seconds.mean(0).max():
                yield side, 2
