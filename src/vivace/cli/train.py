"""The command line of a recipe module. Nothing here imports torch until training starts."""

import argparse
import atexit
import gc
import importlib
import inspect
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import vivace
from vivace import files, lookup, settings
from vivace.algorithms import Algorithm
from vivace.cli.flags import Flag, flags_of, parse_flags
from vivace.cli.guard import guarded
from vivace.cli.launch import launch
from vivace.errors import check
from vivace.options import Options
from vivace.recipe import Recipe
from vivace.run_folder import RunFolder, open_folder
from vivace.schedules import Schedule
from vivace.urls import is_url

SWITCHES = [
    *("--smoke", "--check", "--time-loader", "--profile", "--quiet", "--deterministic", "--compile"),
    *("--activation-checkpointing", "--cpu-offload", "--meta-init", "--sync-batch-norm", "--compress-gradients"),
]


class Command(NamedTuple):
    recipe: Recipe
    data: str | None
    options: dict[str, Any]
    check: bool
    time_loader: bool = False
    devices: int = 1


def take_variant(argv: Sequence[str], known: Sequence[str]) -> tuple[str | None, list[str]]:
    """The variant may stand anywhere that a flag's value cannot."""
    for index, word in enumerate(argv):
        before = argv[index - 1] if index else None
        is_value = before is not None and before.startswith("-") and "=" not in before and before not in SWITCHES
        if (index == 0 and not word.startswith("-")) or (word in known and not is_value):
            return word, [*argv[:index], *argv[index + 1 :]]
    return None, list(argv)


def recorded_run(module: ModuleType, variant: str | None, source: str) -> tuple[Recipe, dict[str, Any]]:
    """What --from names: an earlier run's recipe, and its record."""
    if is_url(source):
        folder = open_folder(source.removesuffix("/recipe.json"))
        path, record = folder.place, folder.read_json(folder.record)
    else:
        path = RunFolder(source).record if Path(source).is_dir() else Path(source)
        check(path.is_file(), f"{path} does not exist. Give --from a run folder or its recipe.json.")
        record = files.read_json(path)
    check({"recipe", "settings", "data"} <= record.keys(), f"{path} is not a recipe.json. Give --from that file.")
    trained_by, _, recorded = record["recipe"].partition(":")
    origin = lookup.make_variant(module, None).origin
    check(origin and origin.module == trained_by, f"{path} belongs to {trained_by}. Run that recipe with it.")
    check(variant in (None, recorded), f"{path} is a run of {recorded}, not of {variant}. Leave the variant out.")
    return lookup.restore(lookup.make_variant(module, recorded), record), record


def parse(module: ModuleType, argv: Sequence[str]) -> Command:
    known = lookup.variants(module)
    variant, argv = take_variant(argv, list(known))
    # These four decide which other flags exist, so they are read first.
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
    early.add_argument("--from", dest="source")
    early.add_argument("--schedule")
    for flag in ("--add", "--remove"):
        early.add_argument(flag, nargs="+", action="extend", default=[])
    structure, argv = early.parse_known_args(argv)

    recipe, record = lookup.make_variant(module, variant), None
    if structure.source is not None:
        recipe, record = recorded_run(module, variant, structure.source)
    names = [algorithm.name for algorithm in recipe.algorithms]
    for name in (Algorithm.named(name).name for name in structure.remove):
        check(name in names, f"This recipe does not use {name}. It uses: {', '.join(names) or 'no algorithm'}.")
        names.remove(name)
    added = [Algorithm.named(name).name for name in structure.add]
    names = list(dict.fromkeys([*names, *added]))
    recipe = settings.assign(
        recipe, {"algorithms": names} | ({"schedule": structure.schedule} if structure.schedule else {})
    )

    documented = bool({"-h", "--help"} & set(argv))
    tunable = flags_of(recipe, "", documented)
    for prefix, part in settings.parts(recipe).items():
        tunable |= flags_of(part, f"{prefix}.", documented)
    how = flags_of(Options(), "", documented)
    how["out"] = how["out"]._replace(kind=str | None)
    general = {
        "data": Flag(str | None, None, "Your data, as you have it. Without it, a brief demo on built-in samples."),
        "check": Flag(bool, False, "Read the data, try each phase, save and reload, estimate the time, and stop."),
        "time_loader": Flag(bool, False, "Time the data loader alone, for up to ten seconds, and stop."),
        "devices": Flag(int, 1, "Start this many processes with torchrun, one for each GPU."),
        "from": Flag(str | None, None, "Take all settings, and the data, from a run folder or its recipe.json."),
        "add": Flag(tuple[str, ...], (), f"Add algorithms: {', '.join(sorted(Algorithm.kinds()))}."),
        "remove": Flag(tuple[str, ...], (), "Leave algorithms out."),
        "schedule": Flag(str, recipe.schedule.name, f"One of: {', '.join(Schedule.kinds())}."),
    }
    assert recipe.origin
    lines = [f"{name}: {inspect.getdoc(make) or ''}".partition("\n")[0] for name, make in known.items()]
    description = "\n\n".join([inspect.getdoc(module) or "", "Variants:", *lines]).strip()
    prog = f"python -m {recipe.origin.module} [{'|'.join(known)}]"
    values = parse_flags(general | how | tunable, argv, prog, description)

    changes = {name: value for name, value in values.items() if name in tunable}
    recipe = replace(
        settings.assign(recipe, changes), origin=replace(recipe.origin, given=frozenset([*changes, *added]))
    )
    options = {name: value for name, value in values.items() if name in how}
    Options(**options)  # refuses bad values before torch is imported
    if record:
        lookup.refuse_unnamed_code(recipe, record)
        options = record.get("cooperation", {}) | options
        values.setdefault("data", lookup.source_of(record))
    devices = values.get("devices", 1)
    check(devices >= 1, f"--devices must be at least 1, not {devices}.")
    switches = values.get("check", False), values.get("time_loader", False)
    return Command(recipe, values.get("data"), options, *switches, devices)


def import_trainer() -> None:
    """Without the garbage collector, which would go through torch's million objects several times, and in vain."""
    if "vivace.trainer" not in sys.modules:
        gc.disable()
        importlib.import_module("vivace.trainer")
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaks


def main(argv: Sequence[str] | None = None) -> None:
    """Run the variants of the module that Python was started with: `if __name__ == "__main__": vivace.main()`."""
    with guarded():
        command = parse(sys.modules["__main__"], sys.argv[1:] if argv is None else argv)
        if command.devices > 1 and "WORLD_SIZE" not in os.environ:
            return launch(command.devices, Options(**command.options))
        import_trainer()
        trainer = vivace.Trainer(command.recipe, command.data, **command.options)
        trainer.time_loader() if command.time_loader else trainer.check() if command.check else trainer.fit()
