"""WebDataset: tar files in which the members that share a name, up to its first dot, are one sample."""

import itertools
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from data import layout
from data.containers import Sample, examined, joined
from data.decode import SUFFIXES
from data.found_cache import remembered
from data.labelled import Found
from data.shards import ROW, Shards
from vivace.errors import VivaceError, check

LABEL_PARTS = ("cls", "cls.txt", "cls2", "class", "label", "label.txt")
LABEL_FIELDS = ("label", "cls", "class", "class_id", "category")
LONGEST_LABEL, LONGEST_JSON = 1 << 10, 1 << 24
RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
MOST_SHARDS = 1_000_000


def expand(name: str) -> list[str]:
    """The names that train-{000..127}.tar stands for."""
    if not (found := RANGE.search(name)):
        return [name]
    first, last = int(found[1]), int(found[2])
    check(0 <= last - first < MOST_SHARDS, f"{found[0]} must count upwards, through at most {MOST_SHARDS:,} numbers.")
    return [f"{name[: found.start()]}{n:0{len(found[1])}}{name[found.end() :]}" for n in range(first, last + 1)]


def members(archive: Any) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """The sample's name, the part's name and the member, for each visible file."""
    while member := archive.next():
        archive.members.clear()  # or it keeps them all
        path = PurePosixPath(member.name)
        if member.isreg() and all(map(layout.is_visible, path.parts)):
            stem, _, part = path.name.partition(".")
            yield str(path.parent / stem), part.lower(), member


def label_of(archive: Any, parts: dict[str, tarfile.TarInfo]) -> str | None:
    for part in LABEL_PARTS:
        if part in parts and parts[part].size <= LONGEST_LABEL:
            return archive.extractfile(parts[part]).read().decode("utf-8-sig").strip()
    if "json" in parts and parts["json"].size <= LONGEST_JSON:
        fields = msgspec.json.decode(archive.extractfile(parts["json"]).read().decode("utf-8-sig"))
        fields = {key.lower(): value for key, value in fields.items()} if isinstance(fields, dict) else {}
        return next((str(fields[key]).strip() for key in LABEL_FIELDS if type(fields.get(key)) in (int, str)), None)
    return None


def samples_in(path: Path, shown: str) -> Iterator[Sample | str]:
    """Each sample, or what is wrong with it."""
    try:
        with tarfile.open(path, "r:") as archive:
            for stem, group in itertools.groupby(members(archive), lambda found: found[0]):
                parts, name = {part: member for _, part, member in group}, f"{stem} in {shown}"
                pictures = [member for part, member in parts.items() if f".{part}".endswith(SUFFIXES)]
                try:
                    label = label_of(archive, parts)
                except (ValueError, msgspec.DecodeError, RecursionError) as error:
                    yield f"The label of {name} cannot be read ({error})."
                    continue
                if len(pictures) == 1 and label:
                    content = archive.extractfile(pictures[0]).read()  # type: ignore[union-attr]
                    yield Sample((0, pictures[0].offset_data, len(content), zlib.crc32(content)), content, label, name)
                elif len(pictures) == 1:
                    yield f"{name} has no label: a .cls file, or a .json with `label`. Unpack a tar of class folders."
                elif pictures or label:
                    yield f"{name} has {len(pictures)} pictures, where a sample needs one."
            # tarfile takes a file that is cut between two members for a whole one.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it ends too soon")
    except tarfile.TarError as error:
        raise VivaceError(f"{shown} is not a whole, uncompressed tar file ({error}). Copy or unpack it.") from error


def read_tars(shards: Shards, names: Sequence[str], skip: bool) -> Found:
    """`names` give the shards' splits. Each shard is read through once, and its index kept."""

    def index(shard: int) -> Found:
        with shards.whole(shard) as path:
            return examined(samples_in(path, shards.shown[shard]), ROW)

    parts = [
        remembered(["tar", shown], lambda shard=shard: index(shard), version, fewest=0)  # type: ignore[misc]
        for shard, (shown, version) in enumerate(zip(shards.shown, shards.versions, strict=True))
    ]
    found = joined(shards, names, parts, skip)
    found.notes += shards.notes()
    return found
