"""ResNet-50 on ImageNet, or on any folder of pictures.

    python -m recipes.resnet50_imagenet mild --data DIR

Published, on eight A100s: baseline 76.5% top-1 in 3 h 33 min, mild 76.6% in 27 min.
"""

from dataclasses import replace

import vivace
from recipes._fast import fast_classifier
from recipes._images import ImageRecipe
from vivace.algorithms import (
    EMA,
    SAM,
    BlurPool,
    ChannelsLast,
    ColOut,
    LabelSmoothing,
    MixUp,
    ProgressiveResizing,
    RandAugment,
    StochasticDepth,
)
from vivace.schedules import Cosine


@vivace.variant
def baseline() -> ImageRecipe:
    """The published settings: 90 epochs of SGD."""
    return ImageRecipe(
        model="resnet50",
        init="kaiming",
        duration="90ep",
        batch_size=2048,
        optimizer="sgdw",
        lr=2.048,
        momentum=0.875,
        weight_decay=5e-4,
        decay_all=True,
        schedule=Cosine(),
        warmup="8ep",
        pinned_samples=1_281_167,
    )


@vivace.variant
def mild() -> ImageRecipe:
    """The published speed-up for short runs: 36 epochs on smaller pictures."""
    return replace(
        baseline(),
        duration="36ep",
        loss="bce",
        train_size=176,
        eval_resize=232,
        seed=42,
        algorithms=(
            BlurPool(),
            ChannelsLast(),
            EMA(half_life="100ba", update_interval="20ba"),
            LabelSmoothing(smoothing=0.08),
            ProgressiveResizing(initial_scale=0.5, delay_fraction=0.4, finetune_fraction=0.2),
        ),
    )


@vivace.variant
def medium() -> ImageRecipe:
    """The published speed-up for runs of middling length: 135 epochs, with MixUp and SAM."""
    return replace(
        mild(),
        duration="135ep",
        algorithms=(
            BlurPool(),
            ChannelsLast(),
            EMA(half_life="100ba", update_interval="20ba"),
            LabelSmoothing(smoothing=0.1),
            MixUp(alpha=0.2),
            ProgressiveResizing(initial_scale=0.5, delay_fraction=0.4, finetune_fraction=0.2),
            SAM(rho=0.5, interval=10),
        ),
    )


@vivace.variant
def hot() -> ImageRecipe:
    """The published speed-up for long runs: 270 epochs, heavily regularised."""
    return replace(
        mild(),
        duration="270ep",
        weight_decay=3e-4,
        algorithms=(
            BlurPool(),
            ChannelsLast(),
            ColOut(p_row=0.05, p_col=0.05),
            EMA(half_life="100ba", update_interval="20ba"),
            LabelSmoothing(smoothing=0.13),
            MixUp(alpha=0.25),
            ProgressiveResizing(initial_scale=0.6, delay_fraction=0.2, finetune_fraction=0.2),
            RandAugment(depth=1, severity=10),
            SAM(rho=0.5, interval=5),
            StochasticDepth(method="sample", drop_rate=0.1, distribution="linear"),
        ),
    )


@vivace.variant
def fast() -> ImageRecipe:
    """Ours, with the same network: Muon, a whitened start, and a network and pictures that both start small."""
    sizes = {"duration": "24ep", "batch_size": 1024, "train_size": 176, "eval_resize": 232, "min_area": 0.35}
    return fast_classifier(baseline(), lr=0.008, adamw_lr=0.001, muon={"block": 128}, momentum=0.8, **sizes)


if __name__ == "__main__":
    vivace.main()
