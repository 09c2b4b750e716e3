"""plan.json. It keeps whatever decides which runs a comparison has, so that the same command resumes."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vivace import files, settings
from vivace.comparing.budget import Budget
from vivace.comparing.sides import Side, public
from vivace.comparing.survey import Survey
from vivace.errors import check


def identity(side: Side, record: Mapping[str, Any]) -> dict[str, Any]:
    file = Path(side.target or "")
    code = hashlib.sha256(file.read_bytes()).hexdigest()[:16] if file.suffix == ".py" else None
    about = {"command": public(side.command()), "data": record["data"]["fingerprint"], "the file's hash": code}
    hardware = {key: value for key, value in record["hardware"].items() if key != "memory_gib"}
    return about | record["settings"] | hardware


class RacePlan:
    def __init__(self, out: Path, racers: Sequence[Side], surveys: Mapping[str, Survey], budget: Budget) -> None:
        """Take up the folder's plan, or make one."""
        self.path, self.budget, shares = out / "plan.json", budget, sorted(set(budget.terms.lengths))
        terms = {"budget": budget.terms.budget, "search_lr": budget.terms.search_lr, "lengths": shares}
        new: dict[str, Any] = {"terms": terms, "spent": 0, "sides": {}}
        self.content = files.read_json(self.path) if self.path.exists() else new
        found = settings.differences(self.content["terms"], terms)
        for side in racers:
            own = identity(side, surveys[side.letter]["record"])
            self.content["sides"].setdefault(side.letter, {"identity": own, "shares": shares, "diverged": {}})
            found += settings.differences(self[side]["identity"], own)
        check(not found, f"{out} holds another comparison: {'; '.join(found[:6])}. Give another --out.")
        budget.spent_before = self.content["spent"]
        if unplanned := [side for side in racers if "full" not in self[side]]:
            seconds = budget.full_seconds(surveys)
            for side in unplanned:
                duration = surveys[side.letter]["record"]["settings"]["duration"]
                self[side]["full"] = f"{seconds:.3g}s" if seconds else duration
        self.save()

    def __getitem__(self, side: Side) -> dict[str, Any]:
        return self.content["sides"][side.letter]

    def save(self) -> None:
        files.write_json(self.path, self.content | {"spent": self.budget.spent()})
