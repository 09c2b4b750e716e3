import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat
from toys import class_folders, picture

from data.images import load_images
from data.pictures import Framing
from vivace import VivaceError


def load(path, **options):
    return load_images(str(path), Framing(), **options)


def labels(data, split="val"):
    source = getattr(data, split)
    names = (Path(os.fsdecode(path)).name for path in source.pictures)
    return {name: data.info["classes"][target] for name, target in zip(names, source.targets, strict=True)}


def test_hidden_and_system_entries_are_not_data():
    class_folders("d", each=2)
    for stray in (".ipynb_checkpoints/x.jpg", "cat/.ipynb_checkpoints/x.jpg", "__MACOSX/cat/x.jpg"):
        picture(Path("d", stray))
    for stray in (".DS_Store", "cat/._a.jpg", "dog/Thumbs.db", "notes.txt"):
        Path("d", stray).write_bytes(b"\0junk")
    data = load("d")
    assert (data.info["classes"], len(data.train) + len(data.val)) == (["cat", "dog"], 4)


@pytest.mark.parametrize(("train", "val"), [("train", "val"), ("Training", "VALIDATION"), ("x/y/TRAIN", "x/y/dev")])
def test_splits_are_found_by_name(train, val):
    class_folders(f"d/{train}")
    class_folders(f"d/{val}", each=1)
    data = load("d")
    assert (len(data.train), labels(data)) == (8, {"cat0.jpg": "cat", "dog0.jpg": "dog"})


def test_a_class_may_be_called_train():
    assert load(class_folders("d", ("bus", "car", "train"))).info["classes"] == ["bus", "car", "train"]


def test_every_split_is_numbered_by_the_training_classes():
    class_folders("d/train", "abc")
    class_folders("d/val", "aC", each=1)
    Path("d/val/b").mkdir()
    assert sorted(load("d").val.targets) == [0, 2]
    class_folders("d/val", "d")
    with pytest.raises(VivaceError, match=r"training lacks: d\."):
        load("d")


def test_validation_is_cut_from_training_and_never_from_test():
    class_folders("d/train", each=20)
    class_folders("d/test", each=3)
    data = load("d")
    assert np.bincount(data.val.targets).tolist() == [2, 2]
    assert not labels(data).keys() & labels(data, "train").keys()
    assert all(b"/train/" in path for path in data.val.pictures)
    moved = load(shutil.move("d", "elsewhere"))
    assert (labels(moved), moved.fingerprint) == (labels(data), data.fingerprint)
    assert len(load("elsewhere", trained=data.info).test) == 6


def test_scoring_takes_all_of_a_new_folder_but_only_the_held_out_part_of_its_own():
    data = load(class_folders("d", each=20))
    assert labels(load(shutil.move("d", "moved"), trained=data.info)) == labels(data)
    for number in range(5):
        picture(f"new/dog/{number}.jpg", number)
    assert load("new", trained=data.info).val.targets.tolist() == [1] * 5


def test_a_cut_file_is_named_or_skipped():
    class_folders("d/train", each=5)
    class_folders("d/val", each=5)
    load("d")  # an earlier clean check must not vouch for the changed file
    broken = picture("d/val/dog/dog2.jpg", size=(64, 64))
    broken.write_bytes(broken.read_bytes()[: broken.stat().st_size // 2])
    with pytest.raises(VivaceError, match=r"(?s)val/dog/dog2\.jpg.*--skip-broken"):
        load("d")
    data = load("d", skip_broken=True)
    assert len(labels(data)) == len(data.val) == 9
    assert "Skipped 1 broken" in data.notes[0] and "dog2.jpg" in data.notes[0]


def test_a_jpeg_with_bytes_after_its_end_is_whole():
    path = class_folders("d") / "cat/cat0.jpg"
    path.write_bytes(path.read_bytes() + b"a phone's extra data")
    assert len(load("d").train) == 6


EXPECTED = {"a 1.jpg": "cat", "b.jpg": "dog", "c.JPG": "cat", "d.png": "dog"}


@pytest.mark.parametrize(
    "text",
    [
        "filename,label\na 1.jpg,cat\nb.jpg,dog\nc.JPG,cat\nd.png,dog\n",
        "a 1.jpg\tcat\r\nb.jpg\tdog\r\n\r\nc.JPG\tcat\r\nd.png\tdog",
        "a 1.jpg cat\nb.jpg dog\nc.JPG cat\nd.png dog\n",
        "\ufeffMy pets;;\n;;\nClass;Age;ID\ncat;1;a 1\ndog;2;b\ncat;3;C\nDOG;4;d\ndog;2;b\n",
        "path,label\nC:\\pets\\images\\a 1.jpg,cat\n./images/b.jpg,dog\nimages/c.jpg,cat\nd.png, dog \n",
    ],
)
def test_label_files_as_people_write_them(text):
    for name in EXPECTED:
        picture(f"d/images/{name}", ord(name[0]))
    Path("d/labels.csv").write_text(text)
    for source in ("d", "d/labels.csv"):
        data = load(source)
        assert labels(data) | labels(data, "train") == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na.jpg,cat\nb.jpg,dog\nz.jpg,dog\n", "line 4: there is no image 'z.jpg'"),
        ("file,label\na.jpg,cat\nb.jpg,\n", "line 3: b.jpg has no label"),
        ("file,label,age\n(name),(text),(years)\na.jpg,,1\nb.jpg,,2\n", "line 3: a.jpg has no label"),
        ("file,label\na.jpg,cat\n", "have no label, such as .*b.jpg"),
        ("file,label\na.jpg,cat\nb.jpg,dog\na.jpg,dog\n", "line 4: a.jpg is listed twice"),
        ("file,kind,colour\na.jpg,cat,red\nb.jpg,dog,tan\n", "which column"),
    ],
)
def test_a_faulty_label_file_names_its_fault(text, message):
    picture("d/a.jpg"), picture("d/b.jpg")
    Path("d/labels.csv").write_text(text)
    with pytest.raises(VivaceError, match=message):
        load("d")


@pytest.mark.parametrize("by_column", [True, False])
def test_label_files_can_give_the_splits(by_column):
    for name in "abcd":
        picture(f"d/{name}.jpg")
    if by_column:
        Path("d/all.csv").write_text("file,split,label\na,train,x\nb,train,y\nc,train,y\nd,Valid,x\n")
    else:
        Path("d/train.csv").write_text("a,x\nb,y\nc,y\n")
        Path("d/val_labels.csv").write_text("d,x\n")
    assert labels(load("d")) == {"d.jpg": "x"}


WNIDS = ["n01440764", "n01443537", "n01484850"]
TRUTH = {f"ILSVRC2012_val_{number:08}.JPEG": WNIDS[index] for number, index in enumerate([2, 0, 1, 0], 1)}


def kaggle(root):
    rows = [f"{name[:-5]},{wnid} 1 2 3 4 {wnid} 5 6 7 8" for name, wnid in reversed(TRUTH.items())]
    (root / "LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *rows]))
    (root / "LOC_synset_mapping.txt").write_text("n01440764 tench, Tinca tinca\nn01443537 goldfish\n")
    inner = root / "ILSVRC/Data/CLS-LOC"
    inner.mkdir(parents=True)
    for split in ("train", "val"):
        (root / split).rename(inner / split)


def devkit(root):
    folder, order = root / "ILSVRC2012_devkit_t12/data", WNIDS[::-1]
    folder.mkdir(parents=True)
    synsets = np.array([(i + 1, wnid) for i, wnid in enumerate(order)], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(folder / "meta.mat", {"synsets": synsets})
    (folder / "ILSVRC2012_validation_ground_truth.txt").write_text(
        "\n".join(str(order.index(w) + 1) for w in TRUTH.values())
    )


def numbered(root):
    (root / "val.txt").write_text("\n".join(f"{name} {WNIDS.index(wnid)}" for name, wnid in TRUTH.items()))


def synset_list(root):
    (root / "imagenet_2012_validation_synset_labels.txt").write_text("\n".join(TRUTH.values()))


@pytest.mark.parametrize("add_labels", [kaggle, devkit, numbered, synset_list])
def test_imagenets_flat_validation_folder_needs_and_takes_its_labels(add_labels):
    class_folders("d/train", WNIDS, each=1)
    for name in TRUTH:
        picture(f"d/val/{name}")
    with pytest.raises(VivaceError, match=r"have no labels.*LOC_val_solution"):
        load("d")
    add_labels(Path("d"))
    assert labels(load("d")) == TRUTH


def test_a_link_that_loops_is_refused():
    (class_folders("d") / "cat/again").symlink_to(Path("d/cat").resolve())
    with pytest.raises(VivaceError, match="nested more than"):
        load("d")


@pytest.mark.parametrize(
    ("train", "test"), [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test")]
)
def test_split_folders_with_longer_names_are_not_classes(train, test):
    class_folders(f"d/{train}")
    class_folders(f"d/{test}", each=1)
    data = load("d")
    assert (data.info["classes"], len(data.train) + len(data.val)) == (["cat", "dog"], 8)
    assert len(load("d", trained=data.info).test) == 2


@pytest.mark.parametrize("folders", [("part1", "part2"), ("train_images",), ("train", "train", "val", "test")])
def test_a_table_labels_pictures_in_folders_that_are_not_classes(folders):
    expected = {f"{number}.jpg": "ab"[number // 8] for number in range(16)}
    for number, name in enumerate(expected):
        picture(f"d/{folders[number % len(folders)]}/{name}", number)
    rows = [f"{row},{name},{label}" for row, (name, label) in enumerate(reversed(expected.items()))]
    Path("d/labels.csv").write_text("\n".join([",filename,label", *rows]))  # as pandas writes it
    Path("d/sizes.csv").write_text("file,width,height\n0.jpg,24,20\n")
    data = load("d")
    found = labels(data) | labels(data, "train")
    assert found.items() <= expected.items() and len(found) == (12 if "test" in folders else 16)


def test_a_table_beside_class_folders_gives_their_splits():
    class_folders("d")
    Path("d/splits.csv").write_text("file,split\ncat/cat0.jpg,val\ndog/dog0.jpg,test\n")
    data = load("d")
    assert (labels(data), len(data.train)) == ({"cat0.jpg": "cat"}, 6)


def test_no_copy_of_a_training_picture_is_validated_on_now_or_later():
    for path in list(class_folders("d/train", each=20).rglob("*.jpg")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    data = load("d/train")
    trained = {Path(os.fsdecode(path)).read_bytes() for path in data.train.pictures}
    os.remove(data.val.pictures[0]), os.remove(data.val.pictures[1])
    for val in (load("d/train", trained=data.info).val, load("d", trained=data.info).val):
        assert len(val) == 6
        assert not trained & {Path(os.fsdecode(path)).read_bytes() for path in val.pictures}


def test_the_fingerprint_follows_the_pixels():
    def fingerprint(seed):
        for number in range(4):
            picture(f"d{seed}/{number % 2}/{number}.bmp", seed + number)
        return load(f"d{seed}").fingerprint

    assert fingerprint(0) != fingerprint(10)


def test_a_faulty_test_split_or_cache_folder_stops_nothing_else(monkeypatch):
    class_folders("d/train")
    class_folders("d/test", ["unknown"])
    monkeypatch.setenv("VIVACE_CACHE", str(Path("d/train/cat/cat0.jpg").resolve()))
    scored = load("d", trained=load("d").info)
    assert (len(scored.val), scored.test) == (2, None)
    assert "unknown" in scored.notes[-1]


def test_a_splits_table_overrules_subfolders_that_are_no_classes():
    for split in ("train", "val"):
        for number in range(4):
            picture(f"d/{split}/part{number // 2}/{split}{number}.jpg", number + 9 * len(split))
        rows = "".join(f"{split}{number}.jpg,{('cat', 'dog')[number % 2]}\n" for number in range(4))
        Path(f"d/{split}.csv").write_text(f"file,label\n{rows}")
    assert labels(load("d")) == {"val0.jpg": "cat", "val1.jpg": "dog", "val2.jpg": "cat", "val3.jpg": "dog"}
