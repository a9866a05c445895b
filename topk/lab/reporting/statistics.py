"""Paired comparisons and bounded means, with 95% confidence intervals."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from topk.core.metrics import Estimate, estimate_mean, estimate_paired_rates


def _stack_pairs(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Return a 2 x N array. Raises ValueError if the samples differ in length."""
    return np.stack([np.asarray(first, float), np.asarray(second, float)])


def _exponentiate(estimate: Estimate) -> Estimate:
    value, low, high = np.exp([estimate.value, estimate.low, estimate.high]).tolist()
    return Estimate(value, low, high, estimate.n)


def estimate_geometric_mean(values: ArrayLike) -> Estimate:
    """Estimate the geometric mean of positive values, with Student's interval on logarithms."""
    return _exponentiate(estimate_mean(np.log(np.asarray(values, float))))


def estimate_ratio(numerator: ArrayLike, denominator: ArrayLike) -> Estimate:
    """Estimate the ratio of two means of non-negative values, paired by index.

    The interval is the delta method's on the logarithm of the ratio, so it is positive, and
    swapping the arguments inverts it. A mean of zero leaves the interval undefined.
    """
    top, bottom = _stack_pairs(numerator, denominator)
    if not (top.any() and bottom.any()):
        return Estimate(0.0 if bottom.any() else math.nan, math.nan, math.nan, top.size)
    influence = top / top.mean() - bottom / bottom.mean()
    return _exponentiate(estimate_mean(math.log(top.mean() / bottom.mean()) + influence))


def estimate_norm_ratio(
    frame: pd.DataFrame, baseline: pd.DataFrame, column: str = "l2"
) -> Estimate:
    """Estimate the ratio of `column` over the images that both attacks ran on and fooled."""
    row_count = min(len(frame), len(baseline))
    frame, baseline = frame[:row_count], baseline[:row_count]
    both_fooled = frame.fooled.to_numpy() & baseline.fooled.to_numpy()
    return estimate_ratio(frame[column][both_fooled], baseline[column][both_fooled])


def estimate_difference(first: ArrayLike, second: ArrayLike) -> Estimate:
    """Estimate the mean of `first - second`, paired by index."""
    return estimate_mean(np.subtract(*_stack_pairs(first, second)))


def estimate_rate_difference(first: ArrayLike, second: ArrayLike) -> Estimate:
    """Return `estimate_paired_rates` of two boolean samples in percentage points."""
    pairs = _stack_pairs(first, second)
    if not pairs.size:
        return estimate_mean([])
    rates = estimate_paired_rates(*pairs)
    points = round(100 * rates.value, 10)  # A whole number of points must equal a bound exactly.
    return Estimate(points, 100 * rates.low, 100 * rates.high, rates.n)


def estimate_fraction(values: ArrayLike) -> Estimate:
    """Estimate the mean of per-image fractions, with Student's interval clipped to [0, 1]."""
    estimate = estimate_mean(values)
    low, high = np.clip([estimate.low, estimate.high], 0, 1).tolist()
    return replace(estimate, low=low, high=high)


def format_device(name: str) -> str:
    """Return a stored device name for prose. A CPU's is stored as "NAME, 2 thread(s)"."""
    return re.sub(r"\b1 threads$", "1 thread", name.replace("thread(s)", "threads"))


def get_common_device(frames: Iterable[pd.DataFrame]) -> str:
    """Return the device that timed all of `frames`. Raises ValueError if there are several."""
    devices = sorted({device for frame in frames for device in frame.device})
    if len(devices) > 1:
        raise ValueError(
            f"timings from different devices cannot be compared ({'; '.join(devices)}): set the "
            "notebook's `images` parameter, or delete the results directory, to time all of them "
            "on this device"
        )
    return format_device(devices[0])
