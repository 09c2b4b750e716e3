"""Any network of the zoo or of timm by name, with random inputs, for `vivace benchmark`."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from recipes import _networks
from vivace.errors import VivaceError, check

TEXT = {"gpt2": "gpt2", "char_rnn": "char_rnn", "bert": "bert", "bert_base": "bert", "bert_large": "bert"}
# Each one's family, channels and usual picture size.
DENSE = {"unet": ("unet", 4, 192), "deeplabv3": ("deeplab", 3, 512), "deeplabv3_plus": ("deeplab", 3, 512)}
DETECTORS = ("detector", "fasterrcnn", "fcos", "retinanet", "ssd")
SMALL_FAMILIES = ("models.resnet_cifar", "models.sprint_net", "models.convnet")


class Specimen(NamedTuple):
    model: nn.Module
    arguments: Callable[[int], tuple[Any, ...]]  # for a batch of that size
    batch_size: int  # one that suits a CPU


def pictures(channels: int, side: int) -> Callable[[int], tuple[Any, ...]]:
    return lambda count: (torch.randn(count, side, side, channels).movedim(3, 1),)


def text_model(name: str, size: str | None, length: int | None) -> Specimen:
    check(not size or "bert_" not in name, f"{name} has one size. For another: vivace benchmark bert --size {size}")
    try:
        model = getattr(importlib.import_module(f"models.{TEXT[name]}"), name)(*[size.lower()] if size else ())
    except ValueError as error:
        raise VivaceError(str(error)) from error
    context = model.config.context if hasattr(model, "config") else None
    tokens = length or (context if name == "gpt2" else None) or 128
    check(tokens <= (context or tokens), f"{name} takes at most {context} tokens. Lower --length.")
    return Specimen(model, lambda count: (torch.randint(256, (count, tokens)),), max(1, 1024 // tokens))


def detector(name: str, side: int) -> Specimen:
    from models import detection

    try:
        model = detection.detector("fasterrcnn_resnet50_fpn" if name == "detector" else name, resolution=(side, side))
    except ValueError as error:
        raise VivaceError(f"There is no detector named {name!r}. Try one such as fcos_resnet18_fpn.") from error
    target = {
        "boxes": side * torch.tensor([[0.1, 0.1, 0.6, 0.5], [0.5, 0.4, 0.9, 0.9]]),
        "labels": torch.tensor([1, 2]),
    }
    return Specimen(model, lambda count: (list(torch.rand(count, 3, side, side)), [target] * count), 2)


def specimen(name: str, size: str | None, side: int | None, length: int | None) -> Specimen:
    name = (name.rpartition(".")[2] if name.startswith("models.") else name).lower()
    if name in TEXT:
        check(not side, f"{name} takes text. Give --length, not --image-size.")
        return text_model(name, size, length)
    check(not size and not length, f"--size and --length are for {', '.join(TEXT)}, and not for {name}.")
    if name in DENSE:
        family, channels, usual = DENSE[name]
        model = getattr(importlib.import_module(f"models.{family}"), name)()
        return Specimen(model, pictures(channels, side or usual), 2)
    if name.startswith(DETECTORS):
        return detector(name, side or 800)
    is_small = _networks.FAMILIES.get(name) in SMALL_FAMILIES
    side = side or (_networks.SMALL if is_small else _networks.usual_size(name, 224))
    return Specimen(_networks.build(name, 10 if is_small else 1000, side, 3), pictures(3, side), 128 if is_small else 8)
