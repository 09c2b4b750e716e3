"""What all recipes for image classification share. Heavy imports wait in the methods, so --help is quick."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

from vivace import settings
from vivace.errors import VivaceError, check, unknown
from vivace.recipe import Builtin, Change, Info, Recipe

if TYPE_CHECKING:
    from torch import nn

    from data.pictures import Framing
    from vivace import Data, Server, Task


@dataclass(frozen=True, kw_only=True)
class ImageRecipe(Recipe):
    model: str = "resnet50"
    """The network, by its name in `models` or in timm. Where both have the name, timm's is timm/NAME."""
    width: int | None = None
    """The network's base width, to make a smaller or larger one."""
    dropout: float | None = None
    """For EfficientNet, ViT and timm's networks. By default, the network's own."""
    drop_path: float | None = None
    """How often the last residual branch is dropped, in EfficientNet and timm's networks."""
    patch_size: int | None = None
    """The side of a ViT's patches. Small pictures want less than the usual 16."""
    norm_eps: float | None = None
    """The epsilon of a ViT's LayerNorm."""
    init: Literal["kaiming", "model"] = "model"
    """kaiming: Kaiming-normal weights and uniform BatchNorm gains. model: the network's own initialisers."""
    head_only: bool = False
    """Train the last layer alone, on --pretrained weights."""
    head_lr_factor: float = 1.0
    """The last layer learns at this multiple of --lr. Under Muon it learns at adamw_lr instead."""
    loss: Literal["ce", "bce"] = "ce"
    """Cross-entropy, or binary cross-entropy for each class."""
    class_weights: tuple[str, ...] = ()
    """`balanced` weighs each class by how rare it is. Or give pairs such as cat=3 dog=0.5; other classes weigh 1."""
    image_size: int = 224
    """The side of the pictures that the network is scored on. The other sizes follow it."""
    eval_resize: int = 256
    """For scoring, the shorter side is resized to this, and the centre is cropped."""
    train_size: int = 224
    """The side of the training pictures."""
    crop: Literal["area", "shift"] = "area"
    """Train on a random part of each picture, or on all of it moved by a few pixels."""
    min_area: float = 0.08
    """The smallest random part, as a share of the picture."""
    shift: int = 4
    """The largest move, in pixels."""
    plain_epochs: int = 0
    """The first epochs move no picture, and crop at least 80% of it: nothing has been seen often enough to overfit."""
    flip: bool = True
    """Mirror half of the training pictures. Turn it off where left and right matter."""
    alternate_flips: bool = False
    """Mirror each picture in every second epoch, and not at random (Jordan 2024)."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    holdout: float | None = None
    """Validate on this share of the training data, even if there is a validation split. Use it for tuning."""
    skip_broken: bool = False
    """Leave out files that cannot be read or have no label, and report them."""

    # Pretrained ResNets lose their features at a higher rate. docs/benchmarks.md has the trials.
    finetune_lr_factor = 0.06
    finetune_leaves_out = ("blurpool",)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("image_size", "eval_resize", "train_size", "width", "patch_size"):
            value = getattr(self, name)
            check(
                value is None or 1 <= value <= 8192, f"--{name.replace('_', '-')} must be from 1 to 8192, not {value}."
            )
        for name in ("dropout", "drop_path", "norm_eps"):
            check(0 <= (getattr(self, name) or 0) < 1, f"--{name.replace('_', '-')} must be at least 0 and below 1.")
        check(0 < self.min_area <= 1, f"--min-area must be above 0 and at most 1, not {self.min_area}.")
        check(0 < self.head_lr_factor < math.inf, f"--head-lr-factor must be above zero, not {self.head_lr_factor}.")
        check(self.shift >= 0, f"--shift must not be below zero; got {self.shift}.")
        check(self.holdout is None or 0 < self.holdout < 1, f"--holdout must be between 0 and 1, not {self.holdout}.")

    def framing(self) -> Framing:
        from data.pictures import Framing

        check(self.eval_resize >= self.image_size, f"--eval-resize must be at least --image-size ({self.image_size}).")
        check(
            len(self.mean) == len(self.std) in (1, 3) and min(self.std) > 0,
            "--mean and --std take three numbers each, and std's must be above zero.",
        )
        return Framing(**{field.name: getattr(self, field.name) for field in fields(Framing)})

    def load_data(self, source: str | Builtin, trained: Info | None = None) -> Data:
        from data.images import load_images

        return load_images(source, self.framing(), trained, self.holdout, self.skip_broken)

    def make_model(self, info: Info) -> nn.Module:
        from torch import nn

        from recipes import _networks

        count = len(info["classes"])
        options = {name: getattr(self, name) for name in ("width", "dropout", "drop_path", "patch_size", "norm_eps")}
        model = _networks.build(self.model, count, self.image_size, len(self.mean), **options)
        head = nn.ModuleList(_networks.heads_of(model).values())
        if self.pretrained:
            # A new head that starts at zero sends no noise into the pretrained layers.
            for parameter in head.parameters():
                nn.init.zeros_(parameter)
        elif self.init == "kaiming":
            _networks.kaiming_and_uniform_norms(model)
        if self.loss == "bce":
            for bias in (parameter for parameter in head.parameters() if parameter.ndim == 1):
                nn.init.constant_(bias, -math.log(count))
        return model

    def freeze(self, model: nn.Module) -> None:
        from recipes import _networks

        if self.head_only:
            check(self.pretrained, "--head-only would train on random features. Give --pretrained too.")
            model.requires_grad_(False)
            for head in _networks.heads_of(model).values():
                head.requires_grad_(True)

    def lr_factors(self, model: nn.Module) -> Mapping[nn.Parameter, float]:
        from recipes import _networks

        heads = _networks.heads_of(model).values() if self.head_lr_factor != 1 else ()
        return {parameter: self.head_lr_factor for head in heads for parameter in head.parameters()}

    def load_pretrained(self, model: nn.Module, info: Info) -> None:
        from recipes import _pretrained

        assert self.pretrained
        _pretrained.load(model, self.pretrained, info["classes"])

    def pretrained_info(self) -> Info:
        from recipes import _pretrained

        assert self.pretrained
        return {"classes": _pretrained.classes_to_score(self.pretrained)}

    def make_task(self, info: Info) -> Task:
        from vivace.tasks import Classification

        return Classification(info["classes"], self.loss, self.weight_of_each_class(info))

    def make_server(self, info: Info) -> Server:
        from recipes._serve_images import ImageServer

        return ImageServer(self, info)

    def weight_of_each_class(self, info: Info) -> list[float] | None:
        if [text.lower() for text in self.class_weights] == ["balanced"]:
            return [sum(info["counts"]) / len(info["counts"]) / max(1, count) for count in info["counts"]]
        weights = dict.fromkeys(info["classes"], 1.0)
        for pair in self.class_weights:
            name, _, number = pair.rpartition("=")
            if not name or not number.replace(".", "", 1).isdecimal():
                raise VivaceError(f"--class-weights takes `balanced`, or pairs such as cat=2.5, not {pair!r}.")
            if name not in weights:
                raise unknown("class", name, weights)
            weights[name] = float(number)
        return list(weights.values()) if self.class_weights else None

    def enough_steps(self, batch_size: int) -> int:
        # Muon's update takes as long for any batch, and below 64 it costs more than the added steps gain.
        return 100 if self.optimizer == "muon" and batch_size <= 64 else super().enough_steps(batch_size)

    def is_pinned(self, name: str) -> bool:
        """Whether the user left a setting alone."""
        origin = self.origin
        return bool(origin and name not in origin.given and settings.plain(self)[name] == origin.pinned.get(name))

    def network(self) -> str:
        """The model's name, once it has followed --pretrained."""
        from recipes import _pretrained

        follows = self.pretrained and self.is_pinned("model")
        return _pretrained.settings_of(self.pretrained or "").get("model", self.model) if follows else self.model

    def shrink(self, builtin: Builtin) -> Mapping[str, Any]:
        from recipes import _networks

        size = _networks.usual_size(self.network(), _networks.SMALL)
        if builtin is Builtin.SMOKE:
            narrow = {"width": 8} if self.model in _networks.FAMILIES and not self.pretrained else {}
            return {"duration": "4ba", "batch_size": 16, "image_size": size, **narrow}
        size = size if self.is_pinned("image_size") else self.image_size
        # Digits are neither mirrored nor cropped to a corner.
        sizes = dict.fromkeys(("image_size", "train_size", "eval_resize"), size)
        deep = {"duration": "10ep", "width": 16} if self.model == "resnet50" and not self.pretrained else {}
        return {"duration": "4ep", **deep, **sizes, "flip": False, "min_area": 0.9, "shift": 2}

    def adapt(self, source: str | Builtin | None) -> Iterator[Change]:
        from recipes import _networks, _pretrained

        pinned, model, size = self.origin.pinned if self.origin else {}, self.network(), self.image_size
        if _networks.FAMILIES.get(model) != _networks.FAMILIES.get(pinned.get("model", model)):
            if not _networks.FAMILIES.get(model, "").startswith("models.resnet"):
                yield Change("init", "model", "the network's own")
            for name in ("dropout", "drop_path"):
                yield Change(name, None, "the network's own")
        if self.is_pinned("image_size"):
            size = _networks.usual_size(model, size)
            yield Change("image_size", size, "the network's own")
        if size != pinned.get("image_size", size):
            for name in ("train_size", "eval_resize"):
                yield Change(name, round(pinned[name] * size / pinned["image_size"]), "in proportion to the image size")
        if self.pretrained:
            factor = 50.0 if self.optimizer.lower().startswith("sgd") else 10.0
            yield Change("head_lr_factor", factor, "a new head has more to learn than pretrained layers")
            for name, value in _pretrained.settings_of(self.pretrained).items():
                yield Change(name, value, "as the pretrained weights have it")
            if resize := _pretrained.scoring_resize(self.pretrained, size):
                yield Change("eval_resize", resize, "as the pretrained weights have it")
