"""An image classifier as a folder that timm loads."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from models import efficientnet, resnet, vit
from recipes import _timm
from recipes._images import ImageRecipe
from vivace.errors import VivaceError, check, require

OTHER_FORMATS = "Export it with --format onnx or --format torch."
RESNET_STEM = 64


def architecture(recipe: ImageRecipe, model: Any) -> tuple[str, dict[str, Any]]:
    """timm's name for the network, and the arguments that give it our shapes."""
    if hasattr(model, "build_again"):
        return recipe.model.removeprefix(_timm.PREFIX), dict(model.build_again.keywords)
    if isinstance(model, resnet.ResNet):
        width = recipe.width or RESNET_STEM
        check(width <= RESNET_STEM, f"timm's ResNets cannot be wider than --width {RESNET_STEM}. {OTHER_FORMATS}")
        # timm's stem has one width. A narrower one, and the stage that it feeds, get channels that stay zero.
        return recipe.model, {"channels": [RESNET_STEM, 2 * width, 4 * width, 8 * width]} if width < RESNET_STEM else {}
    if isinstance(model, efficientnet.EfficientNet):
        check(recipe.width in (None, 32), f"timm's EfficientNets have no --width {recipe.width}. {OTHER_FORMATS}")
        return recipe.model, {}
    if isinstance(model, vit.ViT):
        patch, side = model.patch_embed.patch_size, recipe.image_size
        shape = {"img_size": side, "patch_size": patch, "embed_dim": model.head.in_features, "num_heads": model.heads}
        return f"{recipe.model}_224", shape | (
            {"dynamic_img_size": True, "dynamic_img_pad": True, "img_size": model.side * patch} if side % patch else {}
        )
    raise VivaceError(f"timm has no network like {recipe.model}. {OTHER_FORMATS}")


def fitted(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Our values in tensors of their shapes, with zeros in what is left over."""
    state = {}
    for key, value in theirs.items():
        state[key] = value.new_full(value.shape, int(key.endswith("running_var")))
        state[key][tuple(map(slice, ours[key].shape))] = ours[key]
    return state


def save_timm(recipe: ImageRecipe, model: nn.Module, classes: Sequence[str], folder: Path) -> nn.Module:
    timm = require("timm", "timm")
    name, arguments = architecture(recipe, model)
    stock = timm.create_model(name, num_classes=len(classes), **arguments)
    state = fitted(model.state_dict(), stock.state_dict())
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    kept = ("first_conv", "classifier", "fixed_input_size")
    settings = {key: value for key, value in stock.pretrained_cfg.items() if key in kept} | {
        "input_size": (len(recipe.mean), recipe.image_size, recipe.image_size),
        "interpolation": recipe.interpolation,
        # A hair less, since timm rounds the size that it works out from this down.
        "crop_pct": recipe.image_size / recipe.eval_resize - 1e-9,
        "crop_mode": "center",
        "mean": recipe.mean,
        "std": recipe.std,
    }
    config = {"architecture": name, "num_classes": len(classes), "label_names": list(classes)}
    config |= {"model_args": arguments, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
