"""BERT as a masked language model, on C4 or on your own text.

    python -m recipes.bert_c4 --data allenai/c4:en --long-texts truncate
    python -m recipes.bert_c4 --data my-notes/ --size nano --duration 10min

Published for BERT-base on C4: loss 1.59 and masked accuracy 0.67, in 10 h 38 min on eight A100s.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import vivace
from recipes._bert import BertRecipe
from vivace.algorithms import (
    Alibi,
    GatedLinearUnits,
    GradientClipping,
    LocalAttention,
    LowPrecisionLayerNorm,
    ProgressiveDepth,
)
from vivace.duration import parse
from vivace.errors import check
from vivace.recipe import Builtin, Change, Info, variant
from vivace.schedules import Linear, Trapezoid

if TYPE_CHECKING:
    from torch import nn

    from vivace import Server
    from vivace.source import Data
    from vivace.task import Task

EVAL_MASK_RATE = 0.15
PUBLISHED_SAMPLES = 286_720_000


@dataclass(frozen=True, kw_only=True)
class BertC4(BertRecipe):
    mask_rate: float = 0.15
    """The share of tokens to predict in training. Validation always scores 15%."""
    long_texts: Literal["chunk", "truncate", "drop"] = "chunk"
    """What becomes of a document over --max-length. The published run kept only its start: truncate."""
    overlap: int = 0
    """The tokens that each training chunk shares with the one before."""
    lines: bool = False
    """Take each line of a text file as a document."""
    stream_tokens: int | None = None
    """How many training tokens to fetch from a URL or hub name. By default, what the duration can use."""
    sprint: bool = False
    """Train models.sprint_lm, at about this size, in place of BERT."""

    smallest_batch = 16
    finetune_lr_factor = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check(0 < self.mask_rate < 1, f"--mask-rate must be between 0 and 1, not {self.mask_rate}.")
        check(0 <= self.overlap < self.max_length - 2, f"--overlap must be from 0 to {self.max_length - 3}.")

    def tokens_to_fetch(self) -> int | None:
        amount, unit = parse(self.duration)
        per_unit = {"tok": 1, "sp": self.max_length, "ba": self.batch_size * self.max_length}.get(unit)
        if self.stream_tokens or not per_unit:
            return self.stream_tokens
        # A page of C4 runs to some 500 tokens, and truncating keeps only the first of them.
        return round(amount * per_unit * (1 if self.long_texts == "chunk" else max(1, 512 / self.max_length)))

    def load_data(self, source: str | Builtin, trained: Info | None = None) -> Data:
        from data.corpus import load_corpora
        from data.masked_text import MaskedText

        tokenizer, info = self.describe(trained)
        if self.sprint and not (trained or self.pretrained or self.transformers):
            from models.sprint_lm import sprint_config

            size = info.pop("bert")
            sprint = sprint_config(size["layers"], size["width"], size["vocab_size"], causal=False)
            info["sprint"] = asdict(sprint if self.dropout is None else replace(sprint, gram_dropout=self.dropout))
        limit = info.setdefault("stream_tokens", self.tokens_to_fetch())
        corpora = load_corpora(
            source, tokenizer, column=self.text_column, lines=self.lines, stream_tokens=limit, training=not trained
        )
        scoring: Any = "truncate" if self.long_texts == "truncate" else "chunk"
        val, test = (
            MaskedText(corpus, tokenizer, self.max_length, EVAL_MASK_RATE, scoring) if corpus else None
            for corpus in (corpora.val, corpora.test)
        )
        train, notes = None, corpora.notes
        if corpora.train and not trained:
            cutting = (self.long_texts, self.overlap, self.min_length, self.batching)
            train = MaskedText(corpora.train, tokenizer, self.max_length, self.mask_rate, *cutting)
            if (kept := train.text_tokens / (len(corpora.train.tokens) - len(corpora.train))) < 1:
                notes = [*notes, f"The length limits keep {kept:.1%} of the training tokens."]
        return vivace.Data(train, val, test, info, corpora.fingerprint, notes)

    def make_model(self, info: Info) -> nn.Module:
        from models import sprint_lm

        return sprint_lm.SprintLM(sprint_lm.Config(**info["sprint"])) if "sprint" in info else self.build(info)

    def pretrained_info(self) -> Info:
        return self.describe(None)[1]

    def make_task(self, info: Info) -> Task:
        from vivace.tasks.masked_lm import MaskedLM

        return MaskedLM()

    def make_server(self, info: Info) -> Server:
        from recipes._serve_encoders import FillServer

        return FillServer(self, info)

    def shrink(self, builtin: Builtin) -> Mapping[str, Any]:
        brief = (
            {"duration": "4ba", "batch_size": 8}
            if builtin is Builtin.SMOKE
            else {"duration": "200ba", "batch_size": 16}
        )
        return {"size": "nano", "max_length": 32, "lr": self.nano_settings()["lr"], **brief}

    def nano_settings(self) -> dict[str, Any]:
        if self.origin and self.origin.pinned["optimizer"] == "muon" and not self.pretrained:
            return {"batch_size": 16, "lr": 0.02 if self.sprint else 0.01, "momentum": 0.9, "weight_decay": 0.0}
        return {"batch_size": 32, "lr": 1e-3, "dropout": 0.0}

    def adapt(self, source: str | Builtin | None) -> Iterable[Change]:
        if self.size == "nano" and not self.pretrained and not self.transformers:
            for setting, value in self.nano_settings().items():
                yield Change(setting, value, "for the nano size")


@variant
def baseline() -> BertC4:
    """The published settings: 70,000 steps of 4,096 samples."""
    return BertC4(
        duration=f"{PUBLISHED_SAMPLES}sp",
        batch_size=4096,
        lr=5e-4,
        weight_decay=0.02,  # the published 1e-5 is decoupled from the rate, and torch's AdamW multiplies by it
        schedule=Linear(final=0.02),
        pinned_samples=PUBLISHED_SAMPLES,
    )


@variant
def mild() -> BertC4:
    """MosaicBERT (Portes et al. 2023): ALiBi, gated linear units and 30% masking."""
    return replace(
        baseline(),
        mask_rate=0.3,
        attention_dropout=0.0,
        pad_vocabulary=8,
        algorithms=(Alibi(length_scale=1.0), GatedLinearUnits(), LowPrecisionLayerNorm()),
    )


@variant
def fast() -> BertC4:
    """Ours, with the same network: Muon, heads that start out local, a shallow start, no dropout and 25% masking."""
    return replace(
        baseline(),
        duration=f"{PUBLISHED_SAMPLES // 2}sp",
        optimizer="muon",
        lr=0.01,
        momentum=0.95,
        betas=(0.9, 0.95),
        eps=1e-8,
        weight_decay=0.025,
        decay_all=False,
        optimizer_options={"adamw_lr": 0.004},
        mask_rate=0.25,
        dropout=0.0,
        schedule=Trapezoid(cooldown=0.7),
        warmup="0.03dur",
        algorithms=(GradientClipping(kind="norm", threshold=1.0), LocalAttention(), ProgressiveDepth()),
    )


@variant
def speedrun() -> BertC4:
    """Ours, with another network: hashed n-grams, short convolutions, rotary positions and squared ReLUs."""
    return replace(
        fast(),
        sprint=True,
        duration=f"{PUBLISHED_SAMPLES // 4}sp",
        lr=0.02,
        betas=(0.8, 0.99),
        eps=1e-10,
        optimizer_options={"adamw_lr": 0.01},
        dropout=None,
        algorithms=(),
    )


if __name__ == "__main__":
    vivace.main()
