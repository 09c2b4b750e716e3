"""Chrome traces: recording one, adding the system's use to it, and merging those of several processes."""

import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from vivace import process

Event = dict[str, Any]
Readings = list[tuple[int, dict[str, float]]]
SECONDS_BETWEEN_READINGS = 0.05
TRACKS_IN_A_PROCESS = 100


def recorder(device: torch.device) -> torch.profiler.profile:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would print each start and stop, and each GPU that it lacks
    kinds = torch.profiler.ProfilerActivity
    return torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * (device.type == "cuda")], acc_events=True)


def totals() -> dict[str, float]:
    disk, network = psutil.disk_io_counters(), psutil.net_io_counters()
    return {
        "disk MB/s": (disk.read_bytes + disk.write_bytes) / 1e6 if disk else 0.0,
        "network MB/s": (network.bytes_recv + network.bytes_sent) / 1e6 if network else 0.0,
    }


@contextmanager
def sampling(device: torch.device) -> Iterator[Readings]:
    """The computer's CPU, disk and network, and this process's memory, at Unix times in nanoseconds."""
    readings: Readings = []
    stop = threading.Event()

    def read() -> None:
        then, before, is_last = time.time_ns(), totals(), False
        psutil.cpu_percent()
        while not is_last:
            is_last = stop.wait(SECONDS_BETWEEN_READINGS)
            now, after = time.time_ns(), totals()
            rates = {name: (after[name] - before[name]) * 1e9 / max(1, now - then) for name in after}
            memory = process.memory_in_use(device) / 1e6
            readings.append((then, {"CPU %": psutil.cpu_percent(), "memory MB": memory, **rates}))
            then, before = now, after

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        stop.set()
        thread.join()


def events_of(trace: Mapping[str, Any], system: Readings, rank: int) -> list[Event]:
    """On tracks that no other process has. Each event has the Unix time, in microseconds, that it counts from."""
    base = trace.get("baseTimeNanoseconds", 0) // 1000
    events = [event for event in trace["traceEvents"] if not event["name"].startswith("process_")]
    events += [
        {"ph": "C", "name": name, "pid": "system", "tid": 0, "ts": moment // 1000 - base, "args": {"value": value}}
        for moment, values in system
        for name, value in values.items()
    ]
    kinds = {"cpu_op": "host", "user_annotation": "host", "kernel": "GPU"}
    names = {event["pid"]: kinds[event["cat"]] for event in events if event.get("cat") in kinds} | {"system": "system"}
    tracks = {pid: TRACKS_IN_A_PROCESS * rank + index + 1 for index, pid in enumerate(names)}
    kept = [event | {"pid": tracks[event["pid"]], "base": base} for event in events if event["pid"] in tracks]
    for event in kept:
        if "id" in event:  # joins an arrow's two ends
            event["id"] = f"{rank}-{event['id']}"
    titles = [{"pid": tracks[pid], "args": {"name": f"rank {rank} {name}"}} for pid, name in names.items()]
    return kept + [{"ph": "M", "name": "process_name", "tid": 0, "ts": 0, "base": base, **title} for title in titles]


def seconds_sending(events: Sequence[Event]) -> float:
    return sum(e.get("dur", 0) for e in events if e["name"].startswith(("gloo:", "ncclDevKernel", "ncclKernel"))) / 1e6


def merged(traces: Sequence[list[Event]]) -> list[Event]:
    """On the first process's clock."""
    zero = traces[0][0]["base"]
    events = [event for trace in traces for event in trace]
    for event in events:
        event["ts"] = event.get("ts", 0) + (event.pop("base") - zero)
    return events
