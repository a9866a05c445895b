"""The attacks that the top-k paper compares with: foolbox's where it has them, ours otherwise.

Each takes a differentiable classifier, float images and labels, and returns the attacked images.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from topk.core.geometry import compute_norm
from topk.core.ranking import compute_logit_differences

Classifier = Callable[[Tensor], Tensor]


def run_foolbox_attack(
    class_name: str,
    model: Any,
    images: Tensor,
    labels: Tensor,
    eps: float | None = None,
    **options: Any,
) -> Tensor:
    """Run `foolbox.attacks.<class_name>(**options)`, with the budget `eps` if it takes one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # foolbox imports old SciPy names.
        import foolbox

    wrapped = foolbox.PyTorchModel(
        _CallableModule(model).eval(), bounds=(0, 1), device=images.device
    )
    budget = {} if eps is None else {"epsilon": eps}
    return getattr(foolbox.attacks, class_name)(**options).run(wrapped, images, labels, **budget)


class _CallableModule(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.forward = model


def run_fgsm(
    model: Classifier, images: Tensor, labels: Tensor, k: int, norm: float, *, eps: float
) -> Tensor:
    """One signed gradient step on the cross-entropy (Goodfellow et al., 2015)."""
    # In float32 the softmax of a confident model rounds to 1, which distorts the gradient.
    return run_foolbox_attack("FGSM", lambda batch: model(batch).double(), images, labels, eps)


def run_deepfool(
    model: Classifier, images: Tensor, labels: Tensor, k: int, norm: float, **options: Any
) -> Tensor:
    """Steps to the nearest of ten linearised boundaries (Moosavi-Dezfooli et al., 2016)."""
    name = "L2DeepFoolAttack" if norm == 2 else "LinfDeepFoolAttack"
    return run_foolbox_attack(name, model, images, labels, **options)


def run_topk_pgd(
    model: Classifier,
    images: Tensor,
    labels: Tensor,
    k: int,
    norm: float,
    *,
    eps: float,
    steps: int = 10,
) -> Tensor:
    """L-infinity PGD that maximizes the k largest logit differences, each clipped at 1."""
    iterate = (images + torch.empty_like(images).uniform_(-eps, eps)).clamp(0, 1)
    for _ in range(steps):
        iterate.requires_grad_()
        differences = compute_logit_differences(model(iterate), labels).topk(k).values
        (gradient,) = torch.autograd.grad(differences.clamp(max=1).sum(), iterate)
        iterate = iterate.detach() + 2.5 * eps / steps * gradient.sign()
        iterate = iterate.clamp(images - eps, images + eps).clamp(0, 1)
    return iterate


def run_topk_cw(
    model: Classifier,
    images: Tensor,
    labels: Tensor,
    k: int,
    norm: float,
    margins: Tensor,
    *,
    learning_rate: float,
    initial_weight: float = 0.1,
    steps: int = 100,
    rounds: int = 9,
) -> Tensor:
    """Carlini and Wagner's L2 attack with a hinge loss on each of the k largest logit differences.

    Adam runs in tanh space, and each round bisects the hinge's weight, as in the original.
    A success needs a k-th logit difference above `margins`.
    """
    clean_tanh = torch.atanh((2 * images - 1) * (1 - 1e-6))
    adversarial, best_distance = images.clone(), torch.full_like(margins, torch.inf)
    weight = torch.full_like(best_distance, initial_weight)
    low, high = torch.zeros_like(weight), torch.full_like(weight, torch.inf)
    for _ in range(rounds):
        modifier = torch.zeros_like(images, requires_grad=True)
        optimizer = torch.optim.Adam([modifier], learning_rate)
        found = torch.zeros_like(weight, dtype=torch.bool)
        for _ in range(steps):
            iterate = (torch.tanh(clean_tanh + modifier) + 1) / 2
            violation = (
                margins[:, None] - compute_logit_differences(model(iterate), labels).topk(k).values
            )
            distance = compute_norm(iterate - images, 2)
            loss = distance.square() + weight * violation.relu().sum(1)
            (modifier.grad,) = torch.autograd.grad(loss.sum(), modifier)
            optimizer.step()

            is_adversarial = violation[:, -1] < 0
            improved = is_adversarial & (distance < best_distance)
            adversarial[improved], best_distance[improved] = (
                iterate.detach()[improved],
                distance.detach()[improved],
            )
            found |= is_adversarial
        low, high = torch.where(found, low, weight), torch.where(found, weight, high)
        weight = torch.where(high.isinf(), 10 * weight, (low + high) / 2)
    return adversarial
