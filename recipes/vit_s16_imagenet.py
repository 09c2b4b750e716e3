"""The Vision Transformer on ImageNet, or on any folder of pictures.

    python -m recipes.vit_s16_imagenet --data DIR
    python -m recipes.vit_s16_imagenet --pretrained google/vit-base-patch16-224 --data DIR --duration 3ep

Published for ViT-S/16: 74.52% top-1 in 24 h 59 min.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import vivace
from recipes._fast import fast_classifier
from recipes._images import ImageRecipe
from vivace.algorithms import GradientClipping, ProgressiveDepth, ProgressiveResizing
from vivace.recipe import Builtin, Change
from vivace.schedules import Cosine


@dataclass(frozen=True, kw_only=True)
class ViTRecipe(ImageRecipe):
    finetune_lr_factor = 0.3

    def shrink(self, builtin: Builtin) -> Mapping[str, Any]:
        is_pinned = builtin is Builtin.DEMO and self.is_pinned("model") and not self.pretrained
        rate = {} if self.optimizer == "muon" else {"lr": 1e-3}
        return {**super().shrink(builtin), **({"width": 64, "patch_size": 8, **rate} if is_pinned else {})}

    def adapt(self, source: str | Builtin | None) -> Iterator[Change]:
        yield from super().adapt(source)
        if self.pretrained:
            yield Change("dropout", None, "for pretrained weights")


@vivace.variant
def baseline() -> ViTRecipe:
    """The published settings: 300 epochs of AdamW."""
    return ViTRecipe(
        model="vit_small_patch16",
        dropout=0.1,
        duration="300ep",
        batch_size=4096,
        optimizer="adamw",
        lr=3e-3,
        betas=(0.9, 0.999),
        eps=1e-8,
        weight_decay=0.3,
        decay_all=True,
        schedule=Cosine(),
        warmup="32ep",
        algorithms=(GradientClipping(kind="norm", threshold=1.0),),
        seed=1337,
        pinned_samples=1_281_167,
    )


@vivace.variant
def fast() -> ViTRecipe:
    """Ours, with the same network: Muon, and a network and pictures that both start small."""
    return fast_classifier(
        baseline(),
        duration="90ep",
        batch_size=1024,
        lr=0.04,
        lr_follows="batch",
        adamw_lr=0.003,
        muon={"renormalise": False, "block": 64},
        momentum=0.9,
        weight_decay=0.025,
        dropout=0.0,
        min_area=0.35,
        algorithms=(
            GradientClipping(kind="norm", threshold=1.0),
            ProgressiveDepth(gain=0.1),
            ProgressiveResizing(initial_scale=0.5, delay_fraction=0.4, finetune_fraction=0.2, size_increment=16),
        ),
    )


if __name__ == "__main__":
    vivace.main()
