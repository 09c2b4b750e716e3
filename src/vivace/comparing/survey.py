"""Rehearsing each recipe of a comparison, to learn what it will record and how long it should take."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vivace.comparing import children
from vivace.comparing.sides import Run, Side
from vivace.errors import VivaceError

# What measure.rehearsal returns, and the "overhead" of starting and scoring one run.
Survey = dict[str, Any]


def rehearse(side: Side, say: Callable[[str], None]) -> Survey | None:
    say(f"Trying {side.name}")
    began = time.monotonic()
    (answer,) = children.measure("rehearsal", [(side.target, side.words)])
    if answer.get("bad_input"):
        raise VivaceError(f"{side.name}: {answer['error']}")
    if "error" in answer:
        side.runs.append(Run(Path(), "its rehearsal", 0, error=answer["error"]))
        return None
    survey = answer["value"]
    starting = time.monotonic() - began - survey["rehearsal_seconds"] - survey["setup_seconds"]
    # The first set-up may have filled caches, so it says little about the later ones.
    return survey | {"overhead": starting + min(survey["setup_seconds"], 5) + survey["scoring_seconds"]}


def tokens_streamed(survey: Survey) -> int | None:
    data = survey["record"]["data"]
    tokens = data["info"].get("stream_tokens")
    return tokens if tokens and not (data["builtin"] or Path(data["source"]).exists()) else None


def survey_all(sides: Sequence[Side], say: Callable[[str], None]) -> dict[str, Survey]:
    """By letter, for each side that is a recipe and works."""
    surveys = {side.letter: found for side in sides if side.target and (found := rehearse(side, say))}
    # Streamed text is fetched as far as a run needs it, and validated on a part of that. All must get the same.
    fetched = {letter: tokens for letter, survey in surveys.items() if (tokens := tokens_streamed(survey))}
    for side in (side for side in sides if side.letter in fetched):
        side.words = [*side.words, "--stream-tokens", str(max(fetched.values()))]
        if fetched[side.letter] < max(fetched.values()):
            surveys[side.letter] = rehearse(side, say) or surveys[side.letter]
    return surveys
