from dataclasses import replace

import pytest

from recipes import resnet20_cifar10, resnet50_imagenet
from vivace import Recipe, Source, settings, variant
from vivace.cli.train import parse
from vivace.rules import Rules


def follow(recipe, samples):
    rules = Rules(recipe)
    timeline = rules.after_data(type("Sized", (Source,), {"__len__": lambda self: samples})(), lambda: 100.0)
    return rules, timeline


@pytest.mark.parametrize(
    ("make", "samples", "steps"),
    [
        (resnet50_imagenet.baseline, 1_281_167, 90 * 625),
        (resnet50_imagenet.mild, 1_281_167, 36 * 625),
        (resnet20_cifar10.baseline, 50_000, 160 * 48),
    ],
)
def test_the_published_case_is_left_alone(make, samples, steps):
    rules, timeline = follow(make(), samples)
    assert (rules.recipe, rules.changes, timeline.steps) == (make(), [], steps)


def test_a_small_folder_gets_a_small_batch_and_a_rate_to_match():
    rules, timeline = follow(resnet50_imagenet.mild(), 1800)
    recipe = rules.recipe
    assert (recipe.batch_size, recipe.lr, recipe.weight_decay) == (64, 0.064, pytest.approx(5e-4 / 32))
    assert timeline.to_steps(settings.flatten(recipe)["ema.half_life"]) == pytest.approx(timeline.steps * 100 / 22500)
    assert {change.setting for change in rules.changes} >= {"batch_size", "lr", "ema.half_life"}


def test_a_flag_stays_even_where_it_repeats_the_pinned_value():
    command = parse(resnet50_imagenet, ["--lr", "2.048", "--duration", "20ep", "--warmup=8ep"])
    recipe = follow(command.recipe, 1800)[0].recipe
    assert (recipe.lr, recipe.warmup, recipe.batch_size) == (2.048, "8ep", 32)


def test_pretrained_weights_lower_the_rate():
    base = resnet50_imagenet.baseline()
    assert follow(replace(base, pretrained="x"), 1_281_167)[0].recipe.lr == pytest.approx(
        2.048 * base.finetune_lr_factor
    )


def test_another_optimizer_does_not_inherit_the_rate_of_sgd():
    recipe = follow(replace(resnet50_imagenet.baseline(), optimizer="adamw"), 1800)[0].recipe
    assert (recipe.lr, recipe.momentum) == (1e-3, None)


def test_adam_follows_the_square_root_of_the_batch():
    pinned = variant(lambda: Recipe(batch_size=256, lr=4e-3))()
    assert follow(replace(pinned, batch_size=64), 100_000)[0].recipe.lr == pytest.approx(2e-3)


@pytest.mark.parametrize("warmup", ["100ba", "1ep", "0.1dur"])
@pytest.mark.parametrize("half", ["500ba", "5ep"])
def test_halving_the_run_halves_all_of_its_schedule(warmup, half):
    def rates(recipe):
        rules, timeline = follow(recipe, 3200)
        share = timeline.fraction(rules.recipe.warmup)
        return [recipe.schedule.multiplier(step / timeline.steps, share, timeline) for step in range(timeline.steps)]

    pinned = variant(lambda: Recipe(duration="1000ba", warmup=warmup))()
    short = rates(replace(pinned, duration=half))
    assert (len(short), short.index(max(short))) == (500, 50)
    assert short == pytest.approx(rates(pinned)[::2])


def test_milestones_keep_their_place_in_a_shorter_run():
    recipe = follow(replace(resnet20_cifar10.baseline(), duration="8ep"), 50_000)[0].recipe
    assert recipe.schedule.milestones == ("0.5dur", "0.75dur")


@pytest.mark.parametrize(
    ("flags", "kept"),
    [("", False), ("--add mixup", False), ("--add blurpool", True), ("--blurpool.min-channels 8", True)],
)
def test_blurpool_is_left_out_for_pretrained_weights_unless_asked_for(flags, kept):
    rules = Rules(parse(resnet50_imagenet, ["mild", "--pretrained", ".", *flags.split()]).recipe)
    rules.before_data(None)
    assert ("blurpool" in settings.flatten(rules.recipe)["algorithms"]) == kept
    assert (("remove", ["blurpool"]) in [change[:2] for change in rules.changes]) != kept


def test_filters_of_fixed_norm_turn_faster_in_a_shorter_run_and_adamws_rate_follows():
    fast = resnet20_cifar10.fast()
    assert follow(fast, 50_000)[0].changes == []
    short = follow(parse(resnet20_cifar10, ["fast", "--duration", "5ep", "--batch-size", "512"]).recipe, 50_000)[
        0
    ].recipe
    assert short.lr == pytest.approx(fast.lr * (float(fast.duration[:-2]) / 5) ** (1 / 3), rel=1e-4)
    ratios = [recipe.optimizer_options["adamw_lr"] / recipe.lr for recipe in (fast, short)]
    assert ratios[1] == pytest.approx(ratios[0], rel=1e-4)


def test_a_fast_variant_fine_tunes_without_overwriting_or_shaking_the_weights(tmp_path):
    def fine_tuning(make):
        (tmp_path / "config.json").write_text("{}")
        rules = Rules(replace(make(), pretrained=str(tmp_path)))
        rules.before_data("photos")
        rules.after_data(type("Sized", (Source,), {"__len__": lambda self: 2000})(), lambda: 100.0)
        return rules.recipe

    fast, mild = fine_tuning(resnet50_imagenet.fast), fine_tuning(resnet50_imagenet.mild)
    assert not any(algorithm.initialises for algorithm in fast.algorithms)
    assert (fast.optimizer, fast.optimizer_options) == (mild.optimizer, {})
    assert fast.lr / fast.batch_size == pytest.approx(mild.lr / mild.batch_size)


def test_optimizer_options_join_the_recipes_own_unless_the_optimizer_is_given_too():
    def options(*flags):
        return parse(resnet20_cifar10, ["fast", *flags]).recipe.optimizer_options

    assert options("--optimizer-options", "ns_steps", "5") == {**options(), "ns_steps": 5}
    assert options("--optimizer", "sgd", "--optimizer-options", "nesterov", "True") == {"nesterov": True}
