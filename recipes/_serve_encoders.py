"""Serving BERT and its kin: a class or a number for each text, or the tokens behind its masks."""

import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from data import glue, labelled_text, tables
from data.tokenizer import HubTokenizer
from recipes._serve_text import Sample, TextServer, read_samples
from vivace.errors import check
from vivace.loader import to_device
from vivace.machine import Machine
from vivace.serving.query import Query
from vivace.serving.server import Feed, Row, likeliest, ranked
from vivace.source import Batch, Request

# Texts are sorted by length within this many, which spares padding and still lets answers flow.
SORTED_AT_ONCE = 4096
MASK = re.compile(r"\[mask\]|<mask>", re.IGNORECASE)
ENCODING = """
import numpy as np
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file("PREFIXtokenizer.json")
encoded = tokenizer.encode(TEXTS)
ids, mask = np.array([encoded.ids]), np.array([encoded.attention_mask])
"""
PIPELINE = """
from transformers import pipeline

print(pipeline("TASK", ".")(TEXTS))
"""


class EncoderServer(TextServer):
    def example(self, model: nn.Module, count: int) -> Feed:
        ids = self.made_up_ids(count)
        # Every row but the first has padding.
        mask = torch.arange(ids.shape[1]) < ids.shape[1] - torch.arange(count)[:, None]
        return {"input_ids": ids, "attention_mask": mask.long()}

    def feed(self, batch: Batch) -> Feed:
        return {"input_ids": batch["inputs"], "attention_mask": batch["mask"].long()}


class LabelServer(EncoderServer):
    task = "text-classification"

    def columns(self, query: Query) -> list[tables.Column]:
        pair = getattr(self.recipe, "pair_column", None)
        names = glue.TASKS[self.info["glue"]].columns[:-1] if self.info["glue"] else [*super().columns(query), pair]
        own = [(name,) if isinstance(name, str) else name for name in names if name]
        check(len(own) == 2 or not query.pair_column, "This run takes one text at a time. Leave --pair-column out.")
        asked = (query.text_column, query.pair_column)
        return [name or (*column, usual) for name, column, usual in zip(asked, own, ("text", "pair"), strict=False)]

    def predict(self, model: nn.Module, inputs: Sequence[Any], query: Query, machine: Machine) -> Iterator[Row]:
        samples, classes, cut = read_samples(inputs, self.columns(query), query), self.info["classes"], 0
        for start in range(0, len(samples), SORTED_AT_ONCE):
            part = samples[start : start + SORTED_AT_ONCE]
            texts = [tuple(map(tables.tidy, sample.texts)) for sample in part]
            encoded = labelled_text.encode(texts, self.tokenizer, self.max_length)
            cut += int((encoded.uncut > self.max_length).sum())
            source = labelled_text.LabelledTexts(encoded, np.zeros(len(part)), self.tokenizer.pad)
            order, size, found = np.argsort(encoded.lengths, kind="stable"), query.batch_size or 32, []
            for indices in np.split(order, range(size, len(order), size)):
                batch = to_device(source.fetch(Request(indices, source.plan)), machine.device)
                found.append(model(batch["inputs"], batch["mask"], batch["segments"]))
            outputs = torch.cat(found).cpu()[np.argsort(order)]
            answers = (
                likeliest(outputs, classes, query.top) if classes else [{"value": x} for x in outputs[:, 0].tolist()]
            )
            for sample, text, answer in zip(part, texts, answers, strict=True):
                yield sample.row(answer if all(text) else dict.fromkeys(answer))  # no text gets no guess
        if cut:
            hint = " If a file has a text on each line, give --lines." * any(
                s.place.lower().endswith(".txt") for s in samples
            )
            warnings.warn(
                f"{cut:,} of {len(samples):,} texts were cut to {self.max_length} tokens, as in training.{hint}",
                stacklevel=1,
            )

    def example(self, model: nn.Module, count: int) -> Feed:
        feed = super().example(model, count)
        length = feed["input_ids"].shape[1]
        second = (torch.arange(length) > length // 2) * (len(self.columns(Query())) - 1)
        return feed | {"token_type_ids": second * feed["attention_mask"]}

    def feed(self, batch: Batch) -> Feed:
        return super().feed(batch) | {"token_type_ids": batch["segments"]}

    def usage(self, format: str) -> str:
        is_pair, classes = len(self.columns(Query())) == 2, self.info["classes"]
        if format == "transformers":
            texts = '{"text": "One text.", "text_pair": "Another."}' if is_pair else '"A text."'
            return PIPELINE.replace("TASK", self.task).replace("TEXTS", f"{texts}, truncation=True")
        return (
            ENCODING.replace("TEXTS", '"One text.", "Another."' if is_pair else '"A text."')
            + "(logits,) = run(input_ids=ids, attention_mask=mask, token_type_ids=np.array([encoded.type_ids]))\n"
            + ('print(about["classes"][logits.argmax()])' if classes else "print(logits[0, 0])")
        )


class FillServer(EncoderServer):
    task = "fill-mask"

    def mask_token(self) -> str:
        tokenizer = self.tokenizer
        return tokenizer.backend.id_to_token(tokenizer.mask) if isinstance(tokenizer, HubTokenizer) else "[MASK]"

    def framed(self, sample: Sample) -> np.ndarray:
        tokenizer, pieces = self.tokenizer, MASK.split(sample.texts[0].strip())
        if isinstance(tokenizer, HubTokenizer):
            ids = tokenizer.encode([self.mask_token().join(pieces)])[0].tolist()
        else:
            ids = [token for part in tokenizer.encode(pieces) for token in (*part.tolist(), tokenizer.mask)][:-1]
        check(tokenizer.mask in ids, f"Input {sample.place} has no [MASK] to fill in. Put one in place of a token.")
        check(
            len(ids) + 2 <= self.max_length,
            f"Input {sample.place} has {len(ids) + 2:,} tokens, and this run reads {self.max_length}. Shorten it.",
        )
        return np.array([tokenizer.cls, *ids, tokenizer.sep])

    def predict(self, model: nn.Module, inputs: Sequence[Any], query: Query, machine: Machine) -> Iterator[Row]:
        samples, tokenizer = read_samples(inputs, self.columns(query), query), self.tokenizer
        size = query.batch_size or 32
        rows = [torch.from_numpy(self.framed(sample)) for sample in samples]
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            ids = nn.utils.rnn.pad_sequence(part, batch_first=True, padding_value=-1).to(machine.device)
            real, hidden = ids >= 0, ids.eq(self.info["tokenizer"]["mask"])
            ids = ids.where(real, tokenizer.pad)
            # The embedding may be padded beyond the vocabulary.
            chances = model(ids, real, scored=hidden)[:, : tokenizer.vocab_size].float().softmax(1)
            ids[hidden] = chances.argmax(1)
            answers = iter(ranked(chances, lambda token: tokenizer.decode([token]), query.top, "token", "probability"))
            counts = hidden.sum(1).tolist()
            for sample, row, count in zip(samples[start : start + size], ids.tolist(), counts, strict=True):
                filled = tokenizer.decode(row)
                for number in range(1, count + 1):
                    yield sample.row({"mask": number, **next(answers), "filled": filled})

    def usage(self, format: str) -> str:
        text = f'"This is a {self.mask_token()}."'
        if format == "transformers":
            return PIPELINE.replace("TASK", self.task).replace("TEXTS", text)
        return (
            ENCODING.replace("TEXTS", text)
            + "(logits,) = run(input_ids=ids, attention_mask=mask)\n"
            + 'print(tokenizer.decode(logits[ids == about["preprocessing"]["mask_id"]].argmax(1).tolist()))'
        )
