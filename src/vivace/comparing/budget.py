"""The time that a comparison has spent, and how long its runs may be."""

import time
from collections.abc import Mapping

from vivace.comparing.search import LR_FACTORS, search_share
from vivace.comparing.survey import Survey
from vivace.comparing.terms import Terms
from vivace.comparing.words import span
from vivace.duration import parse
from vivace.errors import check

SPARE_SHARE = 0.15  # for added lengths and slow moments


class Budget:
    def __init__(self, terms: Terms, sides: int) -> None:
        self.terms, self.sides, self.began = terms, sides, time.monotonic()
        self.spent_before = 0.0  # by earlier starts

    def spent(self) -> float:
        return self.spent_before + time.monotonic() - self.began

    def left(self, surveys: Mapping[str, Survey]) -> float:
        if not self.terms.budget:
            return float("inf")
        # Timing the trained networks takes one more process.
        last = max(survey["overhead"] for survey in surveys.values()) + self.sides
        return parse(self.terms.budget)[0] - self.spent() - last

    def full_seconds(self, surveys: Mapping[str, Survey]) -> float | None:
        """The wall time of a full-length run, or None where the recipes' own lengths fit."""
        terms = self.terms
        shares = [*set(terms.lengths)] * terms.seeds + [search_share(terms)] * len(LR_FACTORS) * terms.search_lr
        overhead = len(shares) * sum(survey["overhead"] for survey in surveys.values())
        room = self.left(surveys) * (1 - SPARE_SHARE) - overhead
        if room > sum(shares) * sum(survey["seconds"] for survey in surveys.values()):
            return None
        seconds = room / sum(shares) / len(surveys)
        check(
            seconds * min(shares) >= 0.25,
            f"--budget {terms.budget} is too small: starting and scoring {len(shares) * len(surveys)} runs "
            f"takes about {span(overhead)}. Raise it, or give fewer --seeds or --lengths.",
        )
        return seconds
