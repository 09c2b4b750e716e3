"""Serving a detector."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torchvision.ops import box_iou
from torchvision.transforms.functional import to_pil_image, to_tensor

from data import decode
from data.box_source import BoxSource, Scene
from recipes._serve_box_graphs import Padded, save_onnx, save_program, without_background
from recipes._serve_pictures import DECODING, OPENING, batches, find_files, readable
from vivace.errors import check
from vivace.machine import Machine
from vivace.serving.query import Query
from vivace.serving.server import Feed, Row, Server
from vivace.source import Batch

CORNERS = ("left", "top", "right", "bottom")
TIE = 1e-6  # scores this close may come out in either order
READING = (
    "Boxes are left, top, right and bottom in the pixels that went in. A label is a place in `classes`, or -1 in a "
    "row that holds no box."
)
PRINTING = """
for box, score, label in zip(boxes[0] / scale, scores[0], labels[0]):
    if score >= 0.5:
        print(about["classes"][label], score, box)
"""
USAGE = f"""{OPENING}
steps = about["preprocessing"]
scale = min(steps["short_side"] / min(photo.size), steps["long_side"] / max(photo.size))
pixels = np.asarray(photo.resize([round(side * scale) for side in photo.size], Image.Resampling.BILINEAR), np.float32)
boxes, scores, labels = run(pixel_values=pixels.transpose(2, 0, 1)[None] / 255){PRINTING}"""
GREY = (124, 116, 104)  # which the detector normalises to zero, as its own padding is
FIXED_USAGE = f"""{OPENING}
size = about["preprocessing"]["width"], about["preprocessing"]["height"]
scale = min(size[0] / photo.width, size[1] / photo.height)
pixels = np.asarray(ImageOps.pad(photo, size, Image.Resampling.BILINEAR, {GREY}, (0, 0)), np.float32)
boxes, scores, labels = run(pixel_values=pixels.transpose(2, 0, 1)[None] / 255, min_score=0.5){PRINTING}"""


class BoxServer(Server):
    recipe: Any  # a DetectionRecipe, whose module may be running as __main__
    task = "object-detection"
    outputs = ("boxes", "scores", "labels")
    suits_integer_kernels = False

    def predict(self, model: nn.Module, inputs: Sequence[Any], query: Query, machine: Machine) -> Iterator[Row]:
        sizes = readable(find_files(inputs, decode.SUFFIXES, "pictures"), query)
        scenes = [Scene(path, path, size, np.zeros((0, 7), np.float32)) for path, size in sizes.items()]
        head: Any = getattr(model, "roi_heads", model)
        if query.min_score < getattr(head, "score_thresh", 0):
            head.score_thresh = query.min_score
        for path, batch in zip(sizes, batches(BoxSource(scenes, self.recipe.resolution), 1, machine), strict=True):
            found, (target,) = without_background(model(batch["inputs"])[0]), batch["targets"]
            boxes = (found["boxes"] * target["scale"].repeat(2)).tolist()
            rows = [
                {"label": self.info["classes"][label - 1], "score": round(score, 6)}
                | {name: round(value, 1) for name, value in zip(CORNERS, box, strict=True)}
                for label, score, box in zip(found["labels"].tolist(), found["scores"].tolist(), boxes, strict=True)
                if score >= query.min_score
            ]
            # A picture with no box still has its row.
            yield from ({"input": path, **row} for row in rows or [dict.fromkeys(("label", "score", *CORNERS))])

    def rehearsal(self, model: nn.Module) -> Sequence[Any]:
        return () if self.recipe.mmdet_config else [[torch.zeros(3, 32, 512)]]

    def exported(self, model: nn.Module) -> nn.Module:
        check(not self.recipe.mmdet_config, "Detectors from mmdet cannot be exported here. MMDeploy is made for that.")
        return Padded(model)

    def sides(self, count: int) -> tuple[int, int]:
        short, long = self.recipe.resolution
        return (min(long, short * 9 // 8), short * 7 // 8) if count == 3 else (short, min(long, short * 4 // 3))

    def example(self, model: Any, count: int) -> Feed:
        pictures = torch.rand(count, 3, *self.sides(count))
        # A good detector finds nothing in noise, which would leave nothing to compare. So its faintest boxes count.
        scores = model(pictures[:1], torch.tensor(0.0))[1]
        return {"pixel_values": pictures, "min_score": scores[scores > 0].min() * 0.9}

    def feed(self, batch: Batch) -> Feed:
        return {"pixel_values": torch.stack(batch["inputs"])}

    def free_axes(self) -> Mapping[int, str]:
        return {0: "batch", 2: "height", 3: "width"}

    def save_onnx(self, model: Any, feed: Feed, path: Path) -> None:
        save_onnx(model, feed, path)

    def for_format(self, format: str) -> Server:
        return FixedBoxServer(self.recipe, self.info) if format == "torch" else self

    def difference(self, expected: Sequence[Tensor], found: Sequence[Tensor]) -> float:
        sides = (expected, found)
        rows = [torch.cat([boxes, scores[..., None], labels[..., None]], 2) for boxes, scores, labels in sides]
        distances = torch.cdist(rows[0], rows[1], torch.inf)
        # Which of some tied boxes are kept is arbitrary, and rounding may tip the odd other one over a threshold.
        untied = [(((s[:, None] - s[..., None]).abs() < TIE).sum(2) == 1) & (s > 0) for _, s, _ in sides]
        nearest = torch.cat([distances.amin(2)[untied[0]], distances.amin(1)[untied[1]]])
        best = (expected[1][:, 0] - found[1][:, 0]).abs().max()
        return float(best.maximum(nearest.quantile(0.9)) if len(nearest) else best)

    def agreement(self, expected: Sequence[Tensor], found: Sequence[Tensor]) -> Tensor:
        (boxes, scores, labels), (theirs, _, their_labels) = (
            [output[0] for output in side] for side in (expected, found)
        )
        return ((box_iou(boxes, theirs) > 0.7) & (labels[:, None] == their_labels)).any(1)[scores > 0.3]

    def describe(self) -> dict[str, Any]:
        preprocessing = {
            "steps": f"{DECODING} Resize with antialiasing until the short side reaches `short_side` or the long side "
            f"`long_side`. Divide by 255. `min_score` may be left out. {READING}",
            **dict(zip(("short_side", "long_side"), self.recipe.resolution, strict=True)),
        }
        return super().describe() | {"preprocessing": preprocessing}

    def usage(self, format: str) -> str:
        return USAGE


class FixedBoxServer(BoxServer):
    """For torch.export, which can follow a detector at one picture size alone."""

    def sides(self, count: int) -> tuple[int, int]:
        return self.recipe.resolution

    def free_axes(self) -> Mapping[int, str]:
        return {0: "batch"}

    def feed(self, batch: Batch) -> Feed:
        size = self.recipe.resolution[::-1]
        photo = ImageOps.pad(to_pil_image(batch["inputs"][0]), size, Image.Resampling.BILINEAR, GREY, (0, 0))
        return {"pixel_values": to_tensor(photo)[None], "min_score": torch.tensor(0.05)}

    def save_program(self, model: Any, feed: Feed, path: Path) -> None:
        save_program(model, feed, self.free_axes(), path)

    def describe(self) -> dict[str, Any]:
        preprocessing = {
            "steps": f"{DECODING} Resize with antialiasing to fit within `width` and `height`, and fill the rest, to "
            f"the right or below, with the colour {GREY}. Divide by 255. {READING}",
            **dict(zip(("height", "width"), self.recipe.resolution, strict=True)),
        }
        return super().describe() | {"preprocessing": preprocessing}

    def usage(self, format: str) -> str:
        return f"import torchvision  # the graph calls its operators{FIXED_USAGE}"
