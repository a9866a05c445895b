"""What the attacks with an L-infinity budget share: `pgd`, `sparse` and `uncertainty_attack`."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

import topk
from topk.attacks.threat_models import DEFAULT_GRID, ReColor
from topk.core import loop
from topk.core.ranking import compute_logit_differences, compute_safety_margin


def build_linear_model(seed=0, classes=10):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, classes)).requires_grad_(False)


def test_pgd_reaches_a_linear_models_corner(images):
    model, images = build_linear_model(classes=2), 0.2 + 0.6 * images
    result = topk.pgd(model, images, eps=0.01)
    gained = [
        compute_logit_differences(model(x), result.labels).amax(1) for x in (result.images, images)
    ]
    max_gain = 0.01 * model[1].weight.diff(dim=0).abs().sum()
    assert torch.allclose(gained[0] - gained[1], max_gain, rtol=1e-3)


@pytest.mark.parametrize("grid", [DEFAULT_GRID, (8, 8, 8), (2, 3, 5)])
def test_recolor_is_trilinear_interpolation_and_backpropagates_by_its_transpose(images, grid):
    images[0] = images[0].round()  # Few colours, on the cube's faces.
    clean = images.flatten(1)
    threat = ReColor.create(clean[:1], grid).join(ReColor.create(clean[1:], grid))
    gradient = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))

    field = torch.zeros(len(clean), 3, *grid, requires_grad=True)
    colours = 2 * images.flatten(2).flip(1).mT[:, None, None] - 1
    sample = partial(nn.functional.grid_sample, grid=colours, align_corners=True)
    (field_gradient,) = torch.autograd.grad(sample(field).flatten(1), field, gradient)
    expected = sample(field_gradient).flatten(1)
    assert torch.allclose(
        threat.compute_perturbation(threat.backpropagate(gradient)), expected, atol=1e-4
    )


def test_pgd_reaches_a_linear_models_optimum_in_l2(images):
    model, images = build_linear_model(classes=2), 0.2 + 0.6 * images
    result = topk.pgd(model, images, eps=0.1, norm=2)
    after, before = (
        compute_logit_differences(model(x), result.labels).amax(1) for x in (result.images, images)
    )
    assert torch.allclose(after - before, 0.1 * model[1].weight.diff(dim=0).norm(), rtol=2e-3)


def build_decoy_model():
    """Class 1 is the runner-up and cannot be reached. Class 2 is behind it, and can."""
    model = build_linear_model(classes=3)
    weight = torch.zeros(3, 192)
    weight[1, :96], weight[2, 96:] = 0.01, 1.0
    model[1].load_state_dict({"weight": weight, "bias": torch.tensor([0, -1.48, -49.2])})
    return model, torch.full((1, 3, 8, 8), 0.5)


def test_the_soft_loss_reaches_a_class_behind_the_runner_up():
    assert topk.pgd(*build_decoy_model(), eps=0.05).success.all()
    assert not topk.pgd(*build_decoy_model(), eps=0.05, loss="margin").success.any()


def test_sparse_reaches_a_class_behind_the_runner_up():
    result = topk.sparse(*build_decoy_model(), eps=0.05)
    assert result.success.all() and (result.images != 0.5).sum() == 25  # 25 * 0.05 > 1.2


def test_the_first_step_is_step_size_times_eps():
    result = topk.pgd(*build_decoy_model(), eps=0.05, steps=1, step_size=0.5)
    assert result.success.all() and result.distance.item() == pytest.approx(0.025, rel=1e-4)


def test_the_seed_decides_a_random_start(images):
    attack = partial(topk.pgd, build_linear_model(), images, steps=1, random_start=True)
    first, repeated, other = (attack(seed=seed).images for seed in (0, 0, 1))
    assert torch.equal(first, repeated) and not torch.equal(first, other)
    assert (first - images).abs().max() <= 8 / 255


def test_recolor_moves_equal_colours_together(images):
    images[:, :, 4:] = images[:, :, :4]
    result = topk.pgd(build_linear_model(), images, threat="recolor", eps=0.1)
    assert torch.equal(result.images[:, :, 4:], result.images[:, :, :4])
    assert result.success.all()


@pytest.mark.parametrize("extra_margin", [0.0, 0.05])
@pytest.mark.parametrize(("count", "group_size"), [("value", 1), ("pixel", 3)])
def test_sparse_finds_a_linear_models_exact_optimum(
    images, count, group_size, extra_margin, monkeypatch
):
    """A positive `extra_margin` fails the first verification, and raises the margin by as much."""
    verify_images, increases = loop.verify_images, [extra_margin]

    def verify_with_increase(*arguments):
        logits, increase = verify_images(*arguments)
        return logits, increase + (increases.pop() if increases else 0)

    monkeypatch.setattr(loop, "verify_images", verify_with_increase)
    model, images, eps = build_linear_model(classes=2), 0.2 + 0.6 * images, 0.1
    result = topk.sparse(model, images, eps=eps, count=count)
    gains = eps * model[1].weight.diff(dim=0).abs().view(group_size, -1).sum(0)
    margins = extra_margin + compute_safety_margin(model(images)) if extra_margin else 0
    shortfall = margins - compute_logit_differences(model(images), result.labels).amax(1)
    optimal_count = (gains.sort(descending=True).values.cumsum(0) < shortfall[:, None]).sum(1) + 1
    changed = (result.images != images).view(len(images), group_size, -1).any(1).sum(1)
    assert result.success.all() and changed.tolist() == optimal_count.tolist()


@pytest.mark.parametrize("seed", range(3))
def test_sparse_is_within_one_value_of_the_optimum_when_gains_saturate(seed):
    """The gradient at either end of a value's range misjudges its gain of slope - curvature."""
    generator, eps, shortfall = torch.Generator().manual_seed(seed), 0.1, 60
    slopes = 1 + torch.rand(192, generator=generator)
    curvatures = 0.8 * slopes * torch.rand(192, generator=generator)

    def compute_logits(images):
        moves = (images.flatten(1) - 0.5) / eps
        difference = (slopes * moves - curvatures * moves**2).sum(1) - shortfall
        return torch.stack([torch.zeros_like(difference), difference], 1)

    result = topk.sparse(compute_logits, torch.full((1, 3, 8, 8), 0.5), eps=eps)
    gains = (slopes - curvatures).sort(descending=True).values
    optimal_count = (gains.cumsum(0) < shortfall).sum() + 1
    assert result.success.all() and (result.images != 0.5).sum() <= optimal_count + 1


@pytest.mark.parametrize("k", [1, 3])
def test_sparse_fools_what_pgd_fools_with_far_fewer_values(trained, k):
    model, images = trained
    dense, sparse = topk.pgd(model, images, k=k), topk.sparse(model, images, k=k)
    assert sparse.success.sum() >= dense.success.sum() - 1 >= 15
    assert sparse.changed[sparse.success].mean() < 0.3 * dense.changed.mean()


@pytest.mark.parametrize(
    ("attack", "options", "message"),
    [
        (topk.pgd, {"eps": 8}, "8/255"),
        (topk.pgd, {"step_size": 0}, "step_size"),
        (topk.pgd, {"loss": "ce"}, "soft"),
        (topk.pgd, {"threat": "colour"}, "delta"),
        (topk.pgd, {"threat": "recolor", "grid": (1, 8, 8)}, "grid"),
        (topk.pgd, {"threat": "recolor", "norm": 2}, "L-infinity"),
        (topk.sparse, {"count": "values"}, "pixel"),
        (topk.sparse, {"eps": 0}, "positive"),
        (topk.uncertainty_attack, {"density": 55}, "between 0 and 1"),
        (topk.uncertainty_attack, {"masks": torch.ones(8, 8)}, "topk.pgd"),
    ],
)
def test_bad_input_is_explained(images, attack, options, message):
    with pytest.raises(ValueError, match=message):
        attack(build_linear_model(), images, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sparse", {}),
        ("pgd", {}),
        ("pgd", {"threat": "recolor"}),
        ("uncertainty_attack", {"fit_steps": 2}),
    ],
)
def test_localized_attacks_on_cuda_agree_with_the_cpu(trained, name, options):
    (model, images), attack = trained, getattr(topk, name)
    on_gpu, on_cpu = (
        attack(deepcopy(model).cuda(), images, **options),
        attack(model, images, **options),
    )
    assert abs(on_gpu.success.sum() - on_cpu.success.sum()) <= 2
