"""What the servers of text share: reading the inputs, and writing the tokenizer."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from data import documents, layout, tables
from data.rows import read_text
from data.tokenizer import HubTokenizer, Tokenizer, recorded_tokenizer
from vivace.errors import check, require
from vivace.serving.query import Query
from vivace.serving.server import Network, Row, Server

TABLES = tuple(suffix for suffix in tables.SUFFIXES if suffix not in documents.PLAIN)
SUFFIXES = (*documents.PLAIN, *TABLES)
# Files that people have texts in, and that are not read.
FOREIGN = (".xls", ".ods", ".docx", ".pdf", ".jpg", ".jpeg", ".png")
BYTE_SPECIALS = {"eos": "[EOS]", "pad": "[PAD]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}


class Sample(NamedTuple):
    place: str
    texts: tuple[str, ...]  # one, or a pair
    kept: Mapping[str, str]

    def row(self, answer: Row) -> Row:
        own = {"input": self.place, **dict(zip(("text", "pair"), self.texts, strict=False))}
        # A kept column, such as the true label, must not take the place of an answer.
        kept = {f"given_{name}" if name in own or name in answer else name: cell for name, cell in self.kept.items()}
        return own | kept | answer


def is_path(given: Any, query: Query) -> bool:
    check(isinstance(given, str | Path), f"This run takes texts and paths, not a {type(given).__name__}.")
    if query.literal:
        return False
    path = os.path.expanduser(given)
    looks_so = isinstance(given, Path) or (
        path.split() == [path] and path.lower().endswith((*SUFFIXES, tables.WORKBOOK, *FOREIGN, "/"))
    )
    check(os.path.exists(path) or not looks_so, f"{given} does not exist. If it is the text itself, give --literal.")
    return os.path.exists(path)


def file_samples(path: str, columns: Sequence[tables.Column], query: Query) -> Iterator[Sample]:
    check(
        path.lower().endswith((*SUFFIXES, tables.WORKBOOK)),
        f"{path} is not one of {' '.join(SUFFIXES)} .xlsx. Save it so. If it is the text itself, give --literal.",
    )
    # A .txt file may be either.
    if path.lower().endswith((*(tables.SUFFIXES if query.text_column else TABLES), tables.WORKBOOK)):
        for record in tables.read_table(path, [*columns, *query.keep]):
            texts, kept = record.cells[: len(columns)], record.cells[len(columns) :]
            yield Sample(record.place, texts, dict(zip(query.keep, kept, strict=True)))
        return
    check(len(columns) == 1, f"This run takes pairs of texts, and {path} is no table. Give a table with two columns.")
    text, blank = read_text(path), dict.fromkeys(query.keep, "")
    if not query.lines:
        yield Sample(path, (text,), blank)
    for number, line in enumerate(text.split("\n") if query.lines else (), 1):
        if line.strip():
            yield Sample(f"{path}, line {number}", (line,), blank)


def read_samples(inputs: Sequence[Any], columns: Sequence[tables.Column], query: Query) -> list[Sample]:
    """An input is a table, a text file, a folder of those, or the text itself."""
    samples, waiting = [], []
    for number, given in enumerate(inputs, 1):
        if is_path(given, query):
            path = os.path.expanduser(given)
            paths = layout.walk(path, SUFFIXES) if os.path.isdir(path) else [path]
            found = [sample for name in paths for sample in file_samples(name, columns, query)]
            check(found, f"{given} holds no text. If it is the text itself, give --literal.")
            samples += found
            continue
        waiting.append(str(given).encode(errors="replace").decode())
        if len(waiting) == len(columns):
            samples.append(Sample(str(number // len(columns)), tuple(waiting), dict.fromkeys(query.keep, "")))
            waiting = []
    check(not waiting, "This run takes pairs of texts. Give them two by two, or give a table.")
    return samples


class TextServer(Server):
    class_axis = -1
    reads_tables = True
    # Whether a text stands between [CLS] and [SEP].
    is_framed = True

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return recorded_tokenizer(self.info["tokenizer"])

    @property
    def max_length(self) -> int:
        return self.info.get("max_length") or self.info["context"]

    def columns(self, query: Query) -> list[tables.Column]:
        return [query.text_column or (getattr(self.recipe, "text_column", "text"), "text")]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def rehearsal(self, model: nn.Module) -> Sequence[Any]:
        return ()  # there is no BatchNorm to fold

    def made_up_ids(self, count: int) -> torch.Tensor:
        length = min(self.max_length, {1: 3, 2: 7}.get(count, 64))
        return torch.randint(self.info["tokenizer"]["vocab_size"], (count, length))

    def free_axes(self) -> Mapping[int, str]:
        return {0: "batch", 1: "length"}

    def describe(self) -> dict[str, Any]:
        steps = "Encode the text with the tokenizer that comes with this file. A row has at most `max_length` tokens."
        ids = {f"{name}_id": self.info["tokenizer"][name] for name in BYTE_SPECIALS}
        return super().describe() | {"preprocessing": {"steps": steps, "max_length": self.max_length, **ids}}

    def portable_tokenizer(self) -> Any:
        """As the tokenizers library has it."""
        if isinstance(self.tokenizer, HubTokenizer):
            return type(self.tokenizer.backend).from_str(self.tokenizer.backend.to_str())
        library = require("tokenizers", "text")
        specials = {name: getattr(self.tokenizer, role) for role, name in BYTE_SPECIALS.items()}
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | specials
        made = library.Tokenizer(library.models.BPE(vocabulary, [], byte_fallback=True))
        made.add_special_tokens(list(specials))
        made.decoder = library.decoders.Sequence([library.decoders.ByteFallback(), library.decoders.Fuse()])
        if self.is_framed:
            single, pair = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"
            made.post_processor = library.processors.TemplateProcessing(single, pair, list(specials.items()))
        return made

    def save_beside(self, folder: Path, prefix: str) -> None:
        made = self.portable_tokenizer()
        if self.is_framed:
            made.enable_truncation(self.max_length)
        made.save(str(folder / f"{prefix}tokenizer.json"))

    def save_stock(self, model: nn.Module, library: str, folder: Path) -> Network:
        if library != "transformers":
            return super().save_stock(model, library, folder)
        require("transformers", "text")
        from recipes._serve_transformers import save_transformers

        return save_transformers(self, model, folder)
