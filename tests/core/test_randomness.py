import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import topk
from topk.core.adapter import open_adapter
from topk.core.ranking import compute_ranks


class MeanField(nn.Module):
    """Draws its weights on every call, in place, as some libraries do."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Conv2d(3, 10, 8)
        self.register_buffer("mean", 20 * self.layer.weight.detach().clone())
        self.mean -= self.mean.mean((1, 2, 3), True)

    def forward(self, images):
        self.layer.weight.data = self.mean + 0.1 * torch.randn_like(self.mean)
        return F.conv2d(images, self.layer.weight.clone()).flatten(1)


ATTACKS = {
    "kfool": topk.kfool,
    "min_norm": partial(topk.min_norm, steps=15),
    "sparse": partial(topk.sparse, eps=0.2, steps=15),
    "pgd": partial(topk.pgd, eps=0.1, steps=10),
    "uncertainty": partial(topk.uncertainty_attack, eps=0.2, steps=10, fit_steps=3),
}


@pytest.mark.parametrize("name", ATTACKS)
def test_successes_hold_on_many_more_draws(name):
    model, images = MeanField(), torch.rand(16, 3, 8, 8)
    state = torch.get_rng_state()
    result = ATTACKS[name](model, images, k=2)
    assert torch.equal(torch.get_rng_state(), state)
    with torch.no_grad():
        probabilities = sum(model(result.images).softmax(1) for _ in range(1000))
    assert result.success.sum() >= 15
    assert (compute_ranks(probabilities, result.labels)[result.success] >= 2).all()


def test_a_favourable_draw_is_no_success(images):
    def model(x):  # Wrong on three calls in ten, whatever the image.
        flipped = 1 if torch.rand(()) < 0.3 else -1
        return torch.tensor([-5.0, 5.0]) * flipped + 1e-3 * x.flatten(1)[:, :2]

    labels = torch.zeros(len(images), dtype=torch.int64)
    assert not topk.min_norm(model, images, labels, k=1, steps=3, draws=20).success.any()


def test_a_model_that_ignores_its_draws_keeps_its_logits(network, images):
    result = topk.kfool(lambda x: network(x) + 0 * torch.rand(()), images, k=1)
    assert torch.allclose(result.logits, network.eval()(result.images), atol=1e-5)


def test_an_image_on_the_boundary_is_not_left_alone():
    def model(x):
        return 5 * (x.flatten(1)[:, :2] - 0.5) + torch.randn(len(x), 2)

    images, labels = torch.full((40, 1, 2, 2), 0.5), torch.zeros(40, dtype=torch.int64)
    assert topk.pgd(model, images, labels, eps=0.3, steps=5).success.all()


@pytest.mark.parametrize("draw", [lambda: float(torch.rand(())), random.random, np.random.rand])
def test_randomness_is_detected_on_a_black_image_and_when_it_is_rare(network, draw):
    def model(x):
        return network(x * (0.5 if draw() < 0.1 else 1))

    random.seed(0), np.random.seed(0)
    with open_adapter(model, torch.zeros(1, 3, 8, 8), seed=0) as adapter:
        assert adapter.is_stochastic


def test_the_seed_decides(images):
    first, again, other = (topk.kfool(MeanField(), images, k=1, seed=s).images for s in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_universal_fit_takes_a_stochastic_model():
    model, images = MeanField(), torch.rand(40, 3, 8, 8)
    v = topk.universal(model, images, k=2, eps=0.2, steps=30)
    assert topk.Perturbation(v, "mean field", 2, 0.2).evaluate(model, images).success.sum() >= 25


def test_mc_dropout_leaves_the_rest_of_the_model_in_eval_mode(network, images):
    before = network[1].running_mean.clone()
    assert (topk.measure_uncertainty(topk.MCDropout(network), images).mutual_information > 0).all()
    assert torch.equal(network[1].running_mean, before) and network.training
    with pytest.raises(ValueError, match="has dropout"):
        topk.measure_uncertainty(topk.MCDropout(network[:3]), images)
