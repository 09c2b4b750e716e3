"""Drawing inputs, masks and boxes."""

from __future__ import annotations

import colorsys
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from vivace.errors import printable

if TYPE_CHECKING:
    from vivace.watching.examples import Example

# Black, then hues that each lie far from the last.
PALETTE = [0] * 3 + [
    round(255 * part) for n in range(255) for part in colorsys.hsv_to_rgb(n * 0.381966 % 1, 0.8, (1, 0.7)[n // 5 % 2])
]
COLOURS = np.array(PALETTE, np.uint8).reshape(-1, 3)
GAP, LINE = 6, 16


def colour(label: int) -> str:
    return "#" + COLOURS[label % len(COLOURS)].tobytes().hex()


@functools.cache
def font() -> ImageFont.FreeTypeFont:
    from matplotlib import get_data_path

    return ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 12)


def picture(pixels: Tensor, side: int) -> Image.Image:
    """(C, H, W) with its longer side at `side`. Floats are stretched over the whole range."""
    pixels = (pixels if len(pixels) == 3 else pixels[:1].expand(3, -1, -1)).cpu()
    if pixels.dtype != torch.uint8:
        pixels = pixels.float() - pixels.min()
        pixels = (255 * pixels / pixels.max().clamp(min=1e-9)).byte()
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    width, height = (max(1, round(each * side / max(image.size))) for each in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)


def with_mask(image: Image.Image, labels: Tensor, shown: Tensor) -> Image.Image:
    colours = Image.fromarray(COLOURS[labels.cpu().numpy() % len(COLOURS)])
    opacity = Image.fromarray((shown * 150).byte().cpu().numpy())
    colours, opacity = (layer.resize(image.size, Image.Resampling.NEAREST) for layer in (colours, opacity))
    return Image.composite(colours, image, opacity)


def with_boxes(image: Image.Image, boxes: Tensor, labels: Sequence[int], names: Sequence[str]) -> Image.Image:
    image = image.copy()
    pen = ImageDraw.Draw(image)
    for box, label, name in zip(boxes.tolist(), labels, map(printable, names), strict=True):
        pen.rectangle([*box[:2], max(box[0], box[2]), max(box[1], box[3])], outline=colour(label), width=2)
        pen.text((box[0] + 3, box[1] + 1), name, "white", font(), stroke_width=2, stroke_fill="black")
    return image


def tiled(images: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = (GAP + max(sides) for sides in zip(*(image.size for image in images), strict=True))
    rows = -(-len(images) // columns)
    whole = Image.new("RGB", (min(columns, len(images)) * width - GAP, rows * height - GAP), "white")
    for index, image in enumerate(images):
        whole.paste(image, (index % columns * width, index // columns * height))
    return whole


def captioned(image: Image.Image, lines: Sequence[str]) -> Image.Image:
    whole = Image.new("RGB", (image.width, image.height + LINE * len(lines)), "white")
    whole.paste(image)
    for index, line in enumerate(lines):
        ImageDraw.Draw(whole).text((0, image.height + LINE * index + 1), printable(line), "black", font())
    return whole


def sheet(examples: Sequence[Example]) -> Image.Image:
    tiles = [captioned(example.picture, example.lines) for example in examples if example.picture]
    return tiled(tiles, max(1, 1000 // max(tile.width for tile in tiles)))
