"""A two-dimensional UNet on BraTS, on other NIfTI volumes, or on folders of images and masks.

    python -m recipes.unet_brats --data Task01_BrainTumour

Published: Dice 0.691 in 21 minutes. model_cards/unet.md has the scores measured here.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import vivace
from recipes._dense import SegmentationRecipe
from vivace.errors import check
from vivace.recipe import Builtin, Info, variant
from vivace.schedules import Constant, Linear

if TYPE_CHECKING:
    from torch import nn

    from vivace.source import Data


@dataclass(frozen=True, kw_only=True)
class UNetRecipe(SegmentationRecipe):
    width: int = 32
    """Channels at full resolution."""
    depth: int = 6
    """The number of resolutions."""

    score = "dice"
    network_settings = ("width", "depth")
    smallest_batch = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        check(self.width >= 1 and 1 <= self.depth <= 10, "--width must be at least 1, and --depth from 1 to 10.")

    def load_data(self, source: str | Builtin, trained: Info | None = None) -> Data:
        from data import scenes, volumes

        folder = scenes.folder_of(source)
        if volumes.holds_volumes(folder):
            labels = (self.label_values(), self.ignore_label)
            return volumes.load_volumes(folder, self.resolution, *labels, trained, self.plain_epochs)
        return self.load_masks(folder, trained)

    def make_model(self, info: Info) -> nn.Module:
        from models.unet import UNet

        return UNet(len(info["classes"]), info["channels"], self.width, self.depth)

    def load_pretrained(self, model: nn.Module, info: Info) -> None:
        from models import weights

        weights.load(model, self.pretrained_state(info), head="classifier")

    def shrink(self, builtin: Builtin) -> Mapping[str, Any]:
        network = {} if self.pretrained else {"width": 8, "depth": 4}
        if builtin is Builtin.SMOKE:
            return network | {"duration": "4ba", "batch_size": 4, "resolution": (32, 32)}
        return network | {"duration": "8ep", "batch_size": 16, "resolution": (48, 48), "lr": 0.02}


@variant
def baseline() -> UNetRecipe:
    """The published settings."""
    return UNetRecipe(
        # The published 200 epochs each take one slice of every volume: 387, with a fifth of the Decathlon's held out.
        duration="77400sp",
        batch_size=64,
        optimizer="radam",
        lr=1e-3,
        betas=(0.9, 0.999),
        weight_decay=1e-4,
        decay_all=True,
        schedule=Constant(),
        resolution=(192, 160),
        dice_weight=1.0,
        seed=0,
    )


@variant
def fast() -> UNetRecipe:
    """Ours, with the same network: Muon, a small batch, and no augmentation at first."""
    return replace(
        baseline(),
        duration="25000sp",
        batch_size=8,
        plain_epochs=2,
        optimizer="muon",
        lr=0.011,
        lr_follows="steps",
        momentum=0.8,
        betas=(0.9, 0.95),
        weight_decay=0.0,
        decay_all=False,
        optimizer_options={"adamw_lr": 0.022, "ns_steps": 3, "renormalise": True, "block": 128},
        schedule=Linear(),
        warmup="0.02dur",
    )


if __name__ == "__main__":
    vivace.main()
