"""What a run prints: a live bar on a terminal or in a notebook, plain lines anywhere else."""

import html
import importlib
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import progress as bars
from rich.console import Console

from vivace.callbacks import Callback
from vivace.cli.flags import as_flag
from vivace.errors import printable
from vivace.urls import redact

SECONDS_BETWEEN_LINES = 15
CLASSES_SHOWN = 20


def say(text: str) -> None:
    print(printable(redact(text)), flush=True)


def clock_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def scores(metrics: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:.4f}" if isinstance(value, float) else f"{name} {value}" for name, value in metrics.items()
    )


def describe_result(result: Mapping[str, Any]) -> str:
    lines = [f"Scored on {result['eval_samples']:,} samples: {scores(result['metrics'])}"]
    rows = list(result.get("per_class", {}).items())
    if len(rows) > CLASSES_SHOWN:
        lines.append(f"  (the scores of all {len(rows)} classes are in the JSON result)")
    elif rows:
        width = max(len(name) for name, _ in rows)
        lines += [f"  {name:{width}}  {scores(row) if isinstance(row, dict) else row}" for name, row in rows]
    return "\n".join(lines)


def describe_run(record: Mapping[str, Any]) -> str:
    settings, choices, hardware, timeline = (record[key] for key in ("settings", "choices", "hardware", "timeline"))
    steps = f"{settings['duration']} in steps" if timeline["seconds"] else f"{timeline['steps']:,} steps"
    lines = [
        f"{record['recipe']}: {steps} of {timeline['samples_per_step']:,} samples, "
        f"from {record['data']['train_samples']:,}; algorithms: {', '.join(settings['algorithms']) or 'none'}",
        f"Running on {hardware['processes']} x {hardware['gpu'] or hardware['device']} in {choices['precision']}, "
        f"microbatches of up to {choices['microbatch']}, {choices['threads']} threads"
        + (", compiled" if choices["compile"] else "")
        + (f", {record['parallel']}" if record.get("parallel") else ""),
    ]
    if record["followed"]:
        lines.append("These settings follow from yours; give a flag to fix one:")
    for change in record["followed"]:
        lines.append(f"  {as_flag(change['setting'], change['value'])}  ({change['reason']})")
    return "\n".join(lines)


class TerminalBar:
    def __init__(self) -> None:
        columns = bars.BarColumn(20), bars.TextColumn("{task.description}", markup=False)
        self.bar = bars.Progress(*columns, refresh_per_second=2)
        self.task = self.bar.add_task("", total=1)
        self.bar.start()

    def update(self, progress: float, line: str) -> None:
        self.bar.update(self.task, completed=progress, description=line)

    def stop(self) -> None:
        self.bar.stop()


class NotebookBar:
    """Plain HTML. rich's own needs ipywidgets, and is gone from a saved notebook."""

    def __init__(self) -> None:
        self.output = importlib.import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)

    def update(self, progress: float, line: str) -> None:
        bar = f'<progress value="{progress:.4f}"></progress> <code>{html.escape(line)}</code>'
        self.output.update({"text/html": bar, "text/plain": line}, raw=True)

    def stop(self) -> None:
        pass


class Progress(Callback):
    def __init__(self) -> None:
        self.bar: TerminalBar | NotebookBar | None = None
        self.first: tuple[float, float] | None = None  # the time and progress of this start's first step
        self.next_update = 0.0
        self.latest = ""

    def on_start(self, folder: Path | str, record: Mapping[str, Any]) -> None:
        self.folder = folder
        say(f"{describe_run(record)}\nRun folder: {folder}")

    def on_note(self, text: str) -> None:
        say(text)

    def on_log(self, row: Mapping[str, Any]) -> None:
        self.latest = f"{row['samples_per_second']:,.1f} samples/s  {scores(row['train'])}"

    def on_step(self, step: int, progress: float) -> None:
        moment = time.monotonic()
        if moment < self.next_update and progress < 1:
            return
        if self.first is None:
            self.first = (moment, progress)
            self.bar = NotebookBar() if Console().is_jupyter else TerminalBar() if sys.stdout.isatty() else None
        began, done_then = self.first
        left = clock_time((moment - began) * (1 - progress) / (progress - done_then)) if progress > done_then else "?"
        line = f"{progress:4.0%}  step {step}  {left} left  {self.latest}".rstrip()
        if self.bar:
            self.bar.update(progress, printable(line))
        else:
            say(line)
        self.next_update = moment + (0.25 if self.bar else SECONDS_BETWEEN_LINES)

    def on_eval(self, row: Mapping[str, Any]) -> None:
        if row["progress"] < 1:
            say(f"Validation at step {row['step']}: {scores(row['val'])}")

    def on_end(self, result: Mapping[str, Any] | None) -> None:
        if self.bar:
            self.bar.stop()
        if result:
            say(describe_result(result))
            say(
                f"Trained {result['steps']:,} steps in {clock_time(result['train_seconds'])}. Run folder: {self.folder}"
            )
            if result["smoke"]:
                say("This was a smoke run: its scores mean nothing.")
