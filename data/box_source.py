"""Batches of pictures of any shape, with their boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from data import decode
from vivace.source import Batch, Request, Source


class Scene(NamedTuple):
    name: str
    path: str
    size: tuple[int, int]  # upright, as (width, height)
    truth: np.ndarray  # rows of label, x, y, width, height, area and crowd mark


class BoxSource(Source):
    """Pictures are scaled to fit the resolution, and mirrored at random in training."""

    def __init__(self, scenes: Sequence[Scene], resolution: tuple[int, int]) -> None:
        self.scenes = scenes
        sizes = np.array([scene.size for scene in scenes])
        self.scales = np.minimum(resolution[0] / sizes.min(1), resolution[1] / sizes.max(1))
        self.sizes = np.maximum(1, np.rint(sizes * self.scales[:, None])).astype(int)

    def __len__(self) -> int:
        return len(self.scenes)

    def name_of(self, index: int) -> str:
        return self.scenes[index].path

    def largest(self) -> np.ndarray:
        return self.sizes.argmax(0)  # the widest and the tallest, which pad each other the most

    def train_batches(self, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        """Tall pictures go with tall ones and wide with wide, which spares padding."""
        batches = np.asarray(super().train_batches(batch_size, rng))
        order = batches.ravel()
        order = order[np.argsort(self.sizes[order, 0] < self.sizes[order, 1], kind="stable")]
        return rng.permutation(order.reshape(batches.shape))

    def eval_batches(self, size: int) -> Sequence[np.ndarray]:
        # Alone, because the padding that its neighbours cause would change a picture's boxes.
        return super().eval_batches(1)

    def fetch(self, request: Request) -> Batch:
        inputs, targets = [], []
        for index, (draw,) in zip(request.indices.tolist(), request.uniform("mirror", 1), strict=True):
            scene, (width, height) = self.scenes[index], self.sizes[index].tolist()
            with decode.opened(scene.path) as image:
                picture = decode.resize(decode.pixels(image, self.scales[index]), height, width)
            truth, scale = torch.tensor(scene.truth), torch.tensor([scene.size[0] / width, scene.size[1] / height])
            if request.train:
                corners = torch.stack([truth[:, 1:3], truth[:, 1:3] + truth[:, 3:5]], 1) / scale
                corners = corners.clamp(torch.zeros(2), torch.tensor([width, height]))
                if draw < 0.5:
                    picture, corners[..., 0] = picture.flip(2), width - corners[..., 0].flip(1)
                kept = (truth[:, 6] == 0) & (corners[:, 1] - corners[:, 0] > 0.01).all(1)
                targets.append({"boxes": corners[kept].flatten(1), "labels": truth[kept, 0].long()})
            else:
                targets.append({"image": index, "scale": scale, "truth": truth})
            inputs.append(picture)
        return {"inputs": inputs, "targets": targets}

    def finish(self, batch: Batch) -> Batch:
        return batch | {"inputs": [picture / 255 for picture in batch["inputs"]]}
