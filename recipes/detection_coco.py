"""One of torchvision's or mmdet's detectors on COCO, or on any boxes in COCO's JSON format.

    python -m recipes.detection_coco --data coco

Published by torchvision for this network: mAP 0.370. model_cards/detection.md has the scores measured here.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vivace
from recipes._dense import RESNETS, DenseRecipe, torchvision_weights
from vivace.errors import VivaceError, check, unknown
from vivace.recipe import Builtin, Change, Info, variant
from vivace.schedules import MultiStep

if TYPE_CHECKING:
    from torch import nn

    from vivace.serving.server import Server
    from vivace.source import Data
    from vivace.task import Task


@dataclass(frozen=True, kw_only=True)
class DetectionRecipe(DenseRecipe):
    detector: str = "fasterrcnn_resnet50_fpn"
    """fasterrcnn, retinanet or fcos on any ResNet, as in fcos_resnet18_fpn; or any box detector of torchvision's."""
    mmdet_config: str | None = None
    """Train the model of this mmdet config instead. The file is Python code, and it is run."""
    width: int = 256
    """The channels of the feature pyramid and the heads, for a detector named FAMILY_resnetN_fpn."""
    resolution: tuple[int, int] = (800, 1333)
    """A picture is scaled until its short side reaches the first number or its long side the second."""
    overfit: int | None = None
    """Train and score on this many of the training images, to see that the detector can learn at all."""

    network_settings = ("detector", "width")
    code_settings = ("mmdet_config",)
    smallest_batch = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check(
            32 <= self.resolution[0] <= self.resolution[1],
            "--resolution takes a short side of 32 or more, then a long.",
        )
        check(self.width >= 64 and self.width % 32 == 0, "--width must be a multiple of 32, and at least 64.")
        check(self.overfit is None or self.overfit >= 1, "--overfit must be at least 1.")

    def read_mmdet_config(self) -> tuple[dict[str, Any], list[str]]:
        path = Path(self.mmdet_config or "").expanduser()
        check(path.is_file(), f"{path} does not exist. Check the path given to --mmdet-config.")
        try:
            from models import mmdetection
        except ModuleNotFoundError as error:
            raise VivaceError(
                f"--mmdet-config needs {error.name}. docs/detection.md says how to install it."
            ) from error
        model, checkpoints = mmdetection.read_config(str(path))
        check(model, f"{path} sets no `model`. Give --mmdet-config a detector's config.")
        return model, checkpoints

    def usual_weights(self) -> str | None:
        """The ImageNet weights that the detector is published with."""
        if not self.mmdet_config:
            resnet = re.search(r"resnet\d+", self.detector)
            return resnet and torchvision_weights(resnet[0], 1)
        asked = self.read_mmdet_config()[1]
        resnet_name = "".join(asked).removeprefix("torchvision://")
        check(
            not asked or resnet_name in RESNETS,
            f"{self.mmdet_config} starts from {' and '.join(asked)}, which mmdet would unpickle. Give those weights "
            "as a plain state dict with --pretrained FILE, or start from scratch with --pretrained None.",
        )
        return torchvision_weights(resnet_name, 1) if asked else None

    def adapt(self, source: str | Builtin | None) -> Iterator[Change]:
        yield from super().adapt(source)
        detector = (self.earlier_run() or {}).get("settings", {}).get("detector", self.detector)
        if "320" in detector or detector.startswith("ssd"):
            yield Change("resolution", (320, 640), "the detector's own")
        if self.mmdet_config or detector.startswith(("retinanet", "fcos", "ssd")):
            rate = 0.001 if detector.startswith("ssd300") else 0.01
            yield Change("lr", rate, "the usual rate for this kind of detector")
        if self.has_own_weights():
            if not self.mmdet_config and (backbone := self.pretrained_backbone()) in RESNETS:
                yield Change("detector", f"fasterrcnn_{backbone}_fpn", "the pretrained weights' backbone")
        elif self.pretrained:
            yield Change("pretrained", self.usual_weights(), "the backbone's ImageNet weights, where the hub has them")

    def load_data(self, source: str | Builtin, trained: Info | None = None) -> Data:
        from data import coco, scenes

        return coco.load_coco(scenes.folder_of(source), self.resolution, self.drawn_on, self.overfit, trained)

    def make_model(self, info: Info) -> nn.Module:
        if self.mmdet_config:
            config, _ = self.read_mmdet_config()
            from models.mmdetection import MMDetector

            return MMDetector(config, len(info["classes"]))
        from models import detection

        if self.detector not in detection.names():
            raise unknown("detector", self.detector, detection.names())
        classes, frozen = len(info["classes"]), bool(self.pretrained)
        return detection.detector(self.detector, classes, None, self.resolution, self.width, frozen)

    def load_pretrained(self, model: nn.Module, info: Info) -> None:
        from models import detection, weights

        detection.load(model, weights.read(self.pretrained or ""), self.has_new_classes(info))

    def make_task(self, info: Info) -> Task:
        from vivace.tasks.detection import Detection

        return Detection(info["classes"])

    def make_server(self, info: Info) -> Server:
        from recipes._serve_boxes import BoxServer

        return BoxServer(self, info)

    def shrink(self, builtin: Builtin) -> Mapping[str, Any]:
        small: dict[str, Any] = {"resolution": (64, 64), "warmup": "0.2dur"}
        if not self.has_own_weights():
            small |= {"pretrained": None, "detector": "fcos_resnet18_fpn", "width": 64}
        if builtin is Builtin.SMOKE:
            return small | {"duration": "4ba", "batch_size": 2}
        return small | {"duration": "2ep", "batch_size": 8, "lr": 0.01}


@variant
def baseline() -> DetectionRecipe:
    """The settings of torchvision's reference training."""
    return DetectionRecipe(
        duration="26ep",
        batch_size=16,
        optimizer="sgd",
        lr=0.02,
        momentum=0.9,
        weight_decay=1e-4,
        decay_all=True,
        schedule=MultiStep(milestones=("16ep", "22ep")),
        warmup="1000ba",
        pretrained="timm/resnet50.tv_in1k",
        pinned_samples=118_287,
    )


if __name__ == "__main__":
    vivace.main()
