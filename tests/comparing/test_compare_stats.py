import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vivace.comparing import stats

LENGTHS = np.array([1, 2, 4, 8.0])


def simulated(rng, seeds, learns=1.0, speed=1.0, lengths=LENGTHS, shared=0.0):
    """Accuracy that varies by 0.4 points between seeds, and times that vary by 4%."""
    quality = 0.93 - 0.35 * (lengths * learns) ** -0.6 + rng.normal(0, 0.004, (seeds, len(lengths))) + shared
    return stats.Trials(30 * lengths / speed * rng.lognormal(0, 0.04, quality.shape), quality)


def test_paired_gains_get_students_interval():
    mean, interval = stats.t_interval([0.1, -0.1, 0.3])
    assert (mean, *interval) == pytest.approx((0.1, -0.397, 0.597), abs=5e-4)
    assert stats.t_interval([0.1]) == (0.1, None)


@pytest.mark.parametrize(
    ("seeds", "learns", "speed"), [(3, 1, 1), (3, 2.7, 0.9), (2, 1.5, 1), (5, 1, 2), (5, 0.6, 1), (10, 2.7, 1.1)]
)
def test_the_interval_covers_the_true_ratio_in_90_to_99_percent_of_trials(seeds, learns, speed):
    rng, covered = np.random.default_rng(seeds), []
    for _ in range(400):
        luck = rng.normal(0, 0.002, (seeds, 1))  # a seed's order of data helps or harms both sides
        found = stats.estimate(simulated(rng, seeds, shared=luck), simulated(rng, seeds, learns, speed, shared=luck))
        covered.append(found.interval[0] <= learns * speed <= found.interval[1])
    assert 0.90 <= np.mean(covered) <= 0.99


def test_equal_recipes_rarely_get_a_verdict_and_halving_the_schedule_gains_nothing():
    rng = np.random.default_rng(0)
    found = [stats.estimate(simulated(rng, 3), simulated(rng, 3, lengths=LENGTHS / 2)) for _ in range(300)]
    assert np.median([each.reading.speedup for each in found]) == pytest.approx(1, abs=0.02)
    assert np.mean([each.verdict == "cannot tell" for each in found]) > 0.96


def test_the_advised_number_of_seeds_usually_settles_it():
    rng = np.random.default_rng(1)
    open_cases = [stats.estimate(simulated(rng, 4), simulated(rng, 4, 1.15)) for _ in range(100)]
    advised = 4 + int(np.median([each.more_seeds for each in open_cases if each.more_seeds]))
    verdicts = [stats.estimate(simulated(rng, advised), simulated(rng, advised, 1.15)).verdict for _ in range(100)]
    assert advised < 30
    assert verdicts.count("faster") > 60
    assert "slower" not in verdicts


def test_nothing_is_extrapolated():
    rng = np.random.default_rng(0)
    for second, target in [(simulated(rng, 3, learns=100), None), (simulated(rng, 3), 0.99)]:
        found = stats.estimate(simulated(rng, 3), second, target)
        assert (found.verdict, found.reading.speedup, found.interval) == ("not reached", None, None)


def test_a_saturated_score_does_not_make_the_shorter_schedule_faster():
    long, short = (stats.Trials(np.array([[time, 2 * time]] * 3), np.ones((3, 2))) for time in (20.0, 10.0))
    assert stats.estimate(long, short).reading.speedup is None


@given(st.integers(0, 10**6), st.floats(0.3, 3), st.floats(0.1, 10))
def test_swapping_the_sides_inverts_the_ratio_and_a_slower_clock_scales_it(seed, learns, slowdown):
    rng = np.random.default_rng(seed)
    first, second = simulated(rng, 3), simulated(rng, 3, learns)
    ratio = stats.read(first, second).speedup
    assert stats.read(second, first).speedup == pytest.approx(1 / ratio)
    assert stats.read(first, second._replace(seconds=second.seconds * slowdown)).speedup == pytest.approx(
        ratio / slowdown
    )
