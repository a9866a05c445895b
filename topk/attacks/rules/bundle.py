"""A bundle of cutting planes: recent linear constraints on the logits, with their gradients.

One gradient a step describes one constraint. Combining it with the last few keeps a step from
undoing them, which is what makes a single direction oscillate between conflicting constraints.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from topk.core.batching import Rows
from topk.core.geometry import dot

BUNDLE_SIZE = 8
REGULARIZATION = 0.3  # Added to the Gram matrix's unit diagonal; it bounds the multipliers.
SOLVER_STEPS = 40


@dataclass
class Bundle(Rows):
    """Constraints `weights` @ logits >= `levels`, newest first, and their gradients."""

    weights: Tensor  # N x size x classes
    levels: Tensor  # N x size
    gradients: Tensor  # N x size x values

    @classmethod
    def create_empty(cls, logits: Tensor, images: Tensor) -> Self:
        shapes = (logits.shape[1:], (), images.shape[1:])
        return cls(*(images.new_zeros(len(images), BUNDLE_SIZE, *shape) for shape in shapes))

    def add(self, weights: Tensor, level: Tensor, gradient: Tensor) -> Self:
        """Return the bundle with this constraint in place of its oldest one."""
        pairs = zip((weights, level, gradient), self.flatten(), strict=True)
        return type(self)(*(torch.cat([new[:, None], old[:, :-1]], 1) for new, old in pairs))

    def aggregate(
        self, logits: Tensor, displacement: Tensor, precondition: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the gradient and shortfall of one constraint that stands for all of them.

        It is their sum, weighted by the multipliers of the shortest step that meets them all after
        the image has moved by `displacement`. `precondition` maps gradients to directions.
        """
        shortfalls = self.levels - dot(self.weights, logits[:, None])
        remaining = shortfalls - (displacement[:, None] @ self.gradients.mT)[:, 0]
        gram = self.gradients @ precondition(self.gradients).mT
        scale = gram.diagonal(dim1=1, dim2=2).rsqrt().nan_to_num(0.0, 0.0, 0.0)
        multipliers = scale * _solve_nonnegative(
            scale[..., None] * gram * scale[:, None], scale * remaining
        )
        return (multipliers[:, None] @ self.gradients)[:, 0], dot(multipliers, shortfalls)


def _solve_nonnegative(gram: Tensor, right: Tensor) -> Tensor:
    """Minimize x @ gram @ x / 2 - x @ right over x >= 0, by accelerated projected gradient."""
    identity = torch.eye(gram.shape[1], device=gram.device)
    gram = gram + REGULARIZATION * identity
    rate = 1 / gram.abs().sum(2, keepdim=True)
    update, offset = identity - rate * gram, rate * right[..., None]
    solution = extrapolated = torch.zeros_like(offset)
    for step in range(SOLVER_STEPS):
        previous, solution = solution, torch.baddbmm(offset, update, extrapolated).relu_()
        extrapolated = torch.lerp(previous, solution, 1 + step / (step + 3))
    return solution[..., 0]
