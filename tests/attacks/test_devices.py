"""Budgeted attacks and universal fits accept images on either device with a model on a GPU."""

from copy import deepcopy

import pytest
import torch

import topk

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("device", ["cpu", "cuda"]),
]


@pytest.mark.parametrize("name", ["sparse", "pgd", "uncertainty_attack"])
def test_a_budgeted_attack_returns_its_result_on_the_images_device(trained, name, device):
    model, images = trained
    result = getattr(topk, name)(deepcopy(model).cuda(), images[:6].to(device))
    assert result.images.device.type == result.success.device.type == device
    is_fooled = model(result.images.cpu() / 255).argmax(1) != result.labels.cpu()
    assert result.success.any() and is_fooled[result.success.cpu()].all()


@pytest.mark.parametrize(
    ("name", "options"),
    [("universal", {"k": 1, "steps": 20}), ("kuap", {"k": 2, "passes": 1}), ("uap", {"passes": 1})],
)
def test_a_fitted_perturbation_is_evaluated_as_on_the_cpu(trained, name, options, device):
    model, images = trained
    cuda_model = deepcopy(model).cuda()
    values = getattr(topk, name)(cuda_model, images.to(device), **options)
    perturbation = topk.Perturbation(values, "convnet", 1)
    result = perturbation.evaluate(cuda_model, images.to(device))
    expected = perturbation.evaluate(model, images)
    assert result.images.device.type == device and result.images.cpu().equal(expected.images)
    torch.testing.assert_close(result.logits.cpu(), expected.logits, atol=0.05, rtol=0)
