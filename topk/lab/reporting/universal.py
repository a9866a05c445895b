"""Published rates and statistics for the notebooks on universal perturbations."""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from topk.core.metrics import Estimate, estimate_rate
from topk.lab.experiments.config import ExperimentConfig
from topk.lab.experiments.universal import SHORT_NAMES
from topk.lab.reporting.published import get_published
from topk.lab.reporting.statistics import estimate_rate_difference
from topk.lab.reporting.text import format_count, format_rate

PUBLISHED_K = 3


def get_published_rate(
    source: ExperimentConfig, method: str, j: int, target: ExperimentConfig | None = None
) -> float | None:
    """Return the published UFR_j of a fit on `source`: Table 4's, or Table 5's on `target`."""
    if source.k != PUBLISHED_K:
        return None
    item, name = "table-4", SHORT_NAMES.get(source.model)
    if target is not None:
        item, name = "table-5", f"{name}-to-{SHORT_NAMES.get(target.model)}"
    return get_published(item, "imagenet", method, f"{name}/ufr_{j}")


def estimate_ufr(ranks: pd.Series | None, j: int) -> Estimate | None:
    """Estimate UFR_j. Here and below, None stands for a fit that was not run."""
    return None if ranks is None else estimate_rate(ranks >= j)


def format_ufr(ranks: pd.Series | None, j: int) -> str:
    return "not run" if ranks is None else format_rate(ranks >= j)


def compare_ranks(first: pd.Series | None, second: pd.Series | None, j: int) -> Estimate | None:
    """Estimate the paired difference of two UFR_j, in percentage points."""
    if first is None or second is None:
        return None
    return estimate_rate_difference(first >= j, second >= j)


def describe_cost(fit: pd.DataFrame | None, method: str) -> str:
    """Return a table cell with the gradient count and the length of a fit."""
    if fit is None:
        return ""
    last = fit.iloc[-1]
    if method == "universal":
        return f"{last.gradients:,}"
    return f"{last.gradients:,}\n{format_count(last.epoch, 'pass', 'passes')}"


def estimate_reweighted_rate(outcomes: ArrayLike, in_stratum: ArrayLike, weight: float) -> Estimate:
    """Estimate the rate of `outcomes` in a population where `in_stratum` has the fraction `weight`.

    The interval combines the two strata's by Zou and Donner's method of variance estimates
    recovery. It is undefined if a stratum is empty.
    """
    values, selected = np.asarray(outcomes, bool), np.asarray(in_stratum, bool)
    strata = (
        (weight, estimate_rate(values[selected])),
        (1 - weight, estimate_rate(values[~selected])),
    )
    value = sum(share * rate.value for share, rate in strata)
    below = math.hypot(*(share * (rate.value - rate.low) for share, rate in strata))
    above = math.hypot(*(share * (rate.high - rate.value) for share, rate in strata))
    return Estimate(value, value - below, value + above, len(values))


def find_cost_to_reach(curve: pd.DataFrame, rate: float, cost: str = "gradients") -> float:
    """Return the least `cost` of the rows whose `rate` estimate reaches `rate`, or infinity."""
    return min(curve[cost][[each.value >= rate for each in curve.rate]], default=math.inf)
