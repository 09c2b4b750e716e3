"""The terms of a comparison, which are the same for every side."""

import math
from dataclasses import dataclass

from vivace.duration import parse
from vivace.errors import check
from vivace.urls import is_url


@dataclass(frozen=True, kw_only=True)
class Terms:
    data: str | None = None
    """Your data. Without it, each recipe's built-in samples."""
    out: str | None = None
    """The folder for the runs and the report. The same command resumes there. By default, one under runs/."""
    seeds: int = 3
    """How many times each run is repeated. Raise it later, and only the new runs are trained."""
    duration: str | None = None
    """The full length, for each recipe that is given none of its own. By default, the recipe's."""
    lengths: tuple[float, ...] = (0.25, 0.5, 1.0)
    """The shares of the full length to train at. More are added where the curves do not meet."""
    budget: str | None = None
    """Shorten the runs so that the whole comparison fits in this time, such as 20min."""
    metric: str | None = None
    """The score that counts as quality. By default, the one that the task monitors."""
    lower_is_better: bool = False
    """For a --metric of your own. Losses, errors and perplexities need no flag."""
    target: float | None = None
    """Time the way to this quality. By default, to the best that both recipes reach."""
    search_lr: bool = False
    """First try each recipe's learning rate, a third of it and three times it, and keep the best."""
    ablate: bool = False
    """Also train the last recipe without each of its algorithms in turn."""
    price: float | None = None
    """What an hour of this machine costs, to report costs too."""
    quiet: bool = False
    """Print nothing but errors."""

    def __post_init__(self) -> None:
        check(not is_url(self.out), "A comparison is kept on this machine. Give --out a folder, not a URL.")
        check(1 <= self.seeds <= 1000, f"--seeds must be from 1 to 1000, not {self.seeds}.")
        check(
            self.lengths and all(0 < share <= 1 for share in self.lengths),
            "--lengths takes shares of the full length, above 0 and at most 1, such as 0.25 0.5 1.",
        )
        if self.budget is not None:
            amount, unit = parse(self.budget)
            check(amount and unit == "s", f"--budget is wall time, such as 20min, not {self.budget}.")
        check(self.price is None or 0 <= self.price < math.inf, f"--price must not be below zero; got {self.price}.")
        check(self.target is None or math.isfinite(self.target), f"--target must be a number, not {self.target}.")
