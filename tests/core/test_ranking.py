"""The sort behind `sparse` agrees with PyTorch's."""

import pytest
import torch

from topk.core.ranking import argsort_largest


@pytest.mark.parametrize("count", [1, 7, 600, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_argsort_largest_matches_a_stable_sort(count, dtype):
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(-140, 100, (4, 1000), generator=generator)  # Ties and subnormals.
    scores = (2.0**exponents).to(dtype)
    scores[:, ::3], scores[0, 5] = 0, torch.inf
    original = scores.clone()
    order = argsort_largest(scores, torch.tensor([1, count, 1, 1]))
    assert order.equal(original.argsort(dim=1, descending=True, stable=True)[:, :count])
    assert scores.equal(original)


def test_argsort_largest_puts_negative_zero_behind_positive_scores():
    order = argsort_largest(torch.tensor([[-0.0, 1e-40, 2.0]]), torch.tensor([3]))
    assert order.tolist() == [[2, 1, 0]]
