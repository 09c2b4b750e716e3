"""LMDB databases of labelled pictures. LMDB fixes no layout, so this reads the usual ones."""

import os
import pickletools
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from data import decode, watch
from data.containers import Sample, examined, joined
from data.found_cache import remembered
from data.labelled import Found
from vivace.errors import VivaceError, check, require

BOOKKEEPING = re.compile(rb"__\w+__|num[-_]samples|length|keys|meta_info|label[-_][^/\\]*", re.S)
PAIRED = re.compile(rb"image([-_][^/\\]*)", re.S)
PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF|GIF8|BM|II\*\0|MM\0\*|P[56]\s")
# A pickle's opcodes are only read, as text would be. These are all that a pair of bytes and a label needs.
PICKLED_VALUE = re.compile(r"(SHORT_)?BIN(BYTES|UNICODE|INT)\d?|LONG1")
PICKLED_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "MARK", "TUPLE2", "EMPTY_LIST", "APPENDS", "STOP"}
OPEN: dict[Path, tuple[str, Any]] = {}  # the library refuses to open a database twice in one process
LOCK = threading.Lock()


def environment(path: Path, version: str) -> Any:
    """Read-only and without LMDB's lock file, so nothing is written beside the data."""
    lmdb, state = require("lmdb", "lmdb"), f"{os.getpid()} {version}"
    with LOCK:
        if path in OPEN and OPEN[path][0] != state:
            OPEN.pop(path)[1].close()
        if path not in OPEN:
            OPEN[path] = state, lmdb.open(str(path), subdir=False, readonly=True, lock=False, readahead=False)
        return OPEN[path][1]


def from_datum(value: bytes) -> tuple[bytes, int | None]:
    """Caffe's protocol buffer: 1 channels, 2 height, 3 width, 4 data, 5 label, 7 whether the data is encoded."""
    fields: dict[int, Any] = {}
    at = 0

    def varint() -> int:
        nonlocal at
        number = 0
        for shift in range(0, 70, 7):
            number, at = number | (value[at] & 127) << shift, at + 1
            if value[at - 1] < 128:
                break
        return number

    while at < len(value):
        field, kind = divmod(varint(), 8)
        if kind != 2 * (field == 4) or field not in (1, 2, 3, 4, 5, 7):
            raise ValueError("it is in none of the layouts that docs/data-formats.md lists")
        fields[field] = varint()
        if field == 4:
            fields[4], at = value[at : at + fields[4]], at + fields[4]
    if fields.get(7):
        return fields[4], fields.get(5)
    planes = np.frombuffer(fields[4], np.uint8).reshape(fields[1], fields[2], fields[3])
    return decode.ppm(np.broadcast_to(planes[::-1].transpose(1, 2, 0), (*planes.shape[1:], 3))), fields.get(5)  # BGR


def from_pickle(value: bytes) -> list[Any]:
    found = []
    for opcode, argument, _ in pickletools.genops(value):
        if PICKLED_VALUE.fullmatch(opcode.name):
            found.append(argument)
        elif opcode.name not in PICKLED_FRAMING:
            raise ValueError("it is a pickle of more than bytes and a label, and loading data never runs code")
    return found


def unpacked(value: bytes) -> tuple[bytes, Any]:
    """The encoded picture in a value, and its label if it holds one."""
    if PICTURE.match(value):
        return value, None
    if value[:1] not in (b"\x80", b"\x92"):
        return from_datum(value)
    content, label = from_pickle(value) if value[0] == 0x80 else msgspec.msgpack.decode(value)
    if not isinstance(content, bytes) or type(label) not in (int, str):
        raise ValueError("it is not a pair of a picture's bytes and a label")
    return content, label


def label_by_key(key: bytes, reader: Any) -> str:
    if paired := PAIRED.fullmatch(key):
        return (reader.get(b"label" + paired[1]) or b"").decode()
    return "".join(key.decode().replace("\\", "/").split("/")[-2:-1])


def samples_in(reader: Any, path: Path) -> Iterator[Sample | str]:
    for key, value in reader.cursor():
        if not BOOKKEEPING.fullmatch(key):
            name = f"{repr(key)[1:]} in {path}"
            try:
                content, label = unpacked(value)
                label = str(label_by_key(key, reader) if label is None else label).strip()
            except (ValueError, LookupError, msgspec.DecodeError, RecursionError) as error:
                yield f"{name} is not a labelled picture ({error})."
            else:
                yield Sample((0, key, len(key)), content, label, name) if label else f"{name} has no label."


class Databases:
    readers = 0

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths, self.versions = paths, [watch.stamp(str(path)) for path in paths]

    def read(self, row: Any) -> tuple[bytes, str]:
        shard, key, length = row.item()
        key = key.ljust(length, b"\0")  # NumPy drops the zeros that a key ends in
        with environment(self.paths[shard], self.versions[shard]).begin() as reader:
            value, name = reader.get(key), f"{repr(key)[1:]} in {self.paths[shard]}"
        check(value, f"{name} has gone. Do not change a database while training on it.")
        return unpacked(value)[0], name

    def index(self, shard: int) -> Found:
        path = self.paths[shard]
        try:
            opened = environment(path, self.versions[shard])
            # Reading past the end of a mapped file would kill the process.
            whole = (opened.info()["last_pgno"] + 1) * opened.stat()["psize"]
            check(path.stat().st_size >= whole, f"{path} is cut short. Copy it again.")
            with opened.begin() as reader:
                longest = max(map(len, reader.cursor().iternext(values=False)), default=1)
                row = np.dtype([("shard", "<u4"), ("key", f"S{longest}"), ("length", "<u2")])
                return examined(samples_in(reader, path), row)
        except require("lmdb", "lmdb").Error as error:
            raise VivaceError(f"{path} cannot be read as LMDB ({error}). Copy it again.") from error


def read_lmdb(root: Path, names: Sequence[str], skip: bool) -> Found:
    databases = Databases([(root / name).resolve() for name in names])
    parts = [
        remembered(["lmdb", path], lambda shard=shard: databases.index(shard), version, fewest=0)  # type: ignore[misc]
        for shard, (path, version) in enumerate(zip(databases.paths, databases.versions, strict=True))
    ]
    return joined(databases, names, parts, skip)
