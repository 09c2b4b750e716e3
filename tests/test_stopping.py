from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import Crash, TokenLoss, fit_scale, log_rows, plain_sgd, run_module, tokens

from vivace.stopping import reason_to_stop

ROW = tokens([1])  # the loss is the weight, which starts at 1 and falls by the rate at each step


def test_a_run_ends_at_its_target_and_scores_that_step_once():
    _, result = fit_scale(ROW, plain_sgd(duration="20ba", lr=0.25, stop_at=0.3), out="run")
    assert (result["steps"], result["metrics"]["loss"]) == (3, 0.25)
    assert result["stopped_early"] and result["reached_target"]
    assert [row["step"] for row in log_rows("run", "val")] == [1, 2, 3]
    assert fit_scale(ROW, plain_sgd(duration="2ba", lr=0.25, stop_at=0.3))[1]["reached_target"] is False


@pytest.mark.parametrize("crash", [None, 2])
def test_patience_counts_gains_that_are_too_small_and_survives_a_resume(crash):
    recipe, how = plain_sgd(duration="20ba", lr=0.01, patience=3, min_gain=0.1), {"checkpoint_every": "1ba"}
    with suppress(InterruptedError):
        crash and fit_scale(ROW, recipe, out="run", callbacks=[Crash(crash)], **how)
    assert fit_scale(ROW, recipe, out="run", **how)[1]["steps"] == 4


def test_a_run_that_may_stop_early_is_not_resumed_with_other_evaluations():
    fit_scale(ROW, recipe := plain_sgd(duration="4ba", patience=2), out="run")
    with pytest.raises(ValueError, match="eval_every is 1ep there and 2ba here"):
        fit_scale(ROW, recipe, out="run", eval_every="2ba")


def test_small_gains_add_up():
    assert fit_scale(ROW, plain_sgd(duration="20ba", lr=0.04, patience=3, min_gain=0.1))[1]["steps"] == 20


@given(st.lists(st.none() | st.integers(0, 5), min_size=1, max_size=9), st.integers(1, 4))
def test_patience_runs_out_just_when_no_recent_score_is_the_best(losses, patience):
    values = [9 if loss is None else loss for loss in losses]
    is_stale = len(values) >= patience and min(values[-patience:]) >= min([9, *values[:-patience]])
    assert bool(reason_to_stop(plain_sgd(patience=patience), TokenLoss(), losses)) == is_stale


def test_a_target_in_percent_is_refused(capsys):
    assert run_module("recipes.convnet_mnist", "--smoke", "--stop-at", "90") == 1
    assert "is a fraction" in capsys.readouterr().err
