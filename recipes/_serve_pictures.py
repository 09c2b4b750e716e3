"""What the servers of pictures share: finding the files, and batching them as the evaluation does."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from data import decode, layout, survey
from vivace.errors import VivaceError, check
from vivace.loader import fetch_all
from vivace.machine import Machine
from vivace.serving.query import Query
from vivace.source import Batch, Request, Source

# The model card's first steps.
OPENING = """
import numpy as np
from PIL import Image, ImageOps

photo = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGB")"""
DECODING = "Apply the EXIF orientation, put transparent parts on white, and convert to RGB."


def find_files(inputs: Sequence[Any], suffixes: tuple[str, ...], kind: str) -> list[str]:
    """The files that are named, and those below each folder."""
    paths = []
    for given in inputs:
        check(isinstance(given, str | Path), f"This run reads {kind} by their paths, not a {type(given).__name__}.")
        path = os.path.expanduser(given)
        check(os.path.exists(path), f"{given} does not exist. This run takes {kind}, or folders of them.")
        found = list(layout.walk(path, suffixes)) if os.path.isdir(path) else [path]
        check(found, f"{given} holds no {kind} ({' '.join(suffixes[:6])}). Check the path.")
        paths += found
    return paths


def readable(paths: Sequence[str], query: Query) -> dict[str, tuple[int, int]]:
    """Each picture's upright width and height. A broken header shows here, before any work."""

    def size_of(path: str) -> tuple[int, int] | VivaceError:
        try:
            with decode.opened(path) as image:
                size = decode.upright_size(image)
                if query.skip_broken:
                    decode.pixels(image, 1 / 8)
        except VivaceError as error:
            return error
        return size

    sizes = {}
    for path, size in zip(paths, (survey.in_threads if query.skip_broken else map)(size_of, paths), strict=True):
        if isinstance(size, VivaceError):
            check(query.skip_broken, f"{size} Or give --skip-broken.")
            warnings.warn(f"Left out: {size}", stacklevel=1)
        else:
            sizes[path] = size
    check(sizes, "None of the pictures can be read.")
    return sizes


def batches(source: Source, size: int, machine: Machine) -> Iterator[Batch]:
    requests = [Request(indices, source.plan) for indices in source.eval_batches(size)]
    # Starting workers would take longer than a few batches do.
    return map(source.finish, fetch_all(source, requests, None if len(requests) > 8 else 0, machine))
