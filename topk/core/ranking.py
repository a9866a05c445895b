"""Ranks and logit differences."""

import torch
from torch import Tensor

# Another batch size moves a float32 logit by about 1e-6 of its size.
MARGIN_OF_SPREAD = 2e-4
MARGIN_OF_MAGNITUDE = 4e-6
DISABLED_CLASS_FACTOR = 100  # A logit this many times further down than the largest is a mask.


def compute_logit_differences(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each class's logit minus the label's, with minus infinity for the label itself."""
    index = labels[:, None]
    return (logits - logits.gather(1, index)).scatter(1, index, -torch.inf)


def select_best_labels(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the index of each boolean set's best label. Indices are returned as they are."""
    is_set = labels.dtype == torch.bool
    return logits.masked_fill(~labels, -torch.inf).argmax(1) if is_set else labels


def compute_ranks(logits: Tensor, labels: Tensor) -> Tensor:
    """Return how many classes strictly exceed the label, or the best label of a boolean set."""
    return (compute_logit_differences(logits, select_best_labels(logits, labels)) > 0).sum(1)


def compute_safety_margin(logits: Tensor) -> Tensor:
    """Return the logit difference that survives float32 rounding, for each image."""
    best = logits.topk(2).values
    high = best[:, 0]
    # A class that is disabled, by -1e4 or minus infinity, says nothing about the scale.
    floor = high - DISABLED_CLASS_FACTOR * best.abs().amax(1)
    low = torch.where(logits > floor[:, None], logits, high[:, None]).amin(1)
    return MARGIN_OF_SPREAD * (high - low) + MARGIN_OF_MAGNITUDE * high.abs()


def scatter_class_weights(
    logits: Tensor, labels: Tensor, competitors: Tensor, weights: Tensor
) -> Tensor:
    """Return the weight on each logit that gives a weighted sum of logit differences."""
    scattered = torch.zeros_like(logits).scatter_(1, competitors, weights)
    return scattered.scatter_(1, labels[:, None], -weights.sum(1, keepdim=True))


def argsort_largest(scores: Tensor, counts: Tensor) -> Tensor:
    """Return the indices of at least `counts` of each row's largest `scores`, in descending order.

    `scores` must be non-negative, and a CPU compares them in float32.
    """
    if not scores.is_cpu:  # Reading `counts` would synchronize with the host.
        return scores.topk(scores.shape[1]).indices
    # NumPy's SIMD sort is several times faster than topk, but has no payload. Non-negative floats
    # are ordered like their bits, so each key holds the inverted score above the index.
    keys = (~scores.float().view(torch.int32)).long().bitwise_left_shift_(32)
    keys += torch.arange(scores.shape[1], device=scores.device)
    count = int(counts.max())
    keys.numpy().partition(count - 1)
    keys[:, :count].numpy().sort()
    return keys[:, :count] & 0xFFFFFFFF
