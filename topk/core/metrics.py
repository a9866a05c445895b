"""The top-k paper's fooling rate (Eq. 18) and relative norm (Eq. 19), with 95% intervals."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from topk.core.geometry import compute_norm, to_unit_range
from topk.core.result import Result
from topk.core.validation import check_count, check_norm

# The intervals do without scipy.stats, whose import would add a second to a command.
QUANTILE = 0.975
NORMAL_QUANTILE = NormalDist().inv_cdf(QUANTILE)


@dataclass(frozen=True)
class Estimate:
    """A value, its 95% confidence interval and its sample size. What is undefined is NaN.

    Attributes:
        value: The point estimate.
        low: The lower limit of the interval.
        high: The upper limit of the interval.
        n: The sample size.
    """

    value: float
    low: float
    high: float
    n: int

    def __format__(self, spec: str) -> str:
        spec = spec or ".4g"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def __str__(self) -> str:
        return f"{self:.4g} (n={self.n})"


def estimate_rate(outcomes: ArrayLike) -> Estimate:
    """Return the fraction of true outcomes, with Wilson's interval."""
    hits = np.asarray(outcomes, dtype=bool)
    if not hits.size:
        return Estimate(math.nan, math.nan, math.nan, 0)
    rate, count, square = float(hits.mean()), hits.size, NORMAL_QUANTILE**2
    centre = (count * rate + square / 2) / (count + square)
    half_width = NORMAL_QUANTILE * math.sqrt(count * rate * (1 - rate) + square / 4)
    half_width /= count + square
    low, high = centre - half_width if rate else 0.0, centre + half_width if rate < 1 else 1.0
    return Estimate(rate, low, high, count)


def estimate_paired_rates(first: ArrayLike, second: ArrayLike) -> Estimate:
    """Estimate the difference of two rates, from boolean outcomes that are paired by index.

    Bonett and Price's adjusted Wald interval has a positive width even if no pair is discordant.
    """
    differences = np.asarray(first, float) - np.asarray(second, float)
    adjusted = np.append(differences, [1, -1])
    half_width = NORMAL_QUANTILE * math.sqrt(adjusted.var() / adjusted.size)
    low, high = np.clip(adjusted.mean() + np.array([-half_width, half_width]), -1, 1).tolist()
    return Estimate(float(differences.mean()), low, high, differences.size)


def estimate_mean(values: ArrayLike, nonnegative: bool = False) -> Estimate:
    """Return the mean with Student's interval, which is cut at 0 for a `nonnegative` quantity."""
    from scipy.special import stdtrit

    sample = np.asarray(values, dtype=float)
    centre = float(sample.mean()) if sample.size else math.nan
    half_width = math.nan
    if sample.size > 1:
        standard_error = math.sqrt(sample.var(ddof=1) / sample.size)
        half_width = float(stdtrit(sample.size - 1, QUANTILE) * standard_error)
    low = max(centre - half_width, 0.0) if nonnegative else centre - half_width
    return Estimate(centre, low, centre + half_width, sample.size)


def fooling_rate(result: Result, k: int | None = None) -> Estimate:
    """The attack success rate, which the top-k paper calls the fooling rate.

    Args:
        result: What an attack returned.
        k: Count the labels outside this top k. By default, count the attack's own successes.

    Returns:
        An `Estimate` of the fraction of images, with Wilson's interval.
    """
    if k is None:
        return estimate_rate(result.success.cpu().numpy())
    check_count("k", k)
    return estimate_rate(result.rank.cpu().numpy() >= k)


def relative_norm(result: Result, norm: float | None = None) -> Estimate:
    """The perturbation's norm over the image's in [0, 1], averaged over the successes.

    All-black images have no relative norm and are left out.

    Args:
        result: What an attack returned.
        norm: 2 or `float("inf")`; by default the attack's.

    Returns:
        An `Estimate` of the mean, with Student's interval.
    """
    norm = result.norm if norm is None else norm
    check_norm(norm)
    clean, attacked = (
        to_unit_range(images[result.success]) for images in (result.clean, result.images)
    )
    size = compute_norm(clean, norm)
    return estimate_mean(
        (compute_norm(attacked - clean, norm) / size)[size > 0].cpu().numpy(), nonnegative=True
    )
