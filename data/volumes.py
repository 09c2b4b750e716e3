"""NIfTI volumes with their labels, laid out as BraTS, the Medical Segmentation Decathlon or nnU-Net has them."""

import json
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data import holdout, label_values, layout, pairs, survey
from data.pairs import Case
from data.volume_source import Volume, VolumeSource
from vivace.downloads import cache_folder
from vivace.errors import VivaceError, check, require
from vivace.files import replacing
from vivace.source import Data

SUFFIXES = (".nii", ".nii.gz")
# BraTS's scans in the Decathlon's order, each by its name up to 2021 and its name since.
SCANS = (("flair", "t2f"), ("t1", "t1n"), ("t1ce", "t1c"), ("t2", "t2w"))
BRATS_LABELS = ("seg", "segm")
BRATS_VISIT = re.compile(r"(brats-\w+-\d+)-\d+$")
MOST_VOXELS = 2**30
MOST_CENTRES = 2048


class Facts(NamedTuple):
    shape: tuple[int, int, int, int]  # slices, channels, height, width
    values: list[int]
    checksum: int


def holds_volumes(source: str | Path) -> bool:
    return layout.existing(source).is_dir() and any(layout.walk(layout.existing(source), SUFFIXES))


def brats_cases(folder: Path) -> list[Case]:
    """Each case is a folder of files that end in the name of their scan."""
    cases: dict[Path, dict[str, str]] = defaultdict(dict)
    for path in layout.walk(folder, SUFFIXES):
        files, scan = cases[Path(path).parent], re.split("[-_]", pairs.EXTENSION.sub("", Path(path).name.lower()))[-1]
        if scan in BRATS_LABELS or any(scan in names for names in SCANS):
            check(scan not in files, f"{files.get(scan)} and {path} are the same scan of one case. Keep one.")
            files[scan] = path
    # The challenge's own validation cases come without labels, in a folder of their own.
    labelled = {case.parent for case, files in cases.items() if files.keys() & BRATS_LABELS}
    found = []
    for case, files in cases.items():
        if files and case.parent in labelled:
            paths = []
            for names in (*SCANS, BRATS_LABELS):
                paths.append(next((files[name] for name in names if name in files), ""))
                check(paths[-1], f"{case} has no file ending in _{names[0]}.nii.gz. Add it or move the case away.")
            found.append(Case(case.name.lower(), tuple(paths[:-1]), paths[-1]))
    return found


def find_cases(root: Path) -> dict[str, list[Case]]:
    if found := pairs.find_cases(root, SUFFIXES):
        return found
    folders = layout.split_folders(root) or {holdout.UNSPLIT: root}
    return {split: cases for split, folder in folders.items() if (cases := brats_cases(folder))}


def read_volume(path: str) -> tuple[np.ndarray, np.ndarray]:
    """Voxels (X, Y, Z, channels) with the axes turned to right, front and top, and their map to millimetres."""
    nibabel = require("nibabel", "medical")
    failures = (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError, zlib.error)
    try:
        image = nibabel.load(path)
        if len(image.shape) not in (3, 4) or not 0 < np.prod(image.shape, dtype=float) <= MOST_VOXELS:
            raise ValueError(f"its shape is {image.shape}; it needs 3 or 4 axes and at most {MOST_VOXELS:,} voxels")
        image = nibabel.as_closest_canonical(image)
        voxels = image.get_fdata(dtype=np.float32)
    except (OSError, EOFError, ValueError, TypeError, nibabel.orientations.OrientationError, *failures) as error:
        raise VivaceError(f"{path} cannot be read as a NIfTI volume ({error}). Repair or remove it.") from error
    check(np.isfinite(voxels).all(), f"{path} holds NaN or infinite values. Replace them, with zero for instance.")
    return voxels.reshape(*voxels.shape[:3], -1), image.affine


def read_aligned(paths: Sequence[str]) -> tuple[list[np.ndarray], int]:
    """Each file of one case as (slices, channels, H, W), and the axis that they are sliced along."""
    volumes, affines = zip(*map(read_volume, paths), strict=True)
    spacing = np.linalg.norm(affines[0][:3, :3], axis=0)
    for path, volume, affine in zip(paths, volumes, affines, strict=True):
        sizes = ["x".join(map(str, voxels.shape[:3])) for voxels in (volume, volumes[0])]
        check(sizes[0] == sizes[1], f"{path} is {sizes[0]}, but {paths[0]} is {sizes[1]}. Resample one to the other.")
        check(
            np.allclose(affine, affines[0], atol=spacing.min() / 2),
            f"The headers of {path} and {paths[0]} put them in different places, so their voxels may not line up. "
            "Resample one to the other, or copy the scan's affine if only the header is wrong.",
        )
    # Axial slices, unless the scan was taken in thick slices along another axis.
    axis = int(spacing.argmax()) if spacing.max() > 1.5 * spacing[2] else 2
    return [np.moveaxis(volume, (axis, 3), (0, 1)).swapaxes(2, 3) for volume in volumes], axis


def read_case(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """The scan (slices, channels, H, W) and its labels (slices, H, W)."""
    (*scans, labels), _ = read_aligned((*case.images, case.label))
    check(labels.shape[1] == 1, f"{case.label} has several channels. Labels need one value for each voxel.")
    return np.concatenate(scans, 1), labels[:, 0]


def occupied(used: np.ndarray, path: str) -> list[slice]:
    """The slices, rows and columns within a scan's empty margins."""
    check(used.any(), f"{path} holds nothing but zeros. Remove the case.")
    spans = [np.flatnonzero(used.any(others)) for others in ((1, 2), (0, 2), (0, 1))]
    return [slice(span[0], span[-1] + 1) for span in spans]


def standardize(scan: np.ndarray) -> np.ndarray:
    """Give each channel's non-zero voxels mean 0 and variance 1. The zeros around a stripped brain stay zero."""
    result = np.zeros(scan.shape, np.float16)
    for channel in range(scan.shape[1]):
        inside = scan[:, channel] != 0
        if (voxels := scan[:, channel][inside]).size:
            result[:, channel][inside] = (voxels - voxels.mean()) / (voxels.std() or 1)
    return result


def prepare(case: Case) -> tuple[Volume, Facts]:
    """Check a case, trim its empty margins and keep it in the cache, where one slice can be read alone."""
    key = survey.stamp([*case.images, case.label])
    files = [cache_folder("volumes") / f"{key}.{part}.npy" for part in Volume._fields[:3]]

    def convert() -> Facts:
        scan, labels = read_case(case)
        values = label_values.values_in(labels, case.label)
        slices, rows, columns = occupied(scan.any(1) | (labels != 0), case.images[0])
        scan = standardize(scan[slices, :, rows, columns])
        labels = np.ascontiguousarray(labels[slices, rows, columns], np.min_scalar_type(values[-1]))
        marked = np.flatnonzero(labels)
        marked = np.random.default_rng(0).choice(marked, min(len(marked), MOST_CENTRES), replace=False)
        centres = np.stack([*np.unravel_index(marked, labels.shape), labels.flat[marked]], 1).astype(np.int32)
        for file, array in zip(files, (scan, labels, centres), strict=True):
            with replacing(file) as draft, draft.open("wb") as out:
                np.save(out, array)
        return Facts(scan.shape, values, zlib.crc32(labels.data, zlib.crc32(scan.data)))

    facts = survey.remembered("volumes", key, Facts, convert)
    return Volume._make([*files, facts.shape[0]]), facts


def declared_names(root: Path) -> dict[int, str] | None:
    """The Decathlon's dataset.json maps values to names, and nnU-Net's maps names to values."""
    if not (file := root / "dataset.json").is_file():
        return label_values.listed_names(root)
    try:
        labels = json.loads(file.read_bytes())["labels"].items()
        return dict((value, name) if isinstance(value, int) else (int(name), str(value)) for name, value in labels)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise VivaceError(
            f'{file} should be JSON with "labels": {{"0": "background", "1": ...}} ({error!r}). Repair or remove it.'
        ) from error


def load_volumes(
    source: str | Path,
    resolution: tuple[int, int],
    labels: Sequence[int] | None = None,
    ignore_label: int | None = None,
    trained: Mapping[str, Any] | None = None,
    plain_epochs: int = 0,
) -> Data:
    """`resolution` is the (height, width) of a training crop, and `labels` are the values that are classes."""
    root = pairs.unwrap(layout.existing(source))
    given = find_cases(root)
    check(
        given,
        f"Found no labelled volumes in {root}. Put them in imagesTr/ and labelsTr/ under the same names, or give "
        "each case a folder with BraTS's _flair, _t1, _t1ce, _t2 and _seg files.",
    )
    splits, notes = holdout.settle_splits(given, root, trained, lambda name: BRATS_VISIT.sub(r"\1", name))
    cases = [case for members in splits.values() for case in members]
    prepared = dict(zip(cases, survey.in_threads(prepare, cases), strict=True))
    facts = {case: fact for case, (_, fact) in prepared.items()}
    found = {case.label: fact.values for case, fact in facts.items()}
    if trained is None:
        seen = {case.label: found[case.label] for case in given.get("train") or given[holdout.UNSPLIT]}
        names, present = declared_names(root), set().union(*seen.values())
        # Until 2022, BraTS called enhancing tumour 4 and had no 3.
        if not names and len(cases[0].images) == len(SCANS) and present & {3, 4} == {4}:
            names = {0: "background", 1: "necrotic core", 2: "oedema", 4: "enhancing tumour"}
        info = label_values.describe(seen, names, labels, ignore_label)
        info |= {
            "channels": facts[cases[0]].shape[1],
            "kind": "volumes",
            "witnesses": holdout.witnesses(splits["train"]),
        }
    else:
        info = dict(trained)
        check(info["kind"] == "volumes", f"This run was trained on pictures, and {root} holds volumes.")
    label_values.check_range(found, info)
    for case, fact in facts.items():
        check(
            fact.shape[1] == info["channels"],
            f"{case.images[0]} has {fact.shape[1]} channels where {info['channels']} are expected. Check its scans.",
        )

    usual = np.median([facts[case].shape[2:] for case in splits.get("train", cases)], axis=0)
    crop = tuple(np.minimum(resolution, np.ceil(usual / 8) * 8).astype(int).tolist())
    if trained is None and crop != tuple(resolution):
        notes.append(f"The slices are small, so training crops are {crop[0]} high and {crop[1]} wide.")
    table = label_values.lookup(info)
    sources = {
        split: VolumeSource([prepared[case][0] for case in members], table, crop, split != "train", plain_epochs)
        for split, members in splits.items()
    }
    contents = [(split, case.name, facts[case].checksum) for split, members in splits.items() for case in members]
    return Data(sources.get("train"), sources.get("val"), sources.get("test"), info, survey.digest(contents), notes)
