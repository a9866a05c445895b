"""sparse: move the values with the most to gain to their bounds, and minimize their number (L0)."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from topk.attacks.class_weights import compute_cosine_decay, weigh_gradually
from topk.attacks.rules.base import rewind_step
from topk.core import loop, validation
from topk.core.adapter import Model, ModelAdapter
from topk.core.batching import Rows
from topk.core.criteria import Criterion, create_criterion
from topk.core.geometry import compute_budget_bounds, compute_norm, dot, safe_divide, select_rows
from topk.core.ranking import argsort_largest
from topk.core.result import Result

# Step t's gradient has the weight offset / (t + offset) in the running means. A short schedule has
# few gradients to average, so its offset is smaller.
AVERAGING_OFFSET_PER_STEP, MAX_AVERAGING_OFFSET = 0.22, 7.0
# Above LARGE_EPS, one changed value can alter the gradient, so the means cover more steps.
LARGE_EPS, LARGE_EPS_MAX_OFFSET = 0.4, 3.0
HYSTERESIS = 0.08  # The fraction by which the scores of the changed values are raised.
# The fraction by which a step may change the L0 norm, at the start and at the end of the schedule.
INITIAL_TRUST_REGION, FINAL_TRUST_REGION = 0.5, 0.02
MIN_FAILURE_GROWTH = 0.3  # After a failure, the L0 norm grows by this part of the trust region.
INITIAL_GROWTH = (1.3, 2.0)  # The least and the most growth of a step, until the first success.
# The last values add the least, so the search starts with this fraction of the safety margin. A
# success that then fails verification gets all of it, and repeats part of the schedule.
MARGIN_FRACTION = 0.35
TARGET_MARGINS = 1.25  # A step aims at this many times the margin.
MAX_EXTRA_STEPS = 10  # Steps after the schedule for an image that has no success yet.


def sparse(
    model: Model,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    k: int = 1,
    eps: float = 8 / 255,
    mask: Tensor | None = None,
    count: str = "value",
    steps: int = 32,
    draws: int = 5,
    seed: int = 0,
    batch_size: int | None = None,
    progress: loop.Progress = False,
) -> Result:
    """Push each label out of the top k by changing the fewest values, each by at most eps.

    A step costs one forward and one backward pass. Related work: Sparse-PGD, sigma-zero and
    GreedyFool. `Result.changed` is the fraction of values that differ.

    Args:
        model: A module or callable from float images in [0, 1] to logits, or to an object with
            `.logits`.
        images: N x C x H x W, float in [0, 1] or uint8.
        labels: The classes to push out; by default the model's own top-1.
        k: The label must end behind at least this many classes.
        eps: The most that a value may change, in [0, 1] units.
        mask: True where a value may change; anything that broadcasts to `images`.
        count: "value" counts each channel of a pixel on its own; "pixel" counts them as one.
        steps: The length of the schedule.
        draws: For a stochastic model, the draws behind each gradient.
        seed: For a stochastic model, decides the draws.
        batch_size: Images attacked at once; by default chosen for the device. Halved if memory runs
            out.
        progress: True for a progress bar, or a function to call with each count of finished images.

    Returns:
        A `Result`.
    """
    validation.check_images(images)
    validation.check_budget(eps, images.dtype)
    validation.check_count("steps", steps)
    validation.check_single_labels(labels, "sparse")
    if count not in ("value", "pixel"):
        raise ValueError(f'count must be "value" or "pixel", not {count!r}')
    group_size = images.shape[1] if count == "pixel" else 1
    return loop.run_attack(
        _Sparse(create_criterion(k), eps, steps, group_size, images.dtype),
        model,
        images,
        labels,
        mask=mask,
        draws=draws,
        seed=seed,
        batch_size=batch_size,
        progress=progress,
    )


@dataclass
class _GradientMeans(Rows):
    """Each value's running mean gradient, kept apart for the steps without and with its change.

    The gradient at the clean value overstates what a change gains, and the one at the bound
    understates it. The trapezoidal rule averages the two.
    """

    sums: Tensor  # N x 2 x group size x groups.
    weights: Tensor  # N x 2 x 1 x groups.

    def add_gradient(self, gradient: Tensor, is_changed: Tensor, rate: Tensor) -> Self:
        rate = rate[:, None, None, None]
        weights = torch.stack([1 - is_changed, is_changed], 1)[:, :, None].mul_(rate)
        sums = (self.sums * (1 - rate)).addcmul_(gradient.view_as(self.sums[:, :1]), weights)
        return replace(self, sums=sums, weights=weights.addcmul_(self.weights, 1 - rate))

    def combine_means(self) -> Tensor:
        """Average the two means, weighted by the fourth roots of `weights`, which decay."""
        roots = self.weights.sqrt().sqrt_()
        factors = roots / self.weights.clamp(min=1e-30)
        total = (self.sums[:, 0] * factors[:, 0]).addcmul_(self.sums[:, 1], factors[:, 1])
        return total.div_(roots[:, 0] + roots[:, 1]).flatten(1)


@dataclass
class _State(loop.Task):
    low: Tensor
    high: Tensor
    iterate: Tensor
    gradient_means: _GradientMeans  # Of the normalized gradients.
    is_changed: Tensor  # 1 or 0 for each value or pixel; floats are faster on a CPU than booleans.
    l0_norm: Tensor  # The values or pixels that `iterate` changes.
    success_margin: Tensor  # The margin at which `best` was found; infinite before a success.


@dataclass(frozen=True)
class _Sparse:
    criterion: Criterion
    eps: float
    steps: int
    group_size: int  # Channels that count as one.
    dtype: torch.dtype
    norm: float = math.inf
    is_minimal = True

    def initialize(self, task: loop.Task) -> _State:
        low, high = compute_budget_bounds(task.clean, self.eps, task.mask, self.dtype)
        group_count = task.clean.shape[1] // self.group_size
        sums = task.clean.new_zeros(len(task), 2, self.group_size, group_count)
        return _State(
            **vars(replace(task, margin=MARGIN_FRACTION * task.margin)),
            low=low,
            high=high,
            iterate=task.clean,
            gradient_means=_GradientMeans(sums, sums[:, :, :1].clone()),
            is_changed=sums[:, 0, 0].clone(),
            l0_norm=torch.zeros_like(task.best),
            success_margin=task.best,
        )

    def take_step(self, adapter: ModelAdapter, state: _State) -> tuple[_State, Tensor]:
        k, is_raised = self.criterion.k, state.margin > state.success_margin
        state = replace(state, step=rewind_step(state.step, self.steps, is_raised))
        logits, backpropagate = adapter.linearize(state.iterate)
        differences, weights = weigh_gradually(
            logits, state.clean_logits, state.classes, k, state.margin, state.step / self.steps
        )
        is_adversarial = differences[:, -1] > state.margin
        is_better = is_adversarial & (state.l0_norm < state.best)
        best = torch.where(is_better, state.l0_norm, state.best)
        adversarial = select_rows(is_better | best.isinf(), state.iterate, state.adversarial)

        gradient = backpropagate(weights)
        slope = compute_norm(gradient, 1)
        max_offset = LARGE_EPS_MAX_OFFSET if self.eps > LARGE_EPS else MAX_AVERAGING_OFFSET
        offset = min(AVERAGING_OFFSET_PER_STEP * self.steps, max_offset)
        rate = offset / (state.step + offset)
        normalized = safe_divide(gradient, slope[:, None])
        gradient_means = state.gradient_means.add_gradient(normalized, state.is_changed, rate)
        mean_gradient = gradient_means.combine_means()
        bound = state.low.lerp(state.high, mean_gradient.sign().relu_())  # Exact at 0 and 1.
        move = bound - state.clean

        shortfall = TARGET_MARGINS * state.margin - dot(weights, logits.nan_to_num(0.0, 0.0, 0.0))
        # A perturbation succeeds, to first order, once its product with the gradient is `level`.
        level = dot(gradient, state.iterate - state.clean) + shortfall
        min_count, max_count = self._compute_trust_region(state, is_adversarial, best)
        scores = self._sum_groups(mean_gradient * move)
        scores.addcmul_(scores, state.is_changed, value=HYSTERESIS)
        order = argsort_largest(scores, max_count)
        gains = self._sum_groups(gradient * move).gather(1, order).cumsum(1).cummax(1).values
        count = ((gains < level[:, None]).sum(1) + 1).clamp(min_count, max_count)

        positions = torch.arange(order.shape[1], device=order.device)
        is_selected = (positions < count[:, None]) & (scores.gather(1, order) > 0)
        is_changed = torch.zeros_like(state.is_changed).scatter_(1, order, is_selected.float())

        is_done = state.step >= self.steps + MAX_EXTRA_STEPS * best.isinf()
        return replace(
            state,
            adversarial=adversarial,
            best=best,
            success_margin=torch.where(best.isinf(), best, state.margin),
            step=state.step + 1,
            iterate=state.clean.lerp(bound, is_changed.repeat(1, self.group_size)),
            is_changed=is_changed,
            gradient_means=gradient_means,
            l0_norm=is_selected.sum(1).float(),
        ), is_done | (best <= 1) | (slope == 0)

    def _sum_groups(self, values: Tensor) -> Tensor:
        return values.unflatten(1, (self.group_size, -1)).sum(1) if self.group_size > 1 else values

    def _compute_trust_region(
        self, state: _State, is_adversarial: Tensor, best: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the smallest and the largest L0 norm that the next iterate may have.

        A network gains less than its linearization predicts, so a failure must grow.
        """
        decay = compute_cosine_decay(state.step / self.steps)
        trust = FINAL_TRUST_REGION + INITIAL_TRUST_REGION * decay
        min_growth = torch.where(is_adversarial, 1 / (1 + trust), 1 + MIN_FAILURE_GROWTH * trust)
        low = state.l0_norm * torch.where(best.isinf(), INITIAL_GROWTH[0], min_growth)
        high = state.l0_norm * torch.where(best.isinf(), INITIAL_GROWTH[1], 1 + trust) + 1
        group_count = state.clean.shape[1] // self.group_size
        high = torch.where(state.step == 0, group_count, high).clamp(max=group_count)
        high = torch.minimum(high, best - 1).clamp(min=1)  # Only fewer would be an improvement.
        return torch.minimum(low.ceil(), high).long(), high.long()
