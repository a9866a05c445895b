"""min_norm: shrink the perturbation, then project it back onto the criterion's boundary."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from topk.attacks.rules import projection, soft_rank
from topk.attacks.rules.base import MAX_REFINEMENT_STEPS, Observation, Schedule, State, StepRule
from topk.core import geometry, loop
from topk.core.adapter import Model, ModelAdapter
from topk.core.criteria import Criterion, LabelOutOfTopK, create_criterion
from topk.core.result import Result
from topk.core.validation import check_count

MAX_EXTRA_STEPS = 40  # Steps after the schedule for an image that has no success yet.
ONE_LEVEL = 1.2 / 255  # An 8-bit distance below this is the smallest possible.


def min_norm(
    model: Model,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    k: int,
    norm: float = 2,
    targets: Tensor | None = None,
    ordered: bool = False,
    margin: float = 0.0,
    mask: Tensor | None = None,
    steps: int | None = None,
    draws: int = 5,
    seed: int = 0,
    batch_size: int | None = None,
    progress: loop.Progress = False,
) -> Result:
    """Find the smallest perturbation that pushes labels out of the top k, or targets into it.

    A step costs one forward and one backward pass, whatever k is. The method builds on DeepFool,
    SuperDeepFool, DDN and FMN; the book derives it. uint8 images are optimized on the 8-bit grid,
    so their successes survive a PNG.

    Args:
        model: A module or callable from float images in [0, 1] to logits, or to an object with
            `.logits`.
        images: N x C x H x W, float in [0, 1] or uint8.
        labels: The classes to push out, as N indices or as N x classes booleans; by default the
            model's own top-1.
        k: The labels must end behind at least this many classes.
        norm: 2 or `float("inf")`.
        targets: N x m class indices with m <= k, all of which must enter the top k.
        ordered: Whether the targets must be the first m classes, in their order.
        margin: The logit difference by which the criterion must hold.
        mask: True where a value may change; anything that broadcasts to `images`.
        steps: The length of the schedule: by default 42 for one label, and otherwise 60, or 6 for
            each ordered target if that is more. An image that has no success takes up to 40 more.
            With targets or label sets, one that fails verification repeats the second half.
        draws: For a stochastic model, the draws behind each gradient.
        seed: For a stochastic model, decides the draws.
        batch_size: Images attacked at once; by default chosen for the device. Halved if memory runs
            out.
        progress: True for a progress bar, or a function to call with each count of finished images.

    Returns:
        A `Result`.
    """
    criterion = create_criterion(k, labels, targets, ordered, margin)
    rule: type[StepRule] = projection.ProjectionRule
    target_count = torch.as_tensor(targets).shape[-1:].numel() if ordered else 0
    default_steps = max(projection.DEFAULT_STEPS, projection.STEPS_PER_TARGET * target_count)
    if isinstance(criterion, LabelOutOfTopK):
        rule, default_steps = soft_rank.SoftRankRule, soft_rank.DEFAULT_STEPS
    steps = default_steps if steps is None else steps
    check_count("steps", steps)
    dtype = getattr(images, "dtype", torch.float32)
    return loop.run_attack(
        _MinNorm(criterion, norm, rule(criterion, norm, int(steps), dtype), mask is not None),
        model,
        images,
        labels,
        targets=targets,
        mask=mask,
        draws=draws,
        seed=seed,
        batch_size=batch_size,
        progress=progress,
    )


@dataclass(frozen=True)
class _MinNorm:
    criterion: Criterion
    norm: float
    rule: StepRule
    has_mask: bool
    is_minimal = True

    def initialize(self, task: loop.Task) -> State:
        memory = self.rule.initialize_memory(task)
        return State(**vars(task), iterate=task.clean, memory=memory)

    def take_step(self, adapter: ModelAdapter, state: State) -> tuple[State, Tensor]:
        state = self.rule.rewind_schedule(state)
        point, dtype = state.iterate, self.rule.dtype
        if geometry.is_low_precision(dtype):
            point = geometry.quantize(point, dtype)
        perturbation = point - state.clean
        distance = geometry.compute_norm(perturbation, self.norm)
        logits, backpropagate = adapter.linearize(point)

        difference = self.criterion.compute_difference(logits, state.classes)
        is_better = (difference > state.margin) & (distance < state.best)
        best = torch.where(is_better, distance, state.best)
        adversarial = geometry.select_rows(is_better | best.isinf(), point, state.adversarial)
        state = replace(state, adversarial=adversarial, best=best)
        schedule = Schedule.create(state.step, self.rule.steps)
        # After the schedule a step only adds, so it soon cannot improve on a success.
        is_refined = best.isfinite() & (schedule.extra_steps >= MAX_REFINEMENT_STEPS)
        is_done = (schedule.progress == 1) & ((distance >= best) | is_refined)
        is_done |= schedule.extra_steps >= MAX_EXTRA_STEPS
        if dtype == torch.uint8:
            is_done |= best < ONE_LEVEL
        if is_done.is_cpu and is_done.all():
            return state, is_done

        def compute_gradient(weights: Tensor) -> Tensor:
            return backpropagate(weights) * state.mask if self.has_mask else backpropagate(weights)

        observation = Observation(logits, perturbation, distance, compute_gradient)
        moved, is_converged = self.rule.update(state, observation, schedule)
        return replace(moved, step=state.step + 1), is_done | is_converged
