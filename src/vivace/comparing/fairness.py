"""What must be the same on all sides for a ratio to mean anything, and a list of what is not."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vivace.comparing.terms import Terms
from vivace.errors import VivaceError, check, unknown

HARDWARE = ("device", "processes", "gpu", "cpu", "cpu_capability", "cores")
PARTS = ("settings", "options", "cooperation", "choices")
LOWER_IS_BETTER = re.compile(r"loss|error|perplexity|bits_per|(^|_)(mse|mae|rmse|wer|cer)($|_)")


class Facts(NamedTuple):
    """About a run that has finished, or one that has been rehearsed."""

    name: str
    record: Mapping[str, Any]
    result: Mapping[str, Any]


class Metric(NamedTuple):
    name: str
    higher_is_better: bool

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1


def objections(first: Facts, other: Facts, terms: Terms) -> list[str]:
    one, two = first.record["data"], other.record["data"]
    found = []
    tokenizers = [data["info"].get("tokenizer", {}) for data in (one, two)]
    # The same text makes fewer samples when they are longer.
    cut_alike = all(one["info"].get(key) == two["info"].get(key) for key in ("context", "max_length"))
    if tokenizers[0].get("fingerprint") != tokenizers[1].get("fingerprint"):
        found.append("the tokenizers differ ({} and {})".format(*(each.get("source") for each in tokenizers)))
    elif one["fingerprint"] != two["fingerprint"] or (
        cut_alike and first.result["eval_samples"] != other.result["eval_samples"]
    ):
        found.append(f"the training or validation data differ ({one['source']} and {two['source']})")
    ours, theirs = set(first.result["metrics"]), set(other.result["metrics"])
    if not (ours <= theirs or theirs <= ours):  # two tasks, whatever their scores are called
        found.append(f"the metrics differ ({', '.join(sorted(ours))} against {', '.join(sorted(theirs))})")
    elif not terms.metric and first.result["monitor"] != other.result["monitor"]:
        names = (facts.result["monitor"]["metric"] for facts in (first, other))
        found.append("the metrics differ ({} and {}; --metric picks one)".format(*names))
    for key in HARDWARE:
        values = [facts.record["hardware"].get(key) for facts in (first, other)]
        if values[0] != values[1]:
            found.append(f"the hardware differs ({key}: {values[0]} and {values[1]})")
    return found


def common_metric(facts: Sequence[Facts], terms: Terms) -> Metric:
    """The score to compare on. It refuses sides that cannot be compared."""
    check(facts, "No side has a run that works, so there is nothing to compare.")
    first = facts[0]
    for other in facts:
        if found := objections(first, other, terms):
            raise VivaceError(f"No ratio of {first.name} and {other.name} would be fair: {'; '.join(found)}.")
        if terms.metric and terms.metric not in other.result["metrics"]:
            raise unknown("metric", terms.metric, other.result["metrics"])
    monitor = first.result["monitor"]
    name = terms.metric or monitor["metric"]
    higher = monitor["higher_is_better"] if name == monitor["metric"] else not LOWER_IS_BETTER.search(name.lower())
    return Metric(name, higher and not terms.lower_is_better)


def differences(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each setting, option, choice or library version that is not the same in all records, with its value in each."""
    flat = [
        {"recipe": record.get("recipe"), "parallel": record.get("parallel")}
        | {name: value for part in PARTS for name, value in record.get(part, {}).items()}
        | {f"{name} version": version for name, version in record.get("versions", {}).items()}
        for record in records
    ]
    known = [values for values, record in zip(flat, records, strict=True) if record]
    names = dict.fromkeys(name for values in known for name in values if name != "seed")
    return {
        name: [values.get(name) for values in flat]
        for name in names
        if any(values.get(name) != known[0].get(name) for values in known)
    }
