"""A language model built to learn quickly, for next-token or masked prediction.

Beside each token's embedding it looks up hashed n-grams around the token. Its blocks mix tokens by a short
convolution, by attention with rotary positions and normalised queries and keys, or by both. Each then has a
feed-forward layer with a squared ReLU, and starts as the identity.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.attention import attend

HEAD_WIDTH = 64
PRIME = 2**31 - 1
# Each n-gram is listed by how far behind the token its members lie.
BYTE_GRAMS = {
    True: ((0, 1), (0, 1, 2), (0, 1, 2, 3), (0, 1, 2, 3, 4, 5)),
    False: ((1, 2), (-1, -2), (1, -1), (1, 2, 3), (-1, -2, -3), (2, 1, -1), (1, -1, -2), (2, 1, -1, -2)),
}
WORD_GRAMS = {True: ((0, 1),), False: ((1, -1), (0, 1))}


@dataclass(frozen=True)
class Config:
    blocks: str = "aa"  # one letter each: a for attention, c for a convolution, b for both
    width: int = 128
    hidden: int = 384
    vocab_size: int = 261
    causal: bool = True
    gram_rows: int = 1 << 15  # for each kind of n-gram
    gram_gain: float = 10.0  # a row is seldom seen, so it must move further when it is
    gram_dropout: float = 0.2  # or the tables learn a small text by heart


def normed(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])  # on a CPU this is fused, and RMSNorm is not


class Grams(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.kinds: Sequence[Sequence[int]] = (BYTE_GRAMS if config.vocab_size < 1024 else WORD_GRAMS)[config.causal]
        self.rows, self.gain = config.gram_rows, config.gram_gain
        self.table = nn.Embedding(self.rows * len(self.kinds), config.width // len(self.kinds))
        nn.init.zeros_(self.table.weight)
        self.dropout = nn.Dropout(config.gram_dropout)

    def forward(self, ids: Tensor) -> Tensor:
        reach, length = max(abs(offset) for kind in self.kinds for offset in kind), ids.shape[1]
        padded, rows = F.pad(ids, (reach, reach)), []
        for index, kind in enumerate(self.kinds):
            key = torch.zeros_like(ids)
            for offset in kind:
                key = (key * 1_000_003 + padded.narrow(1, reach - offset, length)) % PRIME
            rows.append(key * 48_271 % PRIME % self.rows + index * self.rows)
        found = self.table(torch.stack(rows, 2))
        return (found * self.dropout(torch.full_like(found[..., :1], self.gain))).flatten(2)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.causal = config.causal
        self.qkv, self.out = (
            nn.Linear(config.width, 3 * config.width, False),
            nn.Linear(config.width, config.width, False),
        )
        nn.init.zeros_(self.out.weight)

    def forward(self, x: Tensor, turns: tuple[Tensor, Tensor], visible: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, -1, HEAD_WIDTH)).unbind(2)
        cos, sin = turns
        q, k = (torch.addcmul(y * cos, y.roll(HEAD_WIDTH // 2, 3), sin).to(v.dtype) for y in (normed(q), normed(k)))
        q, k, v = (y.transpose(1, 2) for y in (q, k, v))
        y = attend(q, k, v, visible, causal=self.causal)
        return self.out(y.transpose(1, 2).flatten(2))


class Convolution(nn.Module):
    """Each channel on its own, over the last four tokens or the nearest seven."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.taps = 4 if config.causal else 7
        # Flat, so that optimizers treat it as they do biases and not as a matrix.
        self.weight = nn.Parameter(torch.empty(config.width * self.taps).uniform_(-1, 1) * self.taps**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        # As a picture one row high, the tokens are already in channels-last order.
        filters = self.weight.view(-1, 1, 1, self.taps)
        y = F.conv2d(x[:, None].permute(0, 3, 1, 2), filters, padding=(0, 3), groups=len(filters))
        return y.permute(0, 2, 3, 1)[:, 0].narrow(1, 0, x.shape[1])


class Block(nn.Module):
    def __init__(self, config: Config, kind: str) -> None:
        super().__init__()
        self.attention = Attention(config) if kind in "ab" else None
        self.convolution = Convolution(config) if kind in "cb" else None
        self.up, self.down = (
            nn.Linear(config.width, config.hidden, False),
            nn.Linear(config.hidden, config.width, False),
        )
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, turns: tuple[Tensor, Tensor], mask: Tensor | None, wanted: Tensor | None) -> Tensor:
        if self.attention:
            # Finite even in fp16, so that a row of nothing but padding gives no NaN.
            visible = None if mask is None else (mask[:, None, None, :] == 0).to(x.dtype) * -3e4
            x = x + self.attention(normed(x), turns, visible)
        y = normed(x)
        if self.convolution:
            y = y + self.convolution(y if mask is None else y * mask[..., None])
        if wanted is not None:
            x, y = x[wanted], y[wanted]
        y = self.up(y).relu_()
        return x + self.down(y * y)


class SprintLM(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tokens, self.grams = nn.Embedding(config.vocab_size, config.width), Grams(config)
        self.blocks = nn.ModuleList(Block(config, kind) for kind in config.blocks)
        self.head = nn.Embedding(config.vocab_size, config.width)  # one row for each token, which optimizers go by
        nn.init.normal_(self.tokens.weight, std=0.3)
        nn.init.zeros_(self.head.weight)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        scored: Tensor | None = None,
        project: bool = True,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Logits (N, L, vocabulary). `scored` and `project` are as in `models.bert` and `models.gpt2`.

        `attention_mask` is 0 on padding. The causal model needs none, since its padding must be on the right.
        """
        mask = None if self.config.causal else attention_mask
        # A quarter of the pairs do not turn, and so match by content alone.
        pairs = torch.arange(HEAD_WIDTH // 2, device=input_ids.device)
        rates = 1.5 * 1e-3 ** (pairs / 24) * (pairs < 24)
        angles = torch.arange(input_ids.shape[1], device=input_ids.device)[:, None, None] * torch.cat([-rates, rates])
        turns = angles.cos(), angles.sin()
        x = self.tokens(input_ids) + self.grams((input_ids + 1) * (1 if mask is None else mask))
        for index, block in enumerate(self.blocks, start=1):
            x = block(x, turns, mask, scored if index == len(self.blocks) else None)
        x, weight = normed(x), self.head.weight
        return F.linear(x, weight) if project else (x, weight.view_as(weight))


def sprint_config(layers: int, width: int, vocab_size: int, causal: bool) -> Config:
    """The network that stands in for a transformer of that many layers and that width."""
    if width <= 128:
        return Config("aa" if causal else "cac", width, 3 * width, vocab_size, causal)
    return Config(("a" if causal else "b") * layers, width, 4 * width, vocab_size, causal, 1 << 17, 3.0)
