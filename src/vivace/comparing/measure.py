"""The child process that does what needs torch: rehearsing a recipe, and timing trained networks.

It reads a JSON request as its argument, and writes its answer to the file that the request names.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import vivace
from vivace import lookup, process
from vivace.choices import Choices
from vivace.cli.train import parse
from vivace.errors import is_bad_input
from vivace.evaluation import score
from vivace.loader import to_device
from vivace.machine import find_machine
from vivace.meter import Diverged
from vivace.options import Options
from vivace.rehearsal import rehearse
from vivace.setup import Setup, place
from vivace.source import Request
from vivace.tasks import CausalLM
from vivace.trained import open_run
from vivace.urls import redact

SECONDS_OF_TIMING = 0.3


def rehearsal(target: str, words: list[str]) -> dict[str, Any]:
    """What a full run would record, and how long its parts should take. This also fills the data's caches."""
    command, began = parse(lookup.module_named(target), words), time.perf_counter()

    def trial(setup: Setup, choices: Choices, options: Options, show: Callable[[str], None]) -> dict[str, Any]:
        set_up, val, task = time.perf_counter(), setup.data.val, setup.task
        seconds = rehearse(setup, choices, options, show)["estimated_seconds"]
        rehearsed, batches = time.perf_counter(), val.eval_batches(choices.microbatch)
        scored = score(setup.model, task, val, setup.machine, choices.precision, choices.microbatch, 0, most_batches=2)
        scoring = (time.perf_counter() - rehearsed) * len(batches) / min(2, len(batches))
        monitor = {"metric": task.monitor, "higher_is_better": task.higher_is_better}
        record = setup.record(choices)
        record["hardware"]["processes"] = command.devices
        return {
            "record": record,
            "result": {**(scored or {}), "eval_samples": sum(map(len, batches)), "monitor": monitor},
            "seconds": seconds,
            "scoring_seconds": scoring,
            "setup_seconds": set_up - began,
            "rehearsal_seconds": time.perf_counter() - set_up,
        }

    command.options["quiet"] = True
    return vivace.Trainer(command.recipe, command.data, **command.options).try_out(trial)


@torch.no_grad()
def latency(run: str, file: str | None) -> float:
    """The median seconds for one validation sample to pass through the final network."""
    recipe, record, model = open_run(run, file, "final")
    data, machine = record["data"], find_machine(record["hardware"]["device"])
    val = recipe.load_data(lookup.source_of(record), data["info"]).val
    batch = val.finish(to_device(val.fetch(Request(val.eval_batches(1)[0][:1], val.plan)), machine.device))
    model, task = place(model, machine, Options()), recipe.make_task(data["info"]).to(machine.device).eval()
    if isinstance(task, CausalLM):
        task.fused = False  # or the output layer would be left to the loss
    times: list[float] = []
    with process.tuned(record["choices"]["threads"]):
        while len(times) < 5 or sum(times[1:]) < SECONDS_OF_TIMING:
            began = time.perf_counter()
            task(model, batch)
            if machine.device.type != "cpu":
                torch.accelerator.synchronize()
            times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def answer(job: str, arguments: list[Any]) -> dict[str, Any]:
    try:
        return {"value": rehearsal(*arguments) if job == "rehearsal" else latency(*arguments)}
    except Exception as error:  # one side's fault must not end the others
        is_refusal = is_bad_input(error) and not isinstance(error, Diverged)
        return {"error": redact(str(error) if is_bad_input(error) else repr(error)), "bad_input": is_refusal}


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    Path(request["reply"]).write_text(json.dumps([answer(request["job"], each) for each in request["arguments"]]))
