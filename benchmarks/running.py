"""Training one run of a row in a fresh process, and keeping results as data."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.rows import Row
from benchmarks.sources import ROOT
from vivace import lookup

RESULTS = Path(__file__).parent / "results"
PEER_PYTHON = os.environ.get("VIVACE_PEER_PYTHON", str(ROOT / ".venv-peers" / "bin" / "python"))


def train(row: Row, words: str, flags: Sequence[str], out: Path) -> dict[str, Any] | None:
    """The run's result.json, or None if it diverged. `words` is its variant and flags. A finished run is kept."""
    variant, *own = shlex.split(words)
    start = [PEER_PYTHON, "-m", "benchmarks.composer_peer"] if "--methods" in own else [sys.executable, "-m"]
    command = [*start, f"recipes.{row.recipe}", variant, *shlex.split(row.flags), *own, *flags]
    # What the flags stand for counts too, so that a changed recipe is trained again.
    pinned = lookup.find(row.recipe, variant).origin
    identity, stamp = json.dumps([command[2:], pinned and pinned.pinned]), out / "command.json"
    if not (out / "result.json").exists() or (stamp.exists() and stamp.read_text() != identity):
        shutil.rmtree(out, ignore_errors=True)  # a resumed run would have set up twice
        print(shlex.join(command[2:]), flush=True)
        done = subprocess.run(
            [*command, "--eval-every", "100dur", "--out", out], cwd=ROOT, capture_output=True, text=True
        )
        if "diverged" in done.stderr:
            return None
        if done.returncode:
            sys.exit(done.stderr)
        shutil.rmtree(out / "checkpoints", ignore_errors=True)
        stamp.write_text(identity)
    return json.loads((out / "result.json").read_text())


def quality(result: dict[str, Any] | None) -> float | None:
    return result and result["metrics"][result["monitor"]["metric"]]


def about(out: Path) -> dict[str, Any]:
    record = json.loads((out / "recipe.json").read_text())
    return {key: record[key] for key in ("hardware", "versions")}


def folder_name(words: str) -> str:
    return "-".join(word.lstrip("-") for word in words.split())


def save(kind: str, name: str, content: dict[str, Any]) -> None:
    (RESULTS / kind).mkdir(exist_ok=True)
    rounded = json.loads(json.dumps(content), parse_float=lambda text: float(f"{float(text):.5g}"))
    (RESULTS / kind / f"{name}.json").write_text(json.dumps(rounded, indent=1) + "\n")


def saved(kind: str, name: str) -> dict[str, Any] | None:
    path = RESULTS / kind / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def merge_case(name: str, device: str, libraries: Sequence[str], case: str, figures: dict[str, Any]) -> None:
    """Into results/NAME.json, beside the other cases and devices."""
    from vivace.machine import find_machine

    path, machine = RESULTS / f"{name}.json", find_machine(device)
    results = json.loads(path.read_text()) if path.exists() else {}
    mine = results.setdefault(machine.device.type, {})
    mine |= {"hardware": machine.describe(), "versions": {library: version(library) for library in libraries}}
    mine.setdefault("cases", {}).setdefault(case, {}).update(figures)
    path.write_text(json.dumps(results, indent=2) + "\n")
