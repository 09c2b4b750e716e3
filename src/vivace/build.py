"""Building a network in the one fixed order: seed, model, pretrained weights, surgery."""

from collections.abc import Collection

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from vivace import randomness
from vivace.errors import check
from vivace.recipe import Info, Recipe


def build_model(
    recipe: Recipe,
    info: Info,
    model: nn.Module | None = None,
    inherited: Collection[str] = (),
    pretrained: bool = True,
    optional: Collection[str] = (),
) -> tuple[nn.Module, dict[str, int]]:
    """The network, and how many layers each algorithm changed.

    `inherited` names surgery that the pretrained weights went through, which must come before loading them.
    `optional` names algorithms that may find no layer to change.
    """
    changed = {}

    def operate(model: nn.Module, early: bool) -> None:
        for algorithm in recipe.algorithms:
            if algorithm.overrides("model") and (algorithm.name in inherited) == early:
                torch.default_generator.manual_seed(randomness.derive(recipe.seed, algorithm.name))
                changed[algorithm.name] = algorithm.model(model)
                check(
                    changed[algorithm.name] or algorithm.name in optional,
                    f"{algorithm.name} changed 0 layers of this {type(model).__name__}. "
                    f"Loosen its settings, or leave it out: --remove {algorithm.name}.",
                )

    randomness.seed_host(randomness.derive(recipe.seed, "model"))
    model = recipe.make_model(info) if model is None else model
    operate(model, early=True)
    if recipe.pretrained and pretrained:
        recipe.load_pretrained(model, info)
    operate(model, early=False)
    return model, changed


def set_training(model: nn.Module) -> None:
    """Training mode, except that a frozen normalisation layer keeps its statistics too."""
    model.train()
    for layer in model.modules():
        if isinstance(layer, _NormBase) and layer.affine and not layer.weight.requires_grad:
            layer.eval()
