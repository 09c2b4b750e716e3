"""GPT-2 on OpenWebText, or on any text.

    torchrun --nproc-per-node 8 -m recipes.gpt2_openwebtext --data Skylion007/openwebtext
    python -m recipes.gpt2_openwebtext --size nano --data my-notes/
    python -m recipes.gpt2_openwebtext --pretrained openai-community/gpt2 --data my-notes/

Published for the 125M model with these settings: perplexity 24.04, in 8 h 25 min on eight A100s.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import vivace
from recipes._causal_lm import CausalRecipe
from vivace.algorithms import Alibi, GradientClipping, LocalAttention, ProgressiveDepth, SeqLengthWarmup
from vivace.errors import check, require, unknown
from vivace.recipe import Builtin, Change, Info, variant
from vivace.schedules import Trapezoid

if TYPE_CHECKING:
    from torch import nn

    from data.tokenizer import Tokenizer
    from vivace.task import Task

BPE = "openai-community/gpt2"
LONGEST_DEFAULT_CONTEXT = 1024
# The settings that follow --size. Those of 52m, 83m and 125m are published.
BY_SIZE: dict[str, dict[str, Any]] = {
    "nano": {"lr": 4e-3, "duration": "1000ba", "batch_size": 16, "warmup": "0.1dur", "val_tokens": 1_000_000},
    "52m": {"lr": 1.5e-3, "duration": "9000ba"},
    "83m": {"lr": 1e-3, "duration": "11000ba"},
    "125m": {"lr": 6e-4, "duration": "14000ba"},
    "355m": {"lr": 3e-4},
    "774m": {"lr": 2.5e-4},
    "1558m": {"lr": 2e-4},
}
# Muon's rate carries over from one size to another, and so these take the place of the baseline's.
NANO_WITH_MUON = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.0, "duration": "500ba", "warmup": "0.03dur"}
FINE_TUNING = {"lr": 5e-5, "duration": "2ep", "batch_size": 8, "warmup": "0.06dur", "val_tokens": 1_000_000}


@dataclass(frozen=True, kw_only=True)
class GPT2OpenWebText(CausalRecipe):
    size: str = "125m"
    """nano, 52m, 83m, 125m, 355m, 774m or 1558m. --pretrained and --model bring their own size."""
    model: str | None = None
    """Train this causal model of transformers instead, from fresh weights: a hub name or a folder with config.json."""
    tokenizer: str | None = None
    """bytes, a hub name or a folder. By default that of --pretrained or --model, else bytes for nano, else GPT-2's."""
    dropout: float | None = None
    """By default 0.1, and 0 for nano."""
    sprint: bool = False
    """Train models.sprint_lm, at about this size, in place of GPT-2."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "size", self.size.lower())
        if self.size not in BY_SIZE:
            raise unknown("size", self.size, BY_SIZE)
        check(0 <= (self.dropout or 0) < 1, f"--dropout must be at least 0 and below 1, not {self.dropout}.")

    def adapt(self, source: str | Builtin | None) -> Iterable[Change]:
        if self.pretrained:
            return [Change(name, value, "for pretrained weights") for name, value in FINE_TUNING.items()]
        if self.origin and self.origin.pinned["size"] == self.size:
            return ()
        sized = BY_SIZE[self.size]
        if self.origin and self.origin.pinned["optimizer"] == "muon":
            sized = sized | NANO_WITH_MUON if self.size == "nano" else {}
        return [Change(name, value, f"for size {self.size}") for name, value in sized.items()]

    def shrink(self, builtin: Builtin) -> Mapping[str, Any]:
        borrowed = self.pretrained or self.model
        small = {} if borrowed else {"size": "nano", "tokenizer": "bytes"}
        if builtin is Builtin.SMOKE or borrowed:
            return small | {"duration": "4ba", "batch_size": 4, "context": 32}
        return small | {"duration": "150ba", "batch_size": 16, "context": 64}

    def make_tokenizer(self) -> Tokenizer:
        from data.tokenizer import BYTES, load_tokenizer

        return load_tokenizer(
            self.tokenizer or self.pretrained or self.model or (BYTES if self.size == "nano" else BPE)
        )

    def describe(self, tokenizer: Tokenizer) -> dict[str, Any]:
        from models import gpt2, weights
        from vivace.run_folder import run_record

        source = self.model or self.pretrained
        record = run_record(source) if source else None
        if record and (earlier := record["data"]["info"].get("sprint")):
            same = record["data"]["info"]["tokenizer"]["fingerprint"] == tokenizer.fingerprint
            check(same, f"{source} was trained with another tokenizer. Leave --tokenizer out.")
            return {"context": self.context or record["data"]["info"]["context"], "sprint": earlier}
        if self.sprint and not source:
            from models.sprint_lm import sprint_config

            size = gpt2.SIZES[self.size]
            sprint = sprint_config(size.layers, size.width, tokenizer.vocab_size, causal=True)
            sprint = sprint if self.dropout is None else replace(sprint, gram_dropout=self.dropout)
            return {"context": self.context or size.context, "sprint": asdict(sprint)}
        theirs = record["data"]["info"].get("transformers") if record else source and weights.config(source)
        check(record or theirs or not source, f"{source} has no config.json, so its network is not known.")
        if theirs and (record or self.model or not gpt2.fits(theirs)):
            require("transformers", "text")
            from models.transformers_lm import parsed

            check(self.dropout is None, "A transformers model takes its dropout from its config.json: drop --dropout.")
            network, text = {"transformers": theirs}, parsed(theirs).get_text_config()
            vocab_size, room = text.vocab_size, getattr(text, "max_position_embeddings", None) or 1 << 30
        else:
            fresh = gpt2.SIZES[self.size]
            fresh = replace(fresh, vocab_size=tokenizer.vocab_size, context=self.context or fresh.context)
            config = gpt2.pretrained_config(source) if source else fresh
            network = {"gpt2": asdict(config if self.dropout is None else replace(config, dropout=self.dropout))}
            vocab_size, room = config.vocab_size, config.context
        check(
            tokenizer.vocab_size <= vocab_size,
            f"The tokenizer has {tokenizer.vocab_size} tokens and {source} only {vocab_size}. Use the model's own.",
        )
        context = self.context or min(room, LONGEST_DEFAULT_CONTEXT)
        check(context <= room, f"--context {context} is more than the {room} tokens that {source} takes.")
        return {"context": context, **network}

    def make_model(self, info: Info) -> nn.Module:
        if "transformers" in info:
            require("transformers", "text")
            from models.transformers_lm import TransformersLM

            return TransformersLM(info["transformers"])
        from models import gpt2, sprint_lm

        if "sprint" in info:
            return sprint_lm.SprintLM(sprint_lm.Config(**info["sprint"]))
        return gpt2.GPT2(gpt2.Config(**info["gpt2"]))

    def load_pretrained(self, model: Any, info: Info) -> None:
        from models import gpt2, weights
        from vivace.run_folder import run_record

        assert self.pretrained
        if run_record(self.pretrained):
            weights.load(model, weights.read(self.pretrained))
        elif "transformers" in info:
            model.load_pretrained(self.pretrained)
        else:
            gpt2.load_pretrained(model, self.pretrained)

    def make_task(self, info: Info) -> Task:
        from vivace.tasks.causal_lm import CausalLM

        return CausalLM(fused="transformers" not in info)


@variant
def baseline() -> GPT2OpenWebText:
    """The published settings: 512 blocks of 1,024 tokens a step."""
    return GPT2OpenWebText(
        **BY_SIZE["125m"],
        batch_size=512,
        optimizer="adamw",
        betas=(0.9, 0.999),
        eps=1e-8,
        warmup="0.01dur",
        algorithms=(GradientClipping(kind="norm", threshold=1.0),),
        val_tokens=102_400_000,
    )


@variant
def mild() -> GPT2OpenWebText:
    """The published speed-up: ALiBi on quarter-length rows, and a warm-up of the length."""
    base = baseline()
    return replace(base, algorithms=(*base.algorithms, Alibi(), SeqLengthWarmup()))


@variant
def fast() -> GPT2OpenWebText:
    """Ours, with the same network: Muon, heads that start out local, and half of the layers at first."""
    return replace(
        baseline(),
        duration="7000ba",
        optimizer="muon",
        lr=0.025,
        momentum=0.95,
        betas=(0.9, 0.95),
        weight_decay=0.025,
        optimizer_options={"adamw_lr": 0.0075},
        dropout=0.0,
        schedule=Trapezoid(cooldown=0.7),
        algorithms=(GradientClipping(kind="norm", threshold=1.0), LocalAttention(), ProgressiveDepth(gain=0.1)),
    )


@variant
def speedrun() -> GPT2OpenWebText:
    """Ours, with another network: hashed n-grams, rotary positions and squared ReLUs."""
    return replace(
        fast(),
        sprint=True,
        duration="3500ba",
        betas=(0.8, 0.99),
        eps=1e-10,
        optimizer_options={"adamw_lr": 0.0125},
        dropout=None,
        algorithms=(),
    )


if __name__ == "__main__":
    vivace.main()
