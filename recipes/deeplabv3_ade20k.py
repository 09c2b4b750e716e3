"""DeepLabV3+ or DeepLabV3 on ADE20K, or on any folders of images and masks.

    python -m recipes.deeplabv3_ade20k --data ADEChallengeData2016

Published: mIoU 0.4556 in 3.5 hours on 8 A100s. model_cards/deeplab.md has the scores measured here.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import vivace
from recipes._dense import RESNETS, SegmentationRecipe, torchvision_weights
from vivace.algorithms import EMA, SAM, ChannelsLast, MixUp
from vivace.errors import check, require, unknown
from vivace.recipe import Builtin, Change, Info, variant
from vivace.schedules import Constant, Cosine, Linear, Polynomial

if TYPE_CHECKING:
    from torch import nn

    from vivace.source import Data


@dataclass(frozen=True, kw_only=True)
class DeepLabRecipe(SegmentationRecipe):
    backbone: str = "resnet101"
    """resnet18, 34, 50, 101 or 152, or a timm network that can be dilated. It follows --pretrained, and the reverse."""
    stride: Literal[8, 16, 32] = 8
    """How many times smaller than the picture the backbone's last features are."""
    plus: bool = True
    """V3+, with separable convolutions and a decoder. Without it, V3."""
    width: int = 512
    """The head's channels."""
    backbone_width: int = 64
    """The ResNet's first channels. Pretrained weights need 64."""
    head_lr_factor: float = 1.0
    """All but the backbone learns at this multiple of --lr."""

    network_settings = ("backbone", "stride", "plus", "width", "backbone_width")
    smallest_batch = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check(min(self.width, self.backbone_width) >= 1, "--width and --backbone-width must be at least 1.")
        check(0 < self.head_lr_factor < math.inf, f"--head-lr-factor must be above zero, not {self.head_lr_factor}.")
        check(
            self.batch_size >= 2, "DeepLab normalises one number for each picture, so --batch-size must be at least 2."
        )

    def timm(self) -> Any:
        timm = require("timm", "timm")
        if self.backbone not in timm.list_models():
            raise unknown("backbone", self.backbone, timm.list_models())
        return timm

    def adapt(self, source: str | Builtin | None) -> Iterator[Change]:
        yield from super().adapt(source)
        if self.has_own_weights():
            if backbone := self.pretrained_backbone():
                yield Change("backbone", backbone, "as the pretrained weights have it")
        elif self.pretrained and self.backbone in RESNETS:
            weights = torchvision_weights(self.backbone, 2 if ".tv2_" in self.pretrained else 1)
            yield Change("pretrained", weights, "the backbone's ImageNet weights")
        elif self.pretrained:
            config = self.timm().get_pretrained_cfg(self.backbone)
            yield Change("pretrained", config and config.hf_hub_id, "the backbone's default weights in timm")

    def load_data(self, source: str | Builtin, trained: Info | None = None) -> Data:
        from data import scenes

        return self.load_masks(scenes.folder_of(source), trained)

    def make_model(self, info: Info) -> nn.Module:
        from models.deeplab import DeepLab, deeplabv3

        classes = len(info["classes"])
        if self.backbone in RESNETS:
            return deeplabv3(classes, None, self.backbone, self.stride, self.width, self.plus, self.backbone_width)
        self.timm()
        from models.timm_features import TimmFeatures

        features = TimmFeatures(self.backbone, self.stride)
        return DeepLab(features, features.channels, classes, self.stride, self.width, self.plus)

    def lr_factors(self, model: nn.Module) -> Mapping[nn.Parameter, float]:
        head = (p for name, p in model.named_parameters() if not name.startswith("backbone."))
        return dict.fromkeys(head, self.head_lr_factor) if self.head_lr_factor != 1 else {}

    def load_pretrained(self, model: Any, info: Info) -> None:
        model.load_pretrained(self.pretrained_state(info))

    def shrink(self, builtin: Builtin) -> Mapping[str, Any]:
        small: dict[str, Any] = {}
        if not self.has_own_weights():
            small = {"pretrained": None, "backbone": "resnet18", "backbone_width": 8, "width": 32}
        if builtin is Builtin.SMOKE:
            return small | {"duration": "4ba", "batch_size": 4, "resolution": (32, 32)}
        return small | {"duration": "8ep", "batch_size": 16, "resolution": (64, 64), "lr": 0.2}


@variant
def baseline() -> DeepLabRecipe:
    """The published settings: decoupled decay, a large batch and torchvision's second ImageNet weights."""
    return DeepLabRecipe(
        duration="128ep",
        batch_size=128,
        optimizer="sgdw",
        lr=0.08,
        momentum=0.9,
        weight_decay=5e-5,
        decay_all=True,
        schedule=Cosine(),
        pretrained="timm/resnet101.tv2_in1k",
        pinned_samples=20_206,
    )


@variant
def unoptimised() -> DeepLabRecipe:
    """The published starting point: plain SGD, a small batch and torchvision's first ImageNet weights."""
    return replace(
        baseline(),
        duration="127ep",
        batch_size=16,
        optimizer="sgd",
        lr=0.01,
        weight_decay=5e-4,
        schedule=Polynomial(power=0.9, final=0.01),
        pretrained="timm/resnet101.tv_in1k",
    )


@variant
def mild() -> DeepLabRecipe:
    """The published speed-up: a fifth of the epochs at a constant rate, with a Dice loss and averaged weights."""
    return replace(
        baseline(),
        duration="25ep",
        schedule=Constant(),
        ce_weight=0.375,
        dice_weight=1.125,
        algorithms=(ChannelsLast(), EMA(half_life="1000ba", update_interval="10ba")),
    )


@variant
def medium() -> DeepLabRecipe:
    """As mild, for 90 epochs, with SAM and MixUp."""
    return replace(mild(), duration="90ep", algorithms=(*mild().algorithms, SAM(rho=0.3, interval=2), MixUp(alpha=0.2)))


@variant
def hot() -> DeepLabRecipe:
    """For the best score: 240 epochs on a cosine schedule, with SAM at every step and stronger MixUp."""
    averaging = EMA(half_life="2000ba", update_interval="1ba")
    algorithms = (ChannelsLast(), averaging, SAM(rho=0.3, interval=1), MixUp(alpha=0.5))
    return replace(mild(), duration="240ep", schedule=Cosine(), algorithms=algorithms)


@variant
def fast() -> DeepLabRecipe:
    """Ours, with the same network: AdamW with a quicker head, a Dice loss, and no augmentation at first."""
    return replace(
        baseline(),
        duration="25ep",
        batch_size=32,
        optimizer="adamw",
        lr=5e-4,
        head_lr_factor=4.0,
        plain_epochs=2,
        lr_follows="steps",
        momentum=None,
        betas=(0.9, 0.95),
        weight_decay=0.01,
        decay_all=False,
        schedule=Linear(),
        warmup="0.02dur",
        ce_weight=0.375,
        dice_weight=1.125,
    )


if __name__ == "__main__":
    vivace.main()
