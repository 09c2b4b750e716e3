"""From scores and times to a ratio, its interval and a verdict. Higher quality is better throughout."""

import math
from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import stdtrit

# Timings of one program drift by a few percent, so a verdict needs the whole interval to lie beyond this.
MARGIN = 1.03
MOST_SEEDS = 200


class Trials(NamedTuple):
    """One recipe's runs. Each array has a row for each seed and a column for each length."""

    seconds: np.ndarray
    quality: np.ndarray

    def without(self, seed: int) -> "Trials":
        return Trials(*(np.delete(values, seed, 0) for values in self))


class Curve(NamedTuple):
    """The mean over seeds, at the lengths that beat every quicker one."""

    log_seconds: np.ndarray
    quality: np.ndarray

    @staticmethod
    def of(trials: Trials) -> "Curve":
        times = np.log(trials.seconds).mean(0)
        order = times.argsort()
        times, quality = times[order], trials.quality.mean(0)[order]
        better = np.append(True, quality[1:] > np.maximum.accumulate(quality)[:-1])
        return Curve(times[better], quality[better])

    def seconds_to(self, target: float) -> float | None:
        """None unless one run fell short of the target and another reached it: nothing is extrapolated."""
        if not self.quality[0] < target <= self.quality[-1]:
            return None
        if target == self.quality[-1]:
            return math.exp(self.log_seconds[-1])
        return math.exp(PchipInterpolator(self.log_seconds, self.quality).solve(target, extrapolate=False)[0])


class Reading(NamedTuple):
    target: float
    seconds: tuple[float | None, float | None]

    @property
    def speedup(self) -> float | None:
        first, second = self.seconds
        return first / second if first and second else None


def read(first: Trials, second: Trials, target: float | None = None, same_work: bool = False) -> Reading:
    """Each side's time to the target, which is by default the best quality that both reach."""
    a, b = Curve.of(first), Curve.of(second)
    if target is None and same_work and np.array_equal(first.quality, second.quality):
        # The same work with the same results: its time compares even where the curve is flat or a single point.
        return Reading(a.quality[-1], (geometric_mean(first.seconds[:, -1]), geometric_mean(second.seconds[:, -1])))
    target = min(a.quality[-1], b.quality[-1]) if target is None else target
    return Reading(target, (a.seconds_to(target), b.seconds_to(target)))


def half_width(spread: float, count: int) -> float:
    return float(stdtrit(count - 1, 0.975)) * spread / math.sqrt(count)


def t_interval(values: Sequence[float] | np.ndarray) -> tuple[float, tuple[float, float] | None]:
    """The mean, and its 95% interval by Student's t."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return mean, None
    half = half_width(float(np.std(values, ddof=1)), len(values))
    return mean, (mean - half, mean + half)


class Estimate(NamedTuple):
    reading: Reading
    verdict: str
    interval: tuple[float, float] | None = None
    more_seeds: int | None = None


def estimate(first: Trials, second: Trials, target: float | None = None, same_work: bool = False) -> Estimate:
    """How many times as fast the second is. The interval is a jackknife over seeds, which stay paired."""
    reading, count = read(first, second, target, same_work), len(first.seconds)
    if reading.speedup is None:
        lowest, highest = zip(*(Curve.of(side).quality[[0, -1]] for side in (first, second)), strict=True)
        missed = min(highest) < (max(lowest) if target is None else target)
        return Estimate(reading, "not reached" if missed else "cannot tell")
    if count < 2:
        return Estimate(reading, "cannot tell")
    ratios = [read(first.without(seed), second.without(seed), target, same_work).speedup for seed in range(count)]
    if None in ratios:
        return Estimate(reading, "cannot tell")
    spread = (count - 1) * float(np.log(np.array(ratios, float)).std(ddof=1))  # of one seed's log ratio
    centre, half = math.log(reading.speedup), min(half_width(spread, count), 100)
    interval, gap = (math.exp(centre - half), math.exp(centre + half)), abs(centre) - math.log(MARGIN)
    if gap > half:
        return Estimate(reading, "faster" if centre > 0 else "slower", interval)
    # The second term leaves a four-in-five chance of a verdict, if the ratio and the noise are as seen so far.
    enough = (
        seeds - count
        for seeds in range(count + 1, MOST_SEEDS)
        if half_width(spread, seeds) + stdtrit(seeds - 1, 0.8) * spread / math.sqrt(seeds) < gap
    )
    return Estimate(reading, "cannot tell", interval, next(enough, None))
