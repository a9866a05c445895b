from dataclasses import astuple
from math import inf

import pytest
import torch
from scipy import stats

import topk
from topk.core.metrics import estimate_mean, estimate_paired_rates, estimate_rate


def test_intervals_match_the_textbook():
    assert astuple(estimate_rate([True] * 8 + [False] * 2)) == pytest.approx(
        (0.8, 0.4902, 0.9433, 10), abs=1e-4
    )
    assert astuple(estimate_mean([1, 2, 3])) == pytest.approx(
        (2, 2 - 2.4841, 2 + 2.4841, 3), abs=1e-4
    )


def test_the_interval_of_a_nonnegative_mean_starts_at_zero():
    assert estimate_mean([1, 2, 3], nonnegative=True).low == 0


def test_metrics_of_a_result():
    clean = torch.tensor([[0.3, 0.4], [0.6, 0.8], [0.5, 0.5], [0, 0]]).view(4, 1, 1, 2)
    attacked = clean + torch.tensor([0.1, 0])
    rank = torch.tensor([3, 4, 1, 3])
    result = topk.Result(
        attacked, rank, rank, torch.zeros(4), torch.zeros(4, 5), clean, 3, 2, rank >= 3, rank < 0
    )
    assert [topk.fooling_rate(result, k).value for k in (1, None, 4)] == [1, 0.75, 0.25]
    assert topk.relative_norm(result).value == pytest.approx((0.2 + 0.1) / 2)
    assert topk.relative_norm(result, inf).value == pytest.approx((0.25 + 0.125) / 2)
    assert topk.relative_norm(result).n == 2


@pytest.mark.parametrize(("hit_count", "count"), [(0, 2), (0, 1000), (3, 7), (999, 1000), (9, 9)])
def test_intervals_match_scipy(hit_count, count):
    hits = [1.0] * hit_count + [0.0] * (count - hit_count)
    expected = stats.binomtest(hit_count, count).proportion_ci(method="wilson")
    assert astuple(estimate_rate(hits))[1:3] == pytest.approx(tuple(expected), rel=1e-12, abs=0)

    adjusted = [*hits, 1, -1]
    low, high = stats.norm.interval(0.95, stats.tmean(adjusted), stats.sem(adjusted, ddof=0))
    paired = estimate_paired_rates(hits, [0] * count)
    assert (paired.low, paired.high) == pytest.approx((max(low, -1), min(high, 1)))

    expected = stats.ttest_1samp(adjusted, 0).confidence_interval()
    assert astuple(estimate_mean(adjusted))[1:3] == pytest.approx(tuple(expected))
