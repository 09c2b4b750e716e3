"""Which picture has which label, in a folder as people have it."""

import itertools
import os
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from data import image_labels, layout, watch
from data.decode import SUFFIXES
from data.labelled import Found, Labelled
from vivace.errors import check

IMAGENET = "ILSVRC/Data/CLS-LOC"


def picture_folders(root: Path, most: int | None = None) -> list[Path]:
    found = (entry for entry in layout.entries(root) if entry.is_dir() and layout.holds(entry.path, SUFFIXES))
    return list(map(Path, itertools.islice(found, most)))


def inner_root(root: Path, classes: Collection[str]) -> Path:
    """Step into the folders that unpacking an archive wraps around the data."""
    for _ in range(layout.DEEPEST):
        for nested in (IMAGENET, IMAGENET.partition("/")[2]):
            watch.note(root / nested)
            if (root / nested).is_dir():
                return root / nested
        folders = picture_folders(root, 2)
        if len(folders) != 1 or folders[0].name in classes or not picture_folders(folders[0], 1):
            break
        is_split = folders[0].name.lower() in layout.SPLITS and folders[0].name != root.name
        if is_split or any(entry.name.lower().endswith(SUFFIXES) for entry in layout.entries(root)):
            break
        root = folders[0]
    return root


def list_folder(folder: Path) -> tuple[dict[str, list[str]], list[str]]:
    """The pictures below each subfolder that has any, and the loose ones."""
    found = layout.entries(folder)
    below = {entry.name: list(layout.walk(entry.path, SUFFIXES)) for entry in found if entry.is_dir()}
    loose = [entry.path for entry in found if entry.name.lower().endswith(SUFFIXES) and not entry.is_dir()]
    return {name: paths for name, paths in below.items() if paths}, loose


def find_splits(root: Path) -> dict[str, Path]:
    splits, folders = layout.split_folders(root), picture_folders(root, 4)  # more than there are splits
    # Such as training_set beside test_set. Classes may have such words too, but not all of them.
    worded = {layout.split_in(folder.name): folder for folder in folders}
    if len(folders) == len(worded) > 1 and "train" in worded and None not in worded:
        return splits | {split: folder for split, folder in worded.items() if split}
    # Beside bus/ and car/, a train/ with no classes inside is a class itself.
    if len(splits) == 1 and set(folders) - set(splits.values()) and not picture_folders(min(splits.values()), 1):
        return {"all": root}
    return splits or {"all": root}


def labelled(by_class: dict[str, list[str]]) -> Labelled:
    """In one order whatever the layout, and as arrays: a million Python strings would be copied into each worker."""
    names, parts = sorted(by_class), []
    for name in names:
        paths = sorted(by_class[name])
        joined, folder = "\0".join(paths), os.path.join(os.path.dirname(paths[0]), "")
        if not paths[-1].startswith(folder) or joined.count(os.sep) != len(paths) * folder.count(os.sep):
            joined = "\0".join(sorted(paths, key=os.path.basename))  # they are in several folders
        parts.append(np.array(os.fsencode(joined).split(b"\0")))
    labels = np.repeat(names, list(map(len, parts)))
    return Labelled(np.concatenate(parts), labels, np.zeros(len(labels), np.uint64))


def read_folder(source: Path, classes: Collection[str], with_test: bool, skip: bool) -> Found:
    """`source` is a folder or a label file. `classes` are those of the network being scored, if one is."""
    given = source if source.is_dir() else source.parent
    root = inner_root(given, classes) if source.is_dir() else given
    folders = {
        split: path if split == "all" else inner_root(path, classes) for split, path in find_splits(root).items()
    }

    def tables(splits: Iterable[str]) -> list[Path]:
        places = [p for split in splits for p in (folders[split], *folders[split].parents) if p.is_relative_to(given)]
        found = [source] if source.is_file() else image_labels.label_files(places)
        for table in found:
            watch.note(table)
        return found

    notes: list[str] = []
    grouped: dict[str, dict[str, list[str]]] = {}  # for each split and class, its paths
    flat: dict[str, list[str]] = {}  # the splits whose folders do not give their labels

    def add(pairs: image_labels.Pairs) -> None:
        for split, rows in pairs.items():
            paths = grouped.setdefault(split, {})
            for path, label in rows:
                paths.setdefault(label, []).append(path)

    for split, folder in folders.items():
        below, loose = list_folder(folder)
        count = sum(map(len, below.values()))
        check(count or loose or split == "test", f"{folder} holds no images. Put them there, or check --data.")
        is_class = any(name in classes or (split != "all" and name not in ("images", folder.name)) for name in below)
        by_class = source.is_dir() and (len(below) > 1 or is_class) and len(loose) <= max(1, count // 10)
        if by_class and split != "all":
            by_class = not image_labels.overruled(below, folder, tables([split]))
        if by_class and split == "all" and (beside := tables([split])):
            pairs = image_labels.consult([(path, name) for name, paths in below.items() for path in paths], beside)
            by_class = bool(pairs)
            add(pairs or {})
        elif by_class:
            grouped[split] = below
        if by_class and loose:
            notes.append(f"Left out {len(loose)} images that are in no class folder, such as {loose[0]}.")
        elif not by_class and (count or loose):
            flat[split] = [*loose, *itertools.chain.from_iterable(below.values())]
    if flat.keys() - {"test"} or (flat and with_test):
        add(image_labels.read_labels(flat, folders, tables(flat), given, skip, notes))
    check(grouped, f"{source} holds no labelled images. Check the path given to --data.")
    return Found({split: labelled(paths) for split, paths in grouped.items()}, notes=notes)
