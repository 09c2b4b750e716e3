"""Smoke runs that the tests of predict and export share. Each is trained once in a process, and only read."""

import contextlib
import functools
import os
import re
from pathlib import Path
from tempfile import mkdtemp

from toys import run_module


def smoke_run(name, *flags):
    module, _, variant = name.partition(":")
    return trained(module, variant or "baseline", *flags)


@functools.cache
def trained(module, variant, *flags):
    out = Path(mkdtemp(dir=os.environ["VIVACE_CACHE"]), "run")
    kind = [] if "--data" in flags else ["--smoke"]
    assert run_module(f"recipes.{module}", variant, *kind, "--out", out, "--precision", "fp32", "--quiet", *flags) == 0
    return out


def run_card(card):
    """Run the Python of a model card in its folder, and return the names that it leaves."""
    (snippet,) = re.findall(r"```python\n(.*?)```", card.read_text(), re.DOTALL)
    with contextlib.chdir(card.parent):
        exec(snippet, names := {})
    return names
