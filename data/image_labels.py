"""Labels from outside the folder names: the tables beside the pictures, or ImageNet's own files."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from data import layout, watch
from data.decode import SUFFIXES
from data.label_table import WNID, Index, Labels, Unclear, folded, read_table
from vivace.errors import VivaceError, check

DEVKIT_TRUTH = "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt"

Pairs = dict[str, list[tuple[str, str]]]  # for each split, its paths with their labels


def label_files(folders: Iterable[Path]) -> list[Path]:
    found = [entry for folder in dict.fromkeys(folders) for entry in layout.entries(folder)]
    # A text file named for a picture is its caption or its boxes.
    stems = {entry.path.rpartition(".")[0] for entry in found if entry.name.lower().endswith(SUFFIXES)}
    tables = [e for e in found if e.name.lower().endswith((".csv", ".tsv", ".txt")) and e.path[:-4] not in stems]
    return [Path(e) for e in tables if e.is_file() and not re.search("readme|licen[cs]e|submission", e.name.lower())]


def consult(foldered: list[tuple[str, str]], tables: list[Path]) -> Pairs | None:
    """Class folders, split as a table beside them says. None if a table shows that the folders are not the classes."""
    index = Index([path for path, _ in foldered])
    listed: Labels = {}
    for table in tables:
        with suppress(Unclear):
            found = read_table(table, index, True, [], headed_only=True)
            listed |= {path: (label, split or layout.split_in(table.stem)) for path, (label, split) in found.items()}
    seen = {(name, folded(listed[path][0])) for path, name in foldered if path in listed and listed[path][0]}
    if len(seen) > len({name for name, _ in seen}):
        return None
    pairs: Pairs = defaultdict(list)
    for path, name in foldered:
        pairs[listed.get(path, ("", None))[1] or "train"].append((path, name))
    return {"all": foldered} if pairs.keys() == {"train"} else pairs


def overruled(below: Mapping[str, list[str]], folder: Path, tables: list[Path]) -> bool:
    """Whether a split's own table shows that its subfolders are not the classes."""
    own = [table for table in tables if table.parent == folder or table.stem.lower() == folder.name.lower()]
    if own := [table for table in own if table.suffix.lower() != ".txt"]:  # ImageNet's train.txt is slow to read
        with suppress(VivaceError):
            return consult([(path, name) for name, paths in below.items() for path in paths], own) is None
    return False


def devkit_labels(truth: Path, paths: list[str]) -> Labels:
    """The development kit numbers the classes in an order of its own, which meta.mat gives."""
    from scipy.io import loadmat

    synsets = loadmat(truth.with_name("meta.mat"), squeeze_me=True)["synsets"]
    wnids = dict(zip(synsets["ILSVRC2012_ID"].tolist(), synsets["WNID"].tolist(), strict=True))
    lines = truth.read_text().split()
    numbers = {path: re.search(r"_val_(\d{8})", os.path.basename(path)) for path in paths}
    return {
        path: (wnids[int(lines[int(n[1]) - 1])], None) for path, n in numbers.items() if n and int(n[1]) <= len(lines)
    }


def one_spelling(labels: Labels) -> Labels:
    """`Cat` and `cat` are one class, under its commonest spelling. Single letters keep their case."""
    usual: dict[str, str] = {}
    for label, _ in Counter(label for label, _ in labels.values()).most_common():
        usual.setdefault(folded(label), label)
    return {path: (usual[folded(label)] if len(label) > 1 else label, split) for path, (label, split) in labels.items()}


def from_tables(
    flat: Mapping[str, list[str]], folders: Mapping[str, Path], tables: Iterable[Path], skip: bool, notes: list[str]
) -> Labels:
    @functools.cache
    def index(split: str | None) -> Index:
        return Index(flat.get(split, []) if split else [path for paths in flat.values() for path in paths])

    labels: Labels = {}
    sources: dict[str, Path] = {}
    unclear = []
    for table in tables:
        inside = [split for split, folder in folders.items() if folder == table.parent and split != "all"]
        split = inside[0] if inside else layout.split_in(table.stem)
        pictures = index(None if "all" in flat else split)
        try:
            found = read_table(table, pictures, skip, notes) if pictures.paths else {}
        except Unclear as error:
            unclear += [error] * (split != "test")  # a list of test pictures often has no labels
            continue
        for path, (label, named) in found.items():
            entry = (label, named or split)
            if labels.setdefault(path, entry) != entry:
                raise VivaceError(f"{sources[path]} and {table} disagree about {path}. Move one of them away.")
            sources[path] = table
    if unclear and not labels:
        raise unclear[0]
    return labels


def read_labels(
    flat: Mapping[str, list[str]],
    folders: Mapping[str, Path],
    tables: Iterable[Path],
    root: Path,
    skip: bool,
    notes: list[str],
) -> Pairs:
    """The labels of the pictures in `flat`. Beside other splits, test pictures may go without."""
    everything = [path for paths in flat.values() for path in paths]
    labels = from_tables(flat, folders, tables, skip, notes)
    for file in (root / DEVKIT_TRUTH, (root / DEVKIT_TRUTH).with_name("meta.mat")):
        watch.note(file)
    if not labels and (root / DEVKIT_TRUTH).is_file():
        labels = devkit_labels(root / DEVKIT_TRUTH, everything)
    if not labels:
        wnids = {path: WNID.search(os.path.basename(path)) for path in everything}
        labels = {path: (wnid[0], None) for path, wnid in wnids.items() if wnid}
    labels = one_spelling(labels)

    pairs: Pairs = defaultdict(list)
    for split, paths in flat.items():
        missing = [path for path in paths if path not in labels]
        if missing and split == "test" and len(folders) > 1:
            continue
        check(
            len(missing) < len(paths),
            f"The images in {folders[split]} have no labels. Sort them into one folder for each class (two or more), "
            "or put a labels.csv there with the columns filename and label. For ImageNet, put LOC_val_solution.csv "
            "or the unpacked ILSVRC2012_devkit_t12 beside train and val.",
        )
        if missing:
            summary = f"{len(missing)} images in {folders[split]} have no label, such as {missing[0]}."
            check(skip, f"{summary} Add their rows, remove them, or give --skip-broken.")
            notes.append(f"Skipped: {summary}")
        for path in paths:
            if path in labels:
                label, named = labels[path]
                pairs[named or split if split in ("all", "train") else split].append((path, label))
    check(len(pairs) < 2 or "all" not in pairs, f"Only some labels in {root} name a split. Give every row one.")
    return pairs
