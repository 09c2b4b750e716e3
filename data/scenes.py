"""Built-in pictures with masks and boxes: digits on a canvas for the demos, and plain shapes for --smoke."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vivace.downloads import cache_folder
from vivace.recipe import Builtin

VERSION = 1
SIDE = 64
CELL = SIDE // 2
COUNTS = {Builtin.DEMO: {"train": 480, "val": 96}, Builtin.SMOKE: {"train": 32, "val": 8}}
# Training mirrors pictures both ways, and these digits stay apart when mirrored.
DIGITS = (0, 1, 4, 7)


def stamps(builtin: Builtin, split: str) -> dict[str, np.ndarray]:
    """Each class's drawings (N, 8, 8), from 0 to 1."""
    if builtin is Builtin.SMOKE:
        return {"square": np.ones((1, 8, 8)), "triangle": np.tri(8)[None]}
    from sklearn.datasets import load_digits

    digits = load_digits()
    # No drawing is in both splits.
    ours = (np.arange(len(digits.target)) % 5 == 0) == (split == "val")
    return {f"digit {digit}": digits.images[ours & (digits.target == digit)] / 16 for digit in DIGITS}


def draw(kinds: list[np.ndarray], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, list[dict[str, Any]]]:
    picture, mask, objects = rng.uniform(0, 60, (SIDE, SIDE, 3)), np.zeros((SIDE, SIDE), np.uint8), []
    for cell in rng.permutation(4)[: rng.integers(2, 5)]:
        label, side = int(rng.integers(len(kinds))) + 1, int(rng.integers(22, CELL))
        stamp = Image.fromarray(rng.choice(kinds[label - 1]).astype(np.float32))
        ink = np.asarray(stamp.resize((side, side), Image.Resampling.BILINEAR))
        top, left = np.array(divmod(cell, 2)) * CELL + rng.integers(CELL - side + 1, size=2)
        picture[top : top + side, left : left + side] += ink[..., None] * rng.uniform(110, 195, 3)
        rows, columns = np.nonzero(ink > 0.4) + np.array([[top], [left]])
        mask[rows, columns] = label
        box = [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
        objects.append({"category_id": label, "bbox": list(map(int, box))})
    return picture.astype(np.uint8), mask, objects


def write_scenes(root: Path, builtin: Builtin) -> None:
    """One folder that reads both as images with masks and as COCO."""
    rng = np.random.default_rng(0)
    for split, count in COUNTS[builtin].items():
        kinds = stamps(builtin, split)
        coco: dict[str, list[Any]] = {"images": [], "annotations": []}
        coco["categories"] = [{"id": label, "name": name} for label, name in enumerate(kinds, 1)]
        for number in range(count):
            picture, mask, objects = draw(list(kinds.values()), rng)
            for folder, pixels in (("images", picture), ("masks", mask)):
                (root / folder / split).mkdir(parents=True, exist_ok=True)
                # Uncompressed, so that the files do not depend on which zlib Pillow has.
                Image.fromarray(pixels).save(root / folder / split / f"{number:03}.bmp")
            coco["images"].append({"id": number, "file_name": f"{number:03}.bmp", "width": SIDE, "height": SIDE})
            coco["annotations"] += [{"image_id": number, **each} for each in objects]
        (root / f"{split}.json").write_text(json.dumps(coco))
    (root / "classes.txt").write_text("\n".join(["background", *kinds]))


def folder_of(source: str | Builtin) -> str:
    """The user's folder, or the built-in scenes written to the cache, so that both take the same path from here."""
    if not isinstance(source, Builtin):
        return source
    root = cache_folder("scenes") / f"{source}-{VERSION}"
    if not root.exists():
        with tempfile.TemporaryDirectory(dir=root.parent) as draft:
            write_scenes(Path(draft, "scenes"), source)
            with contextlib.suppress(OSError):  # another process was first
                Path(draft, "scenes").rename(root)
    return str(root)
