"""--profile: a Chrome trace of a few steps of a run, and its bottleneck."""

import json
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from vivace import files
from vivace.flops import finish_work
from vivace.loader import default_workers
from vivace.meter import Clock
from vivace.run_folder import RunFolder
from vivace.step import Stepper
from vivace.watching import traces

WARM_STEPS, STEPS = 2, 5
NETWORK, EXCHANGE = "the network's forward and backward passes", "exchanging gradients"
ADVICE = {
    "the loader": "try more --workers, or pack pictures with python -m data.pack",
    "the optimizer": "a larger --batch-size would need it less often",
    EXCHANGE: "try --compress-gradients or a larger --batch-size",
    NETWORK: "only a smaller network or input, or a faster device, would help much",
}


def parts_of(spent: Sequence[Counter[str]]) -> Counter[str]:
    """From each process's seconds in each span. The others wait for the slowest one, in their backward pass."""
    parts: Counter[str] = Counter()
    for each in spent:
        parts |= each
    backward, sending = (min(each[name] for each in spent) for name in ("backward", "sending"))
    # Sending overlaps with the pass, which by itself takes about twice as long as the forward one.
    exchange = min(sending, max(0.0, backward - 2 * parts["forward"]))
    if sending > 0.75 * (passes := parts["forward"] + backward):  # FSDP sends in both passes, in that very ratio
        exchange = min(sending, passes)
    own = {name: seconds for name, seconds in parts.items() if name.startswith("algorithm ")}
    named = {f"the {name}": parts[name] for name in ("loader", "optimizer")} | {f"the {n}": s for n, s in own.items()}
    return +Counter({NETWORK: passes - exchange, EXCHANGE: exchange, **named})


def verdict(parts: Counter[str], steps: int) -> str:
    ((name, seconds),), total = parts.most_common(1), parts.total()
    advice = ADVICE.get(name, "see whether it earns that, with vivace compare --ablate")
    return f"The bottleneck is {name}, at {seconds / total:.0%} of a {1000 * total / steps:,.1f} ms step: {advice}."


class Profiler:
    def __init__(self, stepper: Stepper, folder: RunFolder, clock: Clock) -> None:
        self.stepper, self.folder, self.machine, self.clock = stepper, folder, stepper.machine, clock
        asked = stepper.setup.options.workers
        (workers,) = self.machine.largest(default_workers(stepper.source, self.machine) if asked is None else asked)
        # Workers stock two batches each, so their pace shows only over more steps than a trace can hold.
        warm = min(WARM_STEPS + 4 * int(workers), max(0, stepper.timeline.steps - stepper.step) // 3)
        self.first, self.waited = stepper.step + warm, deque[float](maxlen=1 + warm // 2 * bool(workers))
        self.recording, self.is_recording = ExitStack(), False
        self.spent: Counter[str] = Counter()
        self.open: list[str] = []
        self.since = 0.0

    def charge(self) -> None:
        """The time since the last call goes to the innermost span."""
        finish_work(self.machine.device)
        now = time.perf_counter()
        if self.open:
            self.spent[self.open[-1]] += now - self.since  # type: ignore[assignment]
        self.since = now

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        self.charge()
        self.open.append(name)
        with torch.profiler.record_function(name):
            try:
                yield
            finally:
                self.charge()
                self.open.pop()

    def before_step(self) -> None:
        if self.stepper.step <= self.first:
            self.waited.append(self.clock.spent["data"])
        if self.stepper.step == self.first and not self.is_recording:
            self.system = self.recording.enter_context(traces.sampling(self.machine.device))
            self.profile = self.recording.enter_context(traces.recorder(self.machine.device))
            self.machine.meet()
            self.stepper.span, self.is_recording = self.span, True

    def after_step(self, must_end: bool) -> str | None:
        """When the last step is in, write the trace and return what the user should hear."""
        steps = self.stepper.step - self.first
        if not self.is_recording or (steps < STEPS and not must_end):
            return None
        self.close()
        with tempfile.TemporaryDirectory() as scratch:
            self.profile.export_chrome_trace(own := f"{scratch}/trace.json")
            events = traces.events_of(json.loads(Path(own).read_text(errors="replace")), self.system, self.machine.rank)
        del self.profile
        wait = (self.waited[-1] - self.waited[0]) / max(1, len(self.waited) - 1)
        self.spent["loader"] = max(self.spent["loader"], wait * steps)  # type: ignore[assignment]
        self.spent["sending"] = traces.seconds_sending(events)  # type: ignore[assignment]
        gathered = self.machine.gather((self.spent, events))
        return self.machine.on_first(lambda: self.write(gathered, steps))

    def write(self, gathered: Sequence[tuple[Counter[str], list[dict[str, Any]]]], steps: int) -> str:
        parts = parts_of([spent for spent, _ in gathered])
        sentence, path = verdict(parts, steps), self.folder.path / "trace.json"
        about = {"bottleneck": sentence, "steps": steps, "seconds": dict(parts.most_common())}
        files.write_json(path, {"traceEvents": traces.merged([events for _, events in gathered]), **about}, indent=None)
        self.folder.publish(path)
        span = f"{self.first + 1} to {self.first + steps}"
        return f"{sentence}\nThe trace of steps {span} is {self.folder.place}/{path.name}. ui.perfetto.dev opens it."

    def close(self) -> None:
        self.recording.close()
        self.stepper.span, self.is_recording = nullcontext, False
