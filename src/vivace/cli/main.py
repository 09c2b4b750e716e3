"""The `vivace` command."""

import json
import os
import sys
from pathlib import Path
from typing import Any, Literal

import tyro

import vivace
from vivace.cli.compare import compare
from vivace.cli.guard import guarded
from vivace.cli.look import benchmark, env, report
from vivace.cli.use import export, predict


def evaluate(
    run: str,
    /,
    data: str | None = None,
    split: Literal["val", "test"] = "val",
    recipe: str | None = None,
    weights: Literal["final", "best"] = "final",
    skip_broken: bool = False,
    out: Path | None = None,
    device: str | None = None,
    microbatch: int | None = None,
    workers: int | None = None,
) -> None:
    """Score a run, or pretrained weights alone. The last line printed holds the scores as JSON.

    Args:
        run: A run folder; or a hub name, folder or file with pretrained weights.
        data: The data to score on. By default, what the run was trained on.
        split: Which split of the data.
        recipe: The file with your own recipe, or the name of the one of ours that fits bare weights.
        weights: The weights at the run's end, or those of its best validation.
        skip_broken: Leave out pictures that cannot be read or have no label, and report them.
        out: Write all scores, each class's included, to this JSON file.
        device: cpu, cuda, cuda:1 or mps. By default, the fastest one present.
        microbatch: The most samples in one forward pass.
        workers: Loader processes.
    """
    from vivace import files, progress

    result = vivace.evaluate(
        run, data, split, recipe, weights, skip_broken, device=device, microbatch=microbatch, workers=workers
    )
    if int(os.environ.get("RANK", 0)) == 0:
        progress.say("\n".join([*result["notes"], progress.describe_result(result)]))
        print(json.dumps({key: result[key] for key in ("metrics", "eval_samples", "split")}))
        if out:
            files.write_json(out, result)


def main() -> None:
    with guarded():
        if sys.argv[1:2] == ["compare"]:  # it passes on the flags that it does not know
            return compare(sys.argv[2:])
        commands: list[Any] = [compare, evaluate, report, predict, export, benchmark, env]
        tyro.extras.subcommand_cli_from_dict({command.__name__: command for command in commands}, prog="vivace")
