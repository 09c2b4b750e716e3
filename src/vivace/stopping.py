"""Ending a run at a target, or once its score has stopped improving."""

import math
from collections.abc import Sequence

from vivace.errors import check
from vivace.recipe import Recipe
from vivace.task import Task


def refuse_unreachable(recipe: Recipe, task: Task) -> None:
    is_fraction = task.higher_is_better and type(task).__module__.startswith("vivace.")
    check(
        not is_fraction or (recipe.stop_at or 0) <= 1,
        f"--stop-at {recipe.stop_at} can never be reached: {task.monitor} is a fraction, such as 0.9.",
    )


def gain(task: Task, score: float | None) -> float:
    """The score, turned so that more is better."""
    return -math.inf if score is None else score if task.higher_is_better else -score


def has_reached(recipe: Recipe, task: Task, score: float | None) -> bool | None:
    return None if recipe.stop_at is None else gain(task, score) >= gain(task, recipe.stop_at)


def reason_to_stop(recipe: Recipe, task: Task, scores: Sequence[float | None]) -> str | None:
    """`scores` holds the monitored metric of each evaluation so far."""
    if has_reached(recipe, task, scores[-1]):
        return f"{task.monitor} has reached {recipe.stop_at}"
    best, stale = -math.inf, 0
    for score in (gain(task, score) for score in scores):
        best, stale = (score, 0) if score > best + recipe.min_gain else (best, stale + 1)
    if recipe.patience and stale >= recipe.patience:
        return f"{task.monitor} has not improved in {stale} evaluation{'s' * (stale > 1)}"
    return None
