"""A classifier of points in the plane, each a two-pixel image, for figures that show geometry."""

import torch
from torch import Tensor, nn

CENTRES = torch.tensor([[0.5, 0.3], [0.2, 0.55], [0.75, 0.6], [0.1, 0.1], [0.9, 0.1]])


def sample_points(count: int) -> tuple[Tensor, Tensor]:
    """Points around each class's centre in turn, and their classes."""
    classes = torch.arange(count) % len(CENTRES)
    return CENTRES[classes] + 0.1 * torch.randn(count, 2), classes


def train_classifier(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    samples, classes = sample_points(2000)
    network = nn.Sequential(nn.Flatten(), nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, len(CENTRES)))
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(samples), classes).backward()
        optimizer.step()
    return network.requires_grad_(False)
