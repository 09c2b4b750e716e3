"""Serving a segmentation of NIfTI scans: a volume of labels for each case, on the grid of its first file."""

import gzip
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from data import pairs, volumes
from recipes._serve_masks import MARK, MaskServer, mask_paths, without_earlier_masks
from recipes._serve_pictures import find_files
from vivace import files
from vivace.errors import check, require
from vivace.machine import Machine
from vivace.serving.query import Query
from vivace.serving.server import Feed, Row
from vivace.source import Batch

SLICES_AT_ONCE = 16


def is_our_volume(path: str) -> bool:
    return require("nibabel", "medical").load(path).header["descrip"].item() == MARK.encode()


def cases_in(paths: Sequence[str], channels: int) -> dict[Path, list[str]]:
    """The files of each case. BraTS and nnU-Net keep each channel in a file whose name ends in its own."""
    places = {name: place for place, names in enumerate(volumes.SCANS) for name in names}
    cases: dict[Path, dict[int, str]] = defaultdict(dict)
    for path in paths:
        stem = pairs.EXTENSION.sub("", Path(path).name)
        name, ending = re.fullmatch(r"(.*?)[-_]?([^-_]*)", stem, re.DOTALL).groups()  # type: ignore[union-attr]
        ending, place = ending.lower(), 0
        if channels == len(volumes.SCANS) and ending in volumes.BRATS_LABELS:
            continue
        if channels == len(volumes.SCANS) and ending in places:
            stem, place = name or Path(path).absolute().parent.name, places[ending]
        elif channels > 1 and pairs.CHANNEL_ENDING.search(stem):
            stem, place = name, int(ending)
        case = cases[Path(path).with_name(stem)]
        check(
            case.setdefault(place, path) == path, f"{case[place]} and {path} are the same scan of one case. Keep one."
        )
    check(cases, "The inputs hold labels alone. Give the scans.")
    return {name: [case[place] for place in sorted(case)] for name, case in cases.items()}


class VolumeServer(MaskServer):
    def predict(self, model: nn.Module, inputs: Sequence[Any], query: Query, machine: Machine) -> Iterator[Row]:
        paths = without_earlier_masks(find_files(inputs, volumes.SUFFIXES, "NIfTI scans"), query, is_our_volume)
        cases, channels = cases_in(paths, self.info["channels"]), self.info["channels"]
        firsts = [case[0] for case in cases.values()]
        targets = mask_paths(firsts, [name.name for name in cases], ".nii.gz", query, is_our_volume)
        for case, target in zip(cases.values(), targets, strict=True):
            parts, axis = volumes.read_aligned(case)
            scan = np.concatenate(parts, 1)
            check(
                scan.shape[1] == channels,
                f"{case[0]} has {scan.shape[1]} channels where {channels} are expected. Give all of the case's scans.",
            )
            slices, rows, columns = volumes.occupied(np.asarray(scan.any(1)), case[0])
            inside = torch.from_numpy(volumes.standardize(scan[slices, :, rows, columns])).to(machine.device)
            classes = torch.zeros(scan[:, 0].shape, dtype=torch.int16)
            groups = inside.split(query.batch_size or SLICES_AT_ONCE)
            classes[slices, rows, columns] = torch.cat(
                [model(part.float()).max(1).indices.short() for part in groups]
            ).cpu()
            save_like(case[0], np.moveaxis(self.values()[classes.numpy()].swapaxes(1, 2), 0, axis), target)
            yield self.row(case[0], target, classes, query)

    def example(self, model: nn.Module, count: int) -> Feed:
        # Large enough that no level of the UNet is one pixel wide, which an exporter would take for fixed.
        side = 2 ** getattr(self.recipe, "depth", 5)
        return {"pixel_values": torch.randn(count, self.info["channels"], side + 3 * count, side + 8 * count)}

    def feed(self, batch: Batch) -> Feed:
        slices = batch["inputs"]
        return {"pixel_values": slices[:: -(-len(slices) // 8)]}

    def free_axes(self) -> Mapping[int, str]:
        return {0: "batch", 2: "height", 3: "width"}

    def preprocessing(self) -> dict[str, Any]:
        return {
            "steps": "Turn the axes to right, front and top (RAS). Trim the margins that are zero in every channel. "
            "Give each channel's non-zero voxels mean 0 and variance 1. A sample is an axial slice, with rows from "
            "back to front and columns from left to right; but if voxels are over 1.5 times as thick along another "
            "axis, slice along that one, with the later of the other two axes as rows."
        }

    def usage(self, format: str) -> str:
        return ""


def save_like(source: str, canonical: np.ndarray, target: Path) -> None:
    nibabel = require("nibabel", "medical")
    scan, turns = nibabel.load(source), nibabel.orientations
    back = turns.ornt_transform(turns.axcodes2ornt("RAS"), turns.io_orientation(scan.affine))
    image = nibabel.Nifti1Image(turns.apply_orientation(canonical, back), scan.affine)
    image.header["descrip"] = MARK
    target.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(target) as draft:
        draft.write_bytes(gzip.compress(image.to_bytes(), 1))
