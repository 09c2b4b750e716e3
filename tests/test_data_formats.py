"""Packs, WebDataset tars and LMDB, each checked against its own library."""

import json
import os
import pickle
import shutil
import tarfile
import zlib
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from toys import class_folders, picture, run_module

from data import pack as packing
from data import tars
from data.images import load_images
from data.pack import pack
from data.pictures import Framing
from vivace import Request, VivaceError
from vivace.loader import fetch_all
from vivace.machine import Machine

FRAMING = Framing(image_size=16, eval_resize=16, train_size=16)


def load(path, **options):
    return load_images(str(path), FRAMING, **options)


def everything(source, train=False):
    batch = source.fetch(Request(np.arange(len(source)), source.plan, train))
    return batch["inputs"].tolist(), batch["targets"].tolist()


def assert_same(found, expected):
    assert (found.info, found.fingerprint) == (expected.info, expected.fingerprint)
    assert everything(found.train, True) == everything(expected.train, True)
    assert everything(found.val) == everything(expected.val)


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def small_shards(monkeypatch):
    pytest.importorskip("pyarrow")
    monkeypatch.setattr(packing, "SHARD", 7)
    monkeypatch.setattr(packing, "BATCH", 3)


def test_a_pack_of_small_pictures_is_the_same_data_and_plain_arrow(small_shards):
    from pyarrow import ipc

    class_folders("d/train", each=10), class_folders("d/test", each=2)
    pack("d", "p")
    assert_same(load("p"), expected := load("d"))
    assert_same(load("p", holdout=0.3), load("d", holdout=0.3))
    scored = load("p", trained=expected.info)
    assert (everything(scored.val), len(scored.test)) == (everything(expected.val), 4)
    rows = ipc.open_file("p/train-00001.arrow").read_all().to_pylist()
    assert (rows[3]["image"], rows[3]["label"]) == (Path("d/train/dog/dog0.jpg").read_bytes(), "dog")


def test_large_pictures_are_shrunk_upright_and_keep_their_hold_out(small_shards):
    exif = Image.Exif()
    exif[274] = 6
    for number in range(20):
        ramp = np.add.outer(np.arange(60) * 2, np.arange(90) + number).astype(np.uint8)
        os.makedirs(f"d/{number % 2}", exist_ok=True)
        Image.fromarray(ramp).save(f"d/{number % 2}/{number}.jpg", exif=exif)
    pack("d", "p", size=30)
    packed, original = load("p"), load("d")
    assert packed.info == original.info and packed.fingerprint != original.fingerprint
    assert np.abs(np.subtract(everything(packed.val)[0], everything(original.val)[0])).mean() < 1.5
    assert "packed at 30 pixels" in load_images("p", Framing()).notes[0]
    with pytest.raises(VivaceError, match="packed already"):
        pack("p", "again")


def test_pictures_for_scoring_are_shrunk_less(small_shards):
    class_folders("d/train"), class_folders("d/val")
    pack("d", "p", size=10)
    packed, original = load("p"), load("d")
    assert everything(packed.val) == everything(original.val)
    assert everything(packed.train) != everything(original.train)


def test_packed_cifar_is_the_same_pixels_and_still_scores_on_test(small_shards):
    os.mkdir("d")
    for seed, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        np.random.default_rng(seed).integers(0, 10, (4, 3073), np.uint8).tofile(f"d/{name}.bin")
    pack("d", "p", size=8)
    assert_same(load("p"), load("d"))
    assert load("p").train.pictures.shape == (20, 32, 32, 3)


def test_packing_resumes_and_overwrites_nothing(small_shards, monkeypatch):
    class_folders("d", each=10)
    pack("d", "whole")
    made, real = [], packing.packed_picture

    def counting(pictures, index, *how):
        if index == 16 and 16 not in made:
            made.append(16)
            raise KeyboardInterrupt
        made.append(index)
        return real(pictures, index, *how)

    monkeypatch.setattr(packing, "packed_picture", counting)
    with pytest.raises(KeyboardInterrupt):
        pack("d", "p")
    with pytest.raises(VivaceError, match="did not finish"):
        load("p")
    pack("d", "p")
    assert files_of("p") == files_of("whole") and made.count(13) == 1
    for target, options, message in [("p", {"size": 9}, "other settings"), ("d", {}, "not an empty folder")]:
        with pytest.raises(VivaceError, match=message):
            pack("d", target, **options)
    picture("d/cat/cat0.jpg", 77)
    with pytest.raises(VivaceError, match="other pictures"):
        pack("d", "p")
    assert files_of("p") == files_of("whole")


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"JFIF") + 650] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        ("all-00000.arrow", Path.unlink, "all-00000.arrow does not exist"),
        ("all-00001.arrow", lambda path: os.truncate(path, 99), "all-00001.arrow has 99 bytes"),
        ("all-00000.arrow", flip_a_byte, r"all-00000.arrow \(byte \d+\) is damaged"),
        ("all.index.npy", lambda path: np.save(path, np.array([print])), "index.npy is missing or damaged"),
        ("pack.json", lambda path: path.write_text('{"format": 2}'), "later Vivace"),
        ("pack.json", lambda path: path.write_text("[]"), "pack.json is damaged"),
    ],
)
def test_a_damaged_pack_names_its_fault(small_shards, name, harm, message):
    pack(str(class_folders("d")), "p")
    harm(Path("p", name))
    with pytest.raises(VivaceError, match=message):
        data = load("p")
        everything(data.train), everything(data.val)


def test_a_pack_of_format_1_opens():
    # Written out by hand, so that a change to the writer cannot hide a change to the format.
    contents = [picture(f"{number}.png", number).read_bytes() for number in range(4)]
    os.mkdir("p")
    Path("p/all-00000.arrow").write_bytes(b"".join(contents))
    starts = np.cumsum([0, *map(len, contents)]).tolist()
    row = [("shard", "<u4"), ("start", "<u8"), ("size", "<u4"), ("crc", "<u4")]
    rows = [((0, starts[n], len(c), zlib.crc32(c)), n // 2, n + 1) for n, c in enumerate(contents)]
    np.save("p/all.index.npy", np.array(rows, [("row", row), ("label", "<u4"), ("key", "<u8")]))
    splits = {"all": {"pictures": 4, "labels": ["a", "b"], "shards": starts[-1:]}}
    rest = {"size": None, "quality": 85, "pixels": None, "classes": None, "scores_on_test": False, "splits": splits}
    Path("p/pack.json").write_text(json.dumps({"format": 1, "complete": True, "source": "x", **rest}))
    data = load("p")
    assert (data.info["classes"], data.info["held_out"], len(data.train)) == (["a", "b"], {"a": 1, "b": 3}, 2)


def test_the_command_packs_and_a_recipe_trains_on_it(small_shards, capsys):
    class_folders("d", each=8)
    assert run_module("data.pack", "d", "p", "--size", 16) == 0
    assert "Packed 16 in all" in capsys.readouterr().out
    assert run_module("recipes.convnet_mnist", "--data", "p", "--duration", "2ba", "--out", "run", "--quiet") == 0
    assert json.loads(Path("run/result.json").read_text())["eval_samples"] == 2
    assert run_module("data.pack", "nothing", "q") == 1 and not os.path.exists("q")


def samples(folder):
    return [(path.read_bytes(), path.parent.name) for path in sorted(Path(folder).glob("*/*.jpg"))]


def write_tars(pattern, rows, label=lambda name: {"cls": name}):
    Path(pattern).parent.mkdir(parents=True, exist_ok=True)
    with pytest.importorskip("webdataset").ShardWriter(pattern, maxcount=5, verbose=0) as writer:
        for number, (content, name) in enumerate(rows):
            writer.write({"__key__": f"some.folder/{number}", "jpg": content, **label(name)})


@pytest.mark.parametrize("label", [lambda name: {"cls": name}, lambda name: {"json": {"Label": name}, "txt": "a pet"}])
@pytest.mark.parametrize("pattern", ["w/pets-{}-%03d.tar", "w/{}/%d.tar"])
def test_webdataset_tars_are_the_same_data_as_their_folder(label, pattern):
    for split, each in (("train", 6), ("val", 2)):
        write_tars(pattern.format(split), samples(class_folders(f"d/{split}", each=each)), label)
    Path("w/._pets-train-000.tar").write_bytes(b"junk")
    assert_same(load("w"), load("d"))


def test_numbered_classes_keep_their_order_and_ranges_name_tars():
    rows = [(picture("x.jpg", number).read_bytes(), number % 11) for number in range(25)]
    write_tars("w/%02d.tar", rows)
    assert load("w").info["classes"] == [str(number) for number in range(11)]
    assert_same(load("w/{00..04}.tar"), load("w"))
    assert tars.expand("a-{8..10}.tar") == ["a-8.tar", "a-9.tar", "a-10.tar"]
    with pytest.raises(VivaceError, match=r"05\.tar does not exist"):
        load("w/{00..05}.tar")


def test_faults_in_tars_are_named_and_a_changed_tar_is_read_again():
    rows = samples(class_folders("d", each=5))
    write_tars("w/%d.tar", rows)
    load("w")
    write_tars("w/%d.tar", [(rows[0][0][:700], "cat"), (rows[1][0], ""), *rows[2:]])
    with pytest.raises(VivaceError, match=r"(?s)folder/0 in .*0\.tar cannot be read.*folder/1 in .* has no label"):
        load("w")
    assert sum(load("w", skip_broken=True).info["counts"]) == 6
    with tarfile.open("w/1.tar") as archive:
        between_samples = archive.getmembers()[4].offset
    os.truncate("w/1.tar", between_samples)
    with pytest.raises(VivaceError, match=r"1\.tar is not a whole"):
        load("w", skip_broken=True)


def test_a_tar_of_class_folders_is_refused_and_passed_over_once_unpacked():
    class_folders("d")
    shutil.move(shutil.make_archive("pets", "tar", "d"), "d")
    assert len(load("d").train) == 6
    with pytest.raises(VivaceError, match="Unpack a tar of class folders"):
        load("d/pets.tar")


def datum(**fields):
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto")
    message = file.message_type.add(name="Datum")
    kinds = {"channels": (1, 5), "height": (2, 5), "width": (3, 5), "data": (4, 12), "label": (5, 5), "encoded": (7, 8)}
    for name, (number, kind) in kinds.items():
        message.field.add(name=name, number=number, type=kind, label=1)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Datum"))(**fields).SerializeToString()


def write_lmdb(path, pairs, **options):
    Path(path).parent.mkdir(exist_ok=True)
    with pytest.importorskip("lmdb").open(path, **options) as database, database.begin(write=True) as writer:
        for key, value in pairs:
            writer.put(key, value)


LAYOUTS = {
    "paths": lambda n, content, label: [(f"{label}/{n}.jpg".encode(), content)],
    "paired": lambda n, content, label: [(b"image-%09d" % n, content), (b"label-%09d" % n, label.encode())],
    "pickled": lambda n, content, label: [(n.to_bytes(4, "little"), pickle.dumps((content, int(label)), 3 + n % 3))],
    "msgpack": lambda n, content, label: [(b"%d" % n, msgspec.msgpack.encode((content, int(label))))],
    "caffe": lambda n, content, label: [(b"%08d_a/b.jpg" % n, datum(data=content, label=int(label), encoded=True))],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lmdb_is_the_same_data_as_its_folder(layout):
    pytest.importorskip("google.protobuf" if layout == "caffe" else "lmdb")
    for split, path, is_folder in (("train", "m/pets_train_lmdb", True), ("val", "m/val.lmdb", False)):
        rows = samples(class_folders(f"d/{split}", "01"))
        pairs = [pair for number, row in enumerate(rows) for pair in LAYOUTS[layout](number, *row)]
        write_lmdb(path, [*pairs, (b"__len__", pickle.dumps(8)), (b"num-samples", b"8")], subdir=is_folder)
    assert_same(load("m"), load("d"))


def test_caffes_raw_pixels_are_bgr_planes_and_workers_read_them():
    pytest.importorskip("google.protobuf")
    pixels = np.random.default_rng(0).integers(0, 256, (4, 3, 16, 16), np.uint8)
    shape = {"channels": 3, "height": 16, "width": 16}
    for name in ("m/train", "m/val"):
        write_lmdb(name, [(b"%d" % n, datum(**shape, data=p.tobytes(), label=n * 100)) for n, p in enumerate(pixels)])
    val = load("m").val
    (batch,) = fetch_all(val, [Request(np.arange(4), val.plan)], 1, Machine(torch.device("cpu")))
    assert np.array_equal(batch["inputs"], pixels[:, ::-1]) and batch["targets"].tolist() == [0, 1, 2, 3]


class Touch:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_pickled_object_or_a_cut_database_is_refused():
    write_lmdb("m", [(b"0", pickle.dumps((Touch(), 0)))])
    with pytest.raises(VivaceError, match="never runs code"):
        load("m")
    assert not os.path.exists("ran")
    write_lmdb("cut", [(b"a/%d" % number, os.urandom(9000)) for number in range(9)])
    os.truncate("cut/data.mdb", 20_000)
    with pytest.raises(VivaceError, match="cut short"):
        load("cut")
