"""The command line of `vivace compare`."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict

import tyro

import vivace
from vivace.comparing.terms import Terms
from vivace.errors import check

DESCRIPTION = """Time recipes to the same quality, on your data and this machine.

Each SIDE is recipes.NAME:VARIANT, FILE.py:VARIANT, either of them in quotes with flags of its own, a finished run
folder, or a folder of such runs. Every side is set against the first. Flags that are not listed here, such as
--size nano, go to every recipe."""


def compare(argv: Sequence[str] = ()) -> None:
    """Time recipes to the same quality, on your data and this machine."""
    prog = "vivace compare SIDE SIDE..."
    terms, rest = tyro.cli(Terms, args=argv, prog=prog, description=DESCRIPTION, return_unknown_args=True)
    sides = list(itertools.takewhile(lambda word: not word.startswith("-"), rest))
    result = vivace.compare(*sides, flags=rest[len(sides) :], **asdict(terms))
    check(any(side["curve"] for side in result["sides"]), "Every run failed.")
