"""What every command does with bad input: one message, a non-zero exit and no traceback."""

import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from vivace.errors import is_bad_input, printable
from vivace.urls import redact

# What gloo and NCCL say in the processes that outlive another.
ECHO = re.compile("Connection (closed|reset) by peer|remote process exited|Broken pipe")


def leave(message: object, status: int) -> NoReturn:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # Where all have the same to say, the first one says it, and torchrun then ends the rest.
            message = "" if status > 128 else message  # a signal stops them all
            time.sleep(5 if message else 1)
        signal.alarm(10)  # NCCL can wait for ever for the others to leave too
    if str(message):
        print(printable(redact(str(message))), file=sys.stderr, flush=True)
    raise SystemExit(status)


@contextmanager
def guarded() -> Iterator[None]:
    warnings.formatwarning = lambda message, *where, **more: f"Warning: {printable(redact(str(message)))}\n"
    try:
        yield
    except KeyboardInterrupt as stop:
        leave(stop.args[0] if stop.args else "Stopped.", 128 + getattr(stop, "signal", 2))
    except Exception as error:
        if os.environ.get("VIVACE_TRACEBACK"):
            raise
        if isinstance(error, RuntimeError) and "RANK" in os.environ and ECHO.search(str(error)):
            leave(f"Process {os.environ['RANK']} stops, because another one of this job has ended.", 1)
        if not is_bad_input(error):
            raise
        leave(f"Error: {error}", getattr(error, "status", 1))
