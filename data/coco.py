"""Pictures with boxes, from COCO JSON."""

import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data import coco_files, decode, holdout, layout, pairs, survey
from data.box_source import BoxSource, Scene
from data.coco_files import Contents
from data.orientation import DrawnOn, Photo, label_turns, turn_boxes
from vivace.errors import VivaceError, check
from vivace.source import Data

# The orientation tag and the upright size.
Facts = tuple[int, tuple[int, int]]


def read_photos(file: Path, images: Sequence[coco_files.Image]) -> list[Photo]:
    paths = coco_files.find_images(file, images)
    for path in paths:
        check(os.path.isfile(path), f"{file} lists {path}, which does not exist. Add it, or remove it from the list.")
    key = survey.stamp(paths)
    facts = survey.remembered("photos", key, list[Facts], lambda: survey.in_threads(decode.inspect, paths))
    photos = []
    for image, path, (orientation, size) in zip(images, paths, facts, strict=True):
        photo = Photo(path, orientation, size, (image.width, image.height) if image.width and image.height else None)
        check(
            photo.labelled_size in (None, size, photo.stored_size),
            f"{path} is {size[0]}x{size[1]}, but {file} says {image.width}x{image.height}, so its boxes would be "
            "misplaced. Use the image that was labelled.",
        )
        photos.append(photo)
    return photos


def read_rows(file: Path, contents: Contents, classes: Sequence[str]) -> np.ndarray:
    """A row for each annotation: the place of its image, its label, x, y, width, height, area and crowd mark."""
    places = {str(image.id): place for place, image in enumerate(contents.images)}
    names = {str(category.id): category.name for category in contents.categories}
    # By name, since files that were exported apart may number their categories differently.
    labels = {name: label for label, name in enumerate(classes, 1)}
    rows = np.empty((len(contents.annotations), 8), np.float32)
    for index, each in enumerate(contents.annotations):
        name, problem = names.get(str(each.category_id)), None
        if str(each.image_id) not in places:
            problem = f"the image_id {each.image_id}, which is not among its images"
        elif name is None:
            problem = f"the category_id {each.category_id}, which is not among its categories"
        elif name not in labels:
            problem = f"the category {name!r}, which the training data lacks"
        elif not (min(each.bbox[2:]) >= 0 and sum(map(abs, each.bbox)) < 1e9):
            problem = f"the bbox {list(each.bbox)}, which is no x, y, width and height"
        if problem or name is None:
            raise VivaceError(f"In {file}, annotations[{index}] has {problem}. Correct or remove it.")
        area = each.area or each.bbox[2] * each.bbox[3]
        rows[index] = (places[str(each.image_id)], labels[name], *each.bbox, area, bool(each.iscrowd))
    check(rows[:, 2:6].max() > 1, f"The boxes in {file} are all within one pixel. Give them in pixels, not as shares.")
    return rows


def read_scenes(file: Path, contents: Contents, classes: Sequence[str], drawn_on: DrawnOn | None) -> list[Scene]:
    rows, photos = read_rows(file, contents, classes), read_photos(file, contents.images)
    order = rows[:, 0].argsort(kind="stable")
    members = np.split(order, np.searchsorted(rows[order, 0], range(1, len(photos))))
    scenes = []
    for photo, turn, indices in zip(photos, label_turns(photos, drawn_on), members, strict=True):
        truth = rows[indices, 1:]
        boxes = truth[:, 1:5] = turn_boxes(truth[:, 1:5], turn, photo.size)
        outside = ((boxes[:, :2] > photo.size) | (boxes[:, :2] + boxes[:, 2:] < 0)).any(1)
        if outside.any():
            raise VivaceError(f"In {file}, annotations[{indices[outside][0]}] lies outside {photo.path}. Correct it.")
        scenes.append(Scene(Path(photo.path).name, photo.path, photo.size, truth))
    return scenes


def load_coco(
    source: str | Path,
    resolution: tuple[int, int],
    drawn_on: DrawnOn | None = None,
    overfit: int | None = None,
    trained: Mapping[str, Any] | None = None,
) -> Data:
    """`resolution` limits a picture's short and long side. `overfit` trains and scores on that many training images."""
    root = layout.existing(source)
    files = {holdout.UNSPLIT: root} if root.is_file() else coco_files.find_files(pairs.unwrap(root))
    if trained and "val" in files and not overfit:
        files.pop("train", None)
    info, given = dict(trained or {}), {}
    for split in sorted(files, key=lambda split: split != "train"):
        contents = coco_files.parse(files[split])
        if split == "test" and not contents.annotations:
            continue
        check(contents.annotations, f"{files[split]} has no annotations. Give a file with boxes.")
        info.setdefault("classes", list(dict.fromkeys(category.name for category in contents.categories)))
        given[split] = read_scenes(files[split], contents, info["classes"], drawn_on)
    check(given, f"{root} has no annotations. Give a file with boxes.")

    few = next(iter(given.values()))[:overfit]
    # On other data, a run that was overfitted is scored like any other.
    if overfit and (trained is None or trained.get("witnesses", {}).items() <= holdout.witnesses(few).items()):
        splits, notes = {"train": few, "val": few}, [f"The scores are of the {len(few)} images that are trained on."]
    else:
        splits, notes = holdout.settle_splits(given, root, trained)
    if trained is None:
        info["witnesses"] = holdout.witnesses(splits["train"])
    for split, scenes in splits.items():
        check(any(0 in scene.truth[:, 6] for scene in scenes), f"The {split} split of {root} has no boxes. Add some.")
    sources = {split: BoxSource(scenes, resolution) for split, scenes in splits.items()}
    marks = [
        (split, scene.name, zlib.crc32(scene.truth.tobytes(), os.path.getsize(scene.path)))
        for split, scenes in splits.items()
        for scene in scenes
    ]
    return Data(sources.get("train"), sources.get("val"), sources.get("test"), info, survey.digest(marks), notes)
