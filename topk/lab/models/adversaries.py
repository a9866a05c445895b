"""The attacks inside adversarial training. `loss` maps a batch of images to its mean loss."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from topk.core.geometry import compute_norm, safe_divide

Loss = Callable[[Tensor], Tensor]

SMOOTHNESS_WEIGHT = 0.05  # Of the flow's total variation in StAdv's loss.


def run_pgd(batch: Tensor, loss: Loss, eps: float, steps: int, norm: float) -> Tensor:
    """PGD from a random start (Madry et al., 2018); with one step, that of Wong et al. (2020)."""

    def project_to_ball(delta: Tensor) -> Tensor:
        return delta.renorm(2, 0, eps) if norm == 2 else delta.clamp(-eps, eps)

    delta = project_to_ball(torch.empty_like(batch).uniform_(-eps, eps))
    for _ in range(steps):
        (g,) = torch.autograd.grad(loss(batch + delta.requires_grad_()), delta)
        ascent = safe_divide(g, compute_norm(g, 2).view(-1, 1, 1, 1)) if norm == 2 else g.sign()
        delta = project_to_ball(delta.detach() + min(1.25, 2.5 / steps) * eps * ascent)
        delta = (batch + delta).clamp(0, 1) - batch
    return batch + delta


def run_stadv(batch: Tensor, loss: Loss, eps: float, steps: int) -> Tensor:
    """StAdv (Xiao et al., 2018): a smooth flow, within `eps` in `grid_sample`'s units."""
    identity = torch.eye(2, 3, device=batch.device).expand(len(batch), 2, 3)
    grid = F.affine_grid(identity, list(batch.shape), align_corners=False)

    def warp_batch(flow: Tensor) -> Tensor:
        return F.grid_sample(batch, grid + flow, align_corners=False)

    flow = torch.zeros_like(grid)
    for _ in range(steps):
        differences = (flow.requires_grad_().diff(dim=axis).square().sum(3) for axis in (1, 2))
        variation = sum((each + 1e-10).sqrt().sum() for each in differences) / len(batch)
        (g,) = torch.autograd.grad(loss(warp_batch(flow)) - SMOOTHNESS_WEIGHT * variation, flow)
        flow = (flow.detach() + 1.5 * eps / steps * g.sign()).clamp(-eps, eps)
    return warp_batch(flow)
