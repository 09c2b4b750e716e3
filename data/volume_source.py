"""Batches from prepared volumes: augmented crops of single slices to train on, and whole volumes to score."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from vivace.algorithms import Plan
from vivace.source import Batch, Request, Source
from vivace.tasks.segmentation import IGNORE

FOREGROUND_SHARE = 0.33
CHANCE = 0.15  # of each change to the intensities


class Volume(NamedTuple):
    scan: Path  # float16 (slices, channels, H, W)
    labels: Path  # (slices, H, W)
    centres: Path  # a sample of the labelled voxels, as rows of slice, row, column and value
    slices: int


def disturb(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noise, blur, brightness, contrast = rng.random(4) < CHANCE
    if noise:
        crop = crop + rng.uniform(0, 0.33) * rng.standard_normal(crop.shape, np.float32)
    if blur:
        crop = gaussian_filter(crop, rng.uniform(0.5, 1.5), radius=1, axes=(1, 2))
    if brightness:
        crop = crop * rng.uniform(0.7, 1.3)
    if contrast:
        crop = ((crop - crop.mean()) * rng.uniform(0.65, 1.5) + crop.mean()).clip(crop.min(), crop.max())
    return crop


class VolumeSource(Source):
    """A sample is one slice. With `whole` it is one volume, and a batch is that volume's slices."""

    def __init__(
        self, volumes: Sequence[Volume], table: np.ndarray, crop: Sequence[int], whole: bool, plain_epochs: int = 0
    ) -> None:
        self.plain_epochs = plain_epochs
        self.volumes, self.table, self.crop, self.whole = volumes, table, np.array(crop), whole
        self.starts = np.cumsum([0, *(volume.slices for volume in volumes)])
        self.plan = Plan(size=crop[1])

    def __len__(self) -> int:
        return len(self.volumes) if self.whole else int(self.starts[-1])

    def eval_batches(self, size: int) -> Sequence[np.ndarray]:
        return super().eval_batches(1 if self.whole else size)

    def fetch(self, request: Request) -> Batch:
        if self.whole:
            (index,) = request.indices
            volume = self.volumes[index]
            inputs, targets = torch.from_numpy(np.load(volume.scan)), self.table[np.load(volume.labels)]
            return {"inputs": inputs, "targets": torch.from_numpy(targets), "volume": torch.tensor(index)}
        rngs = (np.random.default_rng(request.sample_seed("slices", index)) for index in request.indices)
        sample = functools.partial(self.sample, plain=request.epoch < self.plain_epochs)
        crops, masks = zip(*map(sample, request.indices, rngs), strict=True)
        return {"inputs": torch.from_numpy(np.stack(crops)).half(), "targets": torch.from_numpy(np.stack(masks))}

    def sample(self, index: int, rng: np.random.Generator, plain: bool) -> tuple[np.ndarray, np.ndarray]:
        number = int(np.searchsorted(self.starts, index, "right")) - 1
        volume, depth = self.volumes[number], index - self.starts[number]
        scan, labels = np.load(volume.scan, "r"), np.load(volume.labels, "r")
        shape = np.array(labels.shape[1:])
        kept = np.minimum(shape, self.crop)
        corner = rng.integers(shape - kept + 1)
        if rng.random() < FOREGROUND_SHARE:
            centres = np.load(volume.centres)
            if len(centres := centres[self.table[centres[:, 3]] > 0]):
                depth, *centre, _ = rng.choice(centres)
                corner = np.clip(centre - kept // 2, 0, shape - kept)
        source, target = (tuple(map(slice, at, at + kept)) for at in (corner, rng.integers(self.crop - kept + 1)))
        crop, mask = np.zeros((scan.shape[1], *self.crop), np.float32), np.full(tuple(self.crop), IGNORE, np.int16)
        crop[:, *target], mask[target] = scan[depth, :, *source], self.table[labels[depth, *source]]
        if plain:
            return crop, mask
        axes = tuple(axis for axis in (-2, -1) if rng.random() < 0.5)
        return disturb(np.flip(crop, axes), rng), np.flip(mask, axes)

    def finish(self, batch: Batch) -> Batch:
        return batch | {"inputs": batch["inputs"].float(), "targets": batch["targets"].long()}
