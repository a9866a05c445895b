"""DeepFool (Moosavi-Dezfooli, Fawzi and Frossard, 2016), as UAP's authors run it inside UAP.

It tests the ten best classes at the starting point, and does not clip to [0, 1].
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from topk.attacks.kfool import OVERSHOOT, weigh_each_class
from topk.core import loop
from topk.core.adapter import ModelAdapter
from topk.core.criteria import LabelOutOfTopK
from topk.core.geometry import compute_dual_norm, safe_divide
from topk.core.ranking import compute_logit_differences

CANDIDATE_COUNT = 9  # The original's ten classes include the label.


@dataclass
class _State(loop.Task):
    perturbation: Tensor  # Before the overshoot.
    candidates: Tensor


@dataclass(frozen=True)
class DeepFool:
    norm: float
    steps: int
    class_count: int
    criterion = LabelOutOfTopK(1)
    is_minimal = True

    def initialize(self, task: loop.Task) -> _State:
        candidates = task.step.new_zeros(len(task), min(CANDIDATE_COUNT, self.class_count - 1))
        return _State(
            **vars(task), perturbation=torch.zeros_like(task.clean), candidates=candidates
        )

    def take_step(self, adapter: ModelAdapter, state: _State) -> tuple[_State, Tensor]:
        point, count = state.clean + (1 + OVERSHOOT) * state.perturbation, state.candidates.shape[1]
        logits, backpropagate = adapter.linearize_many(point, count)
        differences = compute_logit_differences(logits, state.classes)
        is_adversarial = differences.amax(1) > state.margin
        is_done = is_adversarial | (state.step >= self.steps)
        # A run that does not finish is discarded.
        state = replace(state, adversarial=torch.where(is_adversarial[:, None], point, state.clean))
        if is_done.is_cpu and is_done.all():
            return state, is_done

        is_first = (state.step == 0)[:, None]
        candidates = torch.where(is_first, differences.topk(count).indices, state.candidates)
        weights = weigh_each_class(
            logits, state.classes, candidates, logits.new_ones(candidates.shape)
        )
        gradients = torch.stack(list(backpropagate(weights)), 1)
        slopes = compute_dual_norm(gradients.flatten(0, 1), self.norm).view_as(candidates)
        distances = (differences.gather(1, candidates).abs() / slopes).nan_to_num(
            torch.inf, torch.inf
        )
        distance, nearest = distances.min(1, keepdim=True)
        normal = gradients.take_along_dim(nearest[..., None], 1)[:, 0]
        direction = (
            safe_divide(normal, slopes.gather(1, nearest)) if self.norm == 2 else normal.sign()
        )
        perturbation = torch.addcmul(state.perturbation, direction, distance.nan_to_num(0.0, 0.0))
        return replace(
            state, perturbation=perturbation, candidates=candidates, step=state.step + 1
        ), is_done
