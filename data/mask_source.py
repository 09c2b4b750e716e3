"""Batches of pictures with their masks, augmented as DeepLab's ADE20K recipe does."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data import decode
from data.orientation import orientation_of, turn_mask
from data.pairs import Case
from vivace.algorithms import Plan
from vivace.errors import check
from vivace.loader import to_device
from vivace.source import Batch, Request, Source
from vivace.tasks.segmentation import IGNORE

MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None] * 255
STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None] * 255
SCALES = (0.5, 2.0)
# A crop is drawn again while one class holds this share of its labelled pixels.
DOMINANT, RETRIES = 0.75, 10
# Brightness, contrast, saturation and hue.
JITTER = (32 / 255, 0.5, 0.5, 18 / 255)


def read_mask(path: str) -> tuple[np.ndarray, bool]:
    """The values as saved, which for a palette file are its indices, and whether an EXIF tag turned them."""
    with decode.opened(path) as image:
        check(image.format != "JPEG", f"{path} is a JPEG, which blurs labels into other values. Save masks as PNG.")
        mask, orientation = np.asarray(image), orientation_of(image)
        if mask.ndim == 3:
            check(
                image.mode in ("LA", "PA") or (mask[..., 1:3] == mask[..., :1]).all(),
                f"{path} is in colour. Save masks as grey or palette PNGs, where a pixel's value is its class.",
            )
            mask = mask[..., 0]
    return turn_mask(mask.astype(np.uint8) if mask.dtype == bool else mask, orientation), orientation != 1


def nearest(start: float, extent: float, count: int) -> np.ndarray:
    """The source pixel under the centre of each of `count` pixels."""
    return (start + (np.arange(count) + 0.5) * (extent / count)).astype(np.intp)


def jitter(picture: Tensor, rng: np.random.Generator) -> Tensor:
    from torchvision.transforms.v2 import functional as T

    changes = (T.adjust_brightness, T.adjust_contrast, T.adjust_saturation, T.adjust_hue)
    for change, reach in zip(changes, JITTER, strict=True):
        if rng.random() < 0.5:
            picture = change(picture.contiguous(), rng.uniform(-reach, reach) + (change is not T.adjust_hue))
    return picture


class MaskSource(Source):
    """Scoring stretches a picture and its mask to the resolution. Training also rescales, crops, flips and jitters."""

    def __init__(
        self,
        cases: Sequence[Case],
        turns: Sequence[int],
        table: np.ndarray,
        resolution: tuple[int, int],
        plain_epochs: int = 0,
    ) -> None:
        self.plain_epochs = plain_epochs
        self.cases, self.turns, self.table, self.resolution = cases, turns, table, resolution
        self.plan = Plan(size=resolution[1])

    def __len__(self) -> int:
        return len(self.cases)

    def name_of(self, index: int) -> str:
        return self.cases[index].path

    def fetch(self, request: Request) -> Batch:
        width = request.plan.size or self.resolution[1]
        shape = np.array([max(1, round(self.resolution[0] * width / self.resolution[1])), width])
        inputs = torch.empty(len(request.indices), *shape, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
        targets = torch.full((len(request.indices), *shape), IGNORE, dtype=torch.int16)
        augments = request.train and request.epoch >= self.plain_epochs
        for row, index in enumerate(request.indices):
            rng = np.random.default_rng(request.sample_seed("masks", index)) if augments else None
            picture, mask = self.sample(index, shape, rng)
            if mask.shape != tuple(shape):
                inputs[row] = MEAN.round()
            top, left = (shape - mask.shape) // 2
            window = (slice(top, top + mask.shape[0]), slice(left, left + mask.shape[1]))
            inputs[row, :, *window], targets[row, *window] = picture, torch.from_numpy(mask)
        return {"inputs": inputs, "targets": targets}

    def sample(self, index: int, shape: np.ndarray, rng: np.random.Generator | None) -> tuple[Tensor, np.ndarray]:
        """A picture and its mask, no larger than `shape`. Only the part that the crop keeps is resized."""
        case = self.cases[index]
        full = turn_mask(read_mask(case.label)[0], self.turns[index])
        scaled = np.maximum(1, np.rint(shape * (rng.uniform(*SCALES) if rng else 1)))
        kept = np.minimum(shape, scaled).astype(int)
        # The crop's corner and extent, as shares of the picture.
        corner, extent = np.zeros(2), kept / scaled
        rows, columns = map(nearest, corner, extent * full.shape, kept)
        for _ in range(1 + RETRIES if rng and extent.min() < 1 else 0):
            corner = rng.random(2) * (1 - extent)  # type: ignore[union-attr]
            rows, columns = map(nearest, corner * full.shape, extent * full.shape, kept)
            glance = self.table.take(full.take(rows[::4], 0).take(columns[::4], 1))
            counts = np.bincount(glance[glance != IGNORE], minlength=1)
            if counts.max() < DOMINANT * counts.sum():
                break
        mask = self.table.take(full.take(rows, 0).take(columns, 1))

        with decode.opened(case.images[0]) as image:
            whole = Image.fromarray(decode.pixels(image, (scaled / full.shape).max()).permute(1, 2, 0).numpy())
        (left, top), (right, bottom) = np.minimum(1, [corner, corner + extent])[:, ::-1] * whole.size
        part = whole.resize((kept[1], kept[0]), Image.Resampling.BILINEAR, (left, top, right, bottom))
        picture = torch.from_numpy(np.array(part)).permute(2, 0, 1)
        if rng and rng.random() < 0.5:
            picture, mask = picture.flip(2), mask[:, ::-1].copy()
        return jitter(picture, rng) if rng else picture, mask

    def finish(self, batch: Batch) -> Batch:
        inputs = batch["inputs"].float()
        mean, std = to_device((MEAN, STD), inputs.device)
        return {"inputs": inputs.sub_(mean).div_(std), "targets": batch["targets"].long()}
