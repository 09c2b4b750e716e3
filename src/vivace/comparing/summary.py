"""The contents of compare.json. Every other form of the report is made from it."""

import json
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from vivace.comparing import children, stats
from vivace.comparing.fairness import Metric, differences
from vivace.comparing.sides import Run, Side
from vivace.comparing.table import Pair, grid_of, matches, paired, trials_of
from vivace.comparing.terms import Terms
from vivace.run_folder import RunFolder

LOADER_LIMIT = 1 / 3  # of a run's time


def curve_of(side: Side, metric: Metric) -> list[dict[str, Any]]:
    if not (grid := grid_of(side, metric)):
        return []
    seconds, quality = trials_of(grid, metric)
    return [
        {"length": run.length, "seconds": statistics.geometric_mean(times), "quality": mean, "interval": interval}
        | {"range": [scores.min(), scores.max()]}
        for run, times, scores in zip(grid[0], seconds.T, metric.sign * quality.T, strict=True)
        for mean, interval in [stats.t_interval(scores)]
    ]


def describe_run(run: Run, metric: Metric) -> dict[str, Any]:
    score = run.score(metric.name)
    error = run.error or ("Its score is not finite." if score is None else None)
    about = {"folder": str(run.path), "length": run.length, "seed": run.seed, "command": run.command}
    if error:
        return about | {"status": "failed", "error": error}
    return about | {"status": "finished", "quality": score, "seconds": run.result["train_seconds"]}


def describe_side(side: Side, metric: Metric, latency: float | None) -> dict[str, Any]:
    results = [run.result for run in side.longest()]
    spent = {name: statistics.mean(r["seconds"][name] for r in results) for r in results[:1] for name in r["seconds"]}
    training = sum(spent.values()) - spent.get("eval", 0)
    return {
        "letter": side.letter,
        "name": side.name,
        "curve": curve_of(side, metric),
        "seconds": spent,
        "loader_is_the_limit": spent.get("data", 0) > LOADER_LIMIT * training,
        "peak_memory_bytes": max((result.get("peak_memory_bytes", 0) for result in results), default=None),
        "latency_seconds": latency,
        "runs": [describe_run(run, metric) for run in side.runs],
    }


def latencies(sides: Sequence[Side]) -> dict[str, float | None]:
    """Of the sides whose weights and data are at hand. Finished runs of a user's own code are never opened."""
    ready = [(side, runs[0]) for side in sides if (runs := side.longest()) and RunFolder(runs[0].path).weights.exists()]
    arguments = [(str(run.path), side.target if str(side.target).endswith(".py") else None) for side, run in ready]
    answers = children.measure("latency", arguments) if ready else []
    return {side.letter: answer.get("value") for (side, _), answer in zip(ready, answers, strict=True)}


def at_each_length(pair: Pair, metric: Metric) -> list[dict[str, Any]]:
    """The ratio at each of the first side's scores, since gains on short runs often fade on long ones."""
    first, second = stats.Curve.of(pair.first), stats.Curve.of(pair.second)
    rows = []
    for time, quality in zip(np.exp(first.log_seconds), first.quality, strict=True):
        theirs = second.seconds_to(quality)
        rows.append(
            {"quality": metric.sign * quality, "seconds": [time, theirs], "speedup": theirs and time / theirs}
            | {"reached": bool(quality <= second.quality[-1])}
        )
    return rows


def judge(first: Side, second: Side, metric: Metric, terms: Terms) -> dict[str, Any]:
    about = {"first": first.letter, "second": second.letter, "ablates": first.ablates}
    if not (pair := paired((first, second), metric)):
        return about | {"verdict": "failed", "speedup": None, "interval": None}
    goal = None if terms.target is None else metric.sign * terms.target
    found = stats.estimate(pair.first, pair.second, goal, pair.same_work)
    gain, gain_interval = stats.t_interval(metric.sign * (pair.second.quality[:, -1] - pair.first.quality[:, -1]))
    seconds = found.reading.seconds
    return about | {
        "verdict": found.verdict,
        "speedup": found.reading.speedup,
        "interval": found.interval,
        "seeds": len(pair.first.seconds),
        "more_seeds": found.more_seeds,
        "target": metric.sign * found.reading.target,
        "seconds_to_target": seconds,
        "cost_to_target": None if terms.price is None else [s and s / 3600 * terms.price for s in seconds],
        "at_each_length": at_each_length(pair, metric),
        "final_gain": {"mean": gain, "interval": gain_interval},
    }


def summarize(sides: Sequence[Side], metric: Metric, terms: Terms, notes: Sequence[str]) -> dict[str, Any]:
    timed, notes = latencies(sides), list(notes)
    described = [describe_side(side, metric, timed.get(side.letter)) for side in sides]
    judged = [judge(first, second, metric, terms) for first, second in matches(sides)]
    records = [next((run.record for run in [*side.longest(), *side.runs] if run.record), {}) for side in sides]
    for side, about, record in zip(sides, described, records, strict=True):
        if record and side.target:
            record["options"] = json.loads(json.dumps(side.parsed().options, default=str))
        if record.get("settings", {}).get("schedule") == "constant":
            notes.append(f"The rate of {side.letter} never decays, which often costs quality. Try --schedule linear.")
        if failed := sum(run["status"] == "failed" for run in about["runs"]):
            notes.append(f"{failed} of the {len(side.runs)} runs of {side.letter} failed, and are left out.")
        if about["loader_is_the_limit"]:
            notes.append(f"The loader is the limit for {side.letter}. Try more --workers, or python -m data.pack.")
        if any(run.result.get("stopped_early") for run in side.runs):
            notes.append(f"Runs of {side.letter} stopped early, so their schedules did not fully decay.")
    if any(run.result.get("smoke") for side in sides for run in side.runs):
        notes.append("These are smoke runs: their scores mean nothing.")
    record = next((record for record in records if record), {})
    return {
        **{key: judged[0][key] for key in ("verdict", "speedup", "interval")},
        "metric": metric.name,
        "higher_is_better": metric.higher_is_better,
        "price_per_hour": terms.price,
        "data": record.get("data", {}).get("source"),
        "hardware": record.get("hardware"),
        "versions": record.get("versions"),
        "comparisons": judged,
        "sides": described,
        "differences": differences(records),
        "notes": notes,
    }
