"""Starting a fresh Python for each piece of work, so that no run inherits another's memory, caches or threads."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vivace.errors import check
from vivace.urls import redact

INSIDE = "VIVACE_COMPARING"


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Raise as Ctrl-C does, so that the child is stopped too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


def refuse_nesting() -> None:
    check(
        INSIDE not in os.environ,
        'A recipe file starts a comparison when it is imported. Put that under `if __name__ == "__main__":`.',
    )


def python(arguments: Sequence[str], keep_open: Sequence[int] = ()) -> tuple[str | None, str]:
    """Run Python. Return why it failed, or None, and all that it printed."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryDirectory(prefix="vivace-compiled-") as compiled,
        stopping_on_sigterm(),
    ):
        child = subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | {INSIDE: "1", "TORCHINDUCTOR_CACHE_DIR": compiled},  # each run pays for compiling
            pass_fds=keep_open,
        )
        try:
            status = child.wait()
        except KeyboardInterrupt:
            child.terminate()  # a run saves a checkpoint before it ends
            child.wait()
            raise KeyboardInterrupt("Stopped. Run the same command to resume the comparison.") from None
        output.seek(0)
        text = redact(output.read())
    if status < 0:
        return f"It was ended by {signal.Signals(-status).name}.", text
    lines = text.strip().splitlines() or [f"It ended with status {status}."]
    reason = next((line for line in lines if line.startswith("Error: ")), lines[-1])
    return reason.removeprefix("Error: ") if status else None, text


def measure(job: str, arguments: Sequence[Sequence[Any]]) -> list[dict[str, Any]]:
    """For each set of arguments, {"value": ...} or {"error": ...} from that function of vivace.comparing.measure."""
    with tempfile.TemporaryDirectory(prefix="vivace-compare-") as folder:
        reply = Path(folder, "reply.json")
        request = json.dumps({"job": job, "arguments": arguments, "reply": str(reply)})
        error, _ = python(["-m", "vivace.comparing.measure", request])
        return [{"error": error}] * len(arguments) if error else json.loads(reply.read_text())
