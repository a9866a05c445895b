"""Model identity by behaviour: the logits that a model computes on fixed synthetic images."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from topk.core.adapter import Model, compute_logits

RESOLUTIONS = (2, 6, 20, 1000)  # Of the random patterns, before they are resized to the input size.
TOLERANCE = 5e-3  # Relative to the largest logit. It covers TF32 rounding on another device.


def compute_fingerprint(
    model: Model, shape: Sequence[int], device: torch.device | str = "cpu", seed: int = 0
) -> Tensor:
    """Return the model's logits on fixed images of `shape` (C x H x W), as a CPU tensor.

    `device` is where a model that is a plain function expects its input. `seed` decides a
    stochastic model's draws.
    """
    generator = torch.Generator().manual_seed(0)
    patterns = [
        torch.rand(1, shape[0], *(min(size, side) for side in shape[1:]), generator=generator)
        for size in RESOLUTIONS
    ]
    images = torch.cat([F.interpolate(p, tuple(shape[1:]), mode="bilinear") for p in patterns])
    logits = compute_logits(model, (255 * images).byte().to(device), seed=seed)
    return logits.nan_to_num(0.0, 0.0, 0.0).cpu()


def match_fingerprints(first: Tensor, second: Tensor) -> bool:
    """Return whether two fingerprints come from the same model, up to rounding."""
    if first.shape != second.shape:
        return False
    # A class that a constant such as -1e4 disables must not set the scale.
    scale = first.abs().clamp(max=10 * float(first.amax(1).abs().max())).max()
    return torch.allclose(first, second, rtol=0, atol=TOLERANCE * float(scale))
