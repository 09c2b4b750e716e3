"""The short cuts in decoding and the caches: each must give what the long way gives."""

import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from toys import class_folders, picture

from data import decode, found_cache, image_folder, jpeg, layout, pictures
from data.images import load_images
from data.labelled import numbered
from data.pictures import Framing, Pictures
from vivace import Request, VivaceError
from vivace.algorithms import Plan


def photo(width, height, mode="RGB", **options):
    noise = np.random.default_rng(width).integers(0, 256, (9, 9, 3), np.uint8)
    Image.fromarray(noise).resize((width, height)).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


KINDS = [{"subsampling": n} for n in range(3)] + [{"progressive": True}, {"restart_marker_rows": 1}, {"mode": "L"}]


@given(st.integers(16, 150), st.integers(16, 150), st.sampled_from(KINDS), st.floats(0.05, 1), st.floats(0, 1))
def test_a_jpeg_decoded_down_to_a_row_has_pillows_pixels(width, height, kind, scale, share):
    content, bottom = photo(width, height, **kind), max(1, round(share * height))
    with decode.opened("photo", content) as image:
        expected = decode.pixels(image, scale).permute(1, 2, 0).numpy()
    shrink = decode.shrinkage(width, height, scale)
    rows = bottom // shrink + 1
    found = jpeg.top_rows(content, jpeg.header(content), shrink, rows, rough=False)
    assert np.array_equal(found[:rows], expected[:rows])
    assert "progressive" in kind or len(found) <= rows + 2


@given(st.integers(0, 700), st.binary(max_size=4))
def test_a_garbled_jpeg_gives_pixels_or_names_itself(at, junk):
    content = photo(40, 30)
    try:
        assert decode.Encoded(content[:at] + junk + content[at + 2 :], "mine.jpg").pixels(bottom=9).shape[2] == 3
    except VivaceError as error:
        assert "mine.jpg" in str(error)


def source_of(framing, count=6):
    for number in range(count):
        Path(f"{number}.jpg").write_bytes(photo(90 + number, 120))
    return Pictures(np.array([b"%d.jpg" % number for number in range(count)]), np.zeros(count), framing)


def epochs(source, train=True):
    requests = [Request(np.arange(len(source)), Plan(size=16), train, 0, epoch) for epoch in range(12)]
    return torch.cat([source.fetch(request)["inputs"] for request in requests])


@pytest.mark.parametrize(("crop", "train"), [("area", True), ("shift", True), ("area", False)])
def test_a_small_split_is_decoded_once_and_gives_the_same_batches(crop, train, monkeypatch):
    source = source_of(Framing(image_size=16, eval_resize=20, train_size=16, crop=crop))
    with monkeypatch.context() as patch:
        patch.setattr(pictures, "KEPT_BYTES", 0)
        expected = epochs(source, train)
        assert not source.kept
    assert torch.equal(epochs(source, train), expected)
    for path in source.pictures:
        os.remove(path)
    assert torch.equal(epochs(source, train), expected)


def test_pillow_alone_gives_nearly_the_same_crops(monkeypatch):
    quick = epochs(source_of(Framing()))
    monkeypatch.setattr(jpeg, "header", lambda content: None)
    assert (epochs(source_of(Framing())).float() - quick).abs().mean() < 2.5


def test_a_file_that_is_cut_during_the_run_is_named():
    source = source_of(Framing())
    Path("3.jpg").write_bytes(Path("3.jpg").read_bytes()[:900])
    with pytest.raises(VivaceError, match=r"3\.jpg cannot be read"):
        epochs(source)


@given(st.lists(st.text("abé", max_size=2), min_size=1))
def test_labels_are_numbered_as_numpy_numbers_them(labels):
    names, places = np.unique(labels, return_inverse=True)
    found = numbered(np.array(labels))
    assert (found[0], found[1].tolist()) == (names.tolist(), places.tolist())


def test_a_folder_named_like_a_picture_is_walked_into():
    for name in ("d/a.jpg", "d/b.jpg/c.jpg"):
        picture(name)
    assert list(layout.walk("d", decode.SUFFIXES)) == ["d/a.jpg", "d/b.jpg/c.jpg"]


def contents(data):
    return [(split.pictures.tolist(), split.targets.tolist()) for split in (data.train, data.val)], data.fingerprint


CHANGES = {
    "added": lambda: picture("d/cat/new.jpg", 50),
    "removed": lambda: os.remove("d/cat/cat0.jpg"),
    "moved": lambda: os.rename("d/cat/cat0.jpg", "d/dog/cat0.jpg"),
    "rewritten": lambda: picture("d/cat/cat0.jpg", 51),
    "empty class filled": lambda: picture("d/owl/deep/1.jpg", 52),
    "table added": lambda: Path("d/more.csv").write_text("file,split\ndog/dog1.jpg,val\n"),
    "table edited": lambda: Path("d/splits.csv").write_text("file,split\ncat/cat1.jpg,val\n"),
    "link mended": lambda: picture("elsewhere/1.jpg", 53),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_scan_is_cached_until_anything_changes(change, monkeypatch, tmp_path):
    monkeypatch.setattr(found_cache, "FEWEST", 0)
    (class_folders("d") / "owl/deep").mkdir(parents=True)
    Path("d/dog/more").symlink_to(tmp_path / "elsewhere")
    Path("d/splits.csv").write_text("file,split\ncat/cat2.jpg,val\n")
    first = contents(load_images("d", Framing()))
    with monkeypatch.context() as patch:
        patch.setattr(image_folder, "read_folder", None)
        assert contents(load_images("d", Framing())) == first
    times = {folder: os.stat(folder).st_mtime_ns for folder, _, _ in os.walk("d")}
    CHANGES[change]()
    for folder, time in times.items():  # as on a mounted bucket
        os.utime(folder, ns=(time, time))
    second = contents(load_images("d", Framing()))
    monkeypatch.setenv("VIVACE_CACHE", str(tmp_path / "fresh"))
    assert first != second == contents(load_images("d", Framing()))


def test_cached_pixels_follow_their_files_and_survive_a_damaged_cache(monkeypatch, tmp_path):
    def write(seed):
        rows = np.random.default_rng(seed).integers(0, 10, (20, 3073), np.uint8)
        for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
            Path(f"{name}.bin").write_bytes(rows.tobytes())

    monkeypatch.setattr(found_cache, "FEWEST", 0)
    monkeypatch.setenv("VIVACE_CACHE", str(tmp_path / "d/cache"))
    os.makedirs("d/cache")
    write(0)
    first = contents(load_images(".", Framing()))
    assert contents(load_images(".", Framing())) == first
    (kept,) = Path("d/cache/found").iterdir()
    os.truncate(kept, kept.stat().st_size // 2)
    assert contents(load_images(".", Framing())) == first
    write(1)
    second = contents(load_images(".", Framing()))
    shutil.rmtree(kept.parent)
    assert first != second == contents(load_images(".", Framing()))
