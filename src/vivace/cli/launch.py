"""--devices N: running this same command under torchrun."""

import logging
import os
import signal
import sys
import uuid

from vivace.errors import Interrupted, VivaceError, check
from vivace.options import Options

START_AGAIN = 75  # the status of vivace.memory.StartAgain


def launch(devices: int, options: Options) -> None:
    import torch
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from vivace.machine import Machine

    check(":" not in (options.device or ""), "--devices takes GPUs from 0 on. Choose them with CUDA_VISIBLE_DEVICES.")
    if (options.device or "cuda").lower() == "cuda" and (count := torch.cuda.device_count()):
        check(devices <= count, f"--devices {devices} is more than this computer's {count} GPUs.")
    os.environ.setdefault("OMP_NUM_THREADS", str(Machine(torch.device("cpu"), local_world=devices).cores))
    # A large save can outlast the 30 s that torchrun otherwise leaves between a signal and a kill.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the processes say what went wrong
    names = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", *(signal.Signals(n).name for n in options.stop_signals())]
    while True:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=devices,
            run_id=str(uuid.uuid4()),
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            signals_to_handle=",".join(dict.fromkeys(names)),
        )
        try:
            # torchrun reads each word as a template.
            elastic_launch(config, sys.executable)(*(word.replace("$", "$$") for word in sys.orig_argv[1:]))
            return
        except SignalException as stop:
            raise Interrupted("", stop.sigval) from None
        except ChildFailedError as error:
            statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        if START_AGAIN in statuses.values():
            continue
        for rank, status in statuses.items():
            if status < 0 and status not in (-signal.SIGTERM, -signal.SIGALRM):
                raise VivaceError(f"Process {rank} was ended by {signal.Signals(-status).name}.")
        raise SystemExit(max(1, *statuses.values()))
