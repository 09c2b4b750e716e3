"""Tokenized documents on disk, memory-mapped for reading.

A store is a folder. `tokens.bin` holds the documents end to end, each followed by the tokenizer's `eos`.
`ends.bin` holds where each one stops, `keys.bin` a hash of its text, and `store.json` the format and counts.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock

from vivace.downloads import cache_folder
from vivace.errors import check
from vivace.files import replacing

FORMAT = 1
CHUNK = 1 << 20  # how many array items are handled at once


class Corpus:
    """One split. `corpus[i]` is a document without its `eos`, and `rows` reads packed blocks."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.meta = json.loads((folder / "store.json").read_bytes())
        sizes = {"tokens": self.meta["tokens"] * np.dtype(self.meta["dtype"]).itemsize, "ends": 8 * len(self)}
        check(
            self.meta["format"] == FORMAT
            and all((folder / f"{name}.bin").stat().st_size == size for name, size in sizes.items()),
            f"The cached tokens in {folder.parent} are damaged. Delete that folder, and they will be made again.",
        )
        self.fingerprint: str = self.meta["fingerprint"]  # of the tokens, so it survives moving the files

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        # A loader process maps the files itself. Pickling the arrays would copy them.
        return Corpus, (self.folder,)

    def mapped(self, name: str, dtype: Any) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / f"{name}.bin", dtype, "r"))

    @cached_property
    def tokens(self) -> np.ndarray:
        return self.mapped("tokens", self.meta["dtype"])

    @cached_property
    def ends(self) -> np.ndarray:
        return self.mapped("ends", np.int64)

    def __len__(self) -> int:
        return self.meta["documents"]

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.tokens[self.ends[index - 1] if index else 0 : self.ends[index] - 1]

    def lengths(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The lengths of documents `start` to `stop`, without their `eos`."""
        return np.diff(self.ends[start:stop], prepend=self.ends[start - 1] if start else 0) - 1

    def rows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """int64 (len(starts), length): the tokens from each start on. Past the end, the corpus begins again."""
        return self.tokens.take(starts[:, None] + np.arange(length), mode="wrap").astype(np.int64)


class Writer:
    """Appends to a store. It takes up an interrupted one from its last `save`, whose `state` it hands back."""

    def __init__(self, folder: Path, dtype: Any) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self.dtype, self.progress = folder, np.dtype(dtype), folder / "progress.json"
        saved: Any = json.loads(self.progress.read_bytes()) if self.progress.exists() else (0, 0, None)
        self.tokens, self.documents, self.state = saved
        sizes = {"tokens": self.tokens * self.dtype.itemsize, "ends": 8 * self.documents, "keys": 8 * self.documents}
        self.files = {name: (folder / f"{name}.bin").open("ab") for name in sizes}
        for name, size in sizes.items():
            self.files[name].truncate(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self.files.values():
            file.close()

    def add_tokens(self, tokens: np.ndarray) -> None:
        self.files["tokens"].write(tokens.astype(self.dtype, copy=False).data)
        self.tokens += len(tokens)

    def add_documents(self, ends: Any, keys: Any) -> None:
        self.files["ends"].write(np.asarray(ends, np.int64).tobytes())
        self.files["keys"].write(np.asarray(keys, np.uint64).tobytes())
        self.documents += len(ends)

    def save(self, state: Any) -> None:
        for file in self.files.values():
            file.flush()
            os.fsync(file.fileno())
        with replacing(self.progress) as draft:
            draft.write_text(json.dumps([self.tokens, self.documents, state]))

    def finish(self, **facts: Any) -> Corpus:
        self.save(None)
        with (self.folder / "tokens.bin").open("rb") as file:
            fingerprint = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        meta = {"format": FORMAT, "dtype": self.dtype.name, "tokens": self.tokens, "documents": self.documents}
        self.progress.unlink()
        (self.folder / "store.json").write_text(json.dumps({**meta, "fingerprint": fingerprint, **facts}))
        return Corpus(self.folder)


def cached(key: Any, build: Callable[[Path], None]) -> Path:
    """The cache's folder for a key. One process builds it while the others wait, and it appears whole or not at all.

    After an interruption, `build` is given the same folder again, with what it had written.
    """
    name = hashlib.sha256(json.dumps([FORMAT, key]).encode()).hexdigest()[:24]
    folder = cache_folder("text") / name
    if not folder.exists():
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                partial = folder.with_suffix(".partial")
                partial.mkdir(exist_ok=True)
                build(partial)
                partial.rename(folder)
    return folder


def hold_out(whole: Corpus, folder: Path, share: float) -> None:
    """Write `whole` as two stores in `folder`, "train" and "val", the second with about `share` of the tokens.

    Documents are chosen by the hash of their text, so all copies of one land on the same side. Where they are too
    few or too uneven for that to give the share, the end of the corpus is cut off instead.
    """
    keys, total = whole.mapped("keys", np.uint64), len(whole.tokens)
    chunks = [(start, start + CHUNK) for start in range(0, len(whole), CHUNK)]
    bound = np.uint64(share * 2**64)
    drawn = sum(int((whole.lengths(a, b) + 1)[keys[a:b] < bound].sum()) for a, b in chunks)
    by_hash = 0.5 <= drawn / (share * total) <= 2
    cut = total - max(3, round(share * total))

    for name in ("train", "val"):
        shutil.rmtree(folder / name, ignore_errors=True)
        with Writer(folder / name, whole.tokens.dtype) as writer:
            for a, b in chunks:
                stops = whole.ends[a:b]
                starts = stops - whole.lengths(a, b) - 1
                if by_hash:
                    keep = (keys[a:b] < bound) == (name == "val")
                elif name == "train":
                    keep, stops = starts < cut, np.minimum(stops, cut)
                else:
                    keep, starts = stops > cut + 1, np.maximum(starts, cut)
                copy_spans(whole, starts[keep], stops[keep], keys[a:b][keep], writer)
            writer.finish(held_out="documents" if by_hash else "end", partial=whole.meta["partial"])


def copy_spans(whole: Corpus, starts: np.ndarray, stops: np.ndarray, keys: np.ndarray, writer: Writer) -> None:
    """Append each span of tokens as a document. Only the last may lack its `eos`, and is given one."""
    if not len(starts):
        return
    eos = whole.tokens[-1:]
    unfinished = bool(whole.tokens[stops[-1] - 1] != eos[0])
    ends = writer.tokens + np.cumsum(stops - starts)
    ends[-1] += unfinished
    writer.add_documents(ends, keys)
    gaps = np.flatnonzero(starts[1:] != stops[:-1])
    for start, stop in zip(starts[np.r_[0, gaps + 1]], stops[np.r_[gaps, -1]], strict=True):
        writer.add_tokens(whole.tokens[start:stop])
    if unfinished:
        writer.add_tokens(eos)
