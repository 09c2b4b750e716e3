"""Serving a detector.

torchvision's detectors take a list of pictures, and their shapes depend on the data. So the graph of one picture is
exported, with its boxes padded to a fixed number, and a loop within the file runs it for each picture of a batch.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import box_iou

from data import decode
from data.box_source import BoxSource, Scene
from recipes._serve_pictures import DECODING, OPENING, batches, find_files, readable
from vivace.errors import VivaceError, check, require
from vivace.machine import Machine
from vivace.serving.query import Query
from vivace.serving.server import Feed, Row, Server
from vivace.source import Batch

CORNERS = ("left", "top", "right", "bottom")
# `min_score` may be left out. `one` stands for the graph of one picture, which reads `least` from this one.
LOOP = """
<ir_version: 8, opset_import: ["": 17]>
detector (float[batch, 3, height, width] pixel_values, optional(float) min_score)
    => (float[batch, {most}, 4] boxes, float[batch, {most}] scores, int64[batch, {most}] labels) {{
    is_given = OptionalHasElement(min_score)
    least = If(is_given) <
        then_branch = asked () => (float a) {{ a = OptionalGetElement(min_score) }},
        else_branch = usual () => (float b) {{ b = Constant <value_float: float = {least}> () }}
    >
    boxes, scores, labels = Scan(pixel_values) <num_scan_inputs = 1, body = one () => () {{}}>
}}
"""
USAGE = f"""{OPENING}
steps = about["preprocessing"]
scale = min(steps["short_side"] / min(photo.size), steps["long_side"] / max(photo.size))
pixels = np.asarray(photo.resize([round(side * scale) for side in photo.size], Image.Resampling.BILINEAR), np.float32)
boxes, scores, labels = (output[0] for output in run(pixel_values=pixels.transpose(2, 0, 1)[None] / 255))
for box, score, label in zip(boxes / scale, scores, labels):
    if score >= 0.5:
        print(about["classes"][label], score, box)
"""


def without_background(found: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One-stage detectors have an output for label 0 too."""
    return {name: value[found["labels"] > 0] for name, value in found.items()}


class Padded(nn.Module):
    """A detector on a batch of one size. Rows beyond a picture's boxes have the label -1 and the score 0."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector, self.training = detector, False
        self.most, self.least = self.head().detections_per_img, self.head().score_thresh

    def head(self) -> Any:
        return getattr(self.detector, "roi_heads", self.detector)

    def one(self, picture: Tensor, least: Tensor | float) -> tuple[Tensor, ...]:
        self.head().score_thresh = least
        (found,) = self.detector([picture])
        self.head().score_thresh = self.least
        found = without_background(found)
        outputs = (found["boxes"], 0), (found["scores"], 0), (found["labels"] - 1, -1)
        shapes = (self.most, 4), (self.most,), (self.most,)
        return tuple(
            torch.cat([value, torch.full(shape, blank, dtype=value.dtype)])[: self.most]
            for (value, blank), shape in zip(outputs, shapes, strict=True)
        )

    def forward(self, pixel_values: Tensor, min_score: Tensor | None = None) -> tuple[Tensor, ...]:
        least = self.least if min_score is None else min_score
        if torch.jit.is_tracing():
            return self.one(pixel_values, least)
        return tuple(map(torch.stack, zip(*(self.one(picture, least) for picture in pixel_values), strict=True)))


class BoxServer(Server):
    recipe: Any  # a DetectionRecipe, whose module may be running as __main__
    task = "object-detection"
    outputs = ("boxes", "scores", "labels")
    suits_integer_kernels = False

    def predict(self, model: nn.Module, inputs: Sequence[Any], query: Query, machine: Machine) -> Iterator[Row]:
        sizes = readable(find_files(inputs, decode.SUFFIXES, "pictures"), query)
        scenes = [Scene(path, path, size, np.zeros((0, 7), np.float32)) for path, size in sizes.items()]
        head: Any = getattr(model, "roi_heads", model)
        if 0 < query.min_score < getattr(head, "score_thresh", 0):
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

    def example(self, model: Any, count: int) -> Feed:
        short, long = self.recipe.resolution
        sides = [(short, min(long, short * 4 // 3)), (min(long, short * 9 // 8), short * 7 // 8)][count == 3]
        pictures = torch.rand(count, 3, *sides)
        # A good detector finds nothing in noise, which would leave nothing to compare. So its faintest boxes count.
        scores = model(pictures[:1], torch.tensor(0.0))[1]
        return {"pixel_values": pictures, "min_score": scores[scores > 0].min() * 0.9}

    def feed(self, batch: Batch) -> Feed:
        return {"pixel_values": torch.stack(batch["inputs"])}

    def free_axes(self) -> Mapping[int, str]:
        return {0: "batch", 2: "height", 3: "width"}

    def save_onnx(self, model: Any, feed: Feed, path: Path) -> None:
        onnx, buffer = require("onnx", "onnx"), io.BytesIO()
        # The tracing exporter, which is the only one that torchvision's detectors are written for.
        torch.onnx.export(
            model,
            (feed["pixel_values"][0], feed["min_score"]),
            buffer,  # type: ignore[arg-type]
            input_names=["picture", "least"],
            dynamic_axes={"picture": {1: "height", 2: "width"}},
            opset_version=17,
            do_constant_folding=False,  # it would undo int8
            dynamo=False,
        )
        one, whole = (
            onnx.load_from_string(buffer.getvalue()).graph,
            onnx.parser.parse_model(LOOP.format(most=model.most, least=model.least)),
        )
        del one.input[1]
        next(part for part in whole.graph.node[-1].attribute if part.name == "body").g.CopyFrom(one)
        onnx.save(whole, path)

    def save_program(self, model: nn.Module, feed: Feed, path: Path) -> None:
        raise VivaceError(
            "torch.export cannot follow the choice of boxes in torchvision's detectors. Use --format onnx."
        )

    def difference(self, expected: Sequence[Tensor], found: Sequence[Tensor]) -> float:
        # Boxes that score alike may change places, and rounding may tip the odd one over a threshold.
        ours, theirs = (
            torch.cat([boxes, scores[..., None], labels[..., None]], 2) for boxes, scores, labels in (expected, found)
        )
        distances = torch.cdist(ours, theirs, torch.inf)
        return float(torch.cat([distances.amin(2)[expected[1] > 0], distances.amin(1)[found[1] > 0]]).quantile(0.9))

    def agreement(self, expected: Sequence[Tensor], found: Sequence[Tensor]) -> Tensor:
        (boxes, scores, labels), (theirs, _, their_labels) = (
            [output[0] for output in side] for side in (expected, found)
        )
        return ((box_iou(boxes, theirs) > 0.7) & (labels[:, None] == their_labels)).any(1)[scores > 0.3]

    def describe(self) -> dict[str, Any]:
        preprocessing = {
            "steps": f"{DECODING} Resize with antialiasing until the short side reaches `short_side` or the long side "
            "`long_side`. Divide by 255. `min_score` may be left out. Boxes are left, top, right and bottom in the "
            "pixels that went in. A label is a place in `classes`, or -1 in a row that holds no box.",
            **dict(zip(("short_side", "long_side"), self.recipe.resolution, strict=True)),
        }
        return super().describe() | {"preprocessing": preprocessing}

    def usage(self, format: str) -> str:
        return USAGE
