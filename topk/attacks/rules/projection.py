"""The step rule for label sets and targets: the class weights are the projection onto a criterion.

All constants are ratios, so none depends on the logit scale, the image size or the class count.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from topk.attacks.class_weights import SELECTION_FRACTION
from topk.attacks.rules.base import (
    ROUNDING_REDUCTION,
    Observation,
    Schedule,
    State,
    StepRule,
    rewind_step,
)
from topk.attacks.rules.bundle import Bundle
from topk.core import loop
from topk.core.batching import Rows
from topk.core.geometry import compute_norm, dot, safe_divide, zero_at_bounds

DEFAULT_STEPS, STEPS_PER_TARGET = 60, 6  # The default is the larger of the two.
REFERENCE_TARGET_COUNT = 5  # With m targets above this, steps scale with 1 / sqrt(m).
FIRST_STEP = 0.5  # The fraction of the way to the clean image's linearized boundary.
SHRINKAGE = 0.25  # The fraction of the perturbation that a step drops at first.
SHRINKAGE_LOSS = 0.5  # The fraction of the logits' change that shrinking undoes.
DECAY_EXPONENT = 1.2  # On the cosine, for the shrinkage and the trust region.
INITIAL_TRUST_REGION = 0.45  # The longest step, relative to the perturbation.
FINAL_TRUST_REGION = 0.03
ORDERED_CARRY = 0.9  # The fraction of the last class weights that is kept, for ordered targets.
UNORDERED_CARRY = 0.6  # Less for other criteria, whose competing classes may still change.
SHORTFALL_EXCESS = 0.002  # Beyond the margin, relative to the clean shortfall.
# A moving target undoes the balance between ordered targets, so it grows only as a last resort.
GROWTH_DELAY = 20  # Steps after the schedule.
TARGET_GROWTH, MAX_TARGET_GROWTH = 1.15, 3.0
SELECTION_NOISE = 0.25  # On the logits that select competing classes, relative to that shortfall.
SELECTION_SAMPLES, NOISE_TABLE_SIZE = 8, 64
# L-infinity: how readily a step changes the amplitude rather than single values. It is larger
# after a step that the trust region cut short, since the amplitude is then too small.
AMPLITUDE_WEIGHT = 0.15
LIMITED_AMPLITUDE_WEIGHT = 0.7
SATURATION = 0.9  # A value above this fraction of the amplitude counts as at the amplitude.


@dataclass
class _Memory(Rows):
    weights: Tensor  # The last class weights, which act as an augmented Lagrangian's multipliers.
    bundle: Bundle
    was_limited: Tensor  # Whether the trust region cut the last step short.
    margin: Tensor  # That of the last step. Verification may raise it.


class ProjectionRule(StepRule):
    def initialize_memory(self, task: loop.Task) -> _Memory:
        logits = task.clean_logits
        _get_noise_table(logits.shape[1], logits.device)  # A step may not copy from the host.
        bundle = Bundle.create_empty(logits, task.clean)
        return _Memory(torch.zeros_like(logits), bundle, task.step < 0, task.margin)

    def rewind_schedule(self, state: State) -> State:
        # A raised margin moves the target, which undoes the balance between ordered targets.
        is_raised = state.margin > state.memory.margin
        return replace(state, step=rewind_step(state.step, self.steps, is_raised))

    def update(
        self, state: State, observation: Observation, schedule: Schedule
    ) -> tuple[State, Tensor]:
        decay, logits = schedule.decay**DECAY_EXPONENT, observation.logits.nan_to_num(0.0, 0.0, 0.0)
        if self.criterion.is_ordered:
            decay = decay * min(1, REFERENCE_TARGET_COUNT / state.classes.shape[1]) ** 0.5
        carry = ORDERED_CARRY if self.criterion.is_ordered else UNORDERED_CARRY
        change = (observation.logits - state.clean_logits).nan_to_num(0.0, 0.0, 0.0)
        offset = SHRINKAGE_LOSS * SHRINKAGE * decay[:, None] * change + carry * state.memory.weights
        weights = self._project(state, observation.logits, offset, schedule)
        newest = observation.backpropagate(weights)
        bundle = state.memory.bundle.add(weights, dot(weights, logits - offset + weights), newest)

        start = torch.lerp(state.iterate, state.clean, SHRINKAGE * decay[:, None])
        precondition, signs = self._create_preconditioner(state, start, newest)
        gradient, shortfall = bundle.aggregate(logits, start - state.iterate, precondition)
        shortfall = torch.where(state.step == 0, FIRST_STEP * shortfall, shortfall)
        direction = precondition(gradient[:, None])[:, 0]
        goal = dot(gradient, observation.perturbation) + shortfall
        size = self.solve_step(state, start, direction, gradient, goal)
        trust = FINAL_TRUST_REGION + INITIAL_TRUST_REGION * decay
        limit = safe_divide(
            trust * compute_norm(observation.perturbation, 2), compute_norm(direction, 2)
        )
        is_limited = (limit > 0) & (size > limit)
        size = torch.where(is_limited, limit, size)
        iterate = start.addcmul_(direction, size[:, None])
        if self.norm == math.inf:
            iterate = self._clip_to_amplitude(state, iterate, signs)
        memory = _Memory(weights, bundle, is_limited, state.margin)
        is_stalled = (observation.distance == 0) & (compute_norm(newest, math.inf) == 0)
        return replace(state, iterate=iterate.clamp_(0, 1), memory=memory), is_stalled

    def _project(self, state: State, logits: Tensor, offset: Tensor, schedule: Schedule) -> Tensor:
        """Return the change of `logits - offset` that meets the criterion, as class weights."""
        criterion, classes = self.criterion, state.classes
        growth_steps = (schedule.extra_steps - GROWTH_DELAY).relu()
        growth = (TARGET_GROWTH**growth_steps).clamp(max=MAX_TARGET_GROWTH)
        scale = (criterion.margin - criterion.compute_difference(state.clean_logits, classes)).abs()
        target = self.compute_target(state, growth) + SHORTFALL_EXCESS * growth * scale
        if criterion.is_ordered:
            return criterion.project(logits - offset, classes, target)
        # Averaging over noisy rankings lets the classes that respond most take the free positions.
        table = _get_noise_table(logits.shape[1], logits.device)
        samples = torch.arange(SELECTION_SAMPLES, device=logits.device)[:, None]
        noise = table[(samples + SELECTION_SAMPLES * state.step) % NOISE_TABLE_SIZE]
        width = SELECTION_NOISE * scale * (1 - schedule.progress / SELECTION_FRACTION).relu() ** 2
        repeated = [torch.cat([t] * SELECTION_SAMPLES) for t in (logits - offset, classes, target)]
        ranking = (logits + width[:, None] * noise).flatten(0, 1)
        weights = criterion.project(repeated[0], repeated[1], repeated[2], ranking)
        return weights.unflatten(0, (SELECTION_SAMPLES, -1)).mean(0)

    def _create_preconditioner(
        self, state: State, start: Tensor, gradient: Tensor
    ) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """Return a map from N x count x values gradients to directions, and the tied values' signs.

        Values that the box blocks do not move. In L-infinity, values at the amplitude that the
        gradient pushes further are tied: they move together, which changes the amplitude.
        """
        is_free = zero_at_bounds(gradient, start) == gradient
        if self.norm == 2:
            return is_free[:, None].float().mul, gradient
        perturbation, signs = start - state.clean, gradient.sign()
        amplitude = compute_norm(perturbation, math.inf)[:, None]
        signs = signs * (is_free & (perturbation * signs >= SATURATION * amplitude))
        mask = (is_free & (signs == 0))[:, None].float()  # Floats multiply faster than booleans.
        weight = torch.where(state.memory.was_limited, LIMITED_AMPLITUDE_WEIGHT, AMPLITUDE_WEIGHT)
        shared = weight[:, None] * safe_divide(signs, compute_norm(signs, 1)[:, None])

        def precondition(gradients: Tensor) -> Tensor:
            return (gradients * mask).baddbmm_(gradients @ signs[..., None], shared[:, None])

        return precondition, signs

    def _clip_to_amplitude(self, state: State, iterate: Tensor, signs: Tensor) -> Tensor:
        perturbation = iterate - state.clean
        amplitude = (perturbation * signs).amax(1, keepdim=True)
        amplitude = torch.where(amplitude > 0, amplitude, torch.inf)  # No value is tied.
        if self.dtype == torch.uint8:  # Only a whole level less would be an improvement.
            amplitude = torch.minimum(amplitude, state.best[:, None] - ROUNDING_REDUCTION)
        return perturbation.clamp_(-amplitude, amplitude).add_(state.clean)


@cache
def _get_noise_table(class_count: int, device: torch.device) -> Tensor:
    """Return fixed Gaussian rows in antithetic pairs, so that a result depends on no seed."""
    rows = torch.randn(
        NOISE_TABLE_SIZE // 2, class_count, generator=torch.Generator().manual_seed(0)
    )
    return torch.stack([rows, -rows], 1).flatten(0, 1).to(device)
