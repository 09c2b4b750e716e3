"""A comparison from start to end."""

import dataclasses
import fcntl
import hashlib
import shlex
import string
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vivace import files
from vivace.cli.flags import as_flag
from vivace.comparing import children, report
from vivace.comparing.race import Race
from vivace.comparing.sides import Side, ablations, as_text, public, side_named
from vivace.comparing.summary import summarize
from vivace.comparing.terms import Terms
from vivace.errors import check, printable
from vivace.recipe import Recipe

OUTPUTS = ("runs", "searches", "summary.md", "report.html")


def compare(*recipes: Recipe | Path | str, flags: Sequence[str] | str = (), **terms: Any) -> dict[str, Any]:
    """Time each recipe to the same quality, write the report, and return the contents of compare.json.

    Each of `recipes` is a variant, a name as `vivace compare` takes it, or finished runs. `flags` go to every
    recipe. The other keywords are the fields of vivace.comparing.terms.Terms.
    """
    children.refuse_nesting()
    terms |= {name: str(value) for name, value in terms.items() if isinstance(value, Path)}
    chosen = Terms(**terms)
    names = [as_text(recipe) if isinstance(recipe, Recipe) else str(recipe) for recipe in recipes]
    flags = shlex.split(flags) if isinstance(flags, str) else list(flags)
    sides = sides_of(names, flags, chosen)

    def say(text: str) -> None:
        if not chosen.quiet:
            print(printable(text), flush=True)

    what = command_of(names, flags, dataclasses.replace(chosen, seeds=Terms.seeds, price=None))
    out = Path(chosen.out or f"runs/compare-{hashlib.sha256(what.encode()).hexdigest()[:8]}").expanduser()
    refuse_strangers(out)
    race = Race(sides, chosen, say)
    with claimed(out, say) as lock:
        if race.racers:
            race.open(out, lock)
            say("\n".join(f"{side.letter}: {side.name}" for side in sides))
            race.run()
        summary = summarize(sides, race.metric, chosen, race.notes) | {"command": command_of(names, flags, chosen)}
        report.write(summary, out)
    if not chosen.quiet:
        report.show(summary)
    say(f"Report: {out / 'report.html'}")
    return files.read_json(out / "compare.json")


def sides_of(names: Sequence[str], flags: Sequence[str], terms: Terms) -> list[Side]:
    check(len(names) >= 2 - terms.ablate, "Give two or more recipes or run folders to compare, or one with --ablate.")
    given = {"--data": terms.data, "--duration": terms.duration}
    shared = [*(word for pair in given.items() if pair[1] is not None for word in pair), *flags]
    sides = [side_named(name, shared) for name in names]  # type: ignore[arg-type]
    check(
        any(side.target for side in sides) or not (flags or terms.duration or terms.search_lr),
        "All sides have finished training, so flags for training cannot apply. Leave them out, or name a recipe.",
    )
    sides += ablations(sides[-1]) if terms.ablate else []
    check(len(sides) <= len(string.ascii_uppercase), f"A comparison takes up to 26 sides, and this has {len(sides)}.")
    for side, letter in zip(sides, string.ascii_uppercase, strict=False):
        side.letter = letter
    return sides


def command_of(names: Sequence[str], flags: Sequence[str], terms: Terms) -> str:
    changed = {name: value for name, value in dataclasses.asdict(terms).items() if value != getattr(Terms, name)}
    own = [word for name, value in changed.items() if name != "quiet" for word in shlex.split(as_flag(name, value))]
    return public(["vivace", "compare", *names, *own, *flags])


def refuse_strangers(out: Path) -> None:
    """Short runs that were cut off are deleted and the report is rewritten, so the folder must be a comparison's."""
    check(not out.is_file(), f"{out} is a file. Give --out a folder.")
    if not (out / "plan.json").exists():
        for name in OUTPUTS[:2] if (out / "compare.json").exists() else OUTPUTS:
            is_in_the_way = any((out / name).glob("[A-Z]")) or (out / name).is_file()
            check(not is_in_the_way, f"{out / name} is there already and is no comparison's. Give another --out.")


@contextmanager
def claimed(out: Path, say: Callable[[str], None]) -> Iterator[int]:
    """Each run inherits the lock, so one that outlives a killed comparison ends before the next is timed."""
    with files.writing(out):
        out.mkdir(parents=True, exist_ok=True)
        lock = (out / ".comparing").open("ab")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for the process that is training in {out}.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()
