"""Checkpoints: any nesting of tensors and JSON values, in safetensors files. Nothing is pickled.

A checkpoint is one file, or a folder with a file from each process. The files of a folder are laid out as torch's
distributed checkpoint lays out safetensors, and it cuts them anew for the processes that load them. Its own default
format is never used, because that unpickles its index.
"""

import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from vivace import files, shards
from vivace.errors import VivaceError, check
from vivace.machine import Machine
from vivace.run_folder import RunFolder
from vivace.staging import Stage

Keys = tuple[Any, ...]
# Which rows this process wants of the tensor with these keys and this shape: a slice, ... for all, or None.
Wanted = Callable[[Keys, torch.Size], Any]


@dataclass
class Part:
    """Some rows of a larger tensor."""

    tensor: Tensor
    start: int


class Own(dict[str, Any]):
    """Tensors that no other process has."""


def snapshot(
    stage: Stage, state: Mapping[str, Any], layout: str | None = None, common: bool = True, parts: bool = True
) -> None:
    """Copy what this process saves to the stage, where training can no longer change it.

    In a folder, `layout` is "rows" where the files make one state together, and "copies" where each is a whole one.
    With `common` it takes the tensors that all processes have, and with `parts` those that are this one's.
    """
    tensors: dict[str, Tensor] = {}
    starts: dict[str, int] = {}

    def outline(value: Any, name: str, keep: bool) -> Any:
        if shards.is_sharded(value):
            value = Part(shards.local(value), shards.rows(value).start)
        if isinstance(value, Part):
            starts[name] = value.start
            value, keep = value.tensor, parts and (value.start == 0 or len(value.tensor) > 0)
        if isinstance(value, Tensor):
            if keep:
                tensors[name] = value
            return {"tensor": name}
        if isinstance(value, Mapping):
            keep = parts if isinstance(value, Own) else keep
            # As pairs, because JSON would turn an optimizer's integer keys into text.
            return {"items": [[key, outline(item, f"{name}/{key}".lstrip("/"), keep)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return [outline(item, f"{name}/{index}", keep) for index, item in enumerate(value)]
        check(
            value is None or isinstance(value, str | int | float),
            f"{name} holds a {type(value).__name__}. A checkpoint takes only tensors, numbers and text.",
        )
        return value

    header = files.header({"state": outline(state, "", common)} | ({"layout": layout} if layout else {}))
    if layout == "rows":
        offsets = {name: [starts.get(name, 0), *[0] * value.ndim][: value.ndim] for name, value in tensors.items()}
        header["DCP_SHARDING_INFO"] = json.dumps({name: {"saved_offsets": each} for name, each in offsets.items()})
    stage.fill(tensors, header)


def save(path: Path, state: Mapping[str, Any]) -> None:
    """One file with all that this process has, at once."""
    stage = Stage()
    snapshot(stage, state)
    stage.write(path)


def merged(outlines: list[Any]) -> Any:
    """Mappings are united, since only its owner lists a part of the state. Elsewhere the first process counts."""
    if not (isinstance(outlines[0], dict) and "items" in outlines[0]):
        return outlines[0]
    found: dict[Any, list[Any]] = {}
    for key, item in (pair for outline in outlines for pair in outline["items"]):
        found.setdefault(key, []).append(item)
    return {"items": [[key, merged(items)] for key, items in found.items()]}


def fill(outline: Any, read: Callable[[str, Keys], Tensor | None], keys: Keys = ()) -> Any:
    if isinstance(outline, dict):
        if "tensor" in outline:
            return read(outline["tensor"], keys)
        return {key: fill(item, read, (*keys, key)) for key, item in outline["items"]}
    if isinstance(outline, list):
        return [fill(item, read, (*keys, index)) for index, item in enumerate(outline)]
    return outline


def load(path: Path, wanted: Wanted = lambda keys, shape: ..., rank: int = 0) -> dict[str, Any]:
    """The state in a checkpoint's file or folder, with the rows that are `wanted` of each tensor."""
    paths = sorted(path.glob("shard-*.safetensors")) if path.is_dir() else [path]
    details = [files.read_tensors(each, details_only=True)[1] for each in paths]
    if not details or not all("state" in each for each in details):
        raise files.DamagedFile(f"{path} holds weights alone, not a checkpoint.")
    if details[0].get("layout") == "rows":
        from vivace.parallel.recut import Recutter

        recutter = Recutter(path, wanted)
        state = fill(merged([each["state"] for each in details]), recutter.blank)
        recutter.read()
        return state
    with safe_open(paths[rank % len(paths)], "pt") as file:

        def read(name: str, keys: Keys) -> Tensor | None:
            rows = wanted(keys, torch.Size(file.get_slice(name).get_shape()))
            return None if rows is None else file.get_tensor(name)[rows].clone()

        return fill(details[rank % len(paths)]["state"], read)


def load_latest(
    folder: RunFolder, wanted: Wanted = lambda keys, shape: ..., machine: Machine | None = None
) -> dict[str, Any] | None:
    """The newest checkpoint that is whole, or None where none was ever saved. Every process calls this."""
    machine = machine or Machine(torch.device("cpu"))
    problems = []
    for step, path in machine.on_first(folder.saved):
        try:
            with folder.fetching(path) as local:
                check(local.exists(), f"Some processes cannot see {path}. Put --out on storage that they share.")
                state = load(local, wanted, machine.rank)
        except files.DamagedFile as error:
            problems.append(str(error))
            continue
        if problems and machine.rank == 0:
            warnings.warn(f"{' '.join(problems)} Resuming from step {step} instead.", stacklevel=1)
        return state
    # A kill in a start's first save leaves one partial checkpoint. Two from one start mean that files were lost.
    partial = machine.on_first(lambda: [name for _, name, is_whole, _ in folder.survey() if not is_whole])
    if len({name.partition(".")[2] for name in partial}) < len(partial):
        problems.append(f"The checkpoints {', '.join(partial)} in {folder.place} lack shards.")
    if problems:
        raise VivaceError(
            f"{' '.join(problems)} Restore a checkpoint from a copy, or give another --out to start anew."
        )
    return None


def laid_out_like(value: Any, model: Tensor) -> Any:
    """Files hold tensors row by row, but fused kernels need state in the same order as its channels-last weight."""
    if isinstance(value, Tensor) and value.shape == model.shape and value.ndim > 1:
        return torch.empty_like(model, dtype=value.dtype).copy_(value)
    return value
