"""What holds for every attack, on seeded random models, images, masks and budgets."""

from functools import partial
from inspect import signature
from math import inf

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import topk
from topk.core.geometry import compute_norm, to_unit_range
from topk.core.ranking import compute_ranks

PER_IMAGE = {
    "kfool-2": partial(topk.kfool, steps=20),
    "kfool-inf": partial(topk.kfool, norm=inf, steps=20),
    "min_norm-2": partial(topk.min_norm, steps=12),
    "min_norm-inf": partial(topk.min_norm, norm=inf, steps=12),
    "pgd-2": partial(topk.pgd, norm=2, steps=5),
    "pgd": partial(topk.pgd, steps=5),
    "recolor": partial(topk.pgd, threat="recolor", steps=20),
    "sparse": partial(topk.sparse, steps=5),
    "sparse-pixels": partial(topk.sparse, count="pixel", steps=5),
    "uncertainty": partial(topk.uncertainty_attack, steps=5),
}
UNIVERSAL = {
    "universal": partial(topk.universal, k=2, steps=4, batch_size=3),
    "kuap": partial(topk.kuap, k=2, passes=1, inner_steps=3),
    "uap": partial(topk.uap, passes=1, inner_steps=1),
}
DTYPES = [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
seeded = settings(max_examples=10, derandomize=True, deadline=None, database=None)
budgets, seeds = st.floats(0.004, 0.3), st.integers(0, 1000)


def build_problem(seed, dtype):
    """A smooth network, and four images of which many values touch the box."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.Softplus(), nn.Linear(32, 10))
    images = (1.4 * torch.rand(4, 3, 8, 8) - 0.2).clamp(0, 1)
    return model, (255 * images).to(dtype) if dtype == torch.uint8 else images.to(dtype)


def build_options(attack, model, images, eps, k):
    mask = torch.rand(images.shape) < 0.6
    accepted = signature(attack).parameters
    options = {
        name: value for name, value in {"eps": eps, "mask": mask}.items() if name in accepted
    }
    return options | (
        {"masks": topk.fit_masks(model, images, steps=1, eps=eps, k=k)}
        if "masks" in accepted
        else {}
    )


@pytest.mark.parametrize("name", PER_IMAGE)
@seeded
@given(dtype=st.sampled_from(DTYPES), eps=budgets, k=st.integers(1, 6), seed=seeds)
def test_within_the_box_the_budget_and_the_mask_and_verified_as_returned(name, dtype, eps, k, seed):
    attack, (model, images) = PER_IMAGE[name], build_problem(seed, dtype)
    options, before = build_options(attack, model, images, eps, k), images.clone()
    result = attack(model, images, k=k, batch_size=3, **options)

    attacked, clean = to_unit_range(result.images), to_unit_range(images)
    assert torch.equal(images, before) and result.images.dtype == dtype
    assert 0 <= attacked.min() <= attacked.max() <= 1
    assert 0 < (attacked - clean).abs().max() <= options.get("eps", 1) + 1e-6
    assert (result.distance[result.success] <= options.get("eps", inf)).all()
    if options.keys() & {"mask", "masks"}:
        mask = options["mask"] if "mask" in options else options["masks"](images)
        assert torch.equal(result.mask, mask) and torch.equal(result.images[~mask], images[~mask])
    ranks = compute_ranks(model(attacked), model(clean).argmax(1))
    assert torch.equal(result.rank, ranks) and torch.equal(result.success, ranks >= k)
    distance = compute_norm(attacked - clean, result.norm)
    assert torch.allclose(result.distance, torch.where(ranks >= k, distance, inf))


@pytest.mark.parametrize("name", PER_IMAGE)
@seeded
@given(
    dtype=st.sampled_from([torch.uint8, torch.float32]),
    eps=budgets,
    k=st.integers(1, 4),
    seed=seeds,
)
def test_other_images_do_not_change_an_outcome(name, dtype, eps, k, seed):
    attack, (model, images) = PER_IMAGE[name], build_problem(seed, dtype)
    options = build_options(attack, model, images, eps, k)

    def predict_each(batch):  # So that not even the model's rounding depends on the batch.
        return torch.cat([model(image[None]) for image in batch])

    batched, single = (attack(predict_each, images, k=k, batch_size=n, **options) for n in (3, 1))
    assert torch.equal(batched.success, single.success)
    assert torch.allclose(batched.distance, single.distance, rtol=0.01)
    assert torch.allclose(batched.changed, single.changed, atol=0.02)


MODEL_KINDS = {
    "float16": lambda model: (model.half(), lambda x: model(x.half())),
    "bfloat16": lambda model: (model.bfloat16(), lambda x: model(x.bfloat16())),
    "fixed batch size": lambda model: (lambda x: model(x.view(1, 3, 8, 8)), model),
    "checkpointed": lambda model: (partial(checkpoint, model, use_reentrant=False), model),
    "weakly batch-dependent": lambda model: (
        dependent := lambda x: model(x + 2e-4 * x.mean(0)),
        dependent,
    ),
}


@pytest.mark.parametrize("kind", MODEL_KINDS)
@seeded
@given(
    name=st.sampled_from(["min_norm-2", "min_norm-inf", "pgd", "sparse"]),
    k=st.integers(1, 3),
    seed=seeds,
)
def test_a_success_holds_on_each_image_alone(kind, name, k, seed):
    model, images = build_problem(seed, torch.float32)
    model[1].weight.data *= 5  # So that the biases do not decide the ranking.
    model, run_as_owner = MODEL_KINDS[kind](model)
    result = PER_IMAGE[name](
        model, images, k=k, **build_options(PER_IMAGE[name], model, images, 1, k)
    )
    logits = torch.cat([run_as_owner(image[None]) for image in result.images])
    assert (compute_ranks(logits, result.labels)[result.success] >= k).all()
    assert result.success.any()


@pytest.mark.parametrize("name", UNIVERSAL)
@seeded
@given(dtype=st.sampled_from(DTYPES), eps=budgets, norm=st.sampled_from([2, inf]), seed=seeds)
def test_a_universal_perturbation_keeps_its_budget_when_applied(name, dtype, eps, norm, seed):
    model, images = build_problem(seed, dtype)
    values = UNIVERSAL[name](model, images, eps=eps, norm=norm, seed=seed)
    assert 0 < compute_norm(values[None], norm) <= eps

    perturbation = topk.Perturbation(values, "test", 2, eps, norm)
    result = perturbation.evaluate(model, images)
    attacked, clean = to_unit_range(result.images), to_unit_range(images)
    assert 0 <= attacked.min() <= attacked.max() <= 1
    assert compute_norm(attacked.double() - clean, norm).max() <= eps + 1e-6
    assert torch.equal(result.success, compute_ranks(model(attacked), model(clean).argmax(1)) >= 2)
    assert torch.equal(perturbation.evaluate(model, images[:1]).rank, result.rank[:1])
