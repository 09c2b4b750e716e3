"""Finding recipes by name. A name read from a run folder can reach our own `recipes` package and nothing else."""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from vivace import settings
from vivace.errors import VivaceError, check, unknown
from vivace.recipe import Builtin, Origin, Recipe


def zoo() -> list[str]:
    """The names of our recipe modules."""
    package = importlib.import_module("recipes")
    check(
        hasattr(package, "refuse_name_clash"),
        f"{package.__file__} hides Vivace's own package `recipes`. Rename it, or run from another folder.",
    )
    found = pkgutil.iter_modules(package.__path__)
    return [f"recipes.{module.name}" for module in found if not module.name.startswith("_")]


def variants(module: ModuleType) -> dict[str, Callable[[], Recipe]]:
    """The module's own variants, not those that it imports."""
    marked = {name: value for name, value in vars(module).items() if getattr(value, "is_variant", None) is True}
    return {name: value for name, value in marked.items() if value.__module__ == module.__name__}


def make_variant(module: ModuleType, name: str | None) -> Recipe:
    known = variants(module)
    check(known, f"{module.__name__} has no recipe. Mark a function that returns one with @vivace.variant.")
    name = name or ("baseline" if "baseline" in known else next(iter(known)))
    if name not in known:
        raise unknown("variant", name, known)
    return known[name]()


def module_named(target: str) -> ModuleType:
    """The module that the caller names: recipes.NAME or FILE.py."""
    if not target.endswith(".py"):
        target = "recipes." + target.removeprefix("recipes.")
        if target not in zoo():
            raise unknown("recipe", target, zoo())
        return importlib.import_module(target)
    path = Path(target).expanduser().resolve()
    check(path.is_file(), f"{target} does not exist. Check the path of the recipe file.")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    # Under a name of its own, so that a file called data.py replaces nothing. It may import its neighbours.
    module.__name__ = f"vivace_recipe_{path.stem}"
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def find(name: str | Path, variant: str | None = None) -> Recipe:
    """The recipe in the module that the caller names, with an optional :VARIANT."""
    target, _, named = str(name).partition(":")
    return make_variant(module_named(target), named or variant)


def base_of(record: Mapping[str, Any], named: Recipe | str | Path | None) -> Recipe:
    """The recipe that a run began from."""
    module, _, variant = str(record["recipe"]).partition(":")
    if isinstance(named, Recipe):
        return named
    if named:
        return find(named, variant)
    if module not in zoo():
        raise VivaceError(
            f"This run was trained by code of your own ({record['recipe']}), and opening a run never runs code that "
            "it names. Name the file yourself: --recipe FILE, or recipe= in Python."
        )
    return find(module, variant)


def refuse_unnamed_code(recipe: Recipe, record: Mapping[str, Any]) -> None:
    for name in recipe.code_settings:
        check(
            getattr(recipe, name) or not record["settings"].get(name),
            f"This run was built by the code in {record['settings'].get(name)}, and opening a run never runs code that "
            f"it names. Name it yourself: give --{name.replace('_', '-')} with --from, or else --recipe with a file "
            f"whose recipe sets {name}.",
        )


def restore(base: Recipe, record: Mapping[str, Any]) -> Recipe:
    """The recipe with a run's settings, which become the pinned ones."""
    recipe = settings.assign(base, {k: v for k, v in record["settings"].items() if k not in base.code_settings})
    module, variant = (base.origin.module, base.origin.variant) if base.origin else ("", "")
    origin = Origin(module, variant, settings.flatten(recipe), recorded=True)
    return replace(recipe, origin=origin, pinned_samples=base.pinned_samples and record["data"]["train_samples"])


def source_of(record: Mapping[str, Any]) -> Any:
    """What a run was given as --data. None where its data was built in Python."""
    data = record["data"]
    return Builtin(data["source"]) if data["builtin"] else data["source"]
