"""A universal perturbation and its metadata: applying, evaluating, saving and loading it."""

from dataclasses import dataclass, replace
from math import inf
from os import PathLike

import torch
from torch import Tensor

from topk.core import loop, validation
from topk.core.adapter import Model, ModelAdapter
from topk.core.criteria import Criterion, LabelOutOfTopK
from topk.core.geometry import compute_norm, eps_to_levels, project, to_unit_range
from topk.core.result import Result
from topk.io import container

EPS_TOLERANCE = 1e-5  # Relative. Covers the rounding of float32 values that lie on the budget.
LEVEL_TOLERANCE = 1e-3  # A value this close to a whole 8-bit level counts as that level.


@dataclass(frozen=True, eq=False)
class Perturbation:
    """What `universal`, `kuap` or `uap` returned, with the metadata that a saved file keeps.

    Attributes:
        values: C x H x W, in [0, 1] units.
        model: The name of the model that it was fitted on.
        k: The k that it was fitted for.
        eps: Its largest norm.
        norm: `float("inf")` or 2.
    """

    values: Tensor
    model: str
    k: int
    eps: float = 10 / 255
    norm: float = inf

    def __post_init__(self) -> None:
        validation.check_count("k", self.k)
        validation.check_norm(self.norm)
        validation.check_eps(self.eps, self.norm)
        if not isinstance(self.model, str):
            raise ValueError(f"model must be a name, not {type(self.model).__name__}")
        values = self.values
        if not isinstance(values, Tensor) or values.ndim != 3 or not values.is_floating_point():
            raise ValueError("a perturbation must be a float tensor of shape C x H x W")
        magnitude = float(compute_norm(values[None].double(), self.norm))
        if not magnitude <= self.eps * (1 + EPS_TOLERANCE):
            raise ValueError(
                f"the perturbation's L{self.norm:g} norm is {magnitude:.6g}, not within "
                f"eps={self.eps:.6g}: give the eps and norm that it was fitted with"
            )

    def apply(self, images: Tensor) -> Tensor:
        """N x C x H x W images with the perturbation added and clipped, in their own dtype."""
        validation.check_images(images)
        if images.shape[1:] != self.values.shape:
            raise ValueError(
                f"the perturbation has size {_format_shape(self.values.shape)} but the images have "
                f"{_format_shape(images.shape[1:])}: resize and crop them as for {self.model}"
            )
        values = self.values.to(images.device, torch.float64)
        if compute_norm(values[None], self.norm) > self.eps:  # By at most EPS_TOLERANCE.
            values = project(values, self.eps, self.norm)
        if images.dtype == torch.uint8:
            levels = quantize_perturbation(values.detach(), self.eps, self.norm)
            return (images + levels.clamp(-255, 255).short()).clamp(0, 255).byte()
        perturbed = (images + values).clamp(0, 1).to(images.dtype)
        # Where rounding to the dtype moved a value too far, take the next value towards the image.
        clean, rounded = images.detach(), perturbed.detach()
        is_excessive = (rounded.double() - clean).abs() > values.abs()
        return perturbed + is_excessive * (rounded.nextafter(clean) - rounded)

    def evaluate(
        self,
        model: Model,
        images: Tensor,
        *,
        batch_size: int | None = None,
        progress: loop.Progress = False,
    ) -> Result:
        """Return the `Result` of `apply`, with the model's clean top-1 classes as labels."""
        attack = _PrecomputedAttack(LabelOutOfTopK(self.k), self.norm, self.apply(images).detach())
        return loop.run_attack(
            attack, model, images, None, gradients=False, batch_size=batch_size, progress=progress
        )

    def save(self, path: str | PathLike) -> None:
        """Write a safetensors file, which `load_perturbation` reads."""
        metadata = {"model": self.model, "k": int(self.k), "eps": float(self.eps)}
        tensors = {"perturbation": self.values.float()}
        container.save_tensors(path, "perturbation", tensors, metadata | {"norm": f"{self.norm:g}"})


def quantize_perturbation(values: Tensor, eps: float, norm: float) -> Tensor:
    """Return `values` as whole 8-bit levels, within `eps`."""
    if (max_level := eps_to_levels(eps)) < 1:
        raise ValueError(f"eps={eps:.6g} is less than one 8-bit level (1/255): use float images")
    if norm == inf:
        return (255 * values).round().clamp(-max_level, max_level)
    # Rounding to the nearest level would erase a small L2 perturbation, and could take a large one
    # past eps. So round down, then round up the values that gain most, until the component along
    # `values` is restored or the norm reaches eps.
    magnitudes = (255 * values).abs().flatten()
    levels = (magnitudes + LEVEL_TOLERANCE).floor()
    if levels.norm() > 255 * eps:
        levels = magnitudes.floor()
    costs = 2 * levels + 1  # The growth of the squared norm.
    order = (magnitudes / costs).argsort(descending=True, stable=True)
    order = order[(magnitudes - levels)[order] > LEVEL_TOLERANCE]
    is_affordable = costs[order].cumsum(0) <= (255 * eps) ** 2 - levels.square().sum()
    is_needed = magnitudes[order].cumsum(0) <= magnitudes @ (magnitudes - levels)
    levels[order[is_affordable & is_needed]] += 1
    return levels.view(values.shape) * values.sign()


def generate_random_signs(
    shape: torch.Size, eps: float, norm: float = inf, seed: int = 0
) -> Tensor:
    """Return the control for a universal perturbation: noise of the same norm."""
    signs = 2 * torch.randint(2, shape, generator=torch.Generator().manual_seed(seed)) - 1
    return signs * eps_to_levels(eps) / 255 if norm == inf else project(signs * eps, eps, norm)


def load_perturbation(path: str | PathLike) -> Perturbation:
    """Read a file that `Perturbation.save` or `topk universal` wrote.

    Args:
        path: The safetensors file.

    Returns:
        The `Perturbation`, with its values on the CPU.
    """
    tensors, metadata = container.load_tensors(path, "perturbation")
    metadata["norm"] = float(metadata["norm"])
    return Perturbation(tensors["perturbation"], **metadata)


@dataclass(frozen=True)
class _PrecomputedAttack:
    """An attack that returns adversarial images computed in advance."""

    criterion: Criterion
    norm: float
    images: Tensor
    is_minimal = False

    def initialize(self, task: loop.Task) -> loop.Task:
        return task

    def take_step(self, adapter: ModelAdapter, state: loop.Task) -> tuple[loop.Task, Tensor]:
        images = to_unit_range(self.images[state.index.to(self.images.device)]).flatten(1)
        is_done = torch.ones_like(state.best, dtype=torch.bool)
        return replace(state, adversarial=images.to(state.clean.device)), is_done


def _format_shape(shape: torch.Size) -> str:
    return " x ".join(map(str, shape))
