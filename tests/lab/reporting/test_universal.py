import math

import pandas as pd
import pytest

from topk.core.metrics import estimate_rate
from topk.lab.experiments.universal import build_configs
from topk.lab.reporting import universal


def test_published_rates_belong_to_the_papers_k_and_models():
    resnet, vgg, _ = build_configs("book")
    assert universal.get_published_rate(resnet, "uap", 1) == 0.7725
    assert universal.get_published_rate(vgg, "kuap", 3, resnet) == 0.3448
    assert universal.get_published_rate(resnet.replace(k=5), "kuap", 3) is None
    assert universal.get_published_rate(resnet.replace(model="other"), "kuap", 3) is None


def test_reweighted_rate_weights_each_stratum():
    outcomes = [True] * 40 + [False] * 40 + [True] * 18 + [False] * 2
    in_stratum = [True] * 80 + [False] * 20
    estimate = universal.estimate_reweighted_rate(outcomes, in_stratum, 0.7)
    assert estimate.value == pytest.approx(0.7 * 0.5 + 0.3 * 0.9)
    single, expected = (
        universal.estimate_reweighted_rate(outcomes, in_stratum, 1),
        estimate_rate(outcomes[:80]),
    )
    assert (single.low, single.high) == pytest.approx((expected.low, expected.high))
    assert math.isnan(universal.estimate_reweighted_rate([True], [True], 0.7).value)


@pytest.mark.parametrize(("rate", "expected"), [(0.25, 10), (0.5, 20), (0.8, math.inf)])
def test_cost_is_that_of_the_first_row_that_reaches_the_rate(rate, expected):
    rates = [estimate_rate([index < count for index in range(4)]) for count in (1, 3, 2)]
    curve = pd.DataFrame({"gradients": [10, 20, 30], "rate": rates})
    assert universal.find_cost_to_reach(curve, rate) == expected


def test_fit_that_was_not_run_has_no_estimate():
    ranks = pd.Series([0, 2, 3, 9])
    assert universal.estimate_ufr(ranks, 3).value == 0.5
    assert universal.compare_ranks(ranks + 1, ranks, 3).value == 25
    assert universal.estimate_ufr(None, 3) is None
    assert universal.compare_ranks(ranks, None, 3) is None
    assert universal.format_ufr(None, 3) == "not run"
