"""A training step of BERT beside transformers'.

    python benchmarks/bert_step.py [--cases nano base] [--device cuda]

A step is forward, loss, backward and fused AdamW, with dropout 0.1, in fp32 on a CPU and bf16 on a GPU. The two
libraries take turns on the same batch, and each figure is a median. 15% of the tokens are scored. In a padded
case the rows' lengths are spread evenly from a quarter of the longest up, which makes 37% padding.
transformers gets its fastest settings: SDPA, no mask where nothing is padded, and the trainer's allocator setting.
The figures are merged into results/bert_step.json.
"""

import statistics
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import transformers
import tyro

from benchmarks.running import merge_case
from models import bert
from vivace import process
from vivace.source import Batch
from vivace.tasks.masked_lm import UNSCORED, MaskedLM
from vivace.tasks.text_classification import TextClassification


class Case(NamedTuple):
    size: str
    vocab_size: int
    rows: int
    length: int
    padded: bool
    timed_steps: int
    classes: int | None = None


CASES = {
    "nano": Case("nano", 261, 16, 128, False, 11),
    "nano-padded": Case("nano", 261, 16, 128, True, 11),
    "base": Case("base", 30522, 8, 128, False, 3),
    "base-padded": Case("base", 30522, 8, 128, True, 2),
    "base-classifier-padded": Case("base", 30522, 8, 80, True, 2, classes=2),
}


def make_batch(case: Case, device: str) -> Batch:
    ids = torch.randint(1, case.vocab_size, (case.rows, case.length))
    lengths = torch.linspace(case.length // 4 if case.padded else case.length, case.length, case.rows)
    mask = torch.arange(case.length) < lengths[:, None]
    targets = ids.masked_fill((torch.rand(ids.shape) >= 0.15) | ~mask, UNSCORED)
    if case.classes:
        targets = torch.randint(case.classes, (case.rows,))
    batch = {"inputs": ids * mask, "mask": mask, "segments": torch.zeros_like(ids), "targets": targets}
    return {name: value.to(device) for name, value in batch.items()}


def make_step(library: str, case: Case, device: str) -> Callable[[Batch], None]:
    config = bert.Config.sized(case.size, vocab_size=case.vocab_size)
    task = TextClassification(case.classes) if case.classes else MaskedLM()
    model: torch.nn.Module
    if library == "vivace":
        model = bert.BertClassifier(config, case.classes) if case.classes else bert.Bert(config)
    else:
        kind = transformers.BertForSequenceClassification if case.classes else transformers.BertForMaskedLM
        settings = {theirs: getattr(config, ours) for theirs, ours in bert.CONFIG_NAMES.items()}
        model = kind(transformers.BertConfig(**settings, attn_implementation="sdpa", use_cache=False))
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 1e-5, fused=True)

    def step(batch: Batch) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            if library == "vivace":
                total, count, _ = task.loss(task(model, batch), batch)
                loss = total / count
            else:
                loss = model(batch["inputs"], batch["mask"] if case.padded else None, labels=batch["targets"]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for a GPU

    return step


def measure(case: Case, device: str) -> dict[str, float]:
    torch.manual_seed(0)
    batch, steps = (
        make_batch(case, device),
        {name: make_step(name, case, device) for name in ("vivace", "transformers")},
    )
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + case.timed_steps):
        for name, step in steps.items():
            start = time.perf_counter()
            step(batch)
            seconds[name].append(time.perf_counter() - start)
    figures = {name: round(statistics.median(times[1:]), 4) for name, times in seconds.items()}
    return figures | {"speedup": round(figures["transformers"] / figures["vivace"], 2)}


def main(cases: tuple[str, ...] = tuple(CASES), device: Literal["cpu", "cuda"] = "cpu") -> None:
    for name in cases:
        with process.tuned(torch.get_num_threads(), False):
            figures = measure(CASES[name], device)
        print(name, figures, flush=True)
        merge_case(
            "bert_step", device, ("torch", "transformers"), name, CASES[name]._asdict() | {"step_seconds": figures}
        )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
