"""Runs with known curves, written as run folders with no training."""

import math
from pathlib import Path

from vivace import files
from vivace.duration import parse

HARDWARE = {"device": "cpu", "processes": 1, "gpu": None, "cpu": "Test CPU", "cpu_capability": "AVX2", "cores": 2}


def accuracy_after(work):
    return 0.95 - 0.5 / math.sqrt(1 + work)


def record_of(duration="8ep", seed=1, fingerprint="data", info=None, hardware=None, **settings):
    return {
        "recipe": "toy:baseline",
        "settings": {"duration": duration, "seed": seed, "lr": 0.1, "batch_size": 8, "algorithms": [], **settings},
        "followed": [],
        "data": {"source": "toy", "builtin": False, "fingerprint": fingerprint, "info": info or {}},
        "choices": {"threads": 2},
        "hardware": HARDWARE | (hardware or {}),
        "versions": {},
    }


def result_of(quality, seconds, steps, metric="accuracy", waiting=0.0):
    return {
        "metrics": {metric: quality},
        "monitor": {"metric": metric, "higher_is_better": metric == "accuracy"},
        "eval_samples": 100,
        "steps": steps,
        "train_seconds": seconds,
        "seconds": {"setup": 0, "data": waiting * seconds, "compute": (1 - waiting) * seconds, "eval": 1},
        "peak_memory_bytes": 2**30,
    }


def write_run(path, duration, seed, speed=1.0, learns=1.0, metric="accuracy", waiting=0.0, **record):
    """An epoch takes 10 / `speed` seconds, and teaches as much as `learns` epochs of the baseline."""
    epochs = parse(duration)[0]
    quality = accuracy_after(epochs * learns) + 0.001 * math.sin(seed)
    seconds = 10 * epochs / speed * (1 + 0.01 * math.sin(7 * seed * speed + len(str(path))))
    Path(path).mkdir(parents=True, exist_ok=True)
    files.write_json(Path(path, "recipe.json"), record_of(duration, seed, **record))
    quality = quality if metric == "accuracy" else 1 - quality
    files.write_json(Path(path, "result.json"), result_of(quality, seconds, round(100 * epochs), metric, waiting))


def write_side(name, epochs=(2, 4, 8), seeds=(1, 2, 3), **how):
    for length in epochs:
        for seed in seeds:
            write_run(Path(name, f"{length}-{seed}"), f"{length}ep", seed, **how)
    return name
