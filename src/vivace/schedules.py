"""Learning-rate schedules: each maps the share of the run that has passed to a multiple of the peak rate.

Warm-up rises in a line from zero. A decay starts where warm-up ends; milestones count from the run's start.
"""

import math
from dataclasses import dataclass

from vivace.component import Component
from vivace.duration import EPSILON, Timeline, parse
from vivace.errors import check


@dataclass(frozen=True, kw_only=True)
class Schedule(Component):
    def multiplier(self, progress: float, warmup: float, timeline: Timeline) -> float:
        if progress < warmup - EPSILON:
            return progress / warmup
        return self.after_warmup(progress, warmup, timeline)

    def after_warmup(self, progress: float, warmup: float, timeline: Timeline) -> float:
        raise NotImplementedError


def share(progress: float, start: float, end: float) -> float:
    """How far progress has gone from start to end, from 0 to 1."""
    return min(1.0, max(0.0, (progress - start) / (end - start))) if end > start else float(progress >= end)


def cosine(passed: float, final: float) -> float:
    return final + (1 - final) * (1 + math.cos(math.pi * passed)) / 2


@dataclass(frozen=True, kw_only=True)
class Constant(Schedule):
    factor: float = 1.0
    """The multiple held until `end`; after that it is 1."""
    end: str = "1dur"

    def after_warmup(self, progress: float, warmup: float, timeline: Timeline) -> float:
        return self.factor if progress < timeline.fraction(self.end) - EPSILON else 1.0


@dataclass(frozen=True, kw_only=True)
class Linear(Schedule):
    initial: float = 1.0
    final: float = 0.0
    end: str = "1dur"

    def after_warmup(self, progress: float, warmup: float, timeline: Timeline) -> float:
        return self.initial + (self.final - self.initial) * share(progress, warmup, timeline.fraction(self.end))

    def multiplier(self, progress: float, warmup: float, timeline: Timeline) -> float:
        # Warm-up climbs to where the line starts, so the two meet without a jump.
        return super().multiplier(progress, warmup, timeline) * (self.initial if progress < warmup - EPSILON else 1)


@dataclass(frozen=True, kw_only=True)
class Trapezoid(Schedule):
    cooldown: float = 0.7
    """The last share of the run, in which the rate falls in a line to zero."""

    def __post_init__(self) -> None:
        check(0 < self.cooldown <= 1, "The schedule's cooldown must be above 0 and at most 1.")

    def after_warmup(self, progress: float, warmup: float, timeline: Timeline) -> float:
        return 1 - share(progress, max(warmup, 1 - self.cooldown), 1)


@dataclass(frozen=True, kw_only=True)
class Cosine(Schedule):
    final: float = 0.0
    end: str = "1dur"

    def after_warmup(self, progress: float, warmup: float, timeline: Timeline) -> float:
        return cosine(share(progress, warmup, timeline.fraction(self.end)), self.final)


@dataclass(frozen=True, kw_only=True)
class Polynomial(Schedule):
    power: float = 2.0
    final: float = 0.0
    end: str = "1dur"

    def after_warmup(self, progress: float, warmup: float, timeline: Timeline) -> float:
        return self.final + (1 - self.final) * (1 - share(progress, warmup, timeline.fraction(self.end))) ** self.power


@dataclass(frozen=True, kw_only=True)
class MultiStep(Schedule):
    name = "multistep"
    milestones: tuple[str, ...] = ("0.5dur", "0.75dur")
    gamma: float = 0.1

    def after_warmup(self, progress: float, warmup: float, timeline: Timeline) -> float:
        return self.gamma ** sum(progress >= timeline.fraction(point) - EPSILON for point in self.milestones)


@dataclass(frozen=True, kw_only=True)
class Exponential(Schedule):
    gamma: float = 0.1
    period: str = "1ep"

    def __post_init__(self) -> None:
        check(parse(self.period)[0] > 0, "The schedule's period must be above zero.")

    def periods(self, progress: float, warmup: float, timeline: Timeline) -> float:
        return max(0.0, progress - warmup) / timeline.fraction(self.period)

    def after_warmup(self, progress: float, warmup: float, timeline: Timeline) -> float:
        return self.gamma ** self.periods(progress, warmup, timeline)


@dataclass(frozen=True, kw_only=True)
class Step(Exponential):
    def periods(self, progress: float, warmup: float, timeline: Timeline) -> float:
        return math.floor(super().periods(progress, warmup, timeline) + 1e-6)


@dataclass(frozen=True, kw_only=True)
class WarmRestarts(Schedule):
    period: str = "0.25dur"
    growth: float = 1.0
    """Each period is this many times as long as the one before."""
    final: float = 0.0

    def __post_init__(self) -> None:
        check(parse(self.period)[0] > 0 and self.growth >= 1, "Restarts need a period above 0 and growth of 1 or more.")

    def after_warmup(self, progress: float, warmup: float, timeline: Timeline) -> float:
        passed, growth = max(0.0, progress - warmup) / timeline.fraction(self.period), self.growth
        if growth == 1:
            return cosine(passed - math.floor(passed + 1e-6), self.final)
        length = growth ** math.floor(math.log(passed * (growth - 1) + 1, growth) + 1e-6)
        return cosine((passed - (length - 1) / (growth - 1)) / length, self.final)
