"""Which recipes each card covers, and the data and the sample for which their networks are counted."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import nn

from models import bert, char_rnn, gpt2, sprint_lm

Info = dict[str, Any]
PROPOSALS = 1000  # the boxes that Faster R-CNN's second stage looks at


class Entry(NamedTuple):
    recipe: str
    data: str  # what stands after --data in the card's commands
    info: Callable[[Any], Info]  # from the recipe to what the published data would tell it
    forward: Callable[[nn.Module, Any, Info], str]  # passes one sample through the network, and describes the sample
    sizes: tuple[str, ...] = ()  # flags that give other sizes of the network


def classes(count: int, **more: Any) -> Callable[[Any], Info]:
    return lambda recipe: {"classes": list(map(str, range(count))), **more}


def gpt2_info(recipe: Any) -> Info:
    config = gpt2.SIZES[recipe.size]
    return {"gpt2": asdict(config), "context": config.context} | sprint_info(recipe, config, causal=True)


def sprint_info(recipe: Any, size: Any, causal: bool) -> Info:
    config = sprint_lm.sprint_config(size.layers, size.width, size.vocab_size, causal)
    return {"sprint": asdict(config)} if getattr(recipe, "sprint", False) else {}


def lstm_info(recipe: Any) -> Info:
    layers, width = char_rnn.SIZES[recipe.size]
    # An LSTM does the same work for every token.
    return {"layers": layers, "width": width, "tokenizer": recipe.make_tokenizer().info(), "context": 1}


def bert_info(recipe: Any) -> Info:
    config = bert.Config.sized(recipe.size)
    multiple = getattr(recipe, "pad_vocabulary", 1)
    padded = {"vocab_size": config.vocab_size + -config.vocab_size % multiple}
    info = {"bert": asdict(config) | padded, "classes": ["0", "1"], "context": recipe.max_length}
    return info | sprint_info(recipe, config, causal=False)


def picture(model: nn.Module, recipe: Any, info: Info) -> str:
    model(torch.empty(1, len(recipe.mean), recipe.image_size, recipe.image_size))
    return f"{recipe.image_size} x {recipe.image_size}"


def scene(model: nn.Module, recipe: Any, info: Info) -> str:
    model(torch.empty(1, info.get("channels", 3), *recipe.resolution))
    return "{} x {}".format(*recipe.resolution)


def two_stages(model: Any, recipe: Any, info: Info) -> str:
    """Layer by layer, since choosing the proposals needs values and the meta device has none."""
    side, heads = recipe.resolution[0], model.roi_heads
    model.rpn.head(list(model.backbone(torch.empty(1, 3, side, side)).values()))
    heads.box_predictor(heads.box_head(torch.empty(PROPOSALS, recipe.width, *heads.box_roi_pool.output_size)))
    return f"{side} x {side}, {PROPOSALS:,} proposals"


def tokens(model: nn.Module, recipe: Any, info: Info) -> str:
    # Real ids, since BERT picks the tokens that it works on by their values.
    with torch.device("cpu"):
        ids = torch.zeros(1, info["context"], dtype=torch.long)
    model(ids if hasattr(model, "pooler") else ids.to("meta"))
    return f"{info['context']:,} token" + "s" * (info["context"] > 1)


def flags(flag: str, *values: str) -> tuple[str, ...]:
    return tuple(f"{flag} {value}" for value in values)


RESNETS = flags("--model", "resnet18", "resnet34", "resnet101", "resnet152")
EFFICIENTNETS = flags("--model", *(f"efficientnet_b{scale}" for scale in range(1, 8)))
VITS = flags("--model", "vit_tiny_patch16", "vit_base_patch16")
CARDS = {
    "resnet": [Entry("resnet50_imagenet", "imagenet", classes(1000), picture, RESNETS)],
    "resnet_cifar": [Entry(f"resnet{depth}_cifar10", "cifar10", classes(10), picture) for depth in (20, 56, 9)],
    "efficientnet": [Entry("efficientnet_b0_imagenet", "imagenet", classes(1000), picture, EFFICIENTNETS)],
    "vit": [Entry("vit_s16_imagenet", "imagenet", classes(1000), picture, VITS)],
    "convnet": [Entry("convnet_mnist", "mnist", classes(10), picture)],
    "unet": [Entry("unet_brats", "Task01_BrainTumour", classes(4, channels=4), scene)],
    "deeplab": [Entry("deeplabv3_ade20k", "ADEChallengeData2016", classes(150), scene)],
    "detection": [Entry("detection_coco", "coco", classes(80), two_stages)],
    "bert": [
        Entry("bert_c4", "allenai/c4:en", bert_info, tokens),
        Entry("bert_glue", "glue/MRPC", bert_info, tokens),
    ],
    "gpt2": [
        Entry("gpt2_openwebtext", "Skylion007/openwebtext", gpt2_info, tokens, flags("--size", "nano", "52m", "83m"))
    ],
    "char_rnn": [Entry("char_rnn_shakespeare", "tinyshakespeare", lstm_info, tokens, flags("--size", "small", "base"))],
}
