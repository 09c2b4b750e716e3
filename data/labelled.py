"""What every reader of labelled pictures returns."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class Labelled(NamedTuple):
    """One split."""

    pictures: Any  # encoded file paths (N,), `Records`, or uint8 pixels (N, H, W, 3)
    labels: np.ndarray  # class names
    keys: np.ndarray  # 64-bit hashes of the contents; zero until a picture has been checked

    def where(self, mask: np.ndarray) -> "Labelled":
        return self if mask.all() else Labelled(*(column[mask] for column in self))


def in_memory(pixels: np.ndarray, targets: np.ndarray, classes: list[str]) -> Labelled:
    """From pixels (N, H, W) or (N, H, W, 3), and indices into `classes`."""
    pixels = np.ascontiguousarray(pixels)
    keys = np.array([key_of(picture.data) for picture in pixels], np.uint64)
    pixels = np.repeat(pixels[..., None], 3, -1) if pixels.ndim == 3 else pixels
    return Labelled(pixels, np.array(classes)[targets], keys)


def numbered(labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The sorted names, and each label's place among them. Sorting every string would take ten times as long."""
    starts = np.flatnonzero(np.r_[True, labels[1:] != labels[:-1]])
    runs = labels[starts].tolist()
    places = {name: place for place, name in enumerate(sorted(set(runs)))}
    return list(places), np.repeat(list(map(places.__getitem__, runs)), np.diff(starts, append=len(labels)))


def key_of(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


@dataclass
class Found:
    splits: dict[str, Labelled]  # under "train", "val" and "test"; or "all", where the data is not split
    classes: list[str] | None = None  # where the format fixes their order
    scores_on_test: bool = False  # a standard benchmark, whose papers do
    notes: list[str] = field(default_factory=list)
    shrunk_to: int = 0  # the shorter side, where packing has made pictures smaller
    altered: str = ""  # how the pictures differ from those that the keys were taken from
