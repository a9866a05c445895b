import pytest
import torch
import torch.nn.functional as F
from torch import nn

import topk
from topk.attacks.universal.perturbation import generate_random_signs
from topk.attacks.universal.tiled import augment_images, compute_image_gradients
from topk.core.adapter import open_adapter
from topk.core.cuda_graphs import SynchronizationDetector


def compute_fooling_rate(model, v, images, **budget):
    return topk.Perturbation(v, "test", 3, **budget).evaluate(model, images).success.float().mean()


def test_it_beats_kuap_and_noise(trained):
    (model, images), eps = trained, 16 / 255
    ours = compute_fooling_rate(
        model, topk.universal(model, images, k=3, eps=eps, steps=150), images, eps=eps
    )
    kuap = compute_fooling_rate(
        model, topk.kuap(model, images, k=3, eps=eps, passes=2), images, eps=eps
    )
    assert (
        ours
        > kuap
        > compute_fooling_rate(model, generate_random_signs(images.shape[1:], eps), images, eps=eps)
    )


def test_tile_sets_the_period(trained):
    model, images = trained
    v = topk.universal(model, images, k=3, steps=5, tile=12)
    assert torch.equal(v[:, :20, :20], v[:, 12:, 12:]) and v.any()
    v = topk.universal(model, images, k=3, steps=5)
    assert not torch.equal(v[:, :20, :20], v[:, 12:, 12:])


@pytest.mark.parametrize("budget", [{"eps": 20 / 255}, {"eps": 1.5, "norm": 2}])
@pytest.mark.parametrize("shape", [(1, 23, 17), (3, 70, 65)])
def test_model_without_translation_invariance(shape, budget):
    """Neither mirrored images nor a repeating pattern suit a linear model."""
    torch.manual_seed(0)
    images = torch.rand(1000, *shape)
    model = nn.Sequential(nn.Flatten(), nn.Linear(images[0].numel(), 20))
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    v = topk.universal(model, images[:700], k=3, steps=200, **budget)

    # The baseline raises three fixed classes as far as the budget allows.
    raised = (model[1].weight.data[:3].mean(0) - model[1].weight.data[3:].mean(0)).view(shape)
    unit = 0.9999 * raised / raised.norm() if "norm" in budget else raised.sign()
    baseline = compute_fooling_rate(model, budget["eps"] * unit, images[700:], **budget)
    assert compute_fooling_rate(model, v, images[700:], **budget) >= 0.9 * baseline > 0.3


def test_the_scale_of_the_logits_does_not_matter(network, images):
    fits = [topk.universal(lambda x, s=s: s * network(x), images, k=2, steps=20) for s in (1, 64)]
    assert torch.equal(*fits)


def test_augmentation_equals_reflection_padding_cropping_and_mirroring(images):
    transforms = torch.tensor([[0, 0, 0], [2, -1, 0], [-2, 2, 1], [0, 0, 1], [1, 0, 1], [0, -2, 0]])
    images = images[..., :7]
    augmented, padded = augment_images(images, transforms), F.pad(images, (2,) * 4, "reflect")
    for index, (top, left, is_mirrored) in enumerate(transforms.tolist()):
        expected = padded[index, :, 2 + top : 10 + top, 2 + left : 9 + left]
        assert torch.equal(augmented[index], expected.flip(2) if is_mirrored else expected)


def test_gradient_has_no_host_synchronization(network, images):
    labels, transforms = torch.zeros(6).long(), torch.ones(6, 3).long()
    arguments = images, labels, transforms, torch.zeros(3, 8, 8), torch.tensor(0.2)
    with (
        open_adapter(network, images[:1]) as adapter,
        SynchronizationDetector(images.device) as detector,
    ):
        (rows,) = compute_image_gradients(adapter, 2, 1.0, *arguments)
    assert detector.operators == []
    assert rows.shape == (6, 3 * 8 * 8 + 1)
