"""Reading documents from files, URLs and the hub's data sets, a bounded piece at a time."""

import bz2
import gzip
import http.client
import io
import itertools
import lzma
import math
import re
import shutil
import tempfile
import time
import urllib.parse
import urllib.request
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO, Any, Protocol

import msgspec

from data import tables
from vivace import storage
from vivace.errors import VivaceError, check, require
from vivace.urls import redact

PLAIN = (".txt", ".text", ".md", ".rst", ".tokens", ".raw")
JSON = (".jsonl", ".ndjson", ".json")
DELIMITED = (".csv", ".tsv")
COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
SUFFIXES = (*(kind + packing for kind in PLAIN + JSON for packing in ("", *COMPRESSED)), *DELIMITED, ".parquet")
PIECE = 1 << 16  # characters
LONGEST_ROW = 1 << 28
# Tokenizers never join tokens across a lone space, so a cut just before one changes nothing.
LAST_GAP = re.compile(r".*\S(?= \S)", re.S)

# A document is its text, in pieces. It must be read to its end before the next is asked for.
Document = Iterable[str]


class Reader(Protocol):
    def read(self, state: Any) -> Iterator[str | None]:
        """The pieces of each document, then None. It starts from an earlier `state()`, or from None."""

    def state(self) -> Any:
        """The place after the document that has just ended, as JSON."""


def pieces(blocks: Iterable[str]) -> Iterator[str]:
    """The same text, cut where that does not change its tokens."""
    text = ""
    for block in blocks:
        if len(text) >= PIECE // 2:
            gap = LAST_GAP.match(text)
            cut = gap.end() if gap else text.rfind("\n") + 1 or len(text)
            yield text[:cut]
            text = text[cut:]
        text += block
    yield text


def whole(text: str) -> Document:
    return (text,) if len(text) <= PIECE else pieces(text[i : i + PIECE] for i in range(0, len(text), PIECE))


def column_of(names: Iterable[str], column: str, place: str) -> str:
    names = list(names)
    found = tables.matches(names, column)
    check(len(found) == 1, f"{place} has no column named {column}, but {', '.join(names)}. Choose with --text-column.")
    return names[found[0]]


def text_of(row: Any, column: str, name: str, number: int) -> Document:
    if isinstance(row, dict) and isinstance(row.get(column), str):
        return whole(row[column])
    place = f"{name}, row {number},"
    check(isinstance(row, dict), f'{place} is not an object such as {{"{column}": "..."}}. Repair or remove it.')
    text = row[column_of(row, column, place)]
    check(isinstance(text, str | None), f"{place} holds {text!r:.40} as its {column}, which is not text.")
    return whole(text or "")


def json_rows(file: IO[str], name: str, column: str) -> Iterator[Document]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW), ""), 1):
        if not line.isspace():
            try:
                row = msgspec.json.decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                raise VivaceError(
                    f"{name}, row {number}, is not valid JSON ({error}). Write one whole object on each line."
                ) from error
            yield text_of(row, column, name, number)


def parquet_rows(raw: IO[bytes], name: str, column: str) -> Iterator[Document]:
    with require("pyarrow.parquet", "text").ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file:
        column = column_of(file.schema_arrow.names, column, name)
        rows = itertools.chain.from_iterable(b.to_pylist() for b in file.iter_batches(256, columns=[column]))
        yield from (text_of(row, column, name, number) for number, row in enumerate(rows, 1))


def flatten(documents: Iterable[Document]) -> Iterator[str | None]:
    """The pieces of each document that is not blank, then None."""
    for document in documents:
        parts = iter(document)
        start = list(itertools.islice(parts, 2))
        if len(start) > 1 or start[0].strip():
            yield from start
            yield from parts
            yield None


def is_streamed(source: str) -> bool:
    """Whether this is one text file on a web server. Any other URL goes through the cache of downloads."""
    if not source.lower().startswith(("http://", "https://")):
        return False
    parts = urllib.parse.urlsplit(source)
    name = parts.path.lower()
    return "@" not in source.partition("?")[0] and name.endswith(SUFFIXES) and not name.endswith(DELIMITED)


class Download(io.RawIOBase):
    """The body of a URL. Where the connection drops, it asks for the rest, and fails if it cannot have that."""

    def __init__(self, url: str) -> None:
        self.url, self.done, self.version = url, 0, ""
        self.response: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        began = time.monotonic()
        for tries in itertools.count():
            try:
                self.response = self.response or self.rest()
                count = self.response.readinto(buffer)
                if not count and self.response.length:
                    raise ConnectionError("the connection dropped")
                self.done += count
                return count
            except (OSError, http.client.HTTPException) as error:
                self.close()
                limit = min(storage.patience(), math.inf if self.done else storage.FIRST_CONTACT_SECONDS)
                is_hopeless = 400 <= getattr(error, "code", 0) < 429 or (self.done and not self.version)
                if is_hopeless or time.monotonic() - began >= limit:
                    raise
            time.sleep(min(0.2 * (2**tries - 1), 15))
        raise AssertionError

    def rest(self) -> Any:
        headers = {"Range": f"bytes={self.done}-", "If-Range": self.version} if self.done else {}
        response = urllib.request.urlopen(urllib.request.Request(self.url, headers=headers), timeout=60)
        if self.done and response.status != 206:  # the file has changed, or the server sends only whole files
            response.close()
            self.version = ""
            raise ConnectionError("the connection dropped")
        self.version = self.version or response.headers.get("ETag") or response.headers.get("Last-Modified", "")
        return response

    def close(self) -> None:
        if self.response:
            self.response.close()
        self.response = None


def file_documents(source: str, column: str, lines: bool) -> Iterator[Document]:
    name = redact(source)
    path = Path((urllib.parse.urlsplit(name).path if is_streamed(name) else name).lower())
    unpack = COMPRESSED.get(path.suffix)
    kind = (Path(path.stem) if unpack else path).suffix
    with io.BufferedReader(Download(source)) if is_streamed(name) else open(source, "rb") as raw:
        if path.suffix == ".parquet" and is_streamed(name):
            with tempfile.TemporaryFile() as copy:  # Parquet keeps its index at the end
                shutil.copyfileobj(raw, copy)
                yield from parquet_rows(copy, name, column)
        elif path.suffix == ".parquet":
            yield from parquet_rows(raw, name, column)
        elif kind in DELIMITED or (path.suffix in JSON and raw.peek().lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"["):
            check(
                not unpack and not is_streamed(name),
                f"{name} is a table, which is not streamed. Give it as a plain file.",
            )
            yield from (whole(record.cells[0]) for record in tables.read_table(name, [column]))
        else:
            with io.TextIOWrapper(unpack(raw) if unpack else raw, encoding="utf-8-sig") as file:
                if kind in JSON:
                    yield from json_rows(file, name, column)
                elif lines:
                    yield from (whole(line.strip()) for line in file)
                else:
                    yield pieces(iter(lambda: file.read(PIECE), ""))


class Files:
    """Paths or URLs. A text file is one document, or with `lines` one for each line; other files have one a row."""

    def __init__(
        self,
        names: Sequence[str],
        column: str = "text",
        lines: bool = False,
        copy: Callable[[str], AbstractContextManager[Any]] = nullcontext,  # from a name to a path, while it is read
    ) -> None:
        self.names, self.column, self.lines, self.copy = names, column, lines, copy

    def read(self, state: Any) -> Iterator[str | None]:
        first, skip = state or (0, 0)
        for index, name in enumerate(self.names[first:], first):
            self.file, self.done = index, 0
            fix = "Check it, then run the same command to carry on." if is_streamed(name) else "Repair or remove it."
            try:
                with self.copy(name) as path:
                    for piece in flatten(file_documents(str(path), self.column, self.lines)):
                        wanted = self.file > first or self.done >= skip
                        self.done += piece is None
                        if wanted:
                            yield piece
            except VivaceError:
                raise
            except UnicodeDecodeError as error:
                raise VivaceError(f"{redact(name)} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
            except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError, http.client.HTTPException) as error:
                # `from None`, because the library's own message may hold the whole URL.
                raise VivaceError(redact(f"{name} cannot be read ({error}). {fix}")) from None

    def state(self) -> Any:
        return self.file, self.done


class Stream:
    """One split of a streaming data set of `datasets`. It resumes from the shard and row where it stopped."""

    def __init__(self, dataset: Any, name: str, column: str = "text") -> None:
        self.dataset, self.name, self.column = dataset, name, column

    def read(self, state: Any) -> Iterator[str | None]:
        self.rows = 0
        if state:
            self.rows = state["rows"]
            self.dataset.load_state_dict(state["dataset"])
        try:
            for row in self.dataset:
                self.rows += 1
                yield from flatten([text_of(row, self.column, self.name, self.rows)])
        except VivaceError:
            raise
        except Exception as error:  # the network, Arrow and each decompressor have errors of their own
            raise VivaceError(
                f"{self.name} failed after row {self.rows} ({error}). Run the same command to carry on from there."
            ) from error

    def state(self) -> Any:
        return {"rows": self.rows, "dataset": self.dataset.state_dict()}


class Texts:
    """Documents that are already in memory."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts

    def read(self, state: Any) -> Iterator[str | None]:
        self.done = state or 0
        for text in self.texts[self.done :]:
            self.done += 1
            yield from flatten([whole(text)])

    def state(self) -> Any:
        return self.done
