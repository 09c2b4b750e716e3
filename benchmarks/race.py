"""Race our recipes against their rivals to equal quality: python -m benchmarks.race [ROW...] [--seeds N]

Finished runs are kept in .bench/, so the same command resumes. Run nothing else on the machine meanwhile.
"""

import argparse
import shlex
from typing import Any

import vivace
from benchmarks import running, search, sources
from benchmarks.rows import ROWS

# Wide enough for each of our curves to pass both of the rival's scores.
LENGTHS = (0.125, 0.35, 1.0)


def portable(summary: dict[str, Any]) -> dict[str, Any]:
    """Without this machine's paths."""
    for side in summary["sides"]:
        side["runs"] = [{k: v for k, v in run.items() if k not in ("folder", "command")} for run in side["runs"]]
    return {key: value for key, value in summary.items() if key not in ("data", "command", "differences")}


def race(name: str, seeds: int | None) -> None:
    row, folder = ROWS[name], sources.WORK / name
    searched = running.saved("search", name) or {}
    if (searched.get("rival"), tuple(searched.get("scores", ()))) != (row.rival, row.trials):
        search.search(name)
    rival = f"{row.rival} {(running.saved('search', name) or {})['best']}"
    data = ["--data", str(sources.find(row.data))]
    ours = [f"recipes.{row.recipe}:{variant} --duration {duration}" for variant, duration in row.ours.items()]
    # A seed at a time, so that the sides take turns.
    for seed in range(1, (seeds or row.seeds) + 1):
        for length in row.lengths:
            flags = [*data, "--duration", length, "--seed", str(seed)]
            running.train(row, rival, flags, folder / "rival" / f"{length}-seed{seed}")
        if all((folder / "rival" / f"{length}-seed{seed + 1}").exists() for length in row.lengths):
            continue
        terms = {"seeds": seed, "lengths": LENGTHS, "out": folder / "ours"}
        summary = vivace.compare(folder / "rival", *ours, flags=[*data, *shlex.split(row.flags)], **terms)
        for side, label in zip(
            summary["sides"], ["Composer" if row.is_composer else "baseline", *row.ours], strict=True
        ):
            side["name"] = label
        own = running.about(next((folder / "ours" / "runs" / "B").iterdir()))["versions"]
        running.save("race", name, portable(summary) | {"rival": rival, "our_versions": own})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=[[], *ROWS], metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--seeds", type=int, help="in place of each row's own number")
    args = parser.parse_args()
    for name in args.rows or ROWS:
        race(name, args.seeds)
