"""A training step of GPT-2 beside transformers': its time, and its peak memory.

    python benchmarks/gpt2_step.py [--measure time memory] [--cases nano 125m] [--device cuda]

A step is forward, loss, backward and fused AdamW, in fp32 on a CPU and bf16 on a GPU, without compiling.
transformers gets its fastest settings: SDPA, torch's own GELU, and no cache.

Time is the median of steps taken in turn, after one to warm up, under the trainer's allocator setting. Memory is
taken in a fresh process: on a CPU, the growth of the peak resident size after the imports, under the default
allocator. The figures are merged into results/gpt2_step.json.
"""

import multiprocessing
import statistics
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Literal, NamedTuple

import psutil
import torch
import tyro
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.running import merge_case
from models.gpt2 import SIZES, gpt2
from vivace import process
from vivace.tasks.causal_lm import CausalLM

LIBRARIES = ("vivace", "transformers")


class Case(NamedTuple):
    size: str
    rows: int
    dropout: float
    timed_steps: int


CASES = {
    "nano": Case("nano", 16, 0.0, 25),
    "52m": Case("52m", 1, 0.1, 2),
    "52m-no-dropout": Case("52m", 2, 0.0, 2),
    "125m": Case("125m", 2, 0.1, 1),  # needs about 12 GB
}


def make_step(library: str, case: Case, device: str) -> Callable[[torch.Tensor], None]:
    config, task = SIZES[case.size], CausalLM(fused=True)
    model: torch.nn.Module
    if library == "vivace":
        model = gpt2(case.size, dropout=case.dropout)
    else:
        theirs = GPT2Config(
            n_layer=config.layers,
            n_embd=config.width,
            n_head=config.heads,
            vocab_size=config.vocab_size,
            n_positions=config.context,
            activation_function="gelu_pytorch_tanh",
            attn_implementation="sdpa",
            use_cache=False,
            bos_token_id=0,
            eos_token_id=0,
            **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), case.dropout),
        )
        model = GPT2LMHeadModel(theirs)
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 1e-4, fused=True)

    def step(ids: torch.Tensor) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            if library == "vivace":
                batch = {"inputs": ids, "targets": ids}
                total, count, _ = task.loss(task(model, batch), batch)
                loss = total / count
            else:
                loss = model(ids[:, 1:], labels=ids[:, 1:]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for a GPU

    return step


def prepared(library: str, case: Case, device: str) -> Callable[[], None]:
    torch.manual_seed(0)
    config, step = SIZES[case.size], make_step(library, case, device)
    ids = torch.randint(config.vocab_size, (case.rows, config.context + 1), device=device)
    step(ids[:1, :9])  # makes the optimizer's state
    return lambda: step(ids)


def peak_mib(library: str, case: Case, device: str) -> float:
    before = psutil.Process().memory_info().rss if device == "cpu" else 0
    prepared(library, case, device)()
    return round((process.peak_memory(torch.device(device)) - before) / 2**20)


def memory(case: Case, device: str) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return {library: pool.submit(peak_mib, library, case, device).result() for library in LIBRARIES}


def times(case: Case, device: str) -> dict[str, float]:
    with process.tuned(torch.get_num_threads()):
        steps = [prepared(library, case, device) for library in LIBRARIES]
        rounds = [[timeit.timeit(step, number=1) for step in steps] for _ in range(1 + case.timed_steps)]
    medians = (statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True))
    return {library: round(median, 4) for library, median in zip(LIBRARIES, medians, strict=True)}


def main(
    measure: tuple[Literal["time", "memory"], ...] = ("time", "memory"),
    cases: tuple[str, ...] = tuple(CASES),
    device: Literal["cpu", "cuda"] = "cpu",
) -> None:
    for name in cases:
        for what in measure:
            figures = {"time": times, "memory": memory}[what](CASES[name], device)
            figures["ratio"] = round(figures["vivace"] / figures["transformers"], 3)
            unit = {"time": "step_seconds", "memory": "peak_mib"}[what]
            print(name, unit, figures, flush=True)

            merge_case("gpt2_step", device, ("torch", "transformers"), name, CASES[name]._asdict() | {unit: figures})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
