"""ResNet-20 on CIFAR-10, or on any pictures at 32 pixels.

    python -m recipes.resnet20_cifar10 --data cifar10

No score was published for these settings.
"""

from dataclasses import replace

import vivace
from recipes._cifar import cifar_baseline, cifar_mild
from recipes._fast import fast_classifier
from recipes._images import ImageRecipe
from vivace.algorithms import LabelSmoothing, ProgressiveDepth, ProgressiveResizing, Whitening


@vivace.variant
def baseline() -> ImageRecipe:
    """The published settings: 160 epochs of SGD."""
    return cifar_baseline("resnet20")


@vivace.variant
def mild() -> ImageRecipe:
    """The published speed-up: BlurPool, channels-last, label smoothing and MixUp."""
    return cifar_mild("resnet20")


@vivace.variant
def fast() -> ImageRecipe:
    """Ours, with the same network: Muon on filters of fixed norm, and a network and pictures that start small."""
    algorithms = (
        LabelSmoothing(smoothing=0.2),
        # The first stage takes a third of the operations, and holds a twentieth of the weights.
        ProgressiveDepth(first="last", initial=0.3, half=0.5, full=0.95, gain=0.1),
        ProgressiveResizing(initial_scale=0.75, delay_fraction=0.7, finetune_fraction=0.3),
    )
    return fast_classifier(
        baseline(), duration="40ep", batch_size=512, lr=0.045, adamw_lr=0.006, shift=2, algorithms=algorithms
    )


@vivace.variant
def speedrun() -> ImageRecipe:
    """Ours, with a shallow network on whitened patches."""
    resizing = ProgressiveResizing(initial_scale=0.75, delay_fraction=0.65, finetune_fraction=0.35)
    algorithms = (LabelSmoothing(smoothing=0.2), resizing, Whitening(eps=5e-4))
    recipe = fast_classifier(baseline(), lr=0.11, adamw_lr=0.024, momentum=0.6, algorithms=algorithms)
    return replace(recipe, model="sprint_net", duration="8ep", batch_size=1024, shift=2)


@vivace.variant
def speedrun94() -> ImageRecipe:
    """As speedrun, but as wide as the published record for 94%."""
    return replace(speedrun(), width=64, duration="28ep")


if __name__ == "__main__":
    vivace.main()
