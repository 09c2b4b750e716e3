"""Image classifiers by name: ours, or else timm's. Building one never downloads anything."""

import importlib
import inspect
from typing import Any

import torch
from torch import nn

from models import efficientnet, vit
from recipes import _timm
from vivace.errors import VivaceError, check

FAMILIES = {
    **dict.fromkeys(("resnet18", "resnet34", "resnet50", "resnet101", "resnet152"), "models.resnet"),
    **dict.fromkeys(("resnet9", "resnet20", "resnet56"), "models.resnet_cifar"),
    **{f"efficientnet_b{scale}": "models.efficientnet" for scale in range(len(efficientnet.SCALES))},
    **{f"vit_{size}_patch16": "models.vit" for size in vit.WIDTHS},
    "sprint_net": "models.sprint_net",
    "convnet": "models.convnet",
}
# Every network of ours takes pictures of this size.
SMALL = 32


def build(name: str, num_classes: int, image_size: int, channels: int, **options: Any) -> nn.Module:
    """`options` are the recipe's settings for the network. Those that are None are left to the network."""
    options = {key: value for key, value in options.items() if value is not None}
    if name not in FAMILIES:
        model = _timm.build(_timm.registered(name, FAMILIES), num_classes, image_size, channels, options)
        return tried(model, name, image_size, channels)
    make = getattr(importlib.import_module(FAMILIES[name]), name)
    takes = inspect.signature(make).parameters
    if "options" in takes:  # passed on to the class that it returns
        takes = inspect.signature(inspect.signature(make).return_annotation).parameters
    for key in options:
        check(key in takes, f"{name} has no --{key.replace('_', '-')}. Set it to None, or leave it out.")
    check(channels == 3 or "channels" in takes, f"{name} takes colour pictures. Give --mean and --std three numbers.")
    shape = {key: value for key, value in {"image_size": image_size, "channels": channels}.items() if key in takes}
    model = make(num_classes, **shape, **options)
    return model if image_size >= SMALL else tried(model, name, image_size, channels)


def tried(model: nn.Module, name: str, image_size: int, channels: int) -> nn.Module:
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, channels, image_size, image_size))
    except (RuntimeError, AssertionError, ValueError) as error:
        message = f"{name} cannot take pictures of {image_size} pixels ({error}). Give another --image-size."
        raise VivaceError(message) from error
    return model.train()


def usual_size(name: str, size: int) -> int:
    """The picture size for this network in a recipe whose own network takes `size`."""
    if name not in FAMILIES:
        return _timm.usual_size(_timm.registered(name, FAMILIES), size)
    if FAMILIES[name] == "models.efficientnet" and size == efficientnet.SCALES[0][2]:
        return efficientnet.SCALES[int(name[-1])][2]
    return size


def heads_of(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that give the logits, by name. A distilled network has two."""
    names = getattr(model, "pretrained_cfg", {}).get("classifier")
    names = names or [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
    return {name: model.get_submodule(name) for name in ([names] if isinstance(names, str) else names)}


def kaiming_and_uniform_norms(model: nn.Module) -> None:
    """The published ResNet recipes' initialisers."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d) and layer.affine:
            nn.init.uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
