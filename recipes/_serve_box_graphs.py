"""A detector as ONNX and as a torch.export program.

torchvision's detectors take a list of pictures, and their shapes depend on the data. So the graph of one picture is
exported, with its boxes padded to a fixed number, and a loop within the file runs it for each picture of a batch.
"""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._higher_order_ops.map import map_impl
from torchvision import ops

from vivace.errors import require
from vivace.serving import graphs
from vivace.serving.server import Feed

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
        rows = torch.arange(self.most)  # not a slice, whose length an exporter could not tell
        outputs = (found["boxes"], 0), (found["scores"], 0), (found["labels"] - 1, -1)
        shapes = (self.most, 4), (self.most,), (self.most,)
        return tuple(
            torch.cat([value, torch.full(shape, blank, dtype=value.dtype)])[rows]
            for (value, blank), shape in zip(outputs, shapes, strict=True)
        )

    def forward(self, pixel_values: Tensor, min_score: Tensor | None = None) -> tuple[Tensor, ...]:
        least = self.least if min_score is None else min_score
        if pixel_values.ndim == 3:
            return self.one(pixel_values, least)
        return tuple(map(torch.stack, zip(*(self.one(picture, least) for picture in pixel_values), strict=True)))


def save_onnx(model: Padded, feed: Feed, path: Path) -> None:
    onnx, buffer = require("onnx", "onnx"), io.BytesIO()
    # The tracing exporter: torchvision's detectors are written for it, and it leaves a picture's size free.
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
    one = onnx.load_from_string(buffer.getvalue()).graph
    del one.input[1]
    whole = onnx.parser.parse_model(LOOP.format(most=model.most, least=model.least))
    next(part for part in whole.graph.node[-1].attribute if part.name == "body").g.CopyFrom(one)
    onnx.save(whole, path)


class Looped(nn.Module):
    """Runs a program for each picture. A loop's body may read its arguments alone, so the weights go in as those."""

    def __init__(self, one: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.run, held = one.graph_module.forward, {**one.state_dict, **one.constants}
        for spec in one.graph_signature.input_specs:
            if spec.target:
                self.register_buffer(spec.arg.name, held[spec.target].detach())

    def forward(self, pixel_values: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        def body(picture: Tensor, least: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
            return self.run(*weights, picture, least)

        return tuple(map_impl(body, [pixel_values], [min_score, *self.buffers()]))


def nms_within_classes(boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Each class is moved far from the others. Unlike torchvision's, this never asks how many boxes there are."""
    # An exported nms asserts that it keeps two boxes, so it gets two more, outside the picture.
    spare = boxes.new_tensor([[-2, -2, -1, -1], [-4, -4, -3, -3]])
    far = torch.cat([boxes, spare]).max() + 1
    kept = ops.nms(torch.cat([boxes + far * labels[:, None], spare]), torch.cat([scores, spare[:, 0]]), threshold)
    return kept[kept < boxes.shape[0]]


def with_empty_proposals(rpn: Any, inputs: Any, outputs: Any) -> Any:
    """The exporter must know how many there are. Boxes with no area are dropped again at the end."""
    most = rpn.post_nms_top_n()
    return [torch.cat([boxes, boxes.new_zeros(most, 4)])[torch.arange(most)] for boxes in outputs[0]], outputs[1]


def save_program(model: Padded, feed: Feed, axes: Mapping[int, str], path: Path) -> None:
    # torchvision branches on counts of boxes, which torch.export refuses.
    with (
        mock.patch.object(ops.boxes, "batched_nms", nms_within_classes),
        getattr(model.detector, "rpn", nn.Identity()).register_forward_hook(with_empty_proposals),
    ):
        one = torch.export.export(model, (feed["pixel_values"][0], feed["min_score"]))
    torch.export.save(graphs.trace(Looped(one), feed, axes), path)
    graphs.open_program(path)(feed["pixel_values"][:1], torch.tensor(1.0))  # it must run where it finds nothing, too
