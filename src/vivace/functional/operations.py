"""torchvision's augmentation operations on one uint8 picture (C, H, W), at a fraction of the cost.

An operation that only moves pixels is run once on a picture of their places, and one that only maps values is run
once on all 256 of them. Each later use is a look-up. The five that depend on the picture are redone in NumPy,
since on a small one torch's overhead is several times the work.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as T

Operation = Callable[[Tensor, float], Tensor]
RAMP = torch.arange(256, dtype=torch.uint8).view(1, 16, 16)
LUMA = np.array([0.2989, 0.587, 0.114], np.float32)


def affine(picture: Tensor, move: tuple[int, int] = (0, 0), shear: tuple[float, float] = (0, 0)) -> Tensor:
    angles = [math.degrees(math.atan(slope)) for slope in shear]
    return T.affine(picture, 0.0, list(move), 1.0, angles, center=[0, 0] if any(shear) else None)


MOVES: dict[str, Operation] = {
    "ShearX": lambda picture, slope: affine(picture, shear=(slope, 0)),
    "ShearY": lambda picture, slope: affine(picture, shear=(0, slope)),
    "TranslateX": lambda picture, pixels: affine(picture, move=(int(pixels), 0)),
    "TranslateY": lambda picture, pixels: affine(picture, move=(0, int(pixels))),
    "Rotate": T.rotate,
}
MAPS: dict[str, Operation] = {
    "Brightness": lambda picture, change: T.adjust_brightness(picture, 1 + change),
    "Posterize": lambda picture, bits: T.posterize(picture, int(bits)),
    "Solarize": lambda picture, threshold: T.solarize(picture, 255 * threshold),
}


@functools.lru_cache(maxsize=320)
def places(name: str, amount: float, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each pixel comes from, and whether that is within the picture."""
    numbered = torch.arange(1, height * width + 1, dtype=torch.float64).view(1, height, width)
    moved = MOVES[name](numbered.float() if height * width < 1 << 24 else numbered, amount).int().numpy().ravel()
    return np.maximum(moved - 1, 0), (moved > 0).view(np.uint8)


@functools.lru_cache(maxsize=1024)
def table(name: str, amount: float) -> bytes:
    return MAPS[name](RAMP, amount).numpy().tobytes()


def equalize(picture: np.ndarray, _: float) -> np.ndarray:
    equal = picture.copy()
    for channel in equal:
        counts = np.bincount(channel.ravel(), minlength=256)
        if step := (channel.size - int(counts[channel.max()])) // 255:
            channel[:] = np.minimum((counts.cumsum() - counts + step // 2) // step, 255).astype(np.uint8).take(channel)
    return equal


def autocontrast(picture: np.ndarray, _: float) -> np.ndarray:
    stretched = picture.copy()
    for channel in stretched:
        if (low := int(channel.min())) < (high := int(channel.max())):
            channel[:] = (channel - low) / np.float32((high - low) / 255)
    return stretched


def away_from(picture: np.ndarray, other: np.ndarray | np.float32, change: float) -> np.ndarray:
    moved = np.float32(1 + change) * picture
    moved -= np.float32(change) * other
    return moved.clip(0, 255, out=moved).astype(np.uint8)


def grey(picture: np.ndarray) -> np.ndarray:
    return np.floor(LUMA @ picture.reshape(3, -1)).reshape(picture.shape[1:]) if len(picture) == 3 else picture


def sharpen(picture: np.ndarray, change: float) -> np.ndarray:
    """Move away from a 3x3 blur that counts the centre five times. The border stays."""
    values, sharp = picture.astype(np.int16), picture.copy()
    rows, centre = values[:, :-2] + values[:, 1:-1] + values[:, 2:], values[:, 1:-1, 1:-1]
    blurred = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * centre + 6) // 13
    sharp[:, 1:-1, 1:-1] = away_from(centre, blurred, change)
    return sharp


OTHERS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "Identity": lambda picture, _: picture,
    "AutoContrast": autocontrast,
    "Equalize": equalize,
    "Color": lambda picture, change: away_from(picture, grey(picture), change) if len(picture) == 3 else picture,
    "Contrast": lambda picture, change: away_from(picture, grey(picture).mean(dtype=np.float32), change),
    "Sharpness": sharpen,
}


def operate(picture: np.ndarray, name: str, amount: float) -> np.ndarray:
    """One operation, named and measured as torchvision's policies have it."""
    if name in MOVES:
        sources, inside = places(name, amount, *picture.shape[1:])
        return (picture.reshape(len(picture), -1).take(sources, axis=1, mode="wrap") * inside).reshape(picture.shape)
    if name in MAPS:
        return np.frombuffer(bytearray(picture.data).translate(table(name, amount)), np.uint8).reshape(picture.shape)
    return OTHERS[name](picture, amount)
