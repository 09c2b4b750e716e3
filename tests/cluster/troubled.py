"""A recipe module whose run meets the trouble that --trouble names."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from cluster_kit import RANK, Hungry, Pictures

import vivace
from vivace.tasks import Classification


class Troubled(Classification):
    def __init__(self, trouble):
        super().__init__(2)
        self.trouble = trouble

    def loss(self, outputs, batch):
        if self.trouble == "raises" and RANK == 1 and not self.training:
            Path("raised").touch()
            raise ZeroDivisionError("in validation")
        # Slow for as long as the test needs to get its signal in.
        if self.trouble == "slow" and Path("hold").exists():
            time.sleep(0.2)
        return super().loss(outputs, batch)


@dataclass(frozen=True, kw_only=True)
class Recipe(Pictures):
    trouble: str = "none"

    def make_task(self, info):
        return Hungry(backward=True, ranks=[1]) if self.trouble == "hungry" else Troubled(self.trouble)


@vivace.variant
def baseline():
    return Recipe()


if __name__ == "__main__":
    Path(f"process-{os.getpid()}").touch()
    vivace.main()
