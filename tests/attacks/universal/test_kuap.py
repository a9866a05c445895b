import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import topk


@pytest.fixture
def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 10)).requires_grad_(False)


def run_algorithm_2(model, images, k, eps, compute_step):
    """One pass as printed, on a linear model, inside the box."""
    weight, v = model[1].weight, torch.zeros_like(images[0])
    for x in images:
        label, r = model(x[None]).argmax(), torch.zeros_like(v)
        for _ in range(10):
            logits = model((x + v + 1.02 * r)[None])[0]
            competitors = [i for i in logits.argsort(descending=True).tolist() if i != label]
            if logits[competitors[k - 1]] > logits[label]:
                break
            r = r + compute_step(
                logits[competitors] - logits[label], weight[competitors] - weight[label]
            ).view_as(r)
        v = (v + 1.02 * r).clamp(-eps, eps)
    return v


def step_along_bisector(f, w):
    lengths = w[:3].norm(dim=1)
    w_b, f_b = (w[:3] / lengths[:, None]).sum(0), (f[:3] / lengths).sum()
    return (f_b.abs() / w_b.norm() + 1e-4) * w_b / w_b.norm()


def test_kuap_is_algorithm_2(linear, images):
    images = 0.3 + 0.4 * images
    expected = run_algorithm_2(linear, images, 3, 8 / 255, step_along_bisector)
    fitted = topk.kuap(linear, DataLoader(images), k=3, eps=8 / 255, passes=1)
    assert expected.abs().mean() > 2 / 255
    assert (fitted - expected).abs().max() <= 0.51 / 255


def run_original_uap(model, images, eps, max_steps):
    """One pass: L2 DeepFool on the ten best classes at its start, unclipped, kept if it ends."""
    v, discarded_count = torch.zeros_like(images[0]), 0
    for x in images:
        label, r = model(x[None]).argmax(), torch.zeros_like(v)
        classes = model((x + v)[None])[0].topk(10).indices[1:]
        for step in range(max_steps + 1):
            point = x + v + 1.02 * r
            logits = model(point[None])[0]
            if logits.argmax() != label:
                v = (v + 1.02 * r).clamp(-eps, eps)
                break
            discarded_count += step == max_steps
            jacobian = torch.autograd.functional.jacobian(lambda p: model(p[None])[0], point)
            w = (jacobian[classes] - jacobian[label]).flatten(1)
            distances = (logits[classes] - logits[label]).abs() / w.norm(dim=1)
            nearest = w[distances.argmin()]
            r = r + (distances.min() * nearest / nearest.norm()).view_as(r)
    return v, discarded_count


@pytest.mark.parametrize(("inner_steps", "discards"), [(10, False), (1, True)])
def test_uap_is_the_original(inner_steps, discards):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 64), nn.Tanh(), nn.Linear(64, 30)).double()
    model[1].weight.data *= 10
    images = torch.rand(12, 3, 8, 8, dtype=torch.float64).round()  # Clipping would matter.
    expected, discarded_count = run_original_uap(model, images, 20 / 255, inner_steps)
    fitted = topk.uap(model, DataLoader(images), eps=20 / 255, passes=1, inner_steps=inner_steps)
    assert bool(discarded_count) == discards and expected.abs().mean() > 1 / 255
    assert (fitted - expected).abs().max() <= 0.52 / 255


def test_it_stops_when_enough_are_fooled_or_a_pass_gains_nothing(linear, images):
    snapshots = []
    v = topk.kuap(linear, images, k=2, eps=0.2, enough=0.3, observe=snapshots.append)
    assert snapshots[-1].epoch == 1
    assert topk.Perturbation(v, "linear", 2, 0.2).evaluate(linear, images).success.sum() >= 2
    topk.kuap(linear, images, k=9, eps=1 / 255, observe=snapshots.append)
    assert snapshots[-1].epoch == 2
