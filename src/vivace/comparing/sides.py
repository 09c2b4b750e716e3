"""One side of a comparison: a recipe with its flags, or runs that have finished."""

import dataclasses
import glob
import math
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vivace import files, lookup, settings
from vivace.cli.flags import as_flag
from vivace.cli.train import Command, parse
from vivace.errors import VivaceError, check
from vivace.recipe import Recipe
from vivace.run_folder import RunFolder
from vivace.urls import is_url, redact

SET_BY_COMPARE = ("--out", "--seed", "--check", "--time-loader", "--help", "-h")


def public(words: Sequence[str]) -> str:
    """A command to show or to keep, with no credential in it."""
    return shlex.join(map(redact, words))


@dataclass
class Run:
    path: Path
    length: str
    seed: int
    command: str | None = None
    record: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    def load(self) -> "Run":
        folder = RunFolder(self.path)
        self.record, self.result = files.read_json(folder.record), files.read_json(folder.result)
        return self

    def score(self, metric: str) -> float | None:
        value = None if self.error else self.result["metrics"].get(metric)
        return value if isinstance(value, int | float) and math.isfinite(value) else None


@dataclass
class Side:
    name: str
    target: str | None = None  # recipes.NAME or FILE.py. Finished runs have none.
    words: list[str] = field(default_factory=list)  # its variant and flags
    runs: list[Run] = field(default_factory=list)
    ablates: str | None = None  # the algorithm that it goes without
    letter: str = ""

    def parsed(self) -> Command:
        assert self.target
        return parse(lookup.module_named(self.target), self.words)

    def recipe(self) -> Recipe:
        return self.parsed().recipe

    def command(self, *flags: str) -> list[str]:
        """What follows `python`."""
        assert self.target
        start = ["-m", "vivace.run", self.target] if self.target.endswith(".py") else ["-m", self.target]
        return [*start, *self.words, *flags]

    def finished(self) -> list[Run]:
        return [run for run in self.runs if not run.error]

    def longest(self) -> list[Run]:
        """The finished runs of its greatest length."""
        runs = self.finished()
        length = max(runs, key=lambda run: run.result["train_seconds"]).length if runs else None
        return sorted((run for run in runs if run.length == length), key=lambda run: run.seed)


def finished_runs(pattern: str) -> list[Run]:
    """The runs in a run folder, in a folder of them, or in all folders that match a pattern."""
    given = Path(pattern).expanduser()
    places = [given] if os.path.exists(given) else map(Path, sorted(glob.glob(str(given))))
    records = [
        record for place in places for record in list(place.glob("recipe.json")) or sorted(place.glob("*/recipe.json"))
    ]
    check(records or not os.path.isdir(given), f"{pattern} holds no run. Give a run folder, or a folder of them.")
    runs: dict[tuple[str, int], Run] = {}
    for path in records:
        record = files.read_json(path)
        check({"recipe", "settings", "data", "hardware"} <= record.keys(), f"{path} is not the record of a run.")
        run = Run(path.parent, record["settings"]["duration"], record["settings"]["seed"], record=record)
        if RunFolder(run.path).result.is_file():
            run.load()
        else:
            run.error = "It has not finished."
        other = runs.setdefault((run.length, run.seed), run)
        check(other is run, f"{other.path} and {run.path} have the same length and seed. Give each as its own side.")
    check_one_recipe(list(runs.values()))
    return list(runs.values())


def check_one_recipe(runs: Sequence[Run]) -> None:
    free = {"seed", "duration", *(change["setting"] for run in runs for change in run.record.get("followed", ()))}
    fixed = [
        {"recipe": run.record["recipe"]} | {k: v for k, v in run.record["settings"].items() if k not in free}
        for run in runs
    ]
    for run, own in zip(runs, fixed, strict=True):
        if found := settings.differences(fixed[0], own):
            raise VivaceError(f"{runs[0].path} and {run.path} are not runs of one recipe: {'; '.join(found)}.")


def as_text(recipe: Recipe) -> str:
    """A recipe as the command line would name it, since it must reach another process."""
    origin = recipe.origin
    check(origin and not origin.recorded, "To compare a recipe, return it from a function marked @vivace.variant.")
    assert origin
    target = origin.module
    if target not in lookup.zoo():
        modules = [sys.modules.get(name) for name in (target, f"vivace_recipe_{target}", "__main__")]
        paths = [getattr(module, "__file__", None) for module in modules if hasattr(module, origin.variant)]
        check(any(paths), f"Each run has a process of its own, so {origin.variant} must be in a .py file.")
        target = next(path for path in paths if path)
    own, pinned = settings.flatten(recipe), origin.pinned
    changes = {
        "add": [name for name in own["algorithms"] if name not in pinned["algorithms"]],
        "remove": [name for name in pinned["algorithms"] if name not in own["algorithms"]],
    }
    changes = {flag: names for flag, names in changes.items() if names}
    changes |= {k: v for k, v in own.items() if k != "algorithms" and (k not in pinned or v != pinned[k])}
    if "optimizer_options" in changes:  # alone, they would be added to the pinned ones
        changes["optimizer"] = own["optimizer"]
    return " ".join([shlex.quote(f"{target}:{origin.variant}"), *(as_flag(*change) for change in changes.items())])


def side_named(text: str, shared: Sequence[str]) -> Side:
    """`shared` holds the flags for all sides. A side's own flags come after them, and so win."""
    check(not is_url(text), "Finished runs must be on this machine. Copy them here, and give their folder.")
    file = text.partition(":")[0]
    if not file.endswith(".py") and (runs := finished_runs(text)):
        return Side(text, runs=runs)
    try:
        named, *own = [text] if os.path.isfile(file) and " --" not in text else shlex.split(text)
    except ValueError as error:
        raise VivaceError(f"{text!r} is not a recipe with flags, such as 'recipes.convnet_mnist --lr 0.1'.") from error
    target, _, variant = named.partition(":")
    check(target.endswith(".py") or "/" not in target, f"{text} does not exist. Check the path of the run folder.")
    for word in [*shared, *own]:
        check(word.partition("=")[0] not in SET_BY_COMPARE, f"A comparison sets {word} itself. Leave it out.")
    module = lookup.module_named(target)
    target = os.path.expanduser(target) if target.endswith(".py") else module.__name__
    side = Side(redact(text.removeprefix("recipes.")), target, [*filter(None, [variant]), *shared, *own])
    side.recipe()  # refuses bad flags
    return side


def ablations(side: Side) -> list[Side]:
    check(side.target, "--ablate needs a recipe as the last side, not finished runs.")
    names = [algorithm.name for algorithm in side.recipe().algorithms]
    check(names, f"{side.name} has no algorithm for --ablate to drop.")
    return [
        dataclasses.replace(side, name=f"without {name}", words=without(side.words, name), runs=[], ablates=name)
        for name in names
    ]


def without(words: Sequence[str], algorithm: str) -> list[str]:
    """The words with that algorithm, and the flags that add or tune it, taken out."""
    groups: list[list[str]] = [[]]
    for word in words:
        groups += [[]] * word.startswith("--")
        groups[-1] = [*groups[-1], *(word.split("=", 1) if word.startswith("--add=") else [word])]
    kept, was_added = [], False
    for flag, *values in filter(None, groups):
        if flag == "--add":
            others = [value for value in values if settings.Algorithm.named(value).name != algorithm]
            was_added |= others != values
            kept += [flag, *others] if others else []
        elif not flag.replace("-", "_").startswith(f"__{algorithm}."):
            kept += [flag, *values]
    return kept if was_added else [*kept, "--remove", algorithm]
