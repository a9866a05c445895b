"""Mean-field networks (Blundell et al., 2015): layers whose weights are drawn on each call."""

import math

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn.utils import parametrize

PRIOR_SIGMA, INITIAL_SIGMA = 0.1, 0.01


class _Gaussian(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.log_sigma = nn.Parameter(torch.full_like(weight, math.log(INITIAL_SIGMA)))

    def forward(self, mean: Tensor) -> Tensor:
        noise = torch.randn(mean.shape, device=mean.device)
        weight = torch.addcmul(mean, self.log_sigma.exp(), noise)
        return weight.to(memory_format=torch.channels_last) if weight.ndim == 4 else weight


def convert_to_mean_field(network: nn.Module) -> nn.Module:
    """Give each weight of a convolution or linear layer its own Gaussian."""
    for layer in list(network.modules()):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            parametrize.register_parametrization(layer, "weight", _Gaussian(layer.weight))
    return network


def compute_kl_divergence(network: nn.Module) -> Tensor:
    """The KL divergence of all those Gaussians from the prior."""
    posteriors = [
        Normal(weight.original, weight[0].log_sigma.exp(), validate_args=False)  # type: ignore[operator]
        for weight in network.modules()
        if isinstance(weight, parametrize.ParametrizationList)
    ]
    return torch.stack([kl_divergence(q, Normal(0.0, PRIOR_SIGMA)).sum() for q in posteriors]).sum()
