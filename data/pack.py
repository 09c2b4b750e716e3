"""Pack labelled pictures into a few large files that load several times as fast.

    python -m data.pack SOURCE TARGET

SOURCE is anything that an image recipe takes as --data. Give TARGET as --data from then on.
If packing is cut short, the same command carries on.
"""

import fcntl
import hashlib
import io
import itertools
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tyro
from PIL import Image
from rich.console import Console
from rich.progress import track

from data import decode, image_formats, layout
from data.image_check import checked
from data.labelled import Found, Labelled, numbered
from data.pack_format import FORMAT, INDEX, MANIFEST, Manifest, Split, index_name, read_manifest, shard_name
from data.records import encoded
from vivace import downloads, files
from vivace.cli.guard import guarded
from vivace.errors import check, printable, require
from vivace.urls import is_url

SHARD = 4096  # pictures
BATCH = 128  # pictures in memory at once
LONGEST_JPEG_SIDE = 65_500


def packed_picture(pictures: Any, index: int, size: int, quality: int) -> tuple[bytes, bool]:
    """Its bytes, and whether it was shrunk. One that is small enough loses nothing."""
    if pictures.ndim > 1:
        return decode.ppm(pictures[index]), False
    image = encoded(pictures, index)
    scale = size / min(image.width, image.height)
    height, width = round(image.height * scale), round(image.width * scale)
    if scale >= 1 or max(height, width) > LONGEST_JPEG_SIDE:
        return image.content, False
    small = decode.resized(image.pixels(2 * scale), height, width, "bicubic")[0].permute(1, 2, 0).numpy()
    Image.fromarray(small).save(content := io.BytesIO(), "JPEG", quality=quality, optimize=True)
    return content.getvalue(), True


def write_shard(path: Path, samples: Labelled, places: range, size: int, quality: int) -> None:
    arrow = require("pyarrow", "pack")
    kinds = {"image": arrow.large_binary(), "label": arrow.string(), "key": arrow.uint64(), "shrunk": arrow.bool_()}
    schema = arrow.schema(kinds, {"vivace_format": str(FORMAT)})
    with files.replacing(path) as draft, arrow.ipc.new_file(str(draft), schema) as writer, ThreadPoolExecutor() as pool:
        for part in (places[at : at + BATCH] for at in range(0, len(places), BATCH)):
            made = pool.map(lambda index: packed_picture(samples.pictures, index, size, quality), part)
            contents, shrunk = zip(*made, strict=True)
            columns = [contents, samples.labels[part].tolist(), samples.keys[part], shrunk]
            writer.write_batch(arrow.record_batch(columns, schema=schema))


def places_in(path: Path, shard: int) -> tuple[list[tuple[int, int, int, int]], bool]:
    """Where each picture lies in a finished shard, and whether any was shrunk."""
    arrow = require("pyarrow", "pack")
    rows, shrunk = [], False
    with arrow.memory_map(str(path)) as file:
        whole = file.read_buffer()
        reader = arrow.ipc.open_file(whole)
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            shrunk |= bool(batch["shrunk"].true_count)
            _, offsets, data = batch["image"].buffers()  # views of the mapped file
            for start, stop in itertools.pairwise(np.frombuffer(offsets, np.int64, len(batch) + 1).tolist()):
                at = data.address - whole.address + start
                rows.append((shard, at, stop - start, zlib.crc32(whole[at : at + stop - start])))
    return rows, shrunk


def plan(found: Found, size: int, quality: int) -> Manifest:
    digest, splits = hashlib.sha256(f"{size} {quality} {SHARD}".encode()), dict[Any, Split]()
    for name, samples in found.splits.items():
        labels, places = numbered(samples.labels)
        digest.update(repr((name, labels)).encode() + samples.keys.tobytes() + places.tobytes())
        splits[name] = Split(len(places), labels)
    shapes = {samples.pictures.shape[1:3] for samples in found.splits.values()}
    return Manifest(
        source=digest.hexdigest()[:16],
        size=None,
        quality=quality,
        pixels=(shapes.pop() or None) if len(shapes) == 1 else None,
        classes=found.classes,
        scores_on_test=found.scores_on_test,
        splits=splits,
    )


def write_manifest(target: Path, manifest: Manifest) -> None:
    with files.replacing(target / MANIFEST) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(manifest), indent=1))


def write_split(target: Path, name: str, samples: Labelled, manifest: Manifest, size: int) -> None:
    split, console = manifest.splits[name], Console(stderr=True)  # type: ignore[index]
    index = np.empty(split.pictures, INDEX)
    index["label"], index["key"] = numbered(samples.labels)[1], samples.keys
    # Scores should not move, so the splits that are scored keep more: most of ImageNet's are left as they are.
    how = (2 * size, max(manifest.quality, 95)) if name in ("val", "test") else (size, manifest.quality)
    shards = range(-(-split.pictures // SHARD))
    for number in track(shards, f"Packing {name}", console=console, transient=True, disable=not console.is_terminal):
        path, places = target / shard_name(name, number), range(split.pictures)[number * SHARD : (number + 1) * SHARD]
        if not path.exists():
            write_shard(path, samples, places, *how)
        index["row"][places.start : places.stop], shrunk = places_in(path, number)
        manifest.size = size if shrunk else manifest.size
        split.shards.append(path.stat().st_size)
    with files.replacing(target / index_name(name)) as draft, draft.open("wb") as file:
        np.save(file, index)


def pack(source: str, target: str, /, size: int = 256, quality: int = 85, skip_broken: bool = False) -> None:
    """
    Args:
        source: A folder, label file, archive, name or URL, as for --data.
        target: A new or empty folder.
        size: Larger pictures are shrunk until their shorter side is this, or twice this in val and test.
        quality: The JPEG quality of the training pictures that are shrunk.
        skip_broken: Leave out files that cannot be read or have no label, and report them.
    """
    check(size >= 1, f"--size must be at least 1, not {size}.")
    check(1 <= quality <= 100, f"--quality must be from 1 to 100, not {quality}.")
    check(not is_url(target), "TARGET must be a local folder. Pack there, then upload the folder.")
    require("pyarrow", "pack")
    folder = Path(target).expanduser()
    is_free = not folder.exists() or (folder.is_dir() and not layout.entries(folder))
    check(is_free or (folder / MANIFEST).is_file(), f"{target} is not an empty folder. Give a new one.")
    found = image_formats.find(source, (), skip_broken, with_test=True)
    check(not found.altered, "SOURCE is packed already, and would be compressed twice. Pack the original pictures.")
    found.splits = {name: checked(samples, skip_broken, found.notes) for name, samples in found.splits.items()}
    manifest = plan(found, size, quality)
    folder.mkdir(parents=True, exist_ok=True)
    with downloads.locked(folder, fcntl.LOCK_EX):
        if (folder / MANIFEST).exists():
            check(
                read_manifest(folder).source == manifest.source,
                f"{target} holds a pack of other pictures or with other settings. Give a new folder, or delete it.",
            )
        else:
            write_manifest(folder, manifest)
        for draft in folder.glob(".*.arrow.*.part"):  # left by a process that was killed
            draft.unlink()
        for name, samples in found.splits.items():
            write_split(folder, name, samples, manifest, size)
        manifest.complete = True
        write_manifest(folder, manifest)
    counts = ", ".join(f"{split.pictures:,} in {name}" for name, split in manifest.splits.items())
    megabytes = sum(sum(split.shards) for split in manifest.splits.values()) / 1e6
    for line in (*found.notes, f"Packed {counts} ({megabytes:,.1f} MB). Train with --data {target}"):
        print(printable(line))


if __name__ == "__main__":
    with guarded():
        tyro.cli(pack, description=__doc__)
