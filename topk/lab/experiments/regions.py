"""Baseline masks for the learned ones: at random, and by the gradient's magnitude."""

import zlib

import torch
from torch import Tensor

from topk.attacks.class_weights import weigh_competing_classes
from topk.core.adapter import Model, open_adapter
from topk.core.batching import Batcher, get_default_batch_size


def compute_random_scores(images: Tensor) -> Tensor:
    """Return a uniform score for each value, seeded by its image and not by the batch."""
    seeds = (zlib.crc32(image.tobytes()) for image in images.cpu().numpy())
    generators = (torch.Generator().manual_seed(seed) for seed in seeds)
    scores = [torch.rand(images.shape[1:], generator=generator) for generator in generators]
    return torch.stack(scores).to(images.device)


def compute_saliency_scores(model: Model, images: Tensor, labels: Tensor, k: int) -> Tensor:
    """Return the magnitude of the attack loss's gradient at the clean float `images`."""
    with open_adapter(model, images[:1], seed=0) as adapter:

        def compute_batch(indices: Tensor) -> Tensor:
            logits, backward = adapter.linearize(images[indices].flatten(1))
            margin = logits.new_zeros(len(indices))
            return backward(weigh_competing_classes(logits, labels[indices], k, margin)[1]).abs()

        batcher = Batcher(get_default_batch_size(images.shape, images.device))
        return batcher.map(compute_batch, torch.arange(len(images))).view(images.shape)


def select_highest(scores: Tensor, density: float) -> Tensor:
    """Return the mask of each image's highest `scores`."""
    ranks = scores.flatten(1).argsort(1, descending=True).argsort(1)
    return (ranks < round(density * ranks.shape[1])).view(scores.shape)
