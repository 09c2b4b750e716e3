import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.stats import ks_2samp
from torchvision.transforms import v2
from toys import picture

from data import decode
from data.framing import DRAWS, Framing, random_box
from data.pictures import Pictures
from vivace import Request
from vivace.algorithms import Plan
from vivace.randomness import uniform


def read(path):
    with decode.opened(path) as image:
        return decode.pixels(image)


@pytest.mark.parametrize("name", ["turned.png", "turned.tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_turned_as_pillow_turns_it(name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    expected = ImageOps.exif_transpose(Image.open(picture(name, exif=exif)))
    assert np.array_equal(read(name).permute(1, 2, 0), np.array(expected))
    with decode.opened(name) as image:
        assert decode.upright_size(image) == expected.size


def fetch(path, framing, train=False, epoch=0, size=None):
    source = Pictures(np.array([os.fsencode(path)]), np.zeros(1), framing)
    return source.fetch(Request(np.arange(1), Plan(size), train, 0, epoch))["inputs"][0]


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (255, 0, 0, 255), "PNG", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("L", 128, "JPEG", (128, 128, 128)),
        ("I;16", 128 << 8, "PNG", (128, 128, 128)),
        ("P", (255, 0, 0), "GIF", (255, 0, 0)),
    ],
)
def test_any_colour_mode_becomes_rgb(mode, colour, kind, expected):
    Image.new(mode, (10, 6), colour).save("photo.JPEG", kind)
    pixels = read("photo.JPEG")
    assert (pixels.shape, pixels.dtype) == ((3, 6, 10), torch.uint8)
    assert pixels[:, 3, 3].tolist() == pytest.approx(expected, abs=3)


def test_the_exif_orientation_is_applied():
    image, exif = Image.new("RGB", (40, 20)), Image.Exif()
    image.paste("white", (0, 0, 8, 8))
    exif[274] = 6
    image.save("turned.jpg", exif=exif)
    pixels = read("turned.jpg")
    assert pixels.shape == (3, 40, 20)
    assert pixels[0, 2, -2] > 240 and pixels[0, 2, 2] < 15


def test_a_turned_photo_is_cropped_as_its_upright_copy_is():
    ramp = np.add.outer(np.arange(480) // 4, np.arange(320) // 3).astype(np.uint8)
    upright, exif = Image.fromarray(ramp), Image.Exif()
    exif[274] = 6
    upright.save("upright.png")
    upright.rotate(90, expand=True).save("turned.jpg", exif=exif, quality=95)
    for epoch in range(6):
        first, second = (
            fetch(path, Framing(train_size=24), True, epoch).int() for path in ("upright.png", "turned.jpg")
        )
        assert (first - second).abs().max() <= 6


@pytest.mark.parametrize("crop", ["area", "shift"])
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("name", ["stripes.png", "stripes.jpg"])
def test_shrinking_is_antialiased(crop, train, name):
    Image.fromarray(np.tile(np.array([0, 255], np.uint8), (96, 48))).save(name, quality=100)
    framing = Framing(image_size=32, eval_resize=32, train_size=32, crop=crop, min_area=1.0, shift=0)
    assert (fetch(name, framing, train)[:, 2:-2, 2:-2].int() - 128).abs().max() <= 16


@pytest.mark.parametrize("size", [(75, 50), (41, 90)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_scoring_sees_what_torchvision_would_show(size, interpolation):
    path = picture("photo.png", size=size)
    framing = Framing(image_size=32, eval_resize=37, interpolation=interpolation)
    steps = [v2.Resize(37, v2.InterpolationMode(interpolation)), v2.CenterCrop(32), v2.ToImage()]
    theirs = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(framing.mean, framing.std)])
    ours = Pictures(np.array([]), np.array([]), framing).finish({"inputs": fetch(path, framing)[None]})["inputs"][0]
    levels = (ours - theirs(Image.open(path))).abs() * 255 * 0.224
    assert levels.mean() < 0.5 and levels.max() < 8  # the two round and clip between their passes differently


def test_random_parts_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    ours = np.array([random_box(500, 300, 0.08, row) for row in uniform(0, np.arange(1500), DRAWS - 1).tolist()])
    crop = v2.RandomResizedCrop(8)
    drawn = [crop.make_params([torch.empty(3, 300, 500)]) for _ in range(1500)]
    for column, name in enumerate(("left", "top", "width", "height")):
        assert ks_2samp(ours[:, column], [box[name] for box in drawn]).pvalue > 0.005


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(0, 2**32))
def test_a_random_part_lies_inside_the_picture(width, height, seed):
    left, top, w, h = random_box(width, height, 0.08, uniform(seed, np.arange(1), DRAWS - 1)[0].tolist())
    assert 0 <= left < left + w <= width and 0 <= top < top + h <= height


def test_shifting_reaches_every_offset_and_mirrors_half():
    pixels = np.zeros((600, 9, 9, 3), np.uint8)
    pixels[:, 4, 4], pixels[:, 4, 5] = 255, 100
    source = Pictures(pixels, np.zeros(600), Framing(train_size=9, crop="shift", shift=2))
    batch = source.fetch(Request(np.arange(600), source.plan, train=True))["inputs"][:, 0]
    bright, dim = ((batch == value).nonzero()[:, 1:] for value in (255, 100))
    assert {tuple(place) for place in bright.tolist()} == {(y, x) for y in range(2, 7) for x in range(2, 7)}
    assert (dim[:, 1] < bright[:, 1]).float().mean() == pytest.approx(0.5, abs=0.07)
    assert pixels[:, 4, 5].min() == 100  # the data itself is not mirrored


@pytest.mark.parametrize(("crop", "mild"), [("shift", {"shift": 0}), ("area", {"min_area": 0.8})])
def test_plain_epochs_are_augmented_mildly_and_later_ones_as_usual(crop, mild):
    path, usual = picture("photo.jpg"), {"train_size": 16, "crop": crop}
    found = [fetch(path, Framing(**usual, plain_epochs=2), True, epoch) for epoch in range(4)]
    for epoch, batch in enumerate(found):
        assert torch.equal(batch, fetch(path, Framing(**usual, **mild), True, epoch)) == (epoch < 2)
        assert torch.equal(batch, fetch(path, Framing(**usual), True, epoch)) == (epoch >= 2)


def test_the_loader_delivers_the_planned_size_as_uint8():
    found = fetch(picture("photo.jpg"), Framing(), train=True, size=12)
    assert (found.shape, found.dtype) == ((3, 12, 12), torch.uint8)


@pytest.mark.real
def test_real_odd_images_decode(shared):
    paths = sorted(str(path) for path in (shared / "odd-images").rglob("*") if path.suffix in (".jpg", ".png"))
    pictures = {path: read(path) for path in paths}
    assert all(found.shape[0] == 3 and found.float().std() > 10 for found in pictures.values())
    first, *others = (found.float() for path, found in pictures.items() if path.endswith(".jpg"))
    assert others and all((first - other).abs().mean() < 8 for other in others)
