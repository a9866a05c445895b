import math
from itertools import count

import pytest
import torch

import topk


def test_mutual_information_measures_only_the_disagreement_between_draws():
    calls = count()

    def model(x):  # The first image's draws alternate between two certain predictions.
        sign = (-1) ** next(calls)
        return 100 * sign * x.flatten(1)[:, :1] * torch.tensor([1.0, -1.0])

    actual = topk.measure_uncertainty(model, torch.tensor([1.0, 0.0]).view(2, 1, 1, 1), draws=4)
    assert actual.predictive_entropy.tolist() == pytest.approx([math.log(2)] * 2)
    assert actual.expected_entropy.tolist() == pytest.approx([0, math.log(2)])
    assert actual.mutual_information.tolist() == pytest.approx([math.log(2), 0])


def test_a_deterministic_model_needs_a_surrogate(network, images):
    with pytest.raises(ValueError, match="deterministic"):
        topk.measure_uncertainty(network, images)
    masks = topk.fit_masks(network, images, steps=1)
    with pytest.raises(ValueError, match=r"\.surrogate"):
        topk.measure_uncertainty(network, images, surrogate=masks)
    actual = topk.measure_uncertainty(network, images, surrogate=masks.surrogate)
    assert (actual.mutual_information > 0).all()


@pytest.mark.parametrize("batch_size", [-1, 0, 1.5])
def test_an_invalid_batch_size_is_refused(network, images, batch_size):
    with pytest.raises(ValueError, match="batch_size"):
        topk.measure_uncertainty(topk.MCDropout(network), images, batch_size=batch_size)
