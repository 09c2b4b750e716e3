"""What the next-token recipes share: text in, packed blocks out."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vivace.duration import parse
from vivace.errors import check
from vivace.recipe import Builtin, Info, Recipe

if TYPE_CHECKING:
    from data.tokenizer import Tokenizer
    from vivace.serving.server import Server
    from vivace.source import Data


@dataclass(frozen=True, kw_only=True)
class CausalRecipe(Recipe):
    context: int | None = None
    """Tokens in one sample. By default, the model's own."""
    text_column: str = "text"
    """The column to read, where the text is in rows."""
    lines: bool = False
    """Take each line of a text file as a document, and not the whole file."""
    val_tokens: int = 1_000_000
    """About the most tokens to validate on, where they are held out or streamed."""
    stream_tokens: int | None = None
    """How many training tokens to fetch from a URL or the hub. By default, as many as --duration needs."""

    smallest_batch = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in {"context": 2, "val_tokens": 1, "stream_tokens": 100}.items():
            value = getattr(self, name)
            check(value is None or value >= least, f"--{name.replace('_', '-')} must be at least {least}, not {value}.")

    def make_tokenizer(self) -> Tokenizer:
        raise NotImplementedError

    def describe(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """The "context", and whatever else `make_model` needs in order to work offline."""
        raise NotImplementedError

    def fresh_info(self, tokenizer: Tokenizer) -> dict[str, Any]:
        info = {"tokenizer": tokenizer.info(), **self.describe(tokenizer)}
        amount, unit = parse(self.duration)
        each = {"tok": 1, "sp": info["context"], "ba": info["context"] * self.batch_size}.get(unit)
        return info | {"stream_tokens": self.stream_tokens or (each and math.ceil(amount * each))}

    def pretrained_info(self) -> Info:
        return self.fresh_info(self.make_tokenizer()) | {"stream_tokens": self.stream_tokens or 20 * self.val_tokens}

    def make_server(self, info: Info) -> Server:
        from recipes._serve_generation import GenerationServer

        return GenerationServer(self, info)

    def load_data(self, source: str | Builtin, trained: Info | None = None) -> Data:
        from data.corpus import load_corpora
        from data.packed import packed
        from data.tokenizer import recorded_tokenizer

        tokenizer = recorded_tokenizer(trained["tokenizer"]) if trained else self.make_tokenizer()
        info = dict(trained or self.fresh_info(tokenizer))
        corpora = load_corpora(
            source,
            tokenizer,
            column=self.text_column,
            lines=self.lines,
            stream_tokens=info["stream_tokens"],
            val_tokens=self.val_tokens,
            training=not trained,
        )
        return packed(corpora, info["context"], info)
