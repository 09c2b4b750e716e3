"""Feeding the trackers. One that fails or hangs never holds up training."""

import functools
import queue
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from torch import nn

from vivace.callbacks import Callback
from vivace.errors import printable
from vivace.serving.server import Server
from vivace.setup import Setup
from vivace.urls import redact
from vivace.watching import examples, overlays
from vivace.watching.mlperf import MLPerf
from vivace.watching.trackers import Comet, MLflow, Run, TensorBoard, Tracker, WandB

TRACKERS: dict[str, type[Tracker]] = {
    kind.__name__.lower(): kind for kind in (TensorBoard, MLflow, WandB, Comet, MLPerf)
}
SECONDS_TO_START, SECONDS_TO_CLOSE = 30, 120
BACKLOG = 10_000


def load_trackers(names: Sequence[str]) -> None:
    for name in names:
        TRACKERS[name].load(extra=name)


def warn(text: str) -> None:
    warnings.warn(printable(redact(f"{text} The run goes on, and metrics.jsonl has every row.")), stacklevel=1)


class Courier(threading.Thread):
    """Carries calls to one tracker."""

    def __init__(self, name: str, run: Run) -> None:
        super().__init__(name=name, daemon=True)
        self.about, self.has_complained = run, False
        self.calls: queue.Queue[tuple[str, tuple[Any, ...]]] = queue.Queue()
        self.is_ready = threading.Event()
        self.start()

    def complain(self, what: str) -> None:
        if not self.has_complained:
            self.has_complained = True
            warn(f"The tracker {self.name} {what}.")

    def run(self) -> None:
        try:
            tracker, method = TRACKERS[self.name](self.about), ""
        except (Exception, SystemExit) as error:
            return self.complain(f"did not start ({error})")
        finally:
            self.is_ready.set()
        while method != "close":
            method, arguments = self.calls.get()
            try:
                getattr(tracker, method)(*arguments)
            except (Exception, SystemExit) as error:
                self.complain(f"failed, and may lack rows ({error})")

    def send(self, method: str, *arguments: Any) -> None:
        if method != "close" and self.calls.qsize() >= BACKLOG:
            self.complain("has fallen far behind, and will lack rows")
        elif self.is_alive():
            self.calls.put((method, arguments))


class Tracking(Callback):
    def __init__(self, setup: Setup, record: Mapping[str, Any], place: Path | str, step: int, began: float) -> None:
        self.setup, self.count = setup, setup.options.track_samples
        name = place.resolve().name if isinstance(place, Path) else PurePath(place).name
        folder = place if isinstance(place, Path) else Path("runs", f"{name}-trackers")
        with suppress(OSError):  # a tracker that needs it will say so
            folder.mkdir(parents=True, exist_ok=True)
        run = Run(name, folder.resolve(), record, step, began, setup.task.monitor, len(setup.data.val))
        self.couriers = [Courier(name, run) for name in setup.options.track]
        deadline = time.monotonic() + SECONDS_TO_START
        for courier in self.couriers:  # one may ask the user to log in
            courier.is_ready.wait(max(0.0, deadline - time.monotonic()))

    def send(self, method: str, *arguments: Any) -> None:
        for courier in self.couriers:
            courier.send(method, *arguments)

    def on_log(self, row: Mapping[str, Any]) -> None:
        self.send("log", row, time.time())

    on_eval = on_log

    @functools.cached_property
    def server(self) -> Server:
        return self.setup.recipe.make_server(self.setup.data.info)

    def look(self, model: nn.Module, step: int) -> None:
        """Send the predictions for a few validation samples, the same ones each time."""
        setup = self.setup
        if not self.count or setup.options.track == ("mlperf",):
            return
        try:
            viewer = examples.viewer_for(model, setup.task, setup.data.val, self.server, setup.machine)
            shown = [viewer.example(index) for index in viewer.spread(self.count)]
            has_pictures = all(example.picture for example in shown)
            self.send("show", overlays.sheet(shown) if has_pictures else "\n\n".join(map(str, shown)), step)
        except Exception as error:
            self.count = 0
            warn(f"No sample predictions can be shown ({error}).")

    def on_end(self, result: Mapping[str, Any] | None) -> None:
        self.send("close", result, time.time())
        deadline = time.monotonic() + SECONDS_TO_CLOSE
        for courier in self.couriers:
            courier.join(max(0.0, deadline - time.monotonic()))
            if courier.is_alive():
                warnings.warn(f"The tracker {courier.name} does not answer, and may lack rows.", stacklevel=1)
