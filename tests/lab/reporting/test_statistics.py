import math

import numpy as np
import pandas as pd
import pytest

from topk.lab.reporting import statistics


def test_ratio_interval_is_positive_and_inverts_with_its_arguments():
    numerator, denominator = [0.01, 0.02, 9.0], [1.0, 2.0, 1.0]
    ratio = statistics.estimate_ratio(numerator, denominator)
    inverse = statistics.estimate_ratio(denominator, numerator)
    assert ratio.value == pytest.approx(9.03 / 4)
    assert 0 < ratio.low < ratio.value < ratio.high
    assert (inverse.low, inverse.high) == pytest.approx((1 / ratio.high, 1 / ratio.low))


def test_paired_intervals_cover_the_true_value_in_95_percent_of_samples():
    generator = np.random.default_rng(0)
    ratio_covered, difference_covered = [], []
    for _ in range(300):
        difficulty = generator.lognormal(0, 0.5, 100)
        first, second = difficulty * generator.uniform(0.5, 1.5, (2, 100))
        ratio = statistics.estimate_ratio(2 * first, second)
        ratio_covered.append(ratio.low <= 2 <= ratio.high)
        outcomes = generator.random((2, 100)) < [[0.7], [0.6]]
        difference = statistics.estimate_rate_difference(*outcomes)
        difference_covered.append(difference.low <= 10 <= difference.high)
    assert np.mean(ratio_covered) == pytest.approx(0.95, abs=0.035)
    assert np.mean(difference_covered) == pytest.approx(0.95, abs=0.035)


@pytest.mark.parametrize(("numerator", "denominator"), [([], []), ([1], [2]), ([0, 0], [1, 2])])
def test_degenerate_ratio_has_no_interval(numerator, denominator):
    assert math.isnan(statistics.estimate_ratio(numerator, denominator).low)


def test_samples_of_different_lengths_are_not_paired():
    with pytest.raises(ValueError, match="same shape"):
        statistics.estimate_difference([1, 2, 3], [1])


def test_norm_ratio_uses_the_images_that_both_attacks_fooled():
    frame = pd.DataFrame({"l2": [1, 50, 3, 70, 90], "fooled": [True, False, True, True, True]})
    baseline = pd.DataFrame({"l2": [2, 2, 6, 2], "fooled": [True, True, True, False]})
    ratio = statistics.estimate_norm_ratio(frame, baseline)
    assert (ratio.value, ratio.n) == (pytest.approx(0.5), 2)


def test_rate_difference_is_uncertain_without_discordant_pairs():
    difference = statistics.estimate_rate_difference([True] * 10, [True] * 10)
    assert difference.low < difference.value == 0 < difference.high


def test_intervals_respect_their_bounds():
    assert statistics.estimate_rate_difference([True] * 5, [False] * 5).high == 100
    fraction = statistics.estimate_fraction([0.0, 0.1, 1.0])
    assert (fraction.low, fraction.high) == (0, 1)
    mean = statistics.estimate_geometric_mean([0.01, 100])
    assert mean.value == pytest.approx(1) and mean.low > 0


def test_timings_from_different_devices_are_refused():
    first, second = (pd.DataFrame({"device": [name]}) for name in "ab")
    assert statistics.get_common_device([first, first]) == "a"
    with pytest.raises(ValueError, match="a; b"):
        statistics.get_common_device([first, second])
