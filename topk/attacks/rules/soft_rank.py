"""The step rule for one label: class weights that select the k competing classes gradually.

All constants are ratios, so none depends on the logit scale, the image size or the class count.
A pair gives the values at the start and at the end of the schedule.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from topk.attacks import class_weights
from topk.attacks.rules.base import (
    MAX_REFINEMENT_STEPS,
    ROUNDING_REDUCTION,
    Observation,
    Schedule,
    State,
    StepRule,
)
from topk.core import geometry, loop
from topk.core.batching import Rows
from topk.core.geometry import dot, safe_divide, zero_at_bounds
from topk.core.ranking import compute_logit_differences, scatter_class_weights

DEFAULT_STEPS = 42
FIRST_STEP = 0.65  # The fraction of the way to the clean image's linearized boundary.
SHRINKAGE = 0.93  # The fraction of the L2 perturbation that a step drops at first.
SHRINKAGE_LOSS = 0.8  # The fraction of a logit difference's gain that shrinking undoes.
MIN_ALIGNMENT = 0.2  # The shrinkage scales with the root of the cosine to the gradient.
MOMENTUM = {2: (0.55, 0.45), math.inf: (0.2, 0.6)}  # The fraction of the last move to repeat.
OVERSHOOT = {2: (0.8, 0.55), math.inf: (1.3, 0.3)}  # A network gains less than its linearization.
SOFT_FRACTION = 0.86  # Of the steps, with soft class weights. The rest use water filling.
MIN_STEP_RATIO = 0.008  # The step size decays to this fraction of the first, until the final steps.
FINAL_STEPS = 2  # They have no momentum and no shrinkage, to settle on the boundary.
WARMUP_STEPS = 6  # In these every image is far from the boundary, so none is damped.
LAG_THRESHOLD = 0.23  # An image this fraction of its clean logit difference short is damped.
DAMPING, RECOVERY, MIN_DAMPING = 0.6, 1.2, 0.1  # The step size's factors, and their least product.
CONVERGENCE_TOLERANCE = 0.005  # An image is finished when its linearization offers no more.
EXTRA_STEP_GROWTH, MAX_GROWTH_STEPS = 1.5, 15  # Of the target's excess, after the schedule.
# An L-infinity perturbation is a pattern with values in [-1, 1], times an amplitude.
PATTERN_RATE, PATTERN_DECAY = 2.0, 0.2  # The pattern's first step size, and its weight decay.
EXTRA_PATTERN_RATE = 0.003  # The step size after the schedule, relative to the first.
PATTERN_LIMIT = 1.4  # How far a value of the pattern may go before it is clipped to 1.
AMPLITUDE_TRUST_REGION = 0.18  # The most that a step may change the amplitude.
REFINEMENT_GROWTH, LATE_GROWTH = 1.002, 1.03  # Its least growth in refinement steps, and after.
ROUNDING_GROWTH = 1.49 / 255  # An amplitude this much larger rounds one level higher.


@dataclass
class _Memory(Rows):
    damping: Tensor  # Below 1 where the model curves too much for full steps.
    move: Tensor  # The last change of the iterate in L2, or of `pattern` in L-infinity.
    pattern: Tensor  # L-infinity: the perturbation over its amplitude, before clipping to 1.


class SoftRankRule(StepRule):
    def initialize_memory(self, task: loop.Task) -> _Memory:
        pattern = torch.zeros_like(task.clean[:, :1] if self.norm == 2 else task.clean)
        return _Memory(torch.ones_like(task.margin), torch.zeros_like(task.clean), pattern)

    def update(
        self, state: State, observation: Observation, schedule: Schedule
    ) -> tuple[State, Tensor]:
        k, labels, margin = self.criterion.k, state.classes, self.criterion.margin
        differences, competitors = class_weights.find_candidates(observation.logits, labels, k)
        clean = compute_logit_differences(state.clean_logits, labels).gather(1, competitors[:, :k])
        is_lagging = differences[:, k - 1] - margin < LAG_THRESHOLD * (clean.mean(1) - margin)
        factor = torch.where(is_lagging & (state.step > WARMUP_STEPS), DAMPING, RECOVERY)
        damping = (state.memory.damping * factor).clamp(MIN_DAMPING, 1)
        state = replace(state, memory=replace(state.memory, damping=damping))
        is_searching = state.step < self.steps - FINAL_STEPS
        step_scale = damping * (schedule.decay + MIN_STEP_RATIO * is_searching)

        weights, shortfall = self._weigh_classes(state, differences, clean, schedule, step_scale)
        gradient = observation.backpropagate(
            scatter_class_weights(observation.logits, labels, competitors, weights)
        )
        # To first order, a perturbation succeeds once its product with the gradient is `level`.
        product, slope = (
            dot(gradient, observation.perturbation),
            geometry.compute_dual_norm(gradient, self.norm),
        )
        level = product + shortfall
        goal = level + schedule.interpolate(*OVERSHOOT[self.norm]) * damping * shortfall.relu()
        goal = torch.where((state.step == 0) & is_searching, FIRST_STEP * level, goal)
        momentum = schedule.interpolate(*MOMENTUM[self.norm]) * (is_searching & (state.step > 1))
        if self.norm == 2:
            alignment = safe_divide(product, slope * observation.distance).clamp(min=MIN_ALIGNMENT)
            shrinkage = SHRINKAGE * step_scale * alignment.sqrt()
            start = torch.lerp(state.iterate, state.clean, shrinkage[:, None])
            start.addcmul_(state.memory.move, momentum[:, None]).clamp_(0, 1)
            direction = zero_at_bounds(gradient, start)
            size = self.solve_step(state, start, direction, gradient, goal)
            iterate = start.addcmul_(direction, size[:, None]).clamp_(0, 1)
            memory = replace(state.memory, move=iterate - state.iterate)
            state = replace(state, iterate=iterate, memory=memory)
        else:
            state = self._turn_pattern(state, gradient, momentum, step_scale, schedule)
            state = self._scale_pattern(state, gradient, goal, observation.distance, schedule)

        gap = (observation.distance - safe_divide(level, slope)).abs() + (
            observation.distance - state.best
        ).abs()
        is_converged = gap <= CONVERGENCE_TOLERANCE * observation.distance
        is_converged &= schedule.progress >= class_weights.SELECTION_FRACTION
        return state, is_converged | (slope == 0)

    def _weigh_classes(
        self,
        state: State,
        differences: Tensor,
        clean: Tensor,
        schedule: Schedule,
        step_scale: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return a weight for each candidate, and their weighted distance from the target."""
        k = self.criterion.k
        growth = EXTRA_STEP_GROWTH ** schedule.extra_steps.clamp(max=MAX_GROWTH_STEPS)
        shortfalls = self.compute_target(state, growth)[:, None] - differences[:, :k]
        gains = (differences[:, :k] - clean).relu()
        hard = class_weights.water_fill(
            shortfalls + SHRINKAGE_LOSS * SHRINKAGE * step_scale[:, None] * gains
        )
        scale = (clean - self.criterion.margin).abs().mean(1)
        soft = class_weights.weigh_softly(differences, k, schedule.progress, scale)
        is_soft = schedule.progress < SOFT_FRACTION
        weights = torch.where(is_soft[:, None], soft, F.pad(hard, (0, soft.shape[1] - k)))
        return weights, torch.where(is_soft, shortfalls[:, -1], dot(hard, shortfalls))

    def _turn_pattern(
        self,
        state: State,
        gradient: Tensor,
        momentum: Tensor,
        step_scale: Tensor,
        schedule: Schedule,
    ) -> State:
        move = gradient.abs().sqrt_()  # Halfway to a signed step.
        move.mul_(move.mean(1, keepdim=True).reciprocal_().nan_to_num_(0, 0)).copysign_(gradient)
        move.addcmul_(state.memory.move, momentum[:, None])
        # Refinement steps can still turn the pattern. After them, only a larger amplitude helps.
        growth = EXTRA_STEP_GROWTH ** schedule.extra_steps.clamp(max=MAX_REFINEMENT_STEPS)
        rate = PATTERN_RATE * (step_scale + EXTRA_PATTERN_RATE * growth)
        pattern = state.memory.pattern * (1 - PATTERN_DECAY * step_scale[:, None])
        pattern.addcmul_(move, rate[:, None]).clamp_(-PATTERN_LIMIT, PATTERN_LIMIT)
        return replace(state, memory=replace(state.memory, move=move, pattern=pattern))

    def _scale_pattern(
        self, state: State, gradient: Tensor, goal: Tensor, distance: Tensor, schedule: Schedule
    ) -> State:
        direction = state.memory.pattern.clamp(-1, 1)
        free_direction = zero_at_bounds(direction, state.clean)
        amplitude = geometry.solve_step_size(
            state.clean, free_direction, gradient, goal, self.dtype
        )
        # A pattern that disagrees with the gradient would ask for an unbounded amplitude.
        growth = torch.where(
            schedule.extra_steps > MAX_REFINEMENT_STEPS, LATE_GROWTH, REFINEMENT_GROWTH
        )
        low = torch.where(schedule.extra_steps > 0, growth, 1 - AMPLITUDE_TRUST_REGION) * distance
        high = (1 + AMPLITUDE_TRUST_REGION) * distance
        high += ROUNDING_GROWTH * geometry.is_low_precision(self.dtype)
        amplitude = torch.where(distance > 0, amplitude.clamp(low, high), amplitude)
        if self.dtype == torch.uint8:  # Only a whole level less would be an improvement.
            amplitude = torch.minimum(amplitude, state.best - ROUNDING_REDUCTION)
        return replace(
            state, iterate=direction.mul_(amplitude[:, None]).add_(state.clean).clamp_(0, 1)
        )
