"""The path that a GPU takes. On a CPU it runs as it is, and on torch's meta device, which fails on any host sync."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from test_fast_loading import photo
from torchvision import io

from data import device_pictures
from data.device_pictures import DeviceDecoded, Resident
from data.pictures import Framing, Pictures
from vivace import Request, loader
from vivace.algorithms import Plan, RandAugment
from vivace.machine import Machine

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SHIFT = Framing(image_size=24, eval_resize=24, train_size=24, crop="shift", shift=3)


def in_memory(framing):
    return Pictures(np.random.default_rng(0).integers(0, 256, (10, 24, 24, 3), np.uint8), np.arange(10), framing)


def on_disk(framing):
    turned = Image.Exif()
    turned[274] = 6
    odd = [{"progressive": True}, {"mode": "CMYK"}, {"exif": turned}, {"mode": "L"}]
    for number in range(10):
        options = odd[number] if number < len(odd) else {}
        Path(f"{number}.jpg").write_bytes(photo(40 + number, 36, subsampling=0, quality=95, **options))
    Image.open("9.jpg").save("9.jpg", "PNG")
    return Pictures(np.array([b"%d.jpg" % number for number in range(10)]), np.arange(10), framing)


def requests(train=True, size=None):
    parts = [np.array([0, 1]), np.array([9, 4, 2, 7, 3, 5]), np.array([8, 6])]
    return [Request(part, Plan(size=size), train, 3, epoch) for epoch in range(2) for part in parts]


def largest_difference(source, asked, device, workers, monkeypatch):
    monkeypatch.setattr(loader, "overlaps", lambda device: True)
    batches = list(loader.fetch_all(source, iter(asked), workers, Machine(torch.device(device))))
    gaps = []
    for request, found in zip(asked, batches, strict=True):
        expected, inputs = source.fetch(request), found["inputs"]
        assert (found.keys(), inputs.dtype, inputs.device.type) == (expected.keys(), torch.uint8, device)
        assert inputs.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(found["targets"].cpu(), expected["targets"])
        gaps.append((inputs.cpu().float() - expected["inputs"]).abs().mean((1, 2, 3)).max().item())
    return max(gaps)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", [in_memory, on_disk])
@pytest.mark.parametrize(("train", "size"), [(True, None), (True, 16), (False, None)])
def test_a_split_on_the_device_gives_the_cpus_batches(device, make, train, size, monkeypatch):
    source = make(replace(SHIFT, alternate_flips=bool(size), plain_epochs=1))
    assert largest_difference(source, requests(train, size), device, 0, monkeypatch) <= (0.5 if size else 0)
    assert [type(placed) for placed in source.resident.values()] == [Resident]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("workers", "interpolation"), [(0, "bilinear"), (1, "bicubic")])
def test_jpegs_decoded_on_the_device_give_the_cpus_batches(device, workers, interpolation, monkeypatch):
    monkeypatch.setenv("VIVACE_DECODE", "device")
    monkeypatch.setattr(device_pictures, "DECODED_AT_ONCE", 4)
    decoded, decode = [], io.decode_jpeg
    monkeypatch.setattr(io, "decode_jpeg", lambda files, *how: (decode(files, *how), decoded.extend(files))[0])
    source = on_disk(Framing(train_size=20, interpolation=interpolation, plain_epochs=1))
    assert largest_difference(source, requests(), device, workers, monkeypatch) < 3
    assert len(decoded) == 2 * 6  # all but the progressive, CMYK, turned and PNG ones


def test_the_cpu_takes_over_where_the_devices_decoder_fails(monkeypatch):
    def fail(*_):
        raise RuntimeError("nvjpeg")

    monkeypatch.setenv("VIVACE_DECODE", "device")
    monkeypatch.setattr(io, "decode_jpeg", fail)
    with pytest.warns(UserWarning, match="so the CPU did"):
        assert largest_difference(on_disk(Framing(train_size=20)), requests(), "cpu", 0, monkeypatch) < 3


def test_what_is_too_large_or_has_sample_hooks_stays_with_the_cpu(monkeypatch):
    machine, request, source = Machine(torch.device("cpu")), requests()[0], in_memory(SHIFT)
    assert source.placed(machine, request._replace(algorithms=(RandAugment(),))) is source
    monkeypatch.setattr(device_pictures, "RESIDENT_SHARE", 1e-9)
    assert source.placed(machine, request) is source
    monkeypatch.setenv("VIVACE_DECODE", "cpu")
    source = on_disk(Framing())
    assert source.placed(machine, request) is source


def test_no_value_is_read_back_from_the_device(monkeypatch):
    def decode(files, device):
        return [torch.empty(3, 64, 64, dtype=torch.uint8, device=device) for _ in files]

    meta, request = torch.device("meta"), requests(size=16)[1]
    monkeypatch.setattr(device_pictures, "decode_jpegs", decode)
    for placed in (Resident(in_memory(SHIFT), True, meta), DeviceDecoded(on_disk(Framing()))):
        inputs = in_memory(SHIFT).finish(placed.arrive(loader.to_device(placed.fetch(request), meta)))["inputs"]
        assert (inputs.shape, inputs.device) == ((6, 3, 16, 16), meta)


@pytest.mark.gpu
def test_a_resident_split_never_makes_the_host_wait():
    source = in_memory(SHIFT)
    batches = loader.fetch_all(source, requests(size=16), 0, Machine(torch.device("cuda")))
    source.finish(next(batches))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len([source.finish(batch) for batch in batches]) == 5
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_batch_outlasts_the_later_ones_while_a_slow_step_reads_it():
    source, asked, found = in_memory(SHIFT), requests() * 5, []
    for batch in loader.fetch_all(source, asked, 0, Machine(torch.device("cuda"))):
        torch.cuda._sleep(10_000_000)
        found.append(batch["inputs"].clone())
    assert all(torch.equal(got.cpu(), source.fetch(r)["inputs"]) for got, r in zip(found, asked, strict=True))
