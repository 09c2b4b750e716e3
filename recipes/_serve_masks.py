"""Serving a segmentation of pictures: a mask file for each, at its size and with the values of the training masks."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, PngImagePlugin
from torch import Tensor, nn

from data import decode
from data.mask_source import MEAN, STD
from recipes._dense import SegmentationRecipe
from recipes._serve_pictures import DECODING, OPENING, batches, find_files, readable
from vivace import files
from vivace.errors import check
from vivace.machine import Machine
from vivace.serving.destination import local
from vivace.serving.query import Query
from vivace.serving.server import Feed, Row, Server, ranked
from vivace.source import Batch, Request, Source
from vivace.watching.overlays import PALETTE

# Written into each mask. Only a file that has it is ever replaced.
MARK = "Predicted by Vivace"
USAGE = f"""{OPENING}
steps = about["preprocessing"]
pixels = np.asarray(photo.resize((steps["width"], steps["height"]), Image.Resampling.BILINEAR)) / 255
pixels = ((pixels - steps["mean"]) / steps["std"]).transpose(2, 0, 1).astype(np.float32)
(logits,) = run(pixel_values=pixels[None])
mask = np.array(about["mask_values"], np.uint16)[logits[0].argmax(0)]
Image.fromarray(mask).resize(photo.size, Image.Resampling.NEAREST).save("mask.png")
"""


class Stretched(Source):
    """Pictures with no masks, as MaskSource scores them."""

    def __init__(self, paths: Sequence[str], resolution: tuple[int, int]) -> None:
        self.paths, self.resolution = paths, resolution

    def __len__(self) -> int:
        return len(self.paths)

    def fetch(self, request: Request) -> Batch:
        size, pictures = self.resolution[::-1], []
        for index in request.indices:
            with decode.opened(self.paths[index]) as image:
                whole = decode.pixels(image, np.divide(size, decode.upright_size(image)).max())
            pictures.append(Image.fromarray(whole.permute(1, 2, 0).numpy()).resize(size, Image.Resampling.BILINEAR))
        return {"inputs": torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2)}

    def finish(self, batch: Batch) -> Batch:
        inputs = batch["inputs"].float()
        return {"inputs": inputs.sub_(MEAN.to(inputs.device)).div_(STD.to(inputs.device))}


def enlarged(logits: Tensor, height: int, width: int) -> Tensor:
    """The best class of each pixel at another size. One class at a time: all at once would fill the memory."""
    best = logits.new_full((height, width), -torch.inf)
    classes = torch.zeros_like(best, dtype=torch.int16)
    for index in logits.max(0).indices.flatten().bincount().nonzero()[:, 0].tolist():
        scores = F.interpolate(logits[None, None, index], (height, width), mode="bilinear")[0, 0]
        classes.masked_fill_(scores > best, index)
        torch.maximum(best, scores, out=best)
    return classes


def mask_paths(
    paths: Sequence[str], stems: Sequence[str], suffix: str, query: Query, is_ours: Callable[[str], bool]
) -> list[Path]:
    """Below --masks, as the inputs lie below the folder that they share."""
    places = [Path(os.path.abspath(path)) for path in paths]
    root = os.path.commonpath([place.parent for place in places])
    names = [place.relative_to(root).with_name(stem) for place, stem in zip(places, stems, strict=True)]
    counts, folder = Counter(str(name).casefold() for name in names), local(query.masks)
    check(not folder.is_file(), f"{folder} is a file. Give --masks a folder.")
    targets = []
    for place, name in zip(places, names, strict=True):
        name = name if counts[str(name).casefold()] == 1 else name.with_name(place.name)  # a.jpg beside a.png
        targets.append(folder / f"{name}{suffix}")
        check(
            not targets[-1].exists() or is_ours(str(targets[-1])),
            f"{targets[-1]} is there already, and is no earlier prediction. Give --masks another folder.",
        )
    return targets


def without_earlier_masks(paths: Sequence[str], query: Query, is_ours: Callable[[str], bool]) -> list[str]:
    """--masks may lie within an input folder."""
    folder = os.path.join(os.path.abspath(os.path.expanduser(query.masks)), "")
    kept = [path for path in paths if not (os.path.abspath(path).startswith(folder) and is_ours(path))]
    check(kept, f"The inputs are the masks in {query.masks}. Give what they were predicted for.")
    return kept


def is_our_picture(path: str) -> bool:
    with decode.opened(path) as image:
        return image.info.get("Software") == MARK


class MaskServer(Server):
    recipe: SegmentationRecipe
    task = "image-segmentation"

    def predict(self, model: nn.Module, inputs: Sequence[Any], query: Query, machine: Machine) -> Iterator[Row]:
        paths = without_earlier_masks(find_files(inputs, decode.SUFFIXES, "pictures"), query, is_our_picture)
        sizes = readable(paths, query)
        paths = list(sizes)
        targets = mask_paths(paths, [Path(path).stem for path in paths], ".png", query, is_our_picture)
        size = query.batch_size or (2 if machine.device.type == "cpu" else 8)
        found = (
            x
            for batch in batches(Stretched(paths, self.recipe.resolution), size, machine)
            for x in model(batch["inputs"])
        )
        mark = PngImagePlugin.PngInfo()
        mark.add_text("Software", MARK)
        for path, target, logits in zip(paths, targets, found, strict=True):
            classes = enlarged(logits, *sizes[path][::-1]).cpu()
            image = Image.fromarray(self.values()[classes.numpy()])
            if image.mode == "L":
                image.putpalette(PALETTE)
            target.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(target) as draft:
                image.save(draft, "PNG", pnginfo=mark)
            yield self.row(path, target, classes, query)

    def values(self) -> np.ndarray:
        return np.array(self.info["values"], np.min_scalar_type(max(self.info["values"])))

    def row(self, path: str, target: Path, classes: Tensor, query: Query) -> Row:
        names = self.info["classes"]
        shares = classes.flatten().bincount(minlength=len(names)) / classes.numel()
        return {
            "input": path,
            "mask": str(target),
            **ranked(shares[None], names.__getitem__, query.top, "label", "share")[0],
        }

    def rehearsal(self, model: nn.Module) -> Sequence[Any]:
        return [torch.zeros(1, self.info["channels"], 64, 64)]

    def example(self, model: nn.Module, count: int) -> Feed:
        return {"pixel_values": torch.randn(count, 3, *self.recipe.resolution)}

    def feed(self, batch: Batch) -> Feed:
        return {"pixel_values": batch["inputs"]}

    def agreement(self, expected: Sequence[Tensor], found: Sequence[Tensor]) -> Tensor:
        # Without the pixels that both give to the largest class, which would hide the loss of a small one.
        a, b = (outputs[0].max(1).indices.flatten() for outputs in (expected, found))
        return (a == b)[(a != b) | (a != a.bincount().argmax())]

    def preprocessing(self) -> dict[str, Any]:
        mean, std = ([round(value / 255, 4) for value in part.flatten().tolist()] for part in (MEAN, STD))
        return {
            "steps": f"{DECODING} Stretch to `width` and `height`, bilinearly and with antialiasing. Divide by 255, "
            "subtract `mean` and divide by `std`.",
            **dict(zip(("height", "width"), self.recipe.resolution, strict=True)),
            "mean": mean,
            "std": std,
        }

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"preprocessing": self.preprocessing(), "mask_values": self.info["values"]}

    def usage(self, format: str) -> str:
        return USAGE
