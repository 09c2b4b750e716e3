"""Using a run: its network, and its score on any data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from vivace import files, lookup, process, randomness, settings
from vivace.build import build_model
from vivace.choices import best_precision
from vivace.errors import VivaceError, check
from vivace.evaluation import score
from vivace.machine import find_machine
from vivace.options import Options
from vivace.recipe import Builtin, Recipe
from vivace.rules import Rules
from vivace.run_folder import RunFolder, open_folder
from vivace.setup import place
from vivace.urls import is_url, redact

Weights = Literal["final", "best"]
# Scores weights that come with no recipe.json, unless the caller names another.
RECIPE_FOR_BARE_WEIGHTS = "recipes.resnet50_imagenet"


def open_run(
    run: Path | str, recipe: Recipe | Path | str | None, weights: Weights, model: nn.Module | None = None
) -> tuple[Recipe, dict[str, Any], nn.Module]:
    folder = open_folder(run)
    run = folder.place
    check(folder.has(folder.record), f"{run} is not a run folder: it has no {folder.record.name}. Check the path.")
    record = folder.read_json(folder.record)
    check(weights in ("final", "best"), f"The weights are either final or best, not {weights}.")
    path = folder.weights if weights == "final" else folder.best
    check(folder.has(path), f"{run} has no {path.name} yet. Resume the run to finish it, or take --weights best.")
    is_ours = record["recipe"].partition(":")[0] in lookup.zoo()
    base = lookup.base_of(record, recipe or (None if model is None or is_ours else Recipe()))
    lookup.refuse_unnamed_code(base, record)
    restored = lookup.restore(base, record)
    with randomness.undisturbed():
        model, _ = build_model(restored, record["data"]["info"], model, record["inherited"], pretrained=False)
    try:
        with folder.fetching(path) as local:
            model.load_state_dict(files.read_tensors(local)[0])
    except RuntimeError as error:
        where = f"{run}/{path.relative_to(folder.path)}"
        raise VivaceError(f"{where} does not fit the network that its recipe builds: {str(error)[:300]}") from error
    return restored, record, model.eval()


def data_source(record: Mapping[str, Any], given: Path | str | None) -> str | Builtin:
    """The data that the caller names, or else the run's own."""
    source = str(given or "") or lookup.source_of(record)
    check(source, "This run's data was built in Python. Give --data.")
    return source


def load(
    run: Path | str,
    recipe: Recipe | Path | str | None = None,
    weights: Weights = "final",
    model: nn.Module | None = None,
) -> nn.Module:
    """A run's network on the CPU, in eval mode, with its surgery redone and its weights loaded.

    For a run of your own, give the `recipe` or its file; or a fresh `model`, if you gave the Trainer one.
    """
    return open_run(run, recipe, weights, model)[2]


def evaluate(
    run: Path | str,
    data: Path | str | None = None,
    split: Literal["val", "test"] = "val",
    recipe: Recipe | Path | str | None = None,
    weights: Weights = "final",
    skip_broken: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score a run, or pretrained weights alone. Without `data`, a run is scored on the data that it trained on."""
    chosen = Options(**options)
    machine = find_machine(chosen.device)
    check(split in ("val", "test"), f"--split must be val or test, not {split}.")
    source, microbatch = str(data or ""), 32
    changes = {"skip_broken": True} if skip_broken else {}
    if is_url(run) or RunFolder(run).record.is_file():
        found, record, model = open_run(run, recipe, weights)
        info, source = record["data"]["info"], data_source(record, data)
        fits = all(record["hardware"][key] == machine.describe()[key] for key in ("device", "memory_gib"))
        microbatch = record["choices"]["microbatch"] if fits else min(microbatch, record["choices"]["microbatch"])
        found = settings.assign(found, changes)
        loaded = machine.first_then_rest(lambda: found.load_data(source, info))
    else:
        check(source, f"{run} is no run folder. To score pretrained weights alone, give --data.")
        base = recipe if isinstance(recipe, Recipe) else lookup.find(recipe or RECIPE_FOR_BARE_WEIGHTS)
        rules = Rules(settings.assign(base, {"pretrained": str(run), "algorithms": [], **changes}))
        rules.before_data(source)
        found = rules.recipe
        loaded = machine.first_then_rest(lambda: found.load_data(source, found.pretrained_info()))
        info = loaded.info
        model, _ = build_model(found, info)
    samples = getattr(loaded, split)
    check(
        samples is not None,
        "\n".join([*loaded.notes, f"{redact(source)} has no {split} split to score. Try the other --split."]),
    )

    how = (chosen.precision or best_precision(machine), chosen.microbatch or microbatch, chosen.workers)
    with process.tuned(chosen.threads or torch.get_num_threads(), chosen.deterministic):
        task = found.make_task(info).to(machine.device)
        scored = score(place(model, machine, chosen), task, samples, machine, *how)
    assert scored is not None
    return {**scored, "split": split, "notes": list(loaded.notes)}
