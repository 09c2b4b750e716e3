"""What a prediction is asked for. This file imports no torch, since the flags come from it."""

import math
from dataclasses import dataclass
from pathlib import Path

from vivace.errors import check


@dataclass(frozen=True, kw_only=True)
class Query:
    top: int = 3
    """How many of the likeliest classes or tokens to give."""
    masks: Path | str = "predicted-masks"
    """The folder for a segmentation's masks."""
    min_score: float = 0.5
    """Leave out boxes that score lower."""
    skip_broken: bool = False
    """Leave out pictures that cannot be read, and report them."""
    text_column: str | None = None
    """The column of a table that holds the text. By default, as in training."""
    pair_column: str | None = None
    """The column with the second text, for a run on pairs. By default, as in training."""
    keep: tuple[str, ...] = ()
    """Other columns of a table to copy beside the answers, such as an id."""
    lines: bool = False
    """Take each line of a text file as an input, and not the whole file."""
    literal: bool = False
    """Take every input as text, even where it reads like a path."""
    max_tokens: int = 200
    """The most tokens to generate."""
    temperature: float = 0.8
    """Higher gives more varied text, and 0 always takes the likeliest token."""
    top_k: int = 50
    """Generate from this many of the likeliest tokens; 0 for all."""
    seed: int | None = None
    """Give one to generate the same text again."""
    batch_size: int | None = None
    """The most inputs in one forward pass."""

    def refuse_bad_values(self) -> None:
        for name, least in {"top": 1, "max_tokens": 1, "top_k": 0, "batch_size": 1, "temperature": 0}.items():
            value = getattr(self, name)
            check(
                value is None or least <= value < math.inf,
                f"--{name.replace('_', '-')} must be at least {least}, not {value}.",
            )
        check(0 <= self.min_score <= 1, f"--min-score must be from 0 to 1, not {self.min_score}.")
