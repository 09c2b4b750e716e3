"""Trying three learning rates for one side."""

from collections.abc import Callable, Mapping
from typing import Any

from vivace.comparing.fairness import Metric
from vivace.comparing.sides import Run
from vivace.comparing.terms import Terms
from vivace.run_folder import run_record

LR_FACTORS = (1, 1 / 3, 3)


def search_share(terms: Terms) -> float:
    return sorted(terms.lengths)[len(terms.lengths) // 2]


def rate_flags(own: Mapping[str, Any], factor: float) -> list[str]:
    return ["--lr", f"{own['lr'] * factor:.6g}", "--batch-size", str(own["batch_size"])]


def search_lr(
    record: Mapping[str, Any], metric: Metric, train: Callable[[str, list[str]], Run]
) -> tuple[list[str], str]:
    """The flags of the best rate, and what was tried. `train` takes a trial's name and its flags."""
    # Where the validation split is itself cut from the training data, --holdout would cut the same pictures.
    cuts = record["settings"].get("holdout", 1) is None and not record["data"]["info"].get("held_out")
    held_out, own, trials = ["--holdout", "0.1"] * cuts, record["settings"], list[tuple[list[str], float | None]]()
    for factor in LR_FACTORS:
        # The first trial's rate and batch follow its length. They are then fixed, so that they stay suited.
        flags = rate_flags(own, factor) if factor != 1 else []
        run = train(f"lr-times-{factor:.2g}", [*flags, *held_out])
        if factor == 1:
            own = (run_record(str(run.path)) or record)["settings"]
        trials.append((flags or rate_flags(own, 1), run.score(metric.name)))
    scored = [(metric.sign * score, flags) for flags, score in trials if score is not None]
    best = max(scored, key=lambda trial: trial[0])[1] if scored else []
    listed = ", ".join(f"{flags[1]}: {'failed' if score is None else f'{score:.4f}'}" for flags, score in trials)
    split = "a tenth of the training data" if held_out else "the validation data, with a seed of its own"
    return best, f"tried these learning rates on {split}, and kept the best: {listed}."
