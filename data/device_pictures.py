"""Pictures that are decoded and augmented on the device. They match the CPU's to within rounding.

Nothing here names CUDA, so the same code is tested on a CPU.
"""

import os
import warnings
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import decode
from data.framing import random_box
from data.records import encoded
from vivace.errors import check
from vivace.machine import Machine
from vivace.source import Batch, Request, Source

if TYPE_CHECKING:
    from data.pictures import Pictures

RESIDENT_SHARE = 1 / 16  # of the device's memory, for each split
MOST_RESIDENT_FILES = 20_000  # each process decodes them all before its first step
ENOUGH_CORES = 12  # for one device. With these, workers decode faster than a ResNet-50 trains.
LARGEST_PICTURE = 1 << 20  # pixels. The CPU can shrink a larger one while decoding it, and the device cannot.
LARGEST_SHRINKAGE = 32  # torch's GPU kernel for antialiasing has a limit
DECODED_AT_ONCE = 64


def resized(pictures: Tensor, size: int, mode: str) -> Tensor:
    """As floats, which is all that a GPU resizes."""
    return F.interpolate(pictures.float(), (size, size), mode=mode, antialias=True)


def as_bytes(pictures: Tensor) -> Tensor:
    return pictures.round_().clamp_(0, 255).to(torch.uint8, memory_format=torch.channels_last)


class Resident(Source):
    """The whole split lies on the device. A batch is a few numbers a picture, and one look-up."""

    wants_workers = False

    def __init__(self, source: "Pictures", train: bool, device: torch.device) -> None:
        framing = self.framing = source.framing
        self.targets, self.margin = source.targets, framing.shift * train
        shorter, self.side = (framing.train_size,) * 2 if train else (framing.eval_resize, framing.image_size)
        padded, inside = self.side + 2 * self.margin, slice(self.margin, self.margin + self.side)
        self.pixels = torch.zeros((len(source), padded, padded, 3), dtype=torch.uint8, device=device)
        for part in source.eval_batches(max(1, (1 << 23) // self.side**2)):
            centres = torch.from_numpy(source.centres(part, shorter, self.side))
            self.pixels[part[0] : part[-1] + 1, inside, inside] = centres.to(device)

    def fetch(self, request: Request) -> Batch:
        places = np.zeros((4, len(request.indices)), np.int64)
        places[0] = request.indices
        if request.train:
            places[1], _, moves = self.framing.choose(request)
            places[2:] = moves.T
        targets = torch.from_numpy(self.targets[request.indices])
        return {"places": torch.from_numpy(places), "size": self.framing.size_for(request), "targets": targets}

    def arrive(self, batch: Batch) -> Batch:
        index, mirrored, left, top = batch["places"][:, :, None, None]
        along = torch.arange(self.side, device=index.device)
        columns = left + torch.where(mirrored > 0, self.side - 1 - along, along)
        inputs = self.pixels[index, top + along[:, None], columns].permute(0, 3, 1, 2)
        if batch["size"] != self.side:
            inputs = as_bytes(resized(inputs, batch["size"], self.framing.interpolation))
        return {"inputs": inputs, "targets": batch["targets"]}


class Files(NamedTuple):
    """What stays on the host: the decoder reads from there, and the crops are known without asking the device."""

    content: Tensor
    rows: np.ndarray  # for each picture: its bytes (0 if the CPU has cropped it), left, top, width, height, mirrored


def decode_jpegs(files: list[Tensor], device: torch.device) -> list[Tensor]:
    from torchvision import io

    if device.type != "cpu":
        # nvJPEG writes from a stream of its own, into memory that the loader's stream may still be reading.
        torch.accelerator.current_stream(device).synchronize()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deprecated")
            return io.decode_jpeg(files, io.ImageReadMode.RGB, device)
    except RuntimeError as error:  # one odd file must not end a long run
        warnings.warn(f"The device could not decode some JPEGs, so the CPU did ({error}).", stacklevel=1)
        pixels = (decode.Encoded(file.numpy().tobytes(), "A picture").pixels() for file in files)
        return [torch.from_numpy(picture).to(device).permute(2, 0, 1) for picture in pixels]


class DeviceDecoded(Source):
    """Random parts for training. Workers only read the files, and crop those that are not ordinary JPEGs."""

    def __init__(self, source: "Pictures") -> None:
        self.source, self.framing = source, source.framing

    def fetch(self, request: Request) -> Batch:
        source, size, indices = self.source, self.framing.size_for(request), request.indices.tolist()
        flips, draws = (column.tolist() for column in self.framing.choose(request)[:2])
        rows, content, others = np.zeros((len(indices), 6), np.int64), bytearray(1), []
        min_area = self.framing.min_area_for(request)
        for row, index, draw, mirrored in zip(rows, indices, draws, flips, strict=True):
            image = encoded(source.pictures, index)
            box = random_box(image.width, image.height, min_area, draw)
            is_small = image.width * image.height <= LARGEST_PICTURE and max(box[2:]) <= LARGEST_SHRINKAGE * size
            if image.header and image.header.height_at and is_small:
                row[:] = len(image.content), *box, mirrored
                content += image.content
            else:
                others.append(source.random_part(index, draw, mirrored, size, min_area))
        return {
            "files": Files(torch.frombuffer(content, dtype=torch.uint8)[1:], rows),  # torch refuses an empty buffer
            "others": torch.from_numpy(np.array(others, np.uint8).reshape(-1, size, size, 3)),
            "targets": torch.from_numpy(source.targets[request.indices]),
        }

    def arrive(self, batch: Batch) -> Batch:
        (content, rows), others = batch["files"], batch["others"].permute(0, 3, 1, 2)
        files, size, cropped = content.split(rows[:, 0].tolist()), others.shape[-1], iter(others.split(1))
        chunks = []
        for start in range(0, len(rows), DECODED_AT_ONCE):
            some = [file for file in files[start : start + DECODED_AT_ONCE] if len(file)]
            decoded, parts = iter(decode_jpegs(some, others.device) if some else ()), []
            for length, left, top, w, h, mirrored in rows[start : start + DECODED_AT_ONCE].tolist():
                if length:
                    part = resized(
                        next(decoded)[None, :, top : top + h, left : left + w], size, self.framing.interpolation
                    )
                    parts.append(part.flip(3) if mirrored else part)
                else:
                    parts.append(next(cropped).float())
            chunks.append(as_bytes(torch.cat(parts)))
        return {"inputs": torch.cat(chunks), "targets": batch["targets"]}


def decodes_on_device(machine: Machine) -> bool:
    from torchvision import io

    where = os.environ.get("VIVACE_DECODE", "").lower()
    check(where in ("", "cpu", "device"), f"VIVACE_DECODE must be cpu or device, not {where}.")
    return hasattr(io, "decode_jpeg") and (where == "device" if where else machine.cores < ENOUGH_CORES)


def placed(source: "Pictures", machine: Machine, request: Request) -> Source:
    framing, are_files = source.framing, source.pictures.ndim == 1
    if request.algorithms:  # their `sample` hooks need each picture on the CPU
        return source
    if request.train and framing.crop == "area":
        is_near = not getattr(getattr(source.pictures, "container", None), "readers", 0)
        return DeviceDecoded(source) if are_files and is_near and decodes_on_device(machine) else source
    side = framing.train_size + 2 * framing.shift if request.train else framing.image_size
    if len(source) * 3 * side**2 > RESIDENT_SHARE * machine.memory or (are_files and len(source) > MOST_RESIDENT_FILES):
        return source
    if (key := (machine.device, request.train)) not in source.resident:
        source.resident[key] = Resident(source, request.train, machine.device)
    return source.resident[key]
