from math import inf

import pytest
import torch

from topk.core.adapter import open_adapter
from topk.core.counting import count_gradients
from topk.core.geometry import compute_norm, to_unit_range
from topk.core.ranking import compute_logit_differences, compute_ranks
from topk.lab.baselines import registry
from topk.lab.baselines.registry import run_attack
from topk.lab.models import affine

FOOLBOX = {"library": "foolbox", "steps": 300}


@pytest.fixture
def problem():
    model, images = affine.generate_problem("independent", 4, seed=0)
    return model, images, model(images).argmax(1)


@pytest.mark.parametrize(
    ("method", "k", "norm", "options", "max_ratio"),
    [
        ("deepfool", 1, 2, {}, 1.05),
        ("topk_cw", 3, 2, {"learning_rate": 0.003, "initial_weight": 0.01}, 1.1),
        ("ddn", 3, 2, FOOLBOX, 1.1),
        ("fmn", 2, inf, FOOLBOX, 1.15),
        ("ddn", 3, 2, {"steps": 300}, 1.1),
        ("fmn", 3, 2, {"steps": 300, "step_size": 0.1}, 1.1),
        ("alma", 3, 2, {"steps": 300, "initial_norm": 0.02, "alpha": 0.5}, 1.1),
        ("pdpgd", 2, inf, {"steps": 300, "dual_ratio": 100}, 1.1),
        ("minimal_apgd", 2, inf, {"steps": 500, "initial_eps": 0.01, "rounds": 7}, 1.2),
    ],
)
def test_baselines_and_peers_approach_the_affine_optimum(
    problem, method, k, norm, options, max_ratio
):
    if method in registry.PEER_METHODS and "library" not in options:
        pytest.importorskip("adv_lib")
    model, images, labels = problem
    torch.manual_seed(0)
    attacked = run_attack(method, *problem, k, norm, **options)
    assert (compute_ranks(model(attacked), labels) >= k).all()
    optimum = model.compute_optimum(images, k, norm).mean()
    assert 1 <= compute_norm(attacked - images, norm).mean() / optimum < max_ratio


@pytest.mark.parametrize(("method", "k"), [("fgsm", 1), ("topk_pgd", 3)])
def test_fixed_budget_baselines_succeed_within_eps(problem, method, k):
    model, images, labels = problem
    attacked = run_attack(method, *problem, k, inf, eps=0.03)
    assert (compute_ranks(model(attacked), labels) >= k).all()
    assert compute_norm(attacked - images, inf).max() == pytest.approx(0.03, abs=1e-6)


@pytest.mark.parametrize("uint8", [False, True])
def test_a_peer_clears_the_safety_margin_on_the_returned_image(problem, uint8, monkeypatch):
    model, images, labels = problem
    monkeypatch.setattr(registry, "measure_margins", lambda _, x: torch.full((len(x),), 0.5))
    images = (255 * images).byte() if uint8 else images
    attacked = run_attack("ddn", model, images, labels, 3, 2, **FOOLBOX)
    differences = compute_logit_differences(model(to_unit_range(attacked)), labels)
    assert attacked.dtype == images.dtype
    assert (differences.topk(3).values[:, -1] >= 0.5).all()


def test_a_peer_gets_contiguous_images_and_a_logit_of_minus_one(problem):
    model, images, labels = problem
    images = images.contiguous(memory_format=torch.channels_last)
    with open_adapter(model, images[:1]) as adapter:
        classifier, clean = registry.build_peer_problem(adapter, images, labels, 3)
        assert clean.is_contiguous()
        assert torch.allclose(classifier(clean), torch.tensor([0.0, -1.0]))


@pytest.mark.parametrize("method", ["fmn", "alma", "pdpgd", "minimal_apgd"])
def test_steps_is_the_number_of_gradients(problem, method):
    pytest.importorskip("adv_lib")
    with count_gradients() as counter:
        run_attack(method, *problem, 3, 2, steps=20)
    assert counter.count == 20 * len(problem[1])


def test_an_unknown_method_is_an_error(problem):
    with pytest.raises(ValueError, match="unknown method 'fab'"):
        run_attack("fab", *problem, 3, 2)
