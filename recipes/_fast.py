"""What our own variants of the image classifiers share."""

from dataclasses import replace
from typing import Any, TypeVar

from recipes._images import ImageRecipe
from vivace.algorithms import ProgressiveDepth, ProgressiveResizing, Whitening
from vivace.schedules import Linear

R = TypeVar("R", bound=ImageRecipe)
GROWING = (
    ProgressiveDepth(),
    # Below 64 pixels, the last stage of a network for ImageNet is one pixel wide.
    ProgressiveResizing(initial_scale=0.5, delay_fraction=0.4, size_increment=8, min_size=64),
)


def fast_classifier(baseline: R, adamw_lr: float, muon: dict[str, Any] | None = None, **changes: Any) -> R:
    """Muon on filters of fixed norm, a whitened start, and a network and pictures that both start small."""
    shared: dict[str, Any] = {
        "init": "model",
        "optimizer": "muon",
        "lr_follows": "steps",  # with their norm fixed, filters turn by the rate at each step, whatever the batch
        "momentum": 0.7,
        "betas": (0.9, 0.95),
        "eps": None,
        "weight_decay": 0.0,
        "decay_all": False,
        "optimizer_options": {"adamw_lr": adamw_lr, "ns_steps": 3, "renormalise": True, **(muon or {})},
        "schedule": Linear(),
        "warmup": "0.02dur",
        "alternate_flips": True,
        "plain_epochs": 2,
        "algorithms": (*GROWING, Whitening()),
    }
    return replace(baseline, **shared | changes)
