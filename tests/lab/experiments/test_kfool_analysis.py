import pytest
import torch

from topk.attacks.kfool import OVERSHOOT
from topk.lab.experiments.config import ExperimentConfig
from topk.lab.experiments.kfool_analysis import compute_linearized_rows, count_passes
from topk.lab.models.affine import Affine


def test_one_kfool_step_takes_two_forward_and_k_backward_passes():
    # Three equidistant orthogonal boundaries are crossed in a single step.
    model = Affine(torch.eye(4)[:, 1:], torch.tensor([0.1, 0, 0, 0]))
    assert count_passes(model, torch.full((1, 1, 3), 0.5), label=0, k=3) == 2 + 3


def test_linearized_optimum_separates_the_choice_of_classes_from_the_step():
    # Class 1 has the higher logit, but class 2 has the nearer boundary.
    model = Affine(torch.tensor([[0.0, 0], [1, 0], [0, 4]]), torch.tensor([2.0, 1, 0]))
    images = torch.full((1, 1, 1, 2), 0.5)
    row = compute_linearized_rows(ExperimentConfig(k=1), model, images, None).iloc[0]
    assert (row.optimum, row.same_class_optimum) == pytest.approx((0.05, 0.1))
    assert row.kfool / row.same_class_optimum == pytest.approx(1 + OVERSHOOT, abs=0.01)
