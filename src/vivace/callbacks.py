"""Callbacks observe a run, and may ask it to stop. Under torchrun they are called in the first process only."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Callback:
    """Override what you need. Return True from `on_step`, `on_log` or `on_eval` to finish the run early."""

    def on_start(self, folder: Path | str, record: Mapping[str, Any]) -> None:
        """`folder` is a path, or a URL as text. `record` is the contents of recipe.json."""

    def on_note(self, text: str) -> None:
        """Something that the user should hear."""

    def on_step(self, step: int, progress: float) -> bool | None:
        """After each update. `step` counts from 1, and `progress` is the share of the run that is done."""

    def values_to_log(self) -> Mapping[str, Any]:
        """Numbers of your own, for the training row that is about to be written."""
        return {}

    def on_log(self, row: Mapping[str, Any]) -> bool | None:
        """A training row of metrics.jsonl."""

    def on_eval(self, row: Mapping[str, Any]) -> bool | None:
        """A validation row of metrics.jsonl."""

    def on_end(self, result: Mapping[str, Any] | None) -> None:
        """`result` is the contents of result.json, or None if the run was interrupted or failed."""
