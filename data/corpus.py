"""Text as people have it, tokenized once into the cache: a file, a folder, a URL or a hub data set.

corpora = load_corpora("my-notes/", load_tokenizer("bytes"))
corpora.train[3]  # one document
corpora.train.rows(np.array([0, 128]), 129)  # packed blocks
"""

import functools
import hashlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn

from data import layout, remote
from data.documents import Files, Reader, Stream, Texts, is_streamed
from data.hub import HUB_NAME, hub_dataset
from data.text_layout import find_splits, sort_out, split_of_file
from data.token_store import Corpus, Writer, cached, hold_out
from data.tokenizer import Tokenizer
from vivace.errors import check
from vivace.recipe import Builtin
from vivace.storage import Store
from vivace.urls import is_url, redact

VAL_SHARE = 0.05
BATCH = 1 << 20  # characters tokenized at once
SAVE_SECONDS = 20.0
FEWEST_TOKENS = 20


@dataclass(frozen=True)
class Corpora:
    train: Corpus | None  # None only where `training` was false
    val: Corpus | None  # likewise
    test: Corpus | None
    notes: list[str]

    @property
    def fingerprint(self) -> str:
        parts = " ".join(corpus.fingerprint for corpus in (self.train, self.val) if corpus)
        return hashlib.sha256(parts.encode()).hexdigest()[:16]


def load_corpora(
    source: str | Builtin,
    tokenizer: Tokenizer,
    *,
    column: str = "text",
    lines: bool = False,
    stream_tokens: int | None = None,
    val_tokens: int = 10_000_000,
    training: bool = True,
) -> Corpora:
    """The splits of `source`. Where it has no validation split, 5% of the training text is held out.

    A URL or hub name (owner/name, or owner/name:config) is streamed only until it has given `stream_tokens` to
    train on. `val_tokens` bounds a validation split that is streamed or held out. With `lines`, each line of a
    text file is a document. With `training=False`, a source may hold only validation or test text.
    """
    identity, open_splits, streamed, notes = locate(source, column, lines)
    is_builtin, source = isinstance(source, Builtin), redact(os.fspath(source))

    def build(folder: Path) -> None:
        readers = open_splits()
        if training and "train" not in readers and len(readers) == 1 and is_one_file(source, identity):
            readers = {"train": readers.popitem()[1]}
        names = " and ".join(readers)
        check("train" in readers or not training, f"{source} has {names} text and none to train on. Add a train split.")
        if "train" in readers and "val" not in readers:
            readers["whole"] = readers.pop("train")
        limits = {"train": stream_tokens, "val": val_tokens, "test": val_tokens}
        limits["whole"] = stream_tokens and stream_tokens + min(val_tokens, 2 * round(VAL_SHARE * stream_tokens))
        for split, reader in readers.items():
            if not (folder / split / "store.json").exists():
                name = f"{source} ({split.replace('whole', 'train')})"
                tokenize(reader, tokenizer, folder / split, limits[split] if streamed else None, name)
        if "whole" in readers:
            whole = Corpus(folder / "whole")
            check(len(whole.tokens) >= FEWEST_TOKENS, f"{source} is too short to train on. Give more text.")
            hold_out(whole, folder, min(VAL_SHARE, val_tokens / len(whole.tokens)))
            shutil.rmtree(folder / "whole")

    # Scoring shares the training run's cache, unless the text has no training split.
    trainable = training or (streamed and isinstance(identity, str)) or is_builtin or "train" in identity
    key = [identity, tokenizer.fingerprint, column, lines, streamed and stream_tokens, val_tokens, trainable]
    folder = cached(key, build)
    train, val, test = (Corpus(folder / s) if (folder / s).exists() else None for s in ("train", "val", "test"))
    check(train or not training, f"{source} has no text to train on. Add a train split.")
    if val and "held_out" in val.meta:
        part = "the end of the text" if val.meta["held_out"] == "end" else f"{len(val):,} documents"
        notes.append(f"There is no validation split, so {len(val.tokens):,} tokens ({part}) are held out.")
    if train and train.meta["partial"]:
        notes.append(f"Only the first {len(train.tokens):,} training tokens of {source} were fetched.")
    return Corpora(train, val, test, notes)


def locate(
    source: str | Builtin, column: str, lines: bool
) -> tuple[Any, Callable[[], dict[str, Reader]], bool, list[str]]:
    """What identifies the text, how to open its splits, whether it is streamed, and notes."""
    if isinstance(source, Builtin):
        texts = builtin_texts(source)
        return hashlib.sha256("\0".join(texts).encode()).hexdigest(), lambda: {"train": Texts(texts)}, False, []
    source = os.fspath(source)
    if is_streamed(source):
        return source, lambda: {"train": Files([source], column, lines)}, True, []
    if is_url(source) and not HUB_NAME.fullmatch(source):
        return in_store(Store(source), column, lines)
    if not Path(source).expanduser().exists() and HUB_NAME.fullmatch(source):
        return source, functools.partial(hub_splits, source, column), True, []
    splits, notes = find_splits(source)
    stamps = {split: [(n, (s := os.stat(n)).st_size, s.st_mtime_ns) for n in names] for split, names in splits.items()}
    return stamps, lambda: {split: Files(names, column, lines) for split, names in splits.items()}, False, notes


def in_store(store: Store, column: str, lines: bool) -> tuple[Any, Callable[[], dict[str, Reader]], bool, list[str]]:
    """What the cache can take is read as a local copy would be. Anything larger is streamed, a file at a time."""
    notes: list[str] = []
    if file := store.stat():
        listing, splits = {"": file}, {split_of_file(store.url.rpartition("/")[2]): [""]}
    else:
        listing = store.list()
        check(listing, f"{store} does not exist, or is empty. Check the URL.")
        visible = sorted(Path(name) for name in listing if all(map(layout.is_visible, name.split("/"))))
        splits, notes = sort_out(Path(), visible, store.url)
    stamps = {split: [(name, store.url, *listing[name]) for name in names] for split, names in splits.items()}
    streamed = not remote.fits(listing.values())

    def readers() -> dict[str, Reader]:
        if streamed:
            return {
                s: Files(names, column, lines, lambda n: store.cached(n, listing[n])) for s, names in splits.items()
            }
        root = remote.hold(store.mirrored())
        return {split: Files([str(root / name) for name in names], column, lines) for split, names in splits.items()}

    return stamps, readers, streamed, notes


def is_one_file(source: str, identity: Any) -> bool:
    if is_url(source) and isinstance(identity, dict):
        return any(stamps[0][0] == "" for stamps in identity.values())
    return Path(source).expanduser().is_file()


def hub_splits(source: str, column: str) -> dict[str, Reader]:
    found = hub_dataset(source, streaming=True)
    splits = {layout.SPLITS[split.lower()]: split for split in found if split.lower() in layout.SPLITS}
    check(splits, f"{source} has no train split, only {', '.join(found)}. Download its files and give their folder.")
    return {ours: Stream(found[theirs], f"{source} ({theirs})", column) for ours, theirs in splits.items()}


def batches_of(reader: Reader, state: Any) -> Iterator[tuple[list[str | None], Any]]:
    """Pieces to tokenize together, and the place to carry on from after them, if they end a document."""
    batch: list[str | None] = []
    size = 0
    for piece in reader.read(state):
        batch.append(piece)
        size += len(piece) if piece else 64
        # Progress can be saved only between documents, so a batch ends there unless one is very long.
        if size >= (BATCH if piece is None else 2 * BATCH):
            yield batch, reader.state() if piece is None else None
            batch, size = [], 0
    yield batch, None


def encoding(
    batches: Iterable[tuple[list[str | None], Any]], tokenizer: Tokenizer
) -> Generator[tuple[list[str | None], Any, list[np.ndarray]]]:
    """Each with its tokens. The tokenizer works on one batch while Python writes the last and reads the next."""
    with ThreadPoolExecutor(1) as pool:
        jobs = ((b, state, pool.submit(tokenizer.encode, [p for p in b if p is not None])) for b, state in batches)
        for job, _ in itertools.pairwise(itertools.chain(jobs, [None])):
            if job:
                yield job[0], job[1], job[2].result()


def tokenize(reader: Reader, tokenizer: Tokenizer, folder: Path, limit: int | None, name: str) -> None:
    """Write one store, saving progress as it goes. It stops with the first piece that reaches `limit` tokens."""
    eos, digest = np.array([tokenizer.eos], np.uint32), hashlib.blake2b(digest_size=8)
    console = Console(stderr=True)
    progress = Progress(
        SpinnerColumn(),
        TextColumn("Tokenizing: {task.completed:,} tokens"),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    with Writer(folder, np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32) as writer, progress:
        task, saved = progress.add_task(name, total=None), time.monotonic()

        def write(batch: list[str | None], encoded: Iterator[np.ndarray]) -> bool:
            """Returns whether the limit has been reached."""
            nonlocal digest
            arrays, ends, keys, count, full = [], [], [], writer.tokens, False
            for piece in batch:
                if piece is not None:
                    arrays.append(next(encoded))
                    count += len(arrays[-1])
                    digest.update(piece.encode())
                    full = limit is not None and count >= limit
                if piece is None or full:
                    arrays.append(eos)
                    ends.append(count := count + 1)
                    keys.append(int.from_bytes(digest.digest()))
                    digest = hashlib.blake2b(digest_size=8)
                if full:
                    break
            if arrays:
                writer.add_tokens(np.concatenate(arrays))
                writer.add_documents(ends, keys)
            progress.update(task, completed=count)
            return full

        with closing(encoding(batches_of(reader, writer.state), tokenizer)) as batches:
            for batch, state, encoded in batches:
                if partial := write(batch, iter(encoded)):
                    break
                if state is not None and time.monotonic() - saved >= SAVE_SECONDS:
                    writer.save(state)
                    saved = time.monotonic()
        check(writer.tokens > writer.documents, f"{name} holds no text. Check the path given to --data.")
        writer.finish(partial=partial)


def builtin_texts(builtin: Builtin) -> list[str]:
    """For the demo, the language reference that ships with Python. For a smoke run, generated sentences."""
    if builtin is Builtin.DEMO:
        from pydoc_data.topics import topics

        return sorted(set(topics.values()))
    words = (
        ("The owl", "A fox", "The old cat", "Our dog"),
        ("sees", "follows", "hears", "greets"),
        ("the moon.", "a boat.", "the red kite.", "a wren."),
    )
    draws = (hashlib.shake_128(bytes([document])).digest(3 * (4 + document % 9)) for document in range(160))
    return [" ".join(words[place % 3][draw % 4] for place, draw in enumerate(row)) for row in draws]
