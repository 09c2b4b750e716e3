"""Labelled pictures as the trainer's source: cropped while decoding, and uint8 until they are on the device."""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.utils.data import get_worker_info

from data import decode, device_pictures
from data.framing import Framing, centre, random_box
from data.records import Records, encoded
from vivace.algorithms import Plan
from vivace.loader import to_device
from vivace.machine import Machine
from vivace.source import Batch, Request, Source

LONGEST_SIDE_RATIO = 8
CACHED_FLOATS = 1 << 18  # as many as stay in a core's cache from one pass to the next
KEPT_BYTES = 256 << 20  # a split whose decoded pictures fit in this is decoded only once


def shifted(batch: np.ndarray, most: int, moves: np.ndarray) -> np.ndarray:
    """Each picture of (N, H, W, 3) moved by its own left and top, with black behind it."""
    count, height, width, _ = batch.shape
    # Whole rows as one axis, so that they are copied in one go.
    padded = np.zeros((count, height + 2 * most, 3 * (width + 2 * most)), np.uint8)
    padded[:, most : most + height, 3 * most : 3 * (most + width)] = batch.reshape(count, height, -1)
    windows = sliding_window_view(padded, (height, 3 * width), (1, 2))
    return windows[np.arange(count), moves[:, 1], 3 * moves[:, 0]].reshape(batch.shape)


def channels_first(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).movedim(-1, -3)


@functools.cache
def normaliser(framing: Framing, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A scale and an offset for one row of pixels, laid out as the row is."""
    means, stds = (torch.tensor(values).repeat(width) for values in (framing.mean, framing.std))
    return to_device((1 / (255 * stds), -means / stds), device)


class Pictures(Source):
    """`pictures` holds encoded file paths (N,), `Records`, or uint8 pixels (N, H, W, 3)."""

    augments = True

    def __init__(self, pictures: np.ndarray | Records, targets: np.ndarray, framing: Framing) -> None:
        self.pictures: Any = pictures
        self.targets, self.framing = targets.astype(np.int64), framing
        self.plan = Plan(size=framing.train_size)
        self.kept: dict[tuple[Any, ...], np.ndarray] = {}
        self.sizes: dict[int, tuple[int, int]] = {}  # of the pictures that are kept whole
        self.resident: dict[tuple[torch.device, bool], Source] = {}

    def __len__(self) -> int:
        return len(self.targets)

    def name_of(self, index: int) -> str:
        return encoded(self.pictures, index).name if self.pictures.ndim == 1 else super().name_of(index)

    def placed(self, machine: Machine, request: Request) -> Source:
        return device_pictures.placed(self, machine, request)

    def fetch(self, request: Request) -> Batch:
        framing, indices, size = self.framing, request.indices, self.framing.size_for(request)
        if not request.train:
            inputs = channels_first(self.centres(indices, framing.eval_resize, size))
        elif framing.crop == "shift":
            mirrored, _, moves = framing.choose(request)
            whole = self.centres(indices, framing.train_size, framing.train_size)
            inputs = channels_first(shifted(whole, framing.shift, moves))
            if size != framing.train_size:
                inputs = F.interpolate(inputs, (size, size), mode=framing.interpolation, antialias=True)
            if mirrored.any():
                batch = inputs.movedim(1, -1).numpy()
                batch[mirrored] = channels_first(batch[mirrored]).flip(3).movedim(1, -1).numpy()
        else:
            flips, draws = (column.tolist() for column in framing.choose(request)[:2])
            rows, area = list(zip(indices.tolist(), draws, flips, strict=True)), framing.min_area_for(request)
            inputs = channels_first(
                self.each(lambda row: self.random_part(row[0], row[1], row[2], size, area), rows, size)
            )
        if request.algorithms:
            inputs = torch.stack([request.augment(*pair) for pair in zip(inputs, indices, strict=True)])
        return {"inputs": inputs, "targets": torch.from_numpy(self.targets[indices])}

    def finish(self, batch: Batch) -> Batch:
        inputs = batch["inputs"]
        scale, offset = normaliser(self.framing, inputs.shape[3], inputs.device)
        if len(self.framing.mean) == 1:
            return batch | {"inputs": inputs.float().mean(1, keepdim=True).mul_(scale).add_(offset)}
        # Row by row, since arithmetic that is broadcast over three interleaved channels is not vectorised.
        pixels = inputs.movedim(1, -1)
        rows = pixels.reshape(-1, len(scale))
        floats = torch.empty_like(rows, dtype=torch.float32)
        step = max(1, CACHED_FLOATS * torch.get_num_threads() // len(scale)) if rows.is_cpu else len(rows)
        for source, target in zip(rows.split(step), floats.split(step), strict=True):
            target.copy_(source).mul_(scale).add_(offset)
        return batch | {"inputs": floats.view(pixels.shape).movedim(-1, 1)}

    def each(self, make: Callable[[Any], np.ndarray], rows: Sequence[Any], size: int) -> np.ndarray:
        batch = np.empty((len(rows), size, size, 3), np.uint8)

        def fill(first: int) -> None:
            for place in range(first, len(rows), threads):
                batch[place] = make(rows[place])

        # Decoding releases the GIL. In a loader worker torch has one thread, and so has this.
        is_decoding = self.pictures.ndim == 1 and len(self.kept) < len(self)
        waiting = self.pictures.container.readers if isinstance(self.pictures, Records) else 0
        threads = min(len(rows), max(waiting, torch.get_num_threads()) if is_decoding else 1)
        with ThreadPoolExecutor(threads) as pool:
            list((pool.map if threads > 1 else map)(fill, range(threads)))
        return batch

    def has_room(self, values: int) -> bool:
        """Whether every picture could be kept at that many bytes. Workers keep none, since each would keep all."""
        return (values + 400) * len(self) <= KEPT_BYTES and get_worker_info() is None

    def centres(self, indices: np.ndarray, shorter: int, size: int) -> np.ndarray:
        if self.pictures.shape[1:3] == (size, size) and shorter == size:
            return self.pictures[indices]

        def make(index: int) -> np.ndarray:
            found = self.kept.get(key := (index, shorter, size))
            if found is None:
                found = self.middle(index, shorter, size).movedim(0, -1).numpy()
                if self.has_room(found.size):
                    self.kept[key] = found.copy()
            return found

        return self.each(make, indices.tolist(), size)

    def middle(self, index: int, shorter: int, size: int) -> Tensor:
        if self.pictures.ndim == 1:
            image = encoded(self.pictures, index)
            # Twice the size that is needed: scores then match those from the whole picture.
            picture = channels_first(image.pixels(2 * shorter / min(image.width, image.height)))
        else:
            picture = channels_first(self.pictures[index])
        least = min(picture.shape[1:])
        picture = centre(picture, LONGEST_SIDE_RATIO * least, LONGEST_SIDE_RATIO * least)
        height, width = (side * shorter // least for side in picture.shape[1:])
        return centre(decode.resize(picture, height, width, self.framing.interpolation), size, size)

    def random_part(self, index: int, draws: Sequence[float], mirrored: bool, size: int, min_area: float) -> np.ndarray:
        if self.pictures.ndim == 1:
            part = self.decoded_part(index, draws, size, min_area)
        else:
            pixels = self.pictures[index]
            left, top, w, h = random_box(pixels.shape[1], pixels.shape[0], min_area, draws)
            part = pixels[top : top + h, left : left + w]
        picture = decode.resized(part, size, size, self.framing.interpolation)
        return (picture.flip(3) if mirrored else picture).numpy()[0].transpose(1, 2, 0)

    def decoded_part(self, index: int, draws: Sequence[float], size: int, min_area: float) -> np.ndarray:
        """A random part, at the smallest scale that leaves it `size` pixels a side."""
        image = None if index in self.sizes else encoded(self.pictures, index)
        width, height = (image.width, image.height) if image else self.sizes[index]
        left, top, w, h = random_box(width, height, min_area, draws)
        shrink = decode.shrinkage(width, height, size / min(w, h))
        pixels = self.kept.get((index, shrink))
        if pixels is None:
            keep = self.has_room(4 * width * height // shrink**2)  # three channels, and a third more for smaller scales
            image = image or encoded(self.pictures, index)
            pixels = image.pixels(size / min(w, h), None if keep else top + h, rough=True)
            if keep and self.has_room(pixels.size):
                self.kept[index, shrink], self.sizes[index] = pixels, (width, height)
        scale = pixels.shape[1] / width
        left, top, w, h = int(left * scale), int(top * scale), math.ceil(w * scale), math.ceil(h * scale)
        return pixels[top : top + h, left : left + w]
