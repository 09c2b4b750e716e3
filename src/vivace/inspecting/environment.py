"""vivace env: what a bug report needs. It works where torch does not, and prints no secret."""

import importlib.util
import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

# By whole name: a prefix such as HF_ or WANDB_ would take in tokens.
VARIABLES = [
    *("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "NCCL_DEBUG"),
    *("MALLOC_MMAP_MAX_", "HF_HUB_OFFLINE", "VIVACE_CACHE", "WORLD_SIZE", "SLURM_JOB_NUM_NODES"),
]


def version_of(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def libraries() -> Iterator[tuple[str, str]]:
    declared = [line for found in metadata.distributions(name="vivace") for line in found.requires or ()]
    names = {Requirement(line).name for line in declared if not line.endswith("extra == 'dev'")}
    versions = {name: version_of(name) for name in sorted(names - {"vivace"})}
    yield "libraries", ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    yield "not installed", ", ".join(name for name, version in versions.items() if not version) or "none"


def devices() -> Iterator[tuple[str, str]]:
    try:
        import torch

        from vivace.choices import best_precision
        from vivace.machine import Machine, pick_device

        host, chosen = Machine(torch.device("cpu")).describe(), Machine(pick_device(None))
        yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda}, {torch.get_num_threads()} threads"
        yield "cpu", f"{host['cpu']} ({host['cpu_capability']}), {host['cores']} cores, {host['memory_gib']} GiB"
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            about = f"{gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}"
            yield f"gpu {index}", f"{gpu.name}, {about}, cuDNN {torch.backends.cudnn.version()}"
        yield "trains on", f"{chosen.device} in {best_precision(chosen)}"
    except Exception as error:  # which may well be the bug
        yield "torch", f"fails: {error!r}"


def describe() -> str:
    facts = [
        ("vivace", version_of("vivace") or "not installed"),
        ("python", f"{platform.python_version()} at {sys.executable}"),
        ("system", platform.platform()),
        *devices(),
        *libraries(),
    ]
    for name in ("vivace", "models", "data", "recipes"):
        spec = importlib.util.find_spec(name)
        facts.append((f"import {name}", str(spec and spec.origin)))
    facts += [(name, os.environ[name]) for name in VARIABLES if name in os.environ]
    width = max(len(name) for name, _ in facts)
    return "\n".join(f"{name:{width}}  {value}" for name, value in facts).replace(f"{Path.home()}/", "~/")
