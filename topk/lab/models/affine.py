"""Affine classifiers, for which the smallest perturbation can be computed exactly."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise, product

import numpy as np
import torch
from scipy.optimize import linprog, nnls
from torch import Tensor

from topk.attacks.min_norm import min_norm

CLASS_COUNT = 10
# name: values in an image, deviation of the log lengths of the class vectors, shared directions
FAMILIES = {
    "independent": (192, 0.0, 0),
    "low-dimensional": (12, 0.0, 0),
    "unequal lengths": (192, 0.5, 0),
    "correlated": (192, 0.2, 4),
}


@dataclass(frozen=True)
class Affine:
    """Logits `bias` at mid-grey. Its optima are exact while they stay inside [0, 1]."""

    weight: Tensor
    bias: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        return (images.flatten(1) - 0.5) @ self.weight.T + self.bias

    def compute_optimum(
        self,
        images: Tensor,
        k: int,
        norm: float = 2,
        *,
        labels: Tensor | None = None,
        targets: Tensor | None = None,
        ordered: bool = False,
        margin: float = 0,
    ) -> Tensor:
        """Return each image's smallest distance under the criterion that `min_norm` would take.

        A criterion is a union of polyhedra, and each is solved as a convex program.
        """
        weight, logits = self.weight.double().numpy(), self(images).double()
        solve = _solve_l2 if norm == 2 else _solve_linf
        labels = logits.argmax(1) if labels is None else labels
        if targets is not None:
            classes = targets.tolist()
        elif labels.ndim == 2:
            classes = [row.nonzero()[:, 0].tolist() for row in labels]
        else:
            classes = labels[:, None].tolist()
        distances = [
            min(
                solve(weight[upper] - weight[lower], row[lower] - row[upper] + margin)
                for upper, lower in (
                    np.array(pairs).T
                    for pairs in _list_polyhedra(own, len(row), k, targets is not None, ordered)
                )
            )
            for row, own in zip(logits.numpy(), classes, strict=True)
        ]
        return torch.tensor(distances, dtype=torch.float32)


def _list_polyhedra(
    classes: Sequence[int], class_count: int, k: int, is_targeted: bool, is_ordered: bool
) -> Iterator[list[tuple[int, int]]]:
    """Yield each way to succeed as pairs of classes, of which the first must exceed the second."""
    others = [index for index in range(class_count) if index not in classes]
    if is_ordered:
        yield [*pairwise(classes), *product(classes[-1:], others)]
    elif is_targeted:
        yield from ([*product(classes, lower)] for lower in combinations(others, class_count - k))
    else:
        yield from ([*product(upper, classes)] for upper in combinations(others, k))


def generate_problem(family: str, count: int, seed: int) -> tuple[Affine, Tensor]:
    """Return a ten-class classifier and `count` images near mid-grey."""
    size, deviation, shared_count = FAMILIES[family]
    generator = torch.Generator().manual_seed(seed)

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    weight = sample_normal(CLASS_COUNT, size) * (deviation * sample_normal(CLASS_COUNT, 1)).exp()
    if shared_count:
        shared = sample_normal(CLASS_COUNT, shared_count) @ sample_normal(shared_count, size)
        weight = 0.4 * weight + shared / 2
    images = 0.5 + 0.05 * sample_normal(count, 3, size // 6, 2)
    return Affine(weight, torch.zeros(CLASS_COUNT)), images


def generate_interior_problem(family: str, count: int, seed: int) -> tuple[Affine, Tensor]:
    """As `generate_problem`, but closer to mid-grey, so that no optimum leaves [0, 1]."""
    model, images = generate_problem(family, count, seed)
    return model, 0.5 + (images - 0.5) / 4


def compare_with_optimum(
    family: str, k: int, norm: float, count: int, seeds: Iterable[int]
) -> tuple[Tensor, Tensor]:
    """Return `min_norm`'s distances and the exact ones, for `count` images of each seed."""
    problems = [generate_interior_problem(family, count, seed) for seed in seeds]
    found = [min_norm(*problem, k=k, norm=norm).distance for problem in problems]
    exact = [model.compute_optimum(images, k, norm) for model, images in problems]
    return torch.cat(found), torch.cat(exact)


def _solve_l2(gradients: np.ndarray, gaps: np.ndarray) -> float:
    """Minimize |r| subject to gradients @ r >= gaps (Lawson and Hanson's reduction to NNLS)."""
    system = np.vstack([gradients.T, gaps])
    goal = np.eye(len(system))[-1]
    residual = system @ nnls(system, goal)[0] - goal
    return float(np.linalg.norm(residual[:-1] / residual[-1]))


def _solve_linf(gradients: np.ndarray, gaps: np.ndarray) -> float:
    """Return 1 / t for the largest t with gradients @ u >= t * gaps and |u| <= 1."""
    if (gaps <= 0).all():
        return 0.0
    size = gradients.shape[1]
    constraints = np.column_stack([-gradients, gaps])
    bounds = [(-1, 1)] * size + [(0, None)]
    return -1 / linprog([0] * size + [-1], constraints, np.zeros(len(gaps)), bounds=bounds).fun
