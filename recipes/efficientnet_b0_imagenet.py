"""EfficientNet on ImageNet, or on any folder of pictures.

    python -m recipes.efficientnet_b0_imagenet --data DIR
    python -m recipes.efficientnet_b0_imagenet --model efficientnet_b3 --data DIR --duration 30ep

Published for B0: 76.63% top-1 in 21 h 48 min.
"""

from dataclasses import dataclass

import vivace
from recipes._fast import GROWING, fast_classifier
from recipes._images import ImageRecipe
from vivace.schedules import Cosine


@dataclass(frozen=True, kw_only=True)
class EfficientNetRecipe(ImageRecipe):
    # With an eps above most gradients, this RMSprop behaves as SGD does. By the square root, a small batch diverges.
    lr_follows_batch_linearly = True
    finetune_lr_factor = 0.2


@vivace.variant
def baseline() -> EfficientNetRecipe:
    """The published settings: 400 epochs of RMSprop."""
    return EfficientNetRecipe(
        model="efficientnet_b0",
        duration="400ep",
        batch_size=4096,
        optimizer="rmsprop",
        lr=0.08,
        momentum=0.9,
        eps=0.01,
        optimizer_options={"alpha": 0.9},
        weight_decay=1e-5,
        decay_all=True,
        schedule=Cosine(),
        warmup="16ep",
        pinned_samples=1_281_167,
    )


@vivace.variant
def fast() -> EfficientNetRecipe:
    """Ours, with the same network: Muon, and a network and pictures that both start small."""
    sizes = {"duration": "100ep", "batch_size": 1024, "min_area": 0.35, "dropout": 0.0, "drop_path": 0.0}
    return fast_classifier(
        baseline(), lr=0.005, adamw_lr=0.0008, muon={"block": 64}, momentum=0.8, algorithms=GROWING, **sizes
    )


if __name__ == "__main__":
    vivace.main()
