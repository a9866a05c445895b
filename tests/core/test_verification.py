from copy import deepcopy
from math import inf

import numpy as np
import pytest
import torch
from torch import nn

import topk
from topk.core import verification
from topk.core.precision import ConvolutionRounding, round_to_tf32
from topk.core.ranking import compute_ranks


def emulate_tf32(model, round_mantissa):
    """Return a copy of `model` whose convolutions keep 11 significant bits of each operand."""

    def round_values(values):
        mantissa, exponent = np.frexp(values.detach().numpy())
        return torch.from_numpy(np.ldexp(round_mantissa(mantissa * 2048) / 2048, exponent))

    model = deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = round_values(layer.weight)
            layer.register_forward_pre_hook(lambda _, inputs: round_values(inputs[0]))
    return model


@pytest.mark.parametrize("norm", [2, inf])
def test_a_success_survives_tf32_at_a_cost_of_under_2_percent(trained, norm, monkeypatch):
    model, images = trained[0], trained[1] / 255
    result = topk.min_norm(model, images, k=3, norm=norm)
    monkeypatch.setattr(verification, "NOISE_FACTOR", 0)
    monkeypatch.setattr(verification, "DOUBT_FACTOR", 0)
    monkeypatch.setattr(verification, "REQUIRED_FRACTION", 0)
    unprotected = topk.min_norm(model, images, k=3, norm=norm)

    def count_successes(result):
        emulated = [emulate_tf32(model, rounding) for rounding in (np.round, np.trunc)]
        return min((compute_ranks(m(result.images), result.labels) >= 3).sum() for m in emulated)

    assert result.success.all() and count_successes(result) == len(images)
    assert unprotected.success.sum() <= count_successes(unprotected) < len(images)
    cost = (result.images - images).flatten(1).norm(norm, 1).mean()
    assert cost < 1.02 * (unprotected.images - images).flatten(1).norm(norm, 1).mean()


def test_rounding_modes():
    values = torch.tensor([1 + 0.75 / 1024, -1 - 0.75 / 1024])
    assert round_to_tf32(values).tolist() == [1 + 1 / 1024, -1 - 1 / 1024]
    assert round_to_tf32(values, truncate=True).tolist() == [1, -1]
    torch.manual_seed(0)
    layer, inputs = nn.Conv2d(3, 4, 3), torch.rand(2, 3, 5, 5)
    errors = {}
    for rounding in "none", "nearest":
        with ConvolutionRounding(rounding):
            output = layer(inputs)
        errors[rounding] = (output - layer(inputs)).abs().max()
    assert errors["none"] < 1e-6 < 1e-5 < errors["nearest"]


def test_a_distance_of_one_level_is_within_one_level(network):
    images = torch.arange(256, dtype=torch.uint8).repeat(48).view(-1, 3, 8, 8)
    result = topk.pgd(lambda x: network(x).log_softmax(1), images, eps=1 / 255, steps=5)
    distances = result.distance[result.success].tolist()
    assert distances and all(1 / 255 - 1e-9 < distance <= 1 / 255 for distance in distances)
