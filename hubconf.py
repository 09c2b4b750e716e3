"""The zoo's networks for torch.hub: torch.hub.load(REPOSITORY, "resnet50", num_classes=10, pretrained=...)."""

# Modules alone are imported, since torch.hub lists every callable here as a network.
import collections.abc
import importlib.machinery
import pathlib
import sys
import typing

dependencies = ["torch", "huggingface_hub", "lazy_loader", "safetensors"]

_ROOT = pathlib.Path(__file__).resolve().parent
_FAMILIES = {
    "bert": ["bert", "bert_base", "bert_large"],
    "char_rnn": ["char_rnn"],
    "convnet": ["convnet"],
    "deeplab": ["deeplabv3", "deeplabv3_plus"],
    "detection": ["detector"],
    "efficientnet": [f"efficientnet_b{scale}" for scale in range(8)],
    "gpt2": ["gpt2"],
    "resnet": [f"resnet{depth}" for depth in (18, 34, 50, 101, 152)],
    "resnet_cifar": ["resnet9", "resnet20", "resnet56"],
    "sprint_net": ["sprint_net"],
    "unet": ["unet"],
    "vit": [f"vit_{size}_patch16" for size in ("tiny", "small", "base")],
}


def _caller_has_other_models() -> bool:
    elsewhere = [entry for entry in sys.path if pathlib.Path(entry).resolve() != _ROOT]
    loaded = sys.modules.get("models")
    spec = loaded.__spec__ if loaded else importlib.machinery.PathFinder.find_spec("models", elsewhere)
    return spec is not None and pathlib.Path(spec.origin or "").resolve().parent != _ROOT / "models"


def _take_out_models() -> dict[str, typing.Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "models"}


def _entry(family: str, name: str) -> collections.abc.Callable[..., typing.Any]:
    def build(*args: typing.Any, **kwargs: typing.Any) -> typing.Any:
        # Many projects have a `models` of their own. It steps aside for this call, and is then theirs again.
        theirs = _take_out_models() if _caller_has_other_models() else None
        try:
            return getattr(importlib.import_module(f"models.{family}"), name)(*args, **kwargs)
        finally:
            if theirs is not None:
                _take_out_models()
                sys.modules.update(theirs)

    build.__doc__ = f"models.{family}.{name}, with its arguments. `pretrained` is a hub name, a folder or a run."
    return build


globals().update({name: _entry(family, name) for family, names in _FAMILIES.items() for name in names})
