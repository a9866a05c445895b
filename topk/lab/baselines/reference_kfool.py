"""Reference implementation of the paper's Algorithm 1: test oracle and benchmark baseline.

It shares no code with `topk.kfool`, and its variables are the paper's symbols.
"""

import torch
from torch import Tensor

from topk.core.adapter import Model


def run_reference_kfool(
    model: Model, x: Tensor, label: int, k: int, norm: float, steps: int = 100
) -> Tensor:
    """Attack one C x H x W image."""
    r = torch.zeros_like(x)
    for _ in range(steps):
        iterate = (x + 1.02 * r).clamp(0, 1).requires_grad_()
        logits = model(iterate[None])[0]
        p = logits.argsort(descending=True).tolist()
        if label not in p[:k]:
            break
        w_b, f_b = torch.zeros_like(x), 0.0
        for i in p[: k + 1]:
            if i != label:
                f = logits[i] - logits[label]
                (w,) = torch.autograd.grad(f, iterate, retain_graph=True)
                w_b += w / w.norm()
                f_b += f.detach() / w.norm()
        if norm == 2:
            r += (abs(f_b) / w_b.norm() + 1e-4) * w_b / w_b.norm()
        else:
            r += (abs(f_b) / w_b.abs().sum() + 1e-4) * w_b.sign()
    return (x + 1.02 * r).clamp(0, 1)
