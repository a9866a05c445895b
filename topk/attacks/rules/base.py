"""What the step rules share: the state, the schedule, and the step to a linearized boundary."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from topk.attacks.class_weights import compute_cosine_decay
from topk.core import loop
from topk.core.criteria import Criterion
from topk.core.geometry import dot, solve_step_size

Backpropagate = Callable[[Tensor], Tensor]  # From N x classes weights to the masked gradient.

TARGET_EXCESS = 0.25  # A step aims this fraction of the safety margin beyond the margin.
MAX_REFINEMENT_STEPS = 8  # Steps after the schedule for an image that has a success.
REWIND_PROGRESS = 0.5  # An image whose margin was raised repeats the schedule from here.
ROUNDING_REDUCTION = 0.51 / 255  # An L-infinity amplitude this much smaller rounds a level lower.


def rewind_step(step: Tensor, steps: int, is_raised: Tensor) -> Tensor:
    """Return each image's `step`, moved back to `REWIND_PROGRESS` of `steps` where `is_raised`."""
    return torch.where(is_raised, step.clamp(max=int(REWIND_PROGRESS * steps)), step)


@dataclass
class State(loop.Task):
    iterate: Tensor  # The clean image plus the perturbation, before quantization.
    memory: Any  # The `Rows` that the step rule keeps between steps.


@dataclass(frozen=True)
class Schedule:
    """Each image's position in its schedule."""

    progress: Tensor  # From 0 to 1.
    decay: Tensor  # From 1 to 0, on a cosine.
    extra_steps: Tensor  # Steps after the end.

    @classmethod
    def create(cls, step: Tensor, steps: int) -> Self:
        progress = torch.where(step < steps, step / steps, 1)
        return cls(progress, compute_cosine_decay(progress), (step - steps).relu())

    def interpolate(self, first: float, last: float) -> Tensor:
        return last + (first - last) * self.decay


class Observation(NamedTuple):
    """The quantized iterate, as the model saw it."""

    logits: Tensor
    perturbation: Tensor
    distance: Tensor
    backpropagate: Backpropagate


@dataclass(frozen=True)
class StepRule:
    criterion: Criterion
    norm: float
    steps: int
    dtype: torch.dtype

    def initialize_memory(self, task: loop.Task) -> Any:
        raise NotImplementedError

    def rewind_schedule(self, state: State) -> State:
        """Return `state` with the step at which an image whose margin was raised continues."""
        return state

    def update(
        self, state: State, observation: Observation, schedule: Schedule
    ) -> tuple[State, Tensor]:
        """Return the state with its next iterate, and which images have nothing left to gain."""
        raise NotImplementedError

    def compute_target(self, state: State, growth: Tensor) -> Tensor:
        """Return the logit difference that a step aims at."""
        return state.margin + TARGET_EXCESS * growth * (state.margin - self.criterion.margin)

    def solve_step(
        self, state: State, start: Tensor, direction: Tensor, gradient: Tensor, goal: Tensor
    ) -> Tensor:
        """Return how far to go from `start` until perturbation @ `gradient` reaches `goal`."""
        gain = goal - dot(gradient, start - state.clean)
        return solve_step_size(start, direction, gradient, gain, self.dtype)
