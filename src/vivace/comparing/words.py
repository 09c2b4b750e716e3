"""A comparison in sentences and tables, for the terminal, Markdown and HTML alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vivace.drawing import ACTIVITIES

Summary = Mapping[str, Any]
ABLATION = {"faster": "earns its place", "slower": "costs time"}


class Table(NamedTuple):
    title: str
    head: Sequence[str]
    rows: Sequence[Sequence[str]]


def span(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s" if seconds >= 0.1 else f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 1000 else "over 1000x"


def between(interval: Sequence[float] | None) -> str:
    return " to ".join(map(times, interval)) if interval else "none"


def why_no_ratio(summary: Summary, match: Summary) -> str:
    sign, goal = 1 if summary["higher_is_better"] else -1, match["target"]
    curves = {side["letter"]: side["curve"] for side in summary["sides"]}
    scores = {name: [sign * point["quality"] for point in curves[name]] for name in (match["first"], match["second"])}
    (behind, low), (ahead, high) = sorted(scores.items(), key=lambda item: max(item[1]))
    best = f"{behind}'s best {summary['metric']} is {sign * max(low):.4f}"
    if max(low) < sign * goal and abs(sign * max(low) - goal) > 1e-9:
        return f"{best}, short of {goal:.4f}."
    if match["verdict"] == "not reached":
        return f"{best}, short of even the shortest run of {ahead} ({sign * high[0]:.4f})."
    return f"a time to {goal:.4f} needs a shorter run that misses it, on both sides. Compare more lengths."


def headline(summary: Summary, match: Summary) -> str:
    first, second, verdict = match["first"], match["second"], match["verdict"]
    if verdict == "failed":
        return f"Failed: {second} cannot be set against {first}, since one of them has no finished run."
    if match["speedup"] is None:
        return f"{verdict.capitalize()}: {why_no_ratio(summary, match)}"
    theirs, ours = map(span, match["seconds_to_target"])
    text = (
        f"{verdict.capitalize()}: {second} reaches {summary['metric']} {match['target']:.4f} in {ours} "
        f"and {first} in {theirs}, a speed-up of {times(match['speedup'])}"
    )
    if match["seeds"] == 1:
        text += ". One seed gives no interval: add --seeds 3."
    elif not match["interval"]:
        text += ". There is no interval, since the curves meet only with all seeds counted. Add seeds or lengths."
    else:
        text += f" (95% interval {between(match['interval'])}, {match['seeds']} seeds)."
        if more := match["more_seeds"]:
            text += f" About {more} more seed{'s' * (more > 1)} would probably settle it."
        elif verdict == "cannot tell":
            text += " They are so close that more seeds are unlikely to settle it."
    if not (last := match["at_each_length"][-1])["reached"]:
        text += f" {first}'s best, {last['quality']:.4f}, was not reached by {second}."
    return text


def headlines(summary: Summary) -> list[str]:
    named = [match for match in summary["comparisons"] if not match["ablates"]]
    return [headline(summary, match) for match in named or summary["comparisons"][:1]]


def equal_quality(summary: Summary, match: Summary) -> Table:
    price, names = summary["price_per_hour"], (match["first"], match["second"])

    def cell(seconds: float | None, reached: bool) -> str:
        if seconds is None:
            return "by its shortest run" if reached else "not reached"
        return span(seconds) + ("" if price is None else f" (costs {seconds / 3600 * price:.3g})")

    rows = [
        [
            f"{row['quality']:.4f}",
            *(cell(seconds, row["reached"]) for seconds in row["seconds"]),
            times(row["speedup"]) if row["speedup"] else "-",
        ]
        for row in match["at_each_length"]
    ]
    return Table("Time to equal quality, {1} against {0}".format(*names), [summary["metric"], *names, "Speed-up"], rows)


def scores(summary: Summary) -> Table:
    rows = [
        [
            side["letter"],
            point["length"],
            span(point["seconds"]),
            f"{point['quality']:.4f}",
            "{:.4f} to {:.4f}".format(*point["range"]) if point["interval"] else "one seed",
        ]
        for side in summary["sides"]
        for point in side["curve"]
    ]
    return Table("Final scores at each length", ["", "Length", "Time", summary["metric"], "Range of seeds"], rows)


def gains(summary: Summary) -> Table:
    rows = [
        [
            f"{match['second']} - {match['first']}",
            f"{gain['mean']:+.4f}",
            "{:+.4f} to {:+.4f}".format(*gain["interval"]) if gain["interval"] else "none",
        ]
        for match in summary["comparisons"]
        if (gain := match.get("final_gain"))
    ]
    return Table("Difference between the longest runs, seed by seed", ["", summary["metric"], "95% interval"], rows)


def ablation(summary: Summary) -> Table:
    rows = [
        [
            match["ablates"],
            times(match["speedup"]) if match["speedup"] else "-",
            between(match["interval"]),
            ABLATION.get(match["verdict"], match["verdict"]),
        ]
        for match in summary["comparisons"]
        if match["ablates"]
    ]
    return Table("What each algorithm adds", ["Algorithm", "Speed-up", "95% interval", "Verdict"], rows)


def breakdown(summary: Summary) -> Table:
    sides = [side for side in summary["sides"] if side["seconds"]]
    rows = [[label, *(span(side["seconds"].get(name, 0)) for side in sides)] for name, label in ACTIVITIES.items()]
    rows.append(["Peak memory", *(f"{side['peak_memory_bytes'] / 2**30:.2f} GiB" for side in sides)])
    latencies = (side["latency_seconds"] for side in sides)
    rows.append(["Latency for one sample", *(f"{1000 * each:.3g} ms" if each else "-" for each in latencies)])
    if (price := summary["price_per_hour"]) is not None:
        rows.append(["Cost", *(f"{sum(side['seconds'].values()) / 3600 * price:.3g}" for side in sides)])
    return Table("Where the time went in the longest run", ["", *(side["letter"] for side in sides)], rows)


def shown(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{name} {item}" for name, item in value.items()]
    return "-" if value is None else ", ".join(map(str, value)) or "-" if isinstance(value, list) else str(value)


def tables(summary: Summary) -> Iterator[Table]:
    sides = summary["sides"]
    failed = [
        [side["letter"], run["length"], str(run["seed"]), run["error"]]
        for side in sides
        for run in side["runs"]
        if run["status"] == "failed"
    ]
    differing = [[name, *map(shown, values)] for name, values in summary["differences"].items()]
    found = [
        *(equal_quality(summary, m) for m in summary["comparisons"] if "target" in m and not m["ablates"]),
        ablation(summary),
        Table("Failed runs", ["", "Length", "Seed", "Cause"], failed),
        scores(summary),
        gains(summary),
        breakdown(summary),
        Table("Settings that differ", ["", *(side["letter"] for side in sides)], differing),
    ]
    return (table for table in found if table.rows)


def setting(summary: Summary) -> str:
    hardware = summary["hardware"]
    if not hardware:
        return ""
    device = hardware.get("gpu") or f"{hardware['cpu']} ({hardware.get('cpu_capability')}), {hardware['cores']} cores"
    return f"Data: {summary['data'] or 'built in Python'}. Hardware: {device}."
