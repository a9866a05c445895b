"""The threat model's geometry: norms, the [0, 1] box and the grid of values that a dtype holds."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

BISECTION_STEPS = 10
CLIPPING_CORRECTIONS = 2  # Newton steps that make up for what the box clips.
DISTANCE_CHUNK_VALUES = 2**22


def to_unit_range(images: Tensor) -> Tensor:
    """Convert images of any supported dtype to float32 in [0, 1]."""
    return images / 255 if images.dtype == torch.uint8 else images.float()


def from_unit_range(points: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the nearest images of `dtype` to `points`, which lie in [0, 1]."""
    return (points * 255).round_().to(dtype) if dtype == torch.uint8 else points.to(dtype)


def is_low_precision(dtype: torch.dtype) -> bool:
    """Return whether rounding to `dtype` can undo a minimal perturbation."""
    return dtype.itemsize < 4


def quantize(points: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the nearest float32 points that are valid images of `dtype`."""
    points = points.clamp(0, 1)
    if dtype == torch.uint8:
        return points.mul_(255).round_().div_(255)
    return points.to(dtype).float() if is_low_precision(dtype) else points


def compute_budget_bounds(
    clean: Tensor, eps: float, mask: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    """Return the lowest and highest images of `dtype` within `eps` of `clean`, where `mask`."""
    if dtype == torch.uint8:
        amplitude = eps_to_levels(eps) / 255
        return [quantize(clean + mask * (sign * amplitude), dtype) for sign in (-1, 1)]
    start = clean.to(dtype if is_low_precision(dtype) else clean.dtype)
    ends = ((clean + mask * (sign * eps)).clamp(0, 1).to(start.dtype) for sign in (-1, 1))
    # Rounding to `dtype` may have exceeded the budget.
    return [
        torch.where((end.double() - clean).abs() > eps, end.nextafter(start), end).float()
        for end in ends
    ]


def compute_norm(rows: Tensor, norm: float) -> Tensor:
    """Return the norm of each row, or of each image."""
    rows = rows.flatten(1)
    if norm == 2 or rows.is_cuda:
        return torch.linalg.vector_norm(rows, norm, dim=1)
    # On a CPU these are several times faster than vector_norm.
    return rows.abs().amax(1) if norm == torch.inf else rows.abs().sum(1)


def compute_dual_norm(rows: Tensor, norm: float) -> Tensor:
    return compute_norm(rows, 2 if norm == 2 else 1)


def compute_distances(perturbed: Tensor, clean: Tensor, norm: float) -> Tensor:
    """Return the distances in [0, 1] units, rounded down to float32 so that `<= eps` is exact."""
    size = max(1, DISTANCE_CHUNK_VALUES // clean[0].numel())
    pairs = zip(perturbed.split(size), clean.split(size), strict=True)
    exact = torch.cat([compute_norm(new.double() - old, norm) for new, old in pairs])
    exact = exact / exact.new_tensor(255 if clean.dtype == torch.uint8 else 1)
    rounded = exact.float()
    return torch.where(rounded > exact, rounded.nextafter(torch.zeros_like(rounded)), rounded)


def project(perturbation: Tensor, eps: float, norm: float) -> Tensor:
    """Return the nearest point of the ball of radius `eps`."""
    if norm == torch.inf:
        return perturbation.clamp(-eps, eps)
    # Slightly inside, so that the norm is within eps however it is summed.
    return perturbation * ((1 - 1e-5) * eps / perturbation.double().norm()).clamp(max=1).float()


def add_within_l2(clean: Tensor, perturbation: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Return valid images of `dtype` along `perturbation`, as far as an L2 budget allows."""

    def scale_by(scale: Tensor) -> Tensor:
        return quantize(torch.addcmul(clean, perturbation, scale[:, None]), dtype)

    def is_too_far(scale: Tensor) -> Tensor:
        return compute_norm(scale_by(scale).double() - clean, 2) > (1 - 1e-5) * eps

    scale = torch.ones_like(clean[:, 0])
    if not is_low_precision(dtype):  # Only float32 rounding can exceed eps.
        scale = torch.where(is_too_far(scale), 0.999, scale)
        return scale_by(scale * ~is_too_far(scale))
    # Up to the scale at which the largest value moves by a level, lest rounding erase everything.
    limit = 2 * scale + safe_divide(scale / 255, compute_norm(perturbation, torch.inf))
    return scale_by(_bisect(is_too_far, limit)[0])


def eps_to_levels(eps: float) -> int:
    """Return how many 8-bit levels fit within `eps`."""
    return math.floor(255 * eps + 1e-4)


def dot(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right)


def safe_divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, with 0 in place of NaN or infinity, as for a zero gradient."""
    return (numerator / denominator).nan_to_num_(0.0, 0.0, 0.0)


def select_rows(rows: Tensor, selected: Tensor, other: Tensor) -> Tensor:
    """Return `selected` in the `rows` that are True, and `other` elsewhere. Both must be finite."""
    # Exact at weights of 0 and 1, and several times faster on a CPU than torch.where.
    return torch.lerp(other, selected, rows[:, None].to(selected.dtype))


def zero_at_bounds(direction: Tensor, points: Tensor) -> Tensor:
    """Return `direction`, zeroed where `points` are at the bound of the box that it points to."""
    if points.is_cuda:
        return torch.where(points == (direction > 0), 0, direction)
    # Float arithmetic only: boolean masks are several times slower on a CPU.
    return direction.sign().relu_().sub_(points).abs_().sign_().mul_(direction)


def solve_step_size(
    start: Tensor, direction: Tensor, gradient: Tensor, gain: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return the least s >= 0 for which start + s * direction, once quantized, gains `gain`."""

    def compute_shortfall(size: Tensor) -> Tensor:
        moved = quantize(torch.addcmul(start, direction, size[:, None]), dtype)
        return gain - dot(gradient, moved.sub_(start))

    slope = dot(gradient, direction)
    size = safe_divide(gain, slope).relu()
    if not is_low_precision(dtype):
        for _ in range(CLIPPING_CORRECTIONS):
            size = (size + safe_divide(compute_shortfall(size), slope)).relu()
        return size
    four_levels = safe_divide(torch.full_like(size, 4 / 255), compute_norm(direction, torch.inf))
    return _bisect(lambda size: ~(compute_shortfall(size) > 0), 2 * size + four_levels)[1]


def _bisect(is_enough: Callable[[Tensor], Tensor], high: Tensor) -> tuple[Tensor, Tensor]:
    """Return bounds around the point between 0 and `high` where `is_enough` becomes true."""
    low = torch.zeros_like(high)
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        enough = is_enough(middle)
        low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
    return low, high
