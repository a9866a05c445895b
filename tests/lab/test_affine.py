from math import inf, sqrt

import pytest
import torch

from topk.lab.models.affine import Affine

# Each logit is one value of the image, so the optima follow by hand from the logits 3, 2, 1, 0.
MODEL = Affine(torch.eye(4), torch.tensor([3.0, 2.0, 1.0, 0.0]))
IMAGE = torch.full((1, 1, 2, 2), 0.5)


@pytest.mark.parametrize(
    ("k", "criterion", "l2", "linf"),
    [
        (1, {}, sqrt(0.5), 0.5),
        (1, {"margin": 1}, sqrt(2), 1),
        (2, {}, sqrt(2), 1),
        (1, {"labels": torch.tensor([[True, False, True, False]])}, sqrt(0.5), 0.5),
        (2, {"labels": torch.tensor([[True, True, False, False]])}, sqrt(5), 1.5),
        (2, {"targets": torch.tensor([[2]])}, sqrt(0.5), 0.5),
        (2, {"targets": torch.tensor([[2]]), "ordered": True}, sqrt(2), 1),
        (2, {"targets": torch.tensor([[1, 0]])}, 0, 0),
        (2, {"targets": torch.tensor([[1, 0]]), "ordered": True}, sqrt(0.5), 0.5),
    ],
)
def test_optimum_matches_the_closed_form(k, criterion, l2, linf):
    found = [float(MODEL.compute_optimum(IMAGE, k, norm, **criterion)) for norm in (2, inf)]
    assert found == pytest.approx([l2, linf], abs=1e-6)
