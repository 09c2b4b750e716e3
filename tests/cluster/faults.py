"""Kill a run at seeded random moments until it finishes, and compare it with one that was left alone.

    python faults.py KILLS PROCESSES [SEED]

Each start is a fork of this process, so that torch is imported once. Two processes train under FSDP2.
"""

import importlib
import json
import os
import random
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

from algorithm_kit import ACTIVE, recipe_for
from cluster_kit import fit, losses, read
from toys import same_weights, saved_weights

RECIPE = recipe_for(*map(ACTIVE.get, ("ema", "mixup", "progressive_resizing")), duration="40ba", optimizer="muon")
HOW = {"parallel": "fsdp", "checkpoint_every": "2ba", "eval_every": "7ba", "microbatch": 2}


def start(out, world):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    children = []
    for rank in range(world):
        children.append(os.fork())
        if children[-1] == 0:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            try:
                fit(RECIPE, out, **HOW)
                time.sleep(0.1 * (world - 1))
            except Exception:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    return children


def drafts(out):
    """The files that are being written, or were when a start was killed. Each has its process's id in its name."""
    return {name for _, _, names in os.walk(out) for name in names if name.endswith(".part")}


def run(out, world, should_kill):
    """Whether the run finished before it was time to kill it."""
    children = start(out, world)
    while children and not should_kill():
        for child in list(children):
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                children.remove(child)
                assert status == 0, "A start failed."
        time.sleep(0.001)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for child in children:
            os.kill(child, number)
    for child in children:
        os.waitpid(child, 0)
    return not children


def steps_logged(out):
    log = Path(out, "metrics.jsonl")
    return log.read_text().count('"train"') if log.exists() else 0


def moment(rng, out, setting_up, a_step):
    """Says when to kill: while starting and resuming, some steps on, or in the next save after that."""
    kind, began = rng.choice(["start", "step", "step", "save", "save"]), time.monotonic()
    goal, delay = min(40, steps_logged(out) + rng.randint(1, 4)), rng.random()
    reached, old = [], drafts(out)

    def has_come():
        if kind == "start":
            return time.monotonic() > began + delay * setting_up
        if not reached and steps_logged(out) >= goal and time.monotonic() > began + setting_up / 2:
            reached.append(time.monotonic())
        return bool(reached) and (
            drafts(out) - old if kind == "save" else time.monotonic() > reached[0] + delay * a_step
        )

    return has_come


def main(wanted, world, seed=0):
    for module in ("vivace.trainer", "vivace.parallel.fsdp", "vivace.parallel.recut", "torch._dynamo", "torchmetrics"):
        importlib.import_module(module)
    rng, kills, in_saves, runs = random.Random(seed), 0, 0, 0
    assert run("alone", world, bool)
    seconds = read("alone/result.json")["seconds"]
    while kills < wanted:
        out, runs, at_the_end = f"run{runs}", runs + 1, 0
        while True:
            # A run that has made all of its steps is let go after two more kills, or the rest would all fall there.
            at_the_end += steps_logged(out) == 40
            old, spared = drafts(out), kills == wanted or at_the_end > 2
            if run(out, world, bool if spared else moment(rng, out, seconds["setup"], seconds["compute"] / 40)):
                break
            kills, in_saves = kills + 1, in_saves + bool(drafts(out) - old)
        assert same_weights(saved_weights(out), saved_weights("alone")), f"{out} has other weights."
        assert losses(out) == losses("alone"), f"{out} has another log."
        for key in ("metrics", "best", "algorithms", "samples"):
            assert read(f"{out}/result.json")[key] == read("alone/result.json")[key], f"{out} differs in {key}."
        assert not drafts(out), f"{out} has a file left over."
    print(json.dumps({"kills": kills, "in_saves": in_saves, "runs": runs}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
