"""Telling which reader a path, name or URL of pictures needs."""

import posixpath
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import unquote

from data import builtin_images, cifar, image_folder, layout, mnist, remote, tars
from data.decode import SUFFIXES
from data.found_cache import read_and_keep, recalled, remembered
from data.labelled import Found
from data.lmdb_records import read_lmdb
from data.pack_format import MANIFEST, read_pack
from data.shards import Shards
from vivace.errors import check
from vivace.recipe import Builtin
from vivace.storage import Store
from vivace.urls import is_url, redact

CONTAINERS = (".tar", ".mdb", ".lmdb")


def containers_in(names: Collection[str]) -> list[str]:
    """Archives that lie beside pictures are only what those were unpacked from."""
    visible = [name for name in names if all(map(layout.is_visible, name.split("/")))]
    if any(name.lower().endswith(SUFFIXES) and "/" in name for name in visible):
        return []
    return [name for name in visible if name.lower().endswith(CONTAINERS) and not name.endswith("lock.mdb")]


def is_tar(name: str) -> bool:
    return name.lower().endswith(".tar")


def read_remote(url: str, skip: bool) -> Found | None:
    """The formats that need no copy of the whole folder, nor a server that can list it."""
    address, mark, query = url.partition("?")
    folder, name = posixpath.split(address)
    if is_tar(name):
        names = tars.expand(unquote(name) if url.lower().startswith("http") else name)
        return tars.read_tars(Shards(Store(folder + mark + query), names), names, skip)
    store = Store(url)
    if remote.has(store, MANIFEST):  # first, since web servers often forbid asking for the folder itself
        return read_pack(store)
    if store.stat():
        return None
    listing = store.list()
    names = containers_in(listing)
    return tars.read_tars(Shards(store, names, listing), names, skip) if names and all(map(is_tar, names)) else None


def read_containers(path: Path, skip: bool) -> Found | None:
    if (path / MANIFEST).is_file():
        return read_pack(path)
    if not path.is_dir():
        root, names = path.parent, containers_in([path.name] if path.exists() else tars.expand(path.name))
    elif any(entry.is_dir() and layout.holds(entry.path, SUFFIXES) for entry in layout.entries(path)):
        return None
    else:
        root, below = path, layout.walk(path, (*CONTAINERS, *SUFFIXES))
        files = [name.removeprefix(f"{path}/") for name in below]
        names = containers_in(files)
        if len(files) - len(names) > 2 * len(names) + 2:  # loose pictures, not a preview or two
            return None
    if not names:
        return None
    check(len(set(map(is_tar, names))) == 1, f"{path} holds both tar files and LMDB databases. Move one kind away.")
    return tars.read_tars(Shards(root, names), names, skip) if is_tar(names[0]) else read_lmdb(root, names, skip)


def find(source: str | Builtin, classes: Sequence[str], skip: bool, with_test: bool = False) -> Found:
    """`classes` are those of the network being scored, if one is."""
    if isinstance(source, Builtin):
        return builtin_images.digits() if source is Builtin.DEMO else builtin_images.tinted_noise()
    shown = redact(source)
    if is_url(source):
        if found := read_remote(source, skip):
            return found
        source = str(remote.mirror(source))
    path, with_test = Path(source).expanduser().absolute(), with_test or bool(classes)
    key = ["folder", path, list(classes), with_test, skip]
    if found := recalled(key):  # first, since each test below lists the folder
        return found
    if batches := cifar.locate(source):
        return remembered(["cifar", batches.absolute()], lambda: cifar.read_cifar(batches.absolute()))
    if idx := mnist.locate(source):
        return remembered(["idx", idx.absolute()], lambda: mnist.read_mnist(idx.absolute()))
    if found := read_containers(path, skip):
        return found
    check(
        layout.existing(source).is_dir() or path.suffix.lower() in (".csv", ".tsv", ".txt"),
        f"{shown} is one file. Give --data a folder of images (unpack an archive first), or a label file.",
    )
    return read_and_keep(key, lambda: image_folder.read_folder(path, set(classes), with_test, skip))
