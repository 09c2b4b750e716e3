"""Serving an image classifier."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from data import decode
from data.pictures import Pictures
from recipes._images import ImageRecipe
from recipes._serve_pictures import DECODING, OPENING, batches, find_files, readable
from vivace.machine import Machine
from vivace.serving.query import Query
from vivace.serving.server import Feed, Network, Row, Server, likeliest
from vivace.source import Batch

# As many pixels in a batch as keep a CPU's activations near its cache, or a GPU busy.
PIXELS_AT_ONCE = {"cpu": 16 * 224**2, "cuda": 128 * 224**2}
GRAPH_USAGE = f"""{OPENING}
steps = about["preprocessing"]
width, height = (side * steps["resize"] // min(photo.size) for side in photo.size)
photo = photo.resize((width, height), Image.Resampling[steps["interpolation"].upper()])
left, top = (round((side - steps["crop"]) / 2) for side in photo.size)
pixels = np.asarray(photo.crop((left, top, left + steps["crop"], top + steps["crop"]))) / 255
pixels = pixels.mean(2, keepdims=True) if len(steps["mean"]) == 1 else pixels
pixels = ((pixels - steps["mean"]) / steps["std"]).transpose(2, 0, 1).astype(np.float32)
(logits,) = run(pixel_values=pixels[None])
print(about["classes"][logits.argmax()])
"""
TIMM_USAGE = """
import timm
from PIL import Image, ImageOps

photo = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("MODE")
model = timm.create_model("local-dir:.", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
logits = model(transform(photo)[None])
print(model.pretrained_cfg["label_names"][logits.argmax()])
"""


class ImageServer(Server):
    recipe: ImageRecipe
    task = "image-classification"

    def predict(self, model: nn.Module, inputs: Sequence[Any], query: Query, machine: Machine) -> Iterator[Row]:
        paths = find_files(inputs, decode.SUFFIXES, "pictures")
        paths = list(filter(readable(paths, query).__contains__, paths))
        source = Pictures(np.array(list(map(os.fsencode, paths))), np.zeros(len(paths)), self.recipe.framing())
        room = PIXELS_AT_ONCE.get(machine.device.type, PIXELS_AT_ONCE["cpu"]) // self.recipe.image_size**2
        names = iter(paths)
        for batch in batches(source, query.batch_size or min(256, max(1, room)), machine):
            for row in likeliest(model(batch["inputs"]), self.info["classes"], query.top):
                yield {"input": next(names), **row}

    def example(self, model: nn.Module, count: int) -> Feed:
        side = self.recipe.image_size
        return {"pixel_values": torch.randn(count, len(self.recipe.mean), side, side)}

    def feed(self, batch: Batch) -> Feed:
        return {"pixel_values": batch["inputs"]}

    def describe(self) -> dict[str, Any]:
        recipe = self.recipe
        preprocessing = {
            "steps": f"{DECODING} Resize the shorter side to `resize`, with antialiasing. Keep the centre square of "
            f"side `crop`. {'Average the three channels. ' * (len(recipe.mean) == 1)}Divide by 255, subtract `mean` "
            "and divide by `std`.",
            "resize": recipe.eval_resize,
            "interpolation": recipe.interpolation,
            "crop": recipe.image_size,
            "mean": recipe.mean,
            "std": recipe.std,
        }
        return super().describe() | {"preprocessing": preprocessing}

    def usage(self, format: str) -> str:
        return (
            TIMM_USAGE.replace("MODE", "RGB" if len(self.recipe.mean) == 3 else "L")
            if format == "timm"
            else GRAPH_USAGE
        )

    def save_stock(self, model: nn.Module, library: str, folder: Path) -> Network:
        if library != "timm":
            return super().save_stock(model, library, folder)
        from recipes._serve_timm import save_timm

        return save_timm(self.recipe, model, self.info["classes"], folder)
