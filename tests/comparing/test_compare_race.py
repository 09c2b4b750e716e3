"""Which runs a comparison trains, and when. The child processes are simulated, on a clock of their own."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from compare_kit import accuracy_after, record_of, result_of, write_run, write_side

import vivace
from vivace import files
from vivace.comparing import children, sides
from vivace.duration import parse

BASE, OVERHEAD = "recipes.resnet20_cifar10:baseline", 3


def last(words, flag, default):
    return words[len(words) - words[::-1].index(flag)] if flag in words else default


def behaviour(words):
    """--width sets how much an epoch teaches, and BlurPool doubles that. The best --lr is 0.3."""
    learns = float(last(words, "--width", 1)) * (2 if "mild" in words and "blurpool" not in words else 1)
    return learns * (2 if last(words, "--lr", None) == "0.3" else 1)


@pytest.fixture
def trained(monkeypatch):
    started, clock = [], SimpleNamespace(now=0.0, stop_at=None)

    def python(words, keep_open):
        if len(started) == clock.stop_at:
            raise KeyboardInterrupt
        started.append(Path(last(words, "--out", "")).parts[-2:])
        amount, unit = parse(last(words, "--duration", ""))
        epochs = amount / 10 if unit == "s" else amount
        clock.now += OVERHEAD + 10 * epochs
        if last(words, "--momentum", None):
            return "Training diverged: the loss is not finite at step 3.", ""
        write_run(last(words, "--out", ""), f"{epochs}ep", int(last(words, "--seed", "")), learns=behaviour(words))
        return None, ""

    def measure(job, arguments):
        if job == "latency":
            return [{"value": 0.01}] * len(arguments)
        words, clock.now = arguments[0][1], clock.now + OVERHEAD
        duration = last(words, "--duration", "8ep")
        value = {"record": record_of(duration, fingerprint=last(words, "--data", "data")[:5], holdout=None)}
        value |= {"result": result_of(accuracy_after(0), 0, 0), "seconds": 10 * parse(duration)[0]}
        return [{"value": value | dict.fromkeys(("scoring_seconds", "setup_seconds", "rehearsal_seconds"), 0)}]

    monkeypatch.setattr(children, "python", python)
    monkeypatch.setattr(children, "measure", measure)
    for module in ("budget", "survey"):
        monkeypatch.setattr(f"vivace.comparing.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    return SimpleNamespace(runs=started, clock=clock)


def test_sides_take_turns_and_the_estimate_comes_first(trained, capsys):
    found = vivace.compare(BASE, BASE, seeds=2)
    assert "".join(side for side, _ in trained.runs) == "ABBAABBAABBA"
    assert "Training 12 runs" in (printed := capsys.readouterr().out)
    assert printed.index(f"about {(2 * 2 * 140 + 12 * OVERHEAD) / 60:.1f} min") < printed.index("seed1")
    assert found["verdict"] == "cannot tell"


def test_a_halved_schedule_is_given_the_baselines_time_and_scores_1x(trained):
    found = vivace.compare(BASE, f"{BASE} --duration 4ep", quiet=True)
    assert (found["verdict"], found["speedup"]) == ("cannot tell", pytest.approx(1, abs=0.02))
    assert ("B", "8ep-seed3") in trained.runs


def test_shorter_runs_are_added_until_the_curves_meet(trained):
    found = vivace.compare(BASE, f"{BASE} --width 10", quiet=True)
    assert found["speedup"] == pytest.approx(10, rel=0.03)
    assert [point["length"] for point in found["sides"][1]["curve"]] == ["0.5ep", "1ep", "2ep", "4ep", "8ep"]


def test_it_resumes_adds_seeds_and_refuses_other_terms(trained):
    trained.clock.stop_at = 5
    with pytest.raises(KeyboardInterrupt):
        vivace.compare(BASE, f"{BASE} --width 10", seeds=1, out="out", quiet=True)
    trained.clock.stop_at = None
    for seeds in (1, 1, 2):
        vivace.compare(BASE, f"{BASE} --width 10", seeds=seeds, out="out", quiet=True)
        assert len(trained.runs) == len(set(trained.runs)) == 8 * seeds
    with pytest.raises(vivace.VivaceError, match="another comparison"):
        vivace.compare(BASE, f"{BASE} --width 2", out="out")


def test_a_diverging_side_fails_once_and_the_others_finish(trained):
    for _ in range(2):
        found = vivace.compare(BASE, f"{BASE} --momentum 9", f"{BASE} --width 2", seeds=2, quiet=True)
    assert [match["verdict"] for match in found["comparisons"]] == ["failed", "faster"]
    assert len(trained.runs) == 18


def test_other_data_is_refused_before_training(trained):
    with pytest.raises(vivace.VivaceError, match="data differ"):
        vivace.compare(BASE, f"{BASE} --data other")
    assert not trained.runs


@pytest.mark.parametrize("budget", [150, 400, 5000])
def test_the_whole_comparison_fits_its_budget(trained, budget):
    found = vivace.compare(BASE, f"{BASE} --width 3", budget=f"{budget}s", quiet=True)
    assert min(budget * 0.7, 840) < trained.clock.now <= budget
    assert found["comparisons"][0]["seeds"] == 3
    with pytest.raises(vivace.VivaceError, match="too small"):
        vivace.compare(BASE, BASE, budget="30s")


def test_every_side_gets_the_same_search_on_held_out_data(trained):
    found = vivace.compare(BASE, f"{BASE} --width 2", seeds=1, search_lr=True, quiet=True)
    assert trained.runs[:6] == [(side, f"lr-times-{factor}") for side in "AB" for factor in (1, 0.33, 3)]
    assert all("--lr 0.3 " in run["command"] for side in found["sides"] for run in side["runs"])
    assert "a tenth of the training data" in found["notes"][0]


def test_ablation_finds_the_algorithm_that_earns_its_place(trained):
    found = vivace.compare("recipes.resnet20_cifar10:mild --mixup.alpha 1 --add cutout", ablate=True, quiet=True)
    verdicts = {match["ablates"]: match["verdict"] for match in found["comparisons"]}
    assert verdicts.pop("blurpool") == "faster"
    assert verdicts == dict.fromkeys(("channels_last", "cutout", "mixup", "label_smoothing"), "cannot tell")


def test_a_recipe_races_finished_runs_with_their_seeds(trained):
    found = vivace.compare(write_side("peer", seeds=(7, 8)), f"{BASE} --width 2", seeds=2, quiet=True)
    assert {name[-5:] for _, name in trained.runs} == {"seed7", "seed8"}
    assert found["speedup"] == pytest.approx(2, rel=0.03)


def test_a_recipe_changed_in_python_reaches_its_process_whole():
    from dataclasses import replace

    from recipes.resnet20_cifar10 import mild
    from vivace import algorithms, schedules

    kept = (algorithms.MixUp(alpha=0.7), algorithms.EMA(half_life="3ba"))
    recipe = replace(mild(), algorithms=kept, flip=False, momentum=None, schedule=schedules.Linear(final=0.1))
    recipe = replace(recipe, optimizer_options={"nesterov": True}, mean=(0.5, 0.5, 0.5))
    assert sides.side_named(sides.as_text(recipe), []).recipe() == replace(recipe, origin=None)


def test_the_plan_carries_a_format(trained):
    vivace.compare(BASE, BASE, seeds=1, out="out", quiet=True)
    assert files.read_json(Path("out/plan.json"))["format"] == files.FORMAT


def test_no_credential_is_kept_or_shown_and_a_renewed_one_resumes(trained, capsys):
    for secret in ("sesame1", "sesame2"):
        url = f"https://me:{secret}@127.0.0.1/data?signature={secret}"
        vivace.compare(BASE, f"{BASE} --data {url}", data=url, seeds=1)
    written = [path.read_text() for path in Path("runs").rglob("*") if path.is_file()]
    assert len(trained.runs) == 6
    assert not any("sesame" in text for text in [*written, capsys.readouterr().out])


def test_options_that_differ_are_listed(trained):
    assert vivace.compare(BASE, f"{BASE} --workers 4", seeds=1, quiet=True)["differences"] == {"workers": [None, 4]}
