"""Which part of a picture the network sees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from vivace.source import Request

TRIES = 10  # at a random crop that fits
DRAWS = 3 + 2 * TRIES  # flip, left, top, then an area and a ratio for each try
PLAIN_AREA = 0.8


class Choice(NamedTuple):
    """What chance decides about a training batch, one row a picture."""

    mirrored: np.ndarray
    draws: np.ndarray  # for `random_box`
    moves: np.ndarray  # left and top, from 0 to twice the shift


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
    plain_epochs: int = 0  # these first epochs have no shift, and only large random parts
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # one value makes the pictures grey
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def size_for(self, request: Request) -> int:
        return (request.plan.size or self.train_size) if request.train else self.image_size

    def min_area_for(self, request: Request) -> float:
        return max(self.min_area, PLAIN_AREA) if request.epoch < self.plain_epochs else self.min_area

    def choose(self, request: Request) -> Choice:
        draws = request.uniform("crop", DRAWS if self.crop == "area" else 3)
        coins = draws[:, 0]
        if self.alternate_flips:
            coins = (request._replace(epoch=0).uniform("flip", 1)[:, 0] + request.epoch / 2) % 1
        moves = (draws[:, 1:3] * (2 * self.shift + 1)).astype(int)
        if request.epoch < self.plain_epochs:
            moves[:] = self.shift
        return Choice((coins < 0.5) & self.flip, draws[:, 1:], moves)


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
