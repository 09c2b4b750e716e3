"""A character-level LSTM language model (Karpathy 2015). It reads UTF-8 bytes, so no character is unknown to it."""

from typing import Any

import torch
from torch import Tensor, nn

from models.gpt2 import choose

# Layers and width.
SIZES = {"nano": (2, 128), "small": (2, 256), "base": (3, 512)}


class CharRNN(nn.Module):
    def __init__(self, layers: int, width: int, vocab_size: int = 261, dropout: float = 0.0) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True, dropout=dropout if layers > 1 else 0.0)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, input_ids: Tensor) -> Tensor:
        """Logits (N, L, vocabulary) for the token after each one. Each row starts with an empty memory."""
        return self.step(input_ids, None)[0]

    def step(self, input_ids: Tensor, memory: tuple[Tensor, Tensor] | None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """As `forward`, but it carries on from the memory that an earlier call returned."""
        with torch.autocast("cpu", enabled=False):  # not every CPU has a bf16 kernel for it
            x, after = self.lstm(self.tokens(input_ids), memory)
        return self.head(self.dropout(x)), after

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        max_new_tokens: int,
        temperature: float = 1.0,
        eos: int | None = None,
        generator: torch.Generator | None = None,
        top_k: int | None = None,
    ) -> Tensor:
        """The prompts (N, L), each followed by its new tokens. Temperature 0 takes the likeliest token.

        A row that has given `eos` repeats it until all have.
        """
        parts, memory, training = [input_ids], None, self.training
        done = torch.zeros_like(input_ids[:, :1], dtype=torch.bool)
        self.eval()
        try:
            for _ in range(max_new_tokens):
                logits, memory = self.step(parts[-1], memory)
                token = choose(logits[:, -1], temperature, top_k, None, generator)
                if eos is not None:
                    token = token.masked_fill(done, eos)
                    done = token == eos
                parts.append(token)
                if eos is not None and done.all():
                    break
        finally:
            self.train(training)
        return torch.cat(parts, 1)


def char_rnn(size: str = "nano", pretrained: str | None = None, **changes: Any) -> CharRNN:
    """The LSTM in one of the SIZES. `pretrained` is an earlier run or a file, and sets the size."""
    if size.lower() not in SIZES:
        raise ValueError(f"There is no LSTM of size {size!r}. Choose from: {', '.join(SIZES)}.")
    shape: dict[str, Any] = dict(zip(("layers", "width"), SIZES[size.lower()], strict=True))
    if not pretrained:
        return CharRNN(**shape | changes)

    from models import weights

    state = weights.read(str(pretrained))
    if layers := sum(key.startswith("lstm.weight_hh") for key in state):
        shape = {"layers": layers, "width": state["tokens.weight"].shape[1], "vocab_size": len(state["tokens.weight"])}
    model = CharRNN(**shape | changes)
    weights.load(model, state)
    return model
