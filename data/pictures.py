"""Labelled pictures as the trainer's source: cropped while decoding, and uint8 until they are on the device."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from data import decode
from vivace.algorithms import Plan
from vivace.source import Batch, Request, Source

TRIES = 10  # at a random crop that fits
DRAWS = 3 + 2 * TRIES  # flip, left, top, then an area and a ratio for each try
LONGEST_SIDE_RATIO = 8


@dataclass(frozen=True, kw_only=True)
class Framing:
    """How a picture becomes the network's input. The defaults are ImageNet's."""

    image_size: int = 224  # for scoring: the centre, after the shorter side is resized to `eval_resize`
    eval_resize: int = 256
    train_size: int = 224
    crop: Literal["area", "shift"] = "area"  # a random part; or the whole picture, moved by up to `shift` pixels
    min_area: float = 0.08
    shift: int = 4
    flip: bool = True
    alternate_flips: bool = False  # each picture is mirrored in every second epoch, and not at random
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # one value makes the pictures grey
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


def random_box(width: int, height: int, min_area: float, draws: Sequence[float]) -> tuple[int, int, int, int]:
    """Left, top, width and height of a part with an aspect ratio from 3/4 to 4/3 (Szegedy et al. 2015)."""
    left, top, *tries = draws
    for area_draw, ratio_draw in zip(tries[::2], tries[1::2], strict=True):
        area, ratio = width * height * (min_area + (1 - min_area) * area_draw), (4 / 3) ** (2 * ratio_draw - 1)
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            return int(left * (width - w + 1)), int(top * (height - h + 1)), w, h
    w, h = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    return (width - w) // 2, (height - h) // 2, w, h


def centre(picture: Tensor, height: int, width: int) -> Tensor:
    top, left = max(0, round((picture.shape[1] - height) / 2)), max(0, round((picture.shape[2] - width) / 2))
    return picture[:, top : top + height, left : left + width]


def shifted(batch: np.ndarray, most: int, draws: np.ndarray) -> np.ndarray:
    """Each picture of (N, H, W, 3) moved by its own two draws, with black behind it."""
    padded = np.pad(batch, ((0, 0), (most, most), (most, most), (0, 0)))
    left, top = (draws * (2 * most + 1)).astype(int).T
    return sliding_window_view(padded, batch.shape[1:], (1, 2, 3))[np.arange(len(batch)), top, left, 0]


@functools.cache
def normaliser(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    means, stds = (torch.tensor(values, device=device)[:, None, None] for values in (mean, std))
    return 1 / (255 * stds), -means / stds


class Pictures(Source):
    """`pictures` holds encoded file paths (N,), or uint8 pixels (N, H, W, 3)."""

    augments = True

    def __init__(self, pictures: np.ndarray, targets: np.ndarray, framing: Framing) -> None:
        self.pictures, self.targets, self.framing = pictures, targets.astype(np.int64), framing
        self.plan = Plan(size=framing.train_size)

    def __len__(self) -> int:
        return len(self.targets)

    def fetch(self, request: Request) -> Batch:
        framing, indices = self.framing, request.indices
        size = (request.plan.size or framing.train_size) if request.train else framing.image_size
        draws = request.uniform("crop", DRAWS if framing.crop == "area" else 3)
        if not request.train:
            batch = self.centres(indices, framing.eval_resize, size)
        elif framing.crop == "shift":
            batch = shifted(self.centres(indices, framing.train_size, framing.train_size), framing.shift, draws[:, 1:])
        else:
            batch = self.each(lambda row: self.random_part(indices[row], size, draws[row, 1:].tolist()), len(indices))
        inputs = torch.from_numpy(batch).permute(0, 3, 1, 2)
        if inputs.shape[-1] != size:
            inputs = F.interpolate(inputs, (size, size), mode=framing.interpolation, antialias=True)
        if request.train and framing.flip:
            coins = draws[:, 0]
            if framing.alternate_flips:
                coins = (request._replace(epoch=0).uniform("flip", 1)[:, 0] + request.epoch / 2) % 1
            mirrored = torch.from_numpy(np.flatnonzero(coins < 0.5))
            inputs[mirrored] = inputs[mirrored].flip(3)
        if request.algorithms:
            inputs = torch.stack([request.augment(*pair) for pair in zip(inputs, indices, strict=True)])
        return {"inputs": inputs, "targets": torch.from_numpy(self.targets[indices])}

    def finish(self, batch: Batch) -> Batch:
        inputs = batch["inputs"].float()
        scale, offset = normaliser(self.framing.mean, self.framing.std, inputs.device)
        if len(scale) == 1:
            inputs = inputs.mean(1, keepdim=True)
        return batch | {"inputs": inputs.mul_(scale).add_(offset)}

    def each(self, make: Callable[[int], Tensor], count: int) -> np.ndarray:
        # Decoding releases the GIL. In a loader worker torch has one thread, and so has this.
        threads = torch.get_num_threads() if self.pictures.ndim == 1 else 1
        with ThreadPoolExecutor(threads) as pool:
            made = (pool.map if threads > 1 else map)(make, range(count))
            return np.stack([picture.permute(1, 2, 0).numpy() for picture in made])

    def centres(self, indices: np.ndarray, shorter: int, size: int) -> np.ndarray:
        if self.pictures.shape[1:3] == (size, size) and shorter == size:
            return self.pictures[indices]
        return self.each(lambda row: self.middle(indices[row], shorter, size), len(indices))

    def middle(self, index: int, shorter: int, size: int) -> Tensor:
        if self.pictures.ndim == 1:
            with decode.opened(os.fsdecode(self.pictures[index])) as image:
                # Twice the size that is needed: scores then match those from the whole picture.
                picture = decode.pixels(image, 2 * shorter / min(image.size))
        else:
            picture = torch.from_numpy(self.pictures[index]).permute(2, 0, 1)
        least = min(picture.shape[1:])
        picture = centre(picture, LONGEST_SIDE_RATIO * least, LONGEST_SIDE_RATIO * least)
        height, width = (side * shorter // least for side in picture.shape[1:])
        return centre(decode.resize(picture, height, width, self.framing.interpolation), size, size)

    def random_part(self, index: int, size: int, draws: Sequence[float]) -> Tensor:
        if self.pictures.ndim == 1:
            with decode.opened(os.fsdecode(self.pictures[index])) as image:
                width, height = decode.upright_size(image)
                left, top, w, h = random_box(width, height, self.framing.min_area, draws)
                picture = decode.pixels(image, size / min(w, h))
            scale = picture.shape[2] / width
            left, top, w, h = int(left * scale), int(top * scale), math.ceil(w * scale), math.ceil(h * scale)
        else:
            picture = torch.from_numpy(self.pictures[index]).permute(2, 0, 1)
            left, top, w, h = random_box(picture.shape[2], picture.shape[1], self.framing.min_area, draws)
        return decode.resize(picture[:, top : top + h, left : left + w], size, size, self.framing.interpolation)
