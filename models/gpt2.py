"""GPT-2 (Radford et al. 2019): a decoder-only transformer whose output layer is its token embedding."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.attention import attend


@dataclass(frozen=True)
class Config:
    layers: int = 12
    width: int = 768
    heads: int = 12
    hidden: int | None = None  # of the feed-forward layers; by default four times the width
    vocab_size: int = 50257
    context: int = 1024
    eps: float = 1e-5
    dropout: float = 0.1
    stepwise_gelu: bool = False  # for weights that were published with it


SIZES = {
    "nano": Config(4, 128, 4, vocab_size=261, context=128, dropout=0.0),  # 256 bytes and 5 special tokens
    "52m": Config(8, 512, 8),
    "83m": Config(10, 640, 10),
    "125m": Config(12, 768, 12),
    "355m": Config(24, 1024, 16),
    "774m": Config(36, 1280, 20),
    "1558m": Config(48, 1600, 25),
}
BAND = 128


class Cache:
    """One layer's keys and values so far, with room for `room` tokens."""

    def __init__(self, room: int) -> None:
        self.room, self.length = room, 0

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if not self.length:
            self.k, self.v = k.new_empty(2, *k.shape[:2], self.room, k.shape[3])
        start, self.length = self.length, self.length + k.shape[2]
        self.k[:, :, start : self.length], self.v[:, :, start : self.length] = k, v
        return self.k[:, :, : self.length], self.v[:, :, : self.length]


def causal_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    """For (N, heads, length, size), where the queries are the last of the tokens that gave the keys."""
    queries, keys = q.shape[2], k.shape[2]
    banded = dropout and q.device.type == "cpu" and queries > BAND
    if bias is None and queries == keys and not banded:
        return attend(q, k, v, None, dropout, causal=True)
    future = q.new_full((1, 1, queries, keys), -math.inf).triu(keys - queries + 1)
    bias = future if bias is None else future + bias.to(q.dtype)
    if not banded:
        return attend(q, k, v, bias, dropout)

    # With dropout, torch's CPU kernel makes every score and keeps 12 bytes for each. Bands of queries skip the
    # half that lies in the future, and keep only which scores were dropped.
    bands = []
    for start in range(0, queries, BAND):
        rows, seen = slice(start, start + BAND), min(keys, keys - queries + start + BAND)
        parts = q[:, :, rows], k[:, :, :seen], v[:, :, :seen], bias[:, :, rows, :seen]
        dropped = torch.empty(*parts[0].shape[:3], seen, dtype=torch.bool).bernoulli_(dropout)
        bands.append(checkpoint(attend_band, *parts, dropped, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(bands, 2) / (1 - dropout)


def attend_band(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropped: Tensor) -> Tensor:
    scores = (q / math.sqrt(q.shape[3])) @ k.mT
    return scores.add_(bias).softmax(3).masked_fill(dropped, 0) @ v


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.out = nn.Linear(config.width, config.width)
        self.dropout = nn.Dropout(config.dropout)
        # Optional. Given the length, it returns (heads, length, length) to add to the scores, as ALiBi does.
        self.position_bias: nn.Module | None = None

    def forward(self, x: Tensor, bias: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2))
        if cache is not None:
            k, v = cache.extend(k, v)
        if self.position_bias is not None:
            bias = self.position_bias(k.shape[2], q.shape[2]) + (0 if bias is None else bias)
        y = causal_attention(q, k, v, bias, self.dropout.p if self.dropout.training else 0.0)
        return self.out(y.transpose(1, 2).flatten(2))


class StepwiseGELU(nn.GELU):
    """Rounds as OpenAI's GPT-2 does, when not training. torch's faster kernel moves its logits by up to 1e-3."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return super().forward(x)
        return x / 2 * ((math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh() + 1)


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, config.hidden or 4 * config.width)
        self.activation = (StepwiseGELU if config.stepwise_gelu else nn.GELU)("tanh")
        self.down = nn.Linear(self.up.out_features, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(config.width, config.eps), Attention(config)
        self.norm2, self.feed_forward = nn.LayerNorm(config.width, config.eps), FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, bias: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.norm1(x), bias, cache))
        return x + self.dropout(self.feed_forward(self.norm2(x)))


class GPT2(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width, config.eps)

        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                # The layers that add to the residual stream start smaller, so that its scale is the same at any depth.
                adds = name.endswith((".out", ".down"))
                nn.init.normal_(module.weight, std=0.02 / math.sqrt(2 * config.layers) if adds else 0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Sequence[Cache] | None = None,
        project: bool = True,
    ) -> Any:
        """Logits (N, L, vocabulary) for the token after each one.

        `attention_mask` is 0 on padding, which may be on either side, and covers the cached tokens too.
        With `project=False` it returns the final states and the output matrix, for a loss that never holds all
        the logits at once.
        """
        past = cache[0].length if cache else 0
        length = past + input_ids.shape[1]
        if length > self.positions.num_embeddings:
            raise ValueError(f"{length} tokens do not fit in the context of {self.positions.num_embeddings}.")
        positions, bias = torch.arange(past, length, device=input_ids.device), None
        if attention_mask is not None:
            positions = (positions - attention_mask.int().argmax(1, keepdim=True)).clamp(min=0)
            # Finite even in fp16, so that a query with nothing but padding before it gives no NaN.
            bias = (attention_mask[:, None, None, :] == 0) * -3e4

        x = self.dropout(self.tokens(input_ids) + self.positions(positions))
        for index, block in enumerate(self.blocks):
            x = block(x, bias, cache[index] if cache else None)
        x, weight = self.norm(x), self.tokens.weight
        # A view, since wrappers such as FSDP put hooks on what a model returns, and a parameter would keep them.
        return F.linear(x, weight) if project else (x, weight.view_as(weight))

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        max_new_tokens: int,
        attention_mask: Tensor | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        eos: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The prompts (N, L), each followed by its new tokens. Temperature 0 takes the likeliest token.

        A row that has given `eos` repeats it until all have. When the context is full, its older half is dropped.
        """
        ids, mask, context = input_ids, attention_mask, self.positions.num_embeddings
        window = ids
        if mask is not None:  # padding goes to the left, so that every row ends on a real token
            mask, order = mask.int().sort(dim=1, stable=True)
            window = ids.gather(1, order)
        done = torch.zeros_like(ids[:, :1], dtype=torch.bool)
        cache: list[Cache] = []
        training = self.training
        self.eval()
        try:
            for _ in range(max_new_tokens):
                if cache and cache[0].length < context:
                    fresh = window[:, -1:]
                else:
                    fresh = window = window[:, -(context // 2 if cache else context) :]
                    cache = [Cache(min(context, window.shape[1] + max_new_tokens)) for _ in self.blocks]
                x, weight = self(fresh, None if mask is None else mask[:, -window.shape[1] :], cache, project=False)
                token = choose(F.linear(x[:, -1], weight), temperature, top_k, top_p, generator)
                if eos is not None:
                    token = token.masked_fill(done, eos)
                    done = token == eos
                ids, window = torch.cat([ids, token], 1), torch.cat([window, token], 1)
                mask = None if mask is None else F.pad(mask, (0, 1), value=1)
                if eos is not None and done.all():
                    break
        finally:
            self.train(training)
        return ids


def choose(
    logits: Tensor, temperature: float, top_k: int | None, top_p: float | None, generator: torch.Generator | None
) -> Tensor:
    """One token (N, 1) for each row of logits."""
    if temperature == 0:
        return logits.argmax(1, keepdim=True)
    if not top_k and top_p is None:
        return (logits.float() / temperature).softmax(1).multinomial(1, generator=generator)
    logits, tokens = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
    chances = (logits.float() / temperature).softmax(1)
    if top_p is not None:
        chances[:, 1:] *= chances.cumsum(1)[:, :-1] < top_p
    return tokens.gather(1, chances.multinomial(1, generator=generator))


def gpt2(size: str = "125m", pretrained: str | None = None, **changes: Any) -> GPT2:
    """GPT-2 in one of the SIZES. `changes` replace fields of the Config.

    `pretrained` is a hub name, a folder or an earlier run, and sets the size and the vocabulary.
    """
    if size.lower() not in SIZES:
        raise ValueError(f"There is no GPT-2 of size {size!r}. Choose from: {', '.join(SIZES)}.")
    model = GPT2(replace(pretrained_config(str(pretrained)) if pretrained else SIZES[size.lower()], **changes))
    if pretrained:
        load_pretrained(model, str(pretrained))
    return model


# What follows reads pretrained weights. A copy of this file that trains from scratch can do without it.

CONFIG_NAMES = {
    "n_layer": "layers",
    "n_embd": "width",
    "n_head": "heads",
    "n_inner": "hidden",
    "vocab_size": "vocab_size",
    "n_positions": "context",
    "layer_norm_epsilon": "eps",
    "resid_pdrop": "dropout",
}
# Settings of transformers' GPT-2 that this file has only one way. The first value is their default.
FIXED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}
RENAMES = {
    r"^transformer\.": "",
    r"^wte\.": "tokens.",
    r"^wpe\.": "positions.",
    r"^h\.": "blocks.",
    r"^ln_f\.": "norm.",
    r"\.ln_(\d)\.": r".norm\1.",
    r"\.attn\.c_attn\.": ".attention.qkv.",
    r"\.attn\.c_proj\.": ".attention.out.",
    r"\.mlp\.c_fc\.": ".feed_forward.up.",
    r"\.mlp\.c_proj\.": ".feed_forward.down.",
}
# Two constants, and a copy of the token embedding.
UNUSED = (".attn.bias", ".attn.masked_bias", "lm_head.weight")


def fits(theirs: Mapping[str, Any]) -> bool:
    """Whether a transformers config describes the network in this file."""
    return theirs.get("model_type") == "gpt2" and all(theirs.get(key, ok[0]) in ok for key, ok in FIXED.items())


def pretrained_config(source: str) -> Config:
    from models import weights

    record = Path(source).expanduser() / "recipe.json"
    if record.is_file() and (ours := json.loads(record.read_bytes())["data"]["info"].get("gpt2")):
        return Config(**ours)
    theirs = weights.config(source)
    if not fits(theirs):
        raise weights.WeightsError(
            f"{source} has no config.json that describes a plain GPT-2. Give a GPT-2, such as "
            "openai-community/gpt2, or the folder of a finished gpt2_openwebtext run."
        )
    shape = {ours: theirs[name] for name, ours in CONFIG_NAMES.items() if name in theirs}
    return Config(**shape, stepwise_gelu=theirs.get("activation_function", "gelu_new") == "gelu_new")


def from_transformers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict under this file's names. One that has them already passes through."""
    ours = {}
    for key, value in state.items():
        if not key.endswith(UNUSED):
            transposed = ".c_" in key and value.ndim == 2  # their linear layers keep (inputs, outputs)
            for pattern, name in RENAMES.items():
                key = re.sub(pattern, name, key)
            ours[key] = value.T if transposed else value
    return ours


def load_pretrained(model: GPT2, source: str) -> None:
    from models import weights

    weights.load(model, from_transformers(weights.read(source)))
