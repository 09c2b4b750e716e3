"""How a run is carried out, as opposed to what it trains."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from vivace.duration import parse
from vivace.errors import check, unknown

Precision = Literal["fp32", "bf16", "fp16"]
TRACKERS = ("tensorboard", "mlflow", "wandb", "comet", "mlperf")


@dataclass(frozen=True, kw_only=True)
class Options:
    out: Path | str | None = None
    """The run folder, or its URL. The same command resumes there. By default, under runs/, named for the settings."""
    smoke: bool = False
    """Train a shrunken run on generated data, in seconds."""
    device: str | None = None
    """cpu, cuda, cuda:1 or mps. By default, the fastest one present."""
    precision: Precision | None = None
    """By default bf16 where the device has it, else fp16 on a CUDA GPU and fp32 elsewhere."""
    microbatch: int | None = None
    """The most samples in one forward pass on one device. By default, chosen to fit in memory."""
    compile: bool | None = None
    """Use torch.compile. By default, only where the run is long enough to repay it."""
    compile_backend: str = "inductor"
    """The backend for torch.compile."""
    cuda_graphs: bool = True
    """Replay a compiled network as CUDA graphs, on a GPU and without FSDP."""
    threads: int | None = None
    """CPU threads for each process."""
    workers: int | None = None
    """Loader processes for each device. They never change the result."""
    channels_last: bool = True
    """Keep convolution weights in NHWC order."""
    winograd: bool = True
    """Train wide 3x3 convolutions with fewer multiplications, on an AVX2 CPU in fp32."""
    deterministic: bool = False
    """Use only reproducible GPU kernels, which are slower. A CPU run is always reproducible."""
    eval_every: str = "1ep"
    """How often to score the validation split, in any unit. The end of the run is always scored."""
    checkpoint_every: str = "2min"
    """How often to save a checkpoint, in any unit."""
    keep_checkpoints: int = 2
    """How many of the latest checkpoints to keep, beside the best weights."""
    log_every: str | None = None
    """How often metrics.jsonl gets a row. By default, every 1 to 20 steps."""
    quiet: bool = False
    """Print nothing but warnings and errors."""
    track: tuple[str, ...] = ()
    """Log to these too: tensorboard, mlflow, wandb, comet, mlperf."""
    track_samples: int = 8
    """How many validation samples the trackers get, with their predictions, at each evaluation."""
    profile: bool = False
    """Write a Chrome trace of a few steps to the run folder, and name the bottleneck."""
    parallel: Literal["ddp", "fsdp", "hybrid"] = "ddp"
    """On several devices: a whole network on each, one split among them all, or one split within each computer."""
    shard_size: int | None = None
    """With --parallel hybrid, how many devices hold one network between them. By default, those of one computer."""
    activation_checkpointing: bool = False
    """Run each block again in the backward pass, to keep fewer activations."""
    cpu_offload: bool = False
    """With fsdp or hybrid, keep the weights, gradients and optimizer state in host memory."""
    meta_init: bool = False
    """With fsdp or hybrid, only the first process builds the network in memory. The weights are the same."""
    sync_batch_norm: bool = False
    """Take BatchNorm's statistics over the microbatches of all devices."""
    compress_gradients: bool = False
    """Send gradients between devices in bf16."""
    average_every: str | None = None
    """Post-local SGD: let each device step alone, and average the weights this often."""
    average_after: str = "0.25dur"
    """With --average-every, how long the devices share their gradients first."""
    stop_signal: str | None = None
    """A signal that saves and stops the run, as SIGTERM and Ctrl-C do, such as USR1."""

    def __post_init__(self) -> None:
        for name, least in {
            "microbatch": 1,
            "threads": 1,
            "workers": 0,
            "keep_checkpoints": 1,
            "shard_size": 1,
            "track_samples": 0,
        }.items():
            value = getattr(self, name)
            check(value is None or value >= least, f"--{name.replace('_', '-')} must be at least {least}, not {value}.")
        for period in (self.eval_every, self.checkpoint_every, self.log_every or "1ba", self.average_every or "1ba"):
            check(parse(period)[0] > 0, f"A period must be above zero, not {period}.")
        parse(self.average_after)
        words = self.track if isinstance(self.track, str) else " ".join(self.track)
        object.__setattr__(self, "track", tuple(dict.fromkeys(words.lower().replace(",", " ").split())))
        for name in set(self.track) - set(TRACKERS):
            raise unknown("tracker", name, TRACKERS)
        self.stop_signals()
        check(self.parallel in ("ddp", "fsdp", "hybrid"), f"--parallel is ddp, fsdp or hybrid, not {self.parallel}.")
        check(self.parallel == "hybrid" or not self.shard_size, "--shard-size needs --parallel hybrid.")
        if self.parallel == "ddp":
            check(not self.cpu_offload, "--cpu-offload needs --parallel fsdp or hybrid.")
            check(not self.meta_init, "--meta-init needs --parallel fsdp or hybrid.")
        else:
            check(not self.average_every, "--average-every needs a whole network on each device: use --parallel ddp.")
            check(self.precision != "fp16", "Loss scaling does not span shards: use --precision bf16 or fp32.")

    def is_sharded(self, world: int) -> bool:
        return self.parallel != "ddp" and (world > 1 or self.cpu_offload)

    def cooperation(self) -> dict[str, Any]:
        """Those that are set among the few that change the result on several devices. A resume must repeat them."""
        names = [
            "sync_batch_norm",
            "compress_gradients",
            "average_every",
            *["average_after"] * bool(self.average_every),
        ]
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def stop_signals(self) -> list[int]:
        if self.stop_signal is None:
            return [signal.SIGINT, signal.SIGTERM]
        name = "SIG" + self.stop_signal.upper().removeprefix("SIG")
        known = ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGURG", "SIGTERM", "SIGINT")
        numbers = {key: getattr(signal, each) for each in known for key in (each, f"SIG{getattr(signal, each):d}")}
        check(name in numbers, f"--stop-signal must be one of {', '.join(known)}, not {self.stop_signal}.")
        return list(dict.fromkeys([signal.SIGINT, signal.SIGTERM, numbers[name]]))
