"""Comparing runs that have finished, and the reports."""

import shutil
from pathlib import Path

import pytest
from compare_kit import write_run, write_side
from toys import run_module

import vivace
from vivace import files

NASTY = "<img src=x onerror=alert(1)> [red]$a_b$ | @all `x`"


@pytest.mark.parametrize("metric", ["accuracy", "loss"])
def test_the_ratio_counts_both_cheaper_steps_and_fewer_of_them(metric, capsys):
    sides = write_side("a", metric=metric), write_side("b", speed=1.5, learns=2, metric=metric, lr=0.3)
    assert run_module("vivace", "compare", *sides, "--out", "out", "--price", "36") == 0
    found = files.read_json(Path("out/compare.json"))
    assert found["verdict"] == "faster"
    assert found["interval"][0] < found["speedup"] == pytest.approx(3, rel=0.03)
    assert found["differences"] == {"lr": [0.1, 0.3]}
    assert found["comparisons"][0]["cost_to_target"] == pytest.approx([0.8, 0.8 / 3], rel=0.03)
    for text in (capsys.readouterr().out, Path("out/summary.md").read_text(), Path("out/report.html").read_text()):
        assert "Faster: B reaches" in text
    assert vivace.compare(*sides[::-1], quiet=True)["verdict"] == "slower"


def test_one_seed_gives_no_interval_and_says_so(capsys):
    found = vivace.compare(write_side("a", seeds=[1]), write_side("b", seeds=[5], speed=2))
    assert (found["verdict"], found["interval"]) == ("cannot tell", None)
    assert found["speedup"] == pytest.approx(2, rel=0.05)
    assert "One seed gives no interval" in capsys.readouterr().out


def test_a_quick_recipe_that_stays_worse_is_said_not_to_reach_the_best(capsys):
    found = vivace.compare(write_side("a"), write_side("b", speed=4, learns=0.5))
    assert found["speedup"] == pytest.approx(2, rel=0.03)
    assert "was not reached by B" in capsys.readouterr().out
    assert vivace.compare("a", "b", target=0.77)["verdict"] == "not reached"
    assert "short of 0.7700" in capsys.readouterr().out


def test_two_single_runs_give_no_ratio():
    write_run("long", "8ep", 1)
    write_run("short", "4ep", 1, learns=2)
    assert vivace.compare("long", "short", quiet=True)["speedup"] is None


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"fingerprint": "other"}, "validation data differ"),
        ({"metric": "loss"}, "metrics differ"),
        ({"info": {"tokenizer": {"fingerprint": "x", "source": "gpt2"}}}, "tokenizers differ"),
        ({"hardware": {"cpu_capability": "AVX512"}}, "hardware differs"),
    ],
)
def test_an_unfair_ratio_is_refused(other, cause):
    with pytest.raises(vivace.VivaceError, match=cause):
        vivace.compare(write_side("a"), write_side("b", **other), out="out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["a"], "two or more"),
        (["a", "runs/nowhere"], "does not exist"),
        (["a", "empty"], "holds no run"),
        (["a", "mixed"], "not runs of one recipe"),
        (["a", "[am]*"], "same length and seed"),
        (["a", "a", "--lr", "1"], "finished training"),
        (["a", "a", "--metric", "acuracy"], "Did you mean accuracy"),
        (["a", "a", "--out", "mine"], "no comparison's"),
        (["a", "recipes.convnet_mnist:fest"], "no variant"),
        (["a", "recipes.convnet_mnist --seed 3"], "sets --seed itself"),
        (["recipes.convnet_mnist:baseline", "--ablate"], "no algorithm"),
    ],
)
def test_bad_input_gets_one_message(argv, cause, capsys):
    write_side("a"), write_side("mixed", epochs=[2]), write_side("mixed", epochs=[4], lr=5)
    for folder in ("empty", "mine"):
        Path(folder).mkdir()
    Path("mine/report.html").write_text("my own")
    assert run_module("vivace", "compare", *argv) == 1
    assert cause in capsys.readouterr().err


def test_unfinished_runs_are_shown_as_failed_and_a_slow_loader_is_named():
    write_side("a", waiting=0.6), write_side("b", speed=2)
    Path("b/4-2/result.json").unlink()
    found = vivace.compare("a", "b", quiet=True)
    assert found["comparisons"][0]["seeds"] == 2
    assert [run["status"] for run in found["sides"][1]["runs"]].count("failed") == 1
    assert [side["loader_is_the_limit"] for side in found["sides"]] == [True, False]


def nasty_report():
    vivace.compare(write_side("a", note=NASTY), write_side(NASTY, speed=2, note="</td>"), out="out")


def test_names_stay_text(capsys):
    from markdown_it import MarkdownIt

    nasty_report()
    assert NASTY in capsys.readouterr().out
    rendered = MarkdownIt().enable("table").render(Path("out/summary.md").read_text())
    for page in (rendered, Path("out/report.html").read_text()):
        assert "<img" not in page
        assert page.count("&lt;img src=x onerror=alert(1)&gt; [red]$a_b$ | @all `x`") == 3


@pytest.mark.real
@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 360)])
def test_the_report_opens_in_chromium_with_no_error_or_request(scheme, width):
    from playwright.sync_api import sync_playwright

    nasty_report()
    address, seen = Path("out/report.html").resolve().as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: seen.append(what))
        page.on("request", lambda request: seen.append(request.url))
        page.goto(address)
        assert seen == [address]
        assert page.locator(".sides li").nth(1).inner_text() == f"B {NASTY}"
        assert page.locator("svg").count() == 2
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        ink = page.locator("svg text").first.evaluate("text => getComputedStyle(text).fill")
        assert ink == {"light": "rgb(0, 0, 0)", "dark": "rgb(255, 255, 255)"}[scheme]


def test_a_longer_run_with_a_larger_batch_is_still_the_longer():
    for path in Path(write_side("a")).glob("*/result.json"):
        result = files.read_json(path)
        files.write_json(path, result | {"samples": result["steps"], "steps": 1000 - result["steps"]})
    curve = vivace.compare("a", write_side("b"), quiet=True)["sides"][0]["curve"]
    assert [point["length"] for point in curve] == ["2ep", "4ep", "8ep"]
