"""kFool: Algorithm 1 of Tursynbek, Petiushko and Oseledets (WACV 2022)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from topk.core import loop, validation
from topk.core.adapter import Model, ModelAdapter
from topk.core.criteria import Criterion, create_criterion
from topk.core.geometry import compute_dual_norm, compute_norm, quantize, safe_divide
from topk.core.ranking import compute_logit_differences, scatter_class_weights
from topk.core.result import Result

# DeepFool's two ways to cross a decision boundary rather than land on it.
OVERSHOOT = 0.02  # Multiplies the summed perturbation.
DISTANCE_OFFSET = 1e-4  # Added to the length of each step.


def kfool(
    model: Model,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    k: int,
    norm: float = 2,
    steps: int = 100,
    count_leaders: bool = True,
    draws: int = 5,
    seed: int = 0,
    batch_size: int | None = None,
    progress: loop.Progress = False,
) -> Result:
    """Push each label out of the top k by stepping to the bisector of k decision boundaries.

    Algorithm 1 of Tursynbek, Petiushko and Oseledets, "Geometry-Inspired Top-k Adversarial
    Perturbations" (WACV 2022). A step costs one forward and k backward passes, and an image stops
    at its first success. `min_norm` finds smaller perturbations.

    Args:
        model: A module or callable from float images in [0, 1] to logits, or to an object with
            `.logits`.
        images: N x C x H x W, float in [0, 1] or uint8.
        labels: The classes to push out; by default the model's own top-1.
        k: The label must end behind at least this many classes.
        norm: 2 or `float("inf")`.
        steps: The most steps that an image may take.
        count_leaders: Keep classes that already exceed the label in the sum, as the paper does.
        draws: For a stochastic model, the draws behind each gradient.
        seed: For a stochastic model, decides the draws.
        batch_size: Images attacked at once; by default chosen for the device. Halved if memory runs
            out.
        progress: True for a progress bar, or a function to call with each count of finished images.

    Returns:
        A `Result`.
    """
    validation.check_count("steps", steps)
    validation.check_single_labels(labels, "kfool")
    dtype = getattr(images, "dtype", torch.float32)
    return loop.run_attack(
        KFool(create_criterion(k), norm, steps, count_leaders, dtype),
        model,
        images,
        labels,
        draws=draws,
        seed=seed,
        batch_size=batch_size,
        progress=progress,
    )


@dataclass
class _State(loop.Task):
    perturbation: Tensor  # The paper's r, before the overshoot.
    is_stalled: Tensor  # The gradient is zero.


@dataclass(frozen=True)
class KFool:
    criterion: Criterion
    norm: float
    steps: int
    count_leaders: bool
    dtype: torch.dtype
    is_minimal = True

    def initialize(self, task: loop.Task) -> _State:
        zeros = torch.zeros_like(task.clean)
        return _State(**vars(task), perturbation=zeros, is_stalled=task.step < 0)

    def take_step(self, adapter: ModelAdapter, state: _State) -> tuple[_State, Tensor]:
        k, labels = self.criterion.k, state.classes
        point = quantize(state.clean + (1 + OVERSHOOT) * state.perturbation, self.dtype)
        logits, backpropagate = adapter.linearize_many(point, k)
        differences, competitors = compute_logit_differences(logits, labels).topk(k)
        is_done = (differences[:, -1] > state.margin) | (state.step >= self.steps)
        is_done |= state.is_stalled
        if is_done.is_cpu and is_done.sum() * k > (~is_done).sum():
            # A new forward pass for the others is cheaper than k backward passes for these.
            return replace(state, adversarial=point), is_done

        is_counted = ((differences <= state.margin[:, None]) | self.count_leaders).float()
        weights = weigh_each_class(logits, labels, competitors, is_counted)
        normal, offset = torch.zeros_like(point), torch.zeros_like(state.margin)  # w_b and f_b.
        for index, gradient in enumerate(backpropagate(weights)):  # Lines 6-9.
            inverse_length = safe_divide(is_counted[:, index], compute_norm(gradient, 2))
            normal.addcmul_(gradient, inverse_length[:, None])
            offset.addcmul_(differences[:, index] - state.margin, inverse_length)

        # Line 10: Eq. 14 for L2, Eq. 15 for L-infinity.
        slope = compute_dual_norm(normal, self.norm)
        direction = safe_divide(normal, slope[:, None]) if self.norm == 2 else normal.sign()
        distance = (safe_divide(offset.abs(), slope) + DISTANCE_OFFSET) * ~is_done
        perturbation = torch.addcmul(state.perturbation, direction, distance[:, None])
        moved = {"perturbation": perturbation, "is_stalled": slope == 0, "step": state.step + 1}
        return replace(state, adversarial=point, **moved), is_done


def weigh_each_class(
    logits: Tensor, labels: Tensor, competitors: Tensor, weights: Tensor
) -> Tensor:
    """Return count x N x classes weights, each of which selects one logit difference."""
    count = competitors.shape[1]
    columns = (column.T.reshape(-1, 1) for column in (competitors, weights))
    repeated = scatter_class_weights(logits.repeat(count, 1), labels.repeat(count), *columns)
    return repeated.unflatten(0, (count, -1))
