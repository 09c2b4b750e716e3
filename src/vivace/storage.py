"""Files at a URL, through fsspec: retried while the store is away, and with no credential in any message."""

import copy
import errno
import hashlib
import itertools
import os
import posixpath
import secrets
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, quote, unquote

from vivace import downloads, files
from vivace.errors import VivaceError, check, require
from vivace.urls import LOGIN, UNCLEAR, redact

T = TypeVar("T")

SSH, WEB = ("sftp", "ssh"), ("http", "https")
LIBRARIES = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
    **dict.fromkeys(SSH, ("sshfs", "sftp")),
    **dict.fromkeys(WEB, ("aiohttp", "http")),
}
OBJECT_STORES = LIBRARIES.keys() - {*SSH, *WEB}
# Waiting does not cure these. They go by name, because their libraries may not be installed.
REFUSALS = {
    *("PermissionError", "IsADirectoryError", "NotADirectoryError", "FileExistsError", "ValueError", "TypeError"),
    *("NotImplementedError", "NoCredentialsError", "ParamValidationError", "HostKeyNotVerifiable"),
    "ClientAuthenticationError",
}
VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "Last-Modified")
# A store that has never answered is more likely mistyped than away.
FIRST_CONTACT_SECONDS = 10
TRANSFERS = 8
# Stands for the version of a file that has none, which is then fetched once for each start.
THIS_START = secrets.token_hex(8)


class Missing(VivaceError):
    """The store answered, and has no such file."""


class Unreachable(VivaceError):
    """The store did not answer for as long as we waited."""


class Entry(NamedTuple):
    size: int | None  # None where a web server does not say
    version: str  # changes when the file does


def patience() -> float:
    return float(os.environ.get("VIVACE_STORE_PATIENCE", 600))


def entry(info: dict[str, Any]) -> Entry:
    return Entry(info.get("size"), str(next((info[key] for key in VERSION_KEYS if info.get(key)), "")))


class Store:
    """A file or folder at a URL. Names are relative to it, with "" for itself. It can go to other processes."""

    def __init__(self, url: str) -> None:
        check(
            not UNCLEAR.match(url.partition("?")[0]),
            "It is unclear where this URL's password ends. Write a space, / or @ in it as %20, %2F or %40.",
        )
        scheme, _, rest = url.partition("://")
        self.scheme = scheme.lower()
        self.private = f"{self.scheme}://{rest}"
        self.url = redact(self.private).rstrip("/")
        self.has_answered = False
        self.gives_up = False  # set while the run is ending, so that nothing waits for the store
        self.prefix: list[str] = []
        self.connections: dict[int, tuple[Any, str]] = {}  # by process, as a connection does not survive a fork
        login = LOGIN.search(self.private)
        self.password = (login["password"] or "")[1:] if login else ""
        check(
            not self.password or self.scheme in (*SSH, *WEB, "ftp"),
            f"{self.url} takes its keys from the environment or its own configuration files, not from the URL.",
        )

    def __repr__(self) -> str:
        return self.url

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"connections": {}}

    def within(self, name: str) -> "Store":
        """A file or folder inside this one, on the same connection."""
        inner = copy.copy(self)
        inner.prefix, inner.url, inner.connections = [*self.prefix, name], f"{self.url}/{name}", self.connections
        return inner

    def connect(self) -> tuple[Any, str]:
        if os.getpid() not in self.connections:
            fsspec = require("fsspec", "http")
            if self.scheme in LIBRARIES:
                require(*LIBRARIES[self.scheme])
            options: dict[str, Any] = {"skip_instance_cache": True}
            url = self.private
            if self.scheme in SSH:
                # By default the library trusts any host. An empty tuple makes it read ~/.ssh/known_hosts.
                safe = {"known_hosts": (), "connect_timeout": 30, "keepalive_interval": 15}
                options |= safe | fsspec.config.conf.get(self.scheme, {})
                options |= {"password": unquote(self.password)} if self.password else {}
                url = redact(url)
            elif self.scheme in OBJECT_STORES:
                options["use_listings_cache"] = False  # other processes write there too
            elif self.scheme in WEB:
                timeout = require("aiohttp", "http").ClientTimeout(sock_connect=30, sock_read=60)
                options["client_kwargs"] = {"timeout": timeout, "trust_env": True}
            self.connections[os.getpid()] = fsspec.core.url_to_fs(url, **options)
        return self.connections[os.getpid()]

    def attempt(self, name: str, work: Callable[[Any, str], T]) -> T:
        """`work(filesystem, path)`, tried again on a new connection until the store answers."""
        began, where = time.monotonic(), f"{self.url}/{name}".rstrip("/")
        name = "/".join(filter(None, [*self.prefix, name]))
        for tries in itertools.count():
            try:
                system, root = self.connect()
                base, mark, query = root.partition("?") if self.scheme in WEB else (root, "", "")
                path = f"{base.rstrip('/')}/{quote(name) if self.scheme in WEB else name}{mark}{query}"
                result = work(system, path if name else root)
                self.has_answered = True
                return result
            except VivaceError:
                raise
            except Exception as error:
                # fsspec reports any failure of a web server as a missing file.
                cause = error.__cause__ if self.scheme in WEB and error.__cause__ else error
                status = getattr(cause, "status", None) if self.scheme in WEB else None
                if isinstance(cause, FileNotFoundError) or status in (404, 410):
                    self.has_answered = True
                    raise Missing(f"{where} does not exist. Check the URL.") from None
                why = redact(f"{type(cause).__name__}: {cause}")
                why = why.replace(self.password, "***") if self.password else why
                refused = status in (400, 401, 403) or getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                # `from None`, because a traceback would show the library's message, with the whole URL.
                if refused or REFUSALS & {kind.__name__ for kind in type(cause).__mro__}:
                    raise VivaceError(f"Cannot use {where} ({why}). Check the URL and your credentials.") from None
                limit = patience() if self.has_answered else min(patience(), FIRST_CONTACT_SECONDS)
                if time.monotonic() - began >= limit or self.gives_up:
                    raise Unreachable(f"Cannot reach {where} ({why}). Check the URL and the network.") from None
                if tries == 1 and self.has_answered:
                    warnings.warn(f"{self.url} does not answer ({why}). Trying for {limit:.0f} s.", stacklevel=1)
            self.connections.pop(os.getpid(), None)
            time.sleep(min(0.2 * 2**tries, 15))
        raise AssertionError

    def stat(self, name: str = "") -> Entry | None:
        """None for a folder, or where there is nothing."""
        with suppress(Missing):
            info = self.attempt(name, lambda system, path: system.info(path))
            is_index = self.scheme in WEB and info.get("mimetype") == "text/html"
            if info["type"] == "directory" or is_index:
                return None
            found = entry(info)
            if self.scheme in WEB and not info.get("ETag"):
                # The query may choose the file, and the cache knows the URL only without it.
                query = hashlib.sha256(self.private.partition("?")[2].encode()).hexdigest()[:16]
                return found._replace(version=f"{found.version or THIS_START} {query}")
            return found
        return None

    def list(self, folder: str = "") -> dict[str, Entry]:
        """Every file at any depth, sorted by name. Empty where the folder does not exist."""

        # Not fsspec's `find`, which takes a lost connection for an empty folder.
        def children(system: Any, path: str) -> dict[str, dict[str, Any]]:
            if self.scheme in WEB and "?" in path:
                # fsspec joins each link to the end of the URL, and takes a listing's query from its options alone.
                path, _, query = path.partition("?")
                params = parse_qsl(query, keep_blank_values=True)
                system = type(system)(**system.storage_options | {"params": params, "skip_instance_cache": True})
            path = path.rstrip("/")
            found = system.ls(path + "/" * (self.scheme in WEB), detail=True)
            named = {posixpath.basename(x["name"].rstrip("/")): x for x in found if x["name"].rstrip("/") != path}
            return {unquote(k): v for k, v in named.items() if "?" not in k} if self.scheme in WEB else named

        found: dict[str, Entry] = {}
        with suppress(Missing):
            for child, info in self.attempt(folder, children).items():
                if child in ("", ".", "..") or "/" in child:
                    continue
                name = posixpath.join(folder, child)
                is_vague = info["type"] == "link" or (info["type"] == "file" and info.get("size") is None)
                file = self.stat(name) if is_vague else entry(info) if info["type"] == "file" else None
                found |= {name: file} if file else self.list(name)
        return dict(sorted(found.items()))

    def read(self, name: str = "", start: int | None = None, end: int | None = None) -> bytes:
        return self.attempt(name, lambda system, path: system.cat_file(path, start=start, end=end))

    def download(self, name: str, target: Path) -> None:
        """The target appears whole or not at all."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(target) as draft:
            self.attempt(name, lambda system, path: system.get_file(path, str(draft)))

    def upload(self, source: Path, name: str) -> None:
        """The file appears in the store whole or not at all."""
        check(self.scheme not in WEB, f"{self.url} can only be read. Write to S3, GCS, Azure or SFTP.")

        def put(system: Any, path: str) -> None:
            if self.scheme in OBJECT_STORES:  # they show only finished uploads
                return system.put_file(str(source), path)
            folder, base = posixpath.split(path)
            system.makedirs(folder, exist_ok=True)
            system.put_file(str(source), f"{folder}/.{base}.part")
            system.mv(f"{folder}/.{base}.part", path)

        self.attempt(name, put)

    def delete(self, name: str) -> None:
        with suppress(Missing):
            self.attempt(name, lambda system, path: system.rm_file(path))

    def delete_folder(self, name: str) -> None:
        """An empty one. Object stores have no folders to delete."""

        def remove(system: Any, path: str) -> None:
            with suppress(Exception):  # another process may have got there first
                system.rmdir(path)

        if self.scheme not in OBJECT_STORES:
            self.attempt(name, remove)

    @contextmanager
    def cached(self, name: str = "", known: Entry | None = None) -> Iterator[Path]:
        """A local copy of one file, which stays in the cache at least until the block ends.

        With `known`, from `list` or `stat`, a cached file costs no request.
        """
        known = known or self.stat(name)
        where = f"{self.url}/{name}".rstrip("/")
        if known is None:
            raise Missing(f"{where} does not exist, or is no file. Check the URL.")
        with downloads.holding(where, known, known.size or 0) as folder:
            path = folder / unquote(posixpath.basename(where)).replace("/", "_")
            with downloads.filling(folder):
                if not path.exists():
                    self.download(name, path)
            yield path

    @contextmanager
    def mirrored(self) -> Iterator[Path]:
        """A local copy of the whole file or folder. A download that was cut off goes on where it stopped."""
        if known := self.stat():
            with self.cached("", known) as path:
                yield path
            return
        if not (listing := self.list()):
            raise Missing(f"{self.url} does not exist, or is empty. Check the URL.")
        with self.copies(listing) as root:
            yield root

    @contextmanager
    def copies(self, listing: dict[str, Entry]) -> Iterator[Path]:
        """A local folder with those files. However many they are, one open file holds them in the cache."""
        sizes = [file.size for file in listing.values()]
        with downloads.holding(self.url, listing, 0 if None in sizes else sum(filter(None, sizes))) as folder:
            root = folder / posixpath.basename(self.url)
            with downloads.filling(folder), ThreadPoolExecutor(TRANSFERS) as pool:
                wanted = [name for name in listing if not (root / name).exists()]
                for _ in pool.map(lambda name: self.download(name, root / name), wanted):
                    pass
            yield root
