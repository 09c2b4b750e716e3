"""Serving a next-token model: each input is a prompt to continue."""

import secrets
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from models.gpt2 import choose
from recipes._serve_text import TextServer, read_samples
from vivace import randomness
from vivace.machine import Machine
from vivace.serving.query import Query
from vivace.serving.server import Feed, Row
from vivace.source import Batch

GRAPH_USAGE = """
import numpy as np
from tokenizers import Tokenizer

tokenizer, steps = Tokenizer.from_file("PREFIXtokenizer.json"), about["preprocessing"]
ids = tokenizer.encode("The", add_special_tokens=False).ids
for _ in range(20):
    (logits,) = run(input_ids=np.array([ids[-steps["max_length"] :]]))
    ids.append(int(logits[0, -1].argmax()))
print(tokenizer.decode(ids))
"""
PIPELINE = """
from transformers import pipeline

print(pipeline("text-generation", ".")("The", max_new_tokens=20))
"""


class GenerationServer(TextServer):
    task = "text-generation"
    is_framed = False

    def continued(self, model: Any, ids: Tensor, query: Query) -> Tensor:
        """The new tokens for prompts of one length. When the context is full, its older half is dropped."""
        context, eos, start = self.max_length, self.tokenizer.eos, ids.shape[1]
        while (left := start + query.max_tokens - ids.shape[1]) and not (ids[:, start:] == eos).any(1).all():
            if hasattr(model, "generate"):
                window = ids[:, -(context - 1 if ids.shape[1] == start else context // 2) :]
                count, how = (
                    min(left, context - window.shape[1]),
                    {"temperature": query.temperature, "top_k": query.top_k},
                )
                new = model.generate(window, count, eos=eos, **how)[:, window.shape[1] :]
            else:
                new = choose(model(ids[:, -context:])[:, -1], query.temperature, query.top_k, None, None)
            ids = torch.cat([ids, new], 1)
        return ids[:, start:]

    def predict(self, model: nn.Module, inputs: Sequence[Any], query: Query, machine: Machine) -> Iterator[Row]:
        samples, tokenizer = read_samples(inputs, self.columns(query), query), self.tokenizer
        # With no prompt, the model begins a document.
        prompts = [ids.tolist() or [tokenizer.eos] for ids in tokenizer.encode([sample.texts[0] for sample in samples])]
        if long := sum(len(prompt) > self.max_length for prompt in prompts):
            warnings.warn(
                f"{long:,} of the prompts are over {self.max_length} tokens. Only their ends are read.", stacklevel=1
            )
        # Prompts of one length need no padding, which not every network can mask.
        alike, new = defaultdict(list), dict[int, list[int]]()
        for index, prompt in enumerate(prompts):
            alike[min(len(prompt), self.max_length)].append(index)
        with randomness.undisturbed():
            seed = secrets.randbits(62) if query.seed is None else randomness.derive(query.seed, "generation")
            randomness.seed_torch(seed, machine.device)
            for length, members in alike.items():
                for part in map(Tensor.tolist, torch.tensor(members).split(query.batch_size or 16)):
                    ids = torch.tensor([prompts[index][-length:] for index in part], device=machine.device)
                    new.update(zip(part, self.continued(model, ids, query).tolist(), strict=True))
        for index, (sample, prompt) in enumerate(zip(samples, prompts, strict=True)):
            tokens = new[index][: [*new[index], tokenizer.eos].index(tokenizer.eos)]
            # Decoded together, since a token's leading space may depend on what comes before it.
            yield sample.row({"generated": tokenizer.decode(prompt + tokens)[len(tokenizer.decode(prompt)) :]})

    def example(self, model: nn.Module, count: int) -> Feed:
        return {"input_ids": self.made_up_ids(count)}

    def feed(self, batch: Batch) -> Feed:
        # A row is one longer than the context, and the logits of long ones take gigabytes.
        return {"input_ids": batch["inputs"][:1, : min(128, self.max_length)]}

    def usage(self, format: str) -> str:
        return PIPELINE if format == "transformers" else GRAPH_USAGE
