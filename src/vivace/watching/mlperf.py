"""A log in the format of MLPerf's training benchmarks."""

import json
import time
from collections.abc import Mapping
from typing import Any

from vivace.watching.trackers import Run, Tracker

KINDS = {"start": "INTERVAL_START", "stop": "INTERVAL_END"}


class MLPerf(Tracker):
    """A block is the training between two evaluations. Each start of a run has a file of its own."""

    def __init__(self, run: Run) -> None:
        self.run, self.is_in_block = run, False
        self.path = run.folder / ("mlperf.log" if not run.step else f"mlperf-from-{run.step}.log")
        self.path.write_text("")
        settings, now = run.record["settings"], time.time()
        self.write("init_start", run.began)
        facts = {
            "submission_benchmark": run.record["recipe"],
            "seed": settings["seed"],
            "global_batch_size": settings["batch_size"],
            "opt_name": settings["optimizer"],
            "opt_base_learning_rate": settings["lr"],
            "opt_weight_decay": settings["weight_decay"],
            "train_samples": run.record["data"]["train_samples"],
            "eval_samples": run.eval_samples,
        }
        for key, value in facts.items():
            self.write(key, now, value)
        self.write("init_stop", now)
        self.write("run_start", now)
        self.block = (now, round(run.step * run.record["timeline"]["samples_per_step"]))

    def write(self, key: str, moment: float, value: Any = None, **metadata: Any) -> None:
        kind = KINDS.get(key.rpartition("_")[2], "POINT_IN_TIME")
        event = {"namespace": "", "time_ms": int(moment * 1000), "event_type": kind, "key": key, "value": value}
        with self.path.open("a") as log:
            log.write(f":::MLLOG {json.dumps(event | {'metadata': metadata})}\n")

    def log(self, row: Mapping[str, Any], moment: float) -> None:
        if not self.is_in_block:
            self.write("block_start", self.block[0], samples_count=self.block[1])
        self.is_in_block = "val" not in row
        if "val" in row:
            place, began = {"samples_count": row["samples"], "epoch_num": row["epoch"]}, moment - row["eval_seconds"]
            self.write("block_stop", began, **place)
            self.write("eval_start", began, **place)
            self.write("eval_accuracy", moment, row["val"][self.run.monitor], **place)
            self.write("eval_stop", moment, **place)
            self.block = (moment, row["samples"])

    def close(self, result: Mapping[str, Any] | None, moment: float) -> None:
        has_succeeded = result and result["reached_target"] is not False
        self.write("run_stop", moment, status="success" if has_succeeded else "aborted")
